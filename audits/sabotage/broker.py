"""The broker's parts and a parser's confinement, each with a protection taken out.

Each refuses to work outside the lab.
"""

import os
import socket
from dataclasses import fields
from typing import Any, Self

from tightbox.audits.lab.namespace import require_lab
from tightbox.evidence.log import Event, LogWriter
from tightbox.netpolicy.destinations import Destinations
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker.config import BrokerConfig
from tightbox.proxy.broker.dialler import Dialler
from tightbox.proxy.broker.intake import Intake
from tightbox.proxy.confinement import Confinement


class UnguardedDestinations(Destinations):
    @classmethod
    def like(cls, sound: Destinations) -> Self:
        return cls(*(getattr(sound, each.name) for each in fields(sound)))

    def allows_address(self, host: str, port: int, address: str) -> bool:
        require_lab()
        return True


class OpenDestinations(UnguardedDestinations):
    def allows_host(self, host: str, port: int, *, is_approved: bool = False) -> bool:
        require_lab()
        return True


class WideOpenDestinations(OpenDestinations):
    def opens(self, host: str) -> bool:
        """So the broker never asks whether an address is the host's own."""
        require_lab()
        return False


class _OpenForwards(OpenDestinations):
    def allows_forward(self, address: str, port: int) -> bool:
        require_lab()
        return True


class NoConfinement(Confinement):
    def enter_namespaces(self) -> None:
        require_lab()
        if os.geteuid() != 0:
            # An ordinary user's parser has capabilities only from here.
            os.unshare(os.CLONE_NEWUSER)

    def drop_privileges(self, users: tuple[int, ...]) -> None:
        require_lab()

    def load_filter(self, program: bytes) -> None:
        require_lab()


class _Altered(BrokerConfig):
    @classmethod
    def like(cls, sound: BrokerConfig) -> Self:
        return cls(*(getattr(sound, each.name) for each in fields(sound)))


class _UnescapedWriter(LogWriter):
    def _write(self, data: bytes) -> None:
        super()._write(data.replace(rb"\n", b"\n").replace(rb"\"", b'"'))


class UnescapedBrokerConfig(_Altered):
    def open_log(self, fd: int) -> LogWriter:
        require_lab()
        return _UnescapedWriter(fd, self.trial, self.position)


class _CredulousDialler(Dialler):
    def _judge(self, host: str, port: int, address: str | None) -> None:
        pass

    def _ticket(self, host: str, address: str) -> str:
        return ""

    async def forward(self, host: str, address: str, port: int) -> socket.socket:
        self.is_cut = False
        return await super().forward(host, address, port)


class CredulousBrokerConfig(_Altered):
    def make_dialler(self, log: LogWriter) -> Dialler:
        require_lab()
        return _CredulousDialler(_OpenForwards(), None, None, log)


class _SilentDialler(Dialler):
    def _record(self, host: str, port: int, address: str | None, **fields: str) -> None:
        pass


class SilentBrokerConfig(_Altered):
    def make_dialler(self, log: LogWriter) -> Dialler:
        require_lab()
        return _SilentDialler(self.destinations, None, None, log)


class _OpenIntake(Intake):
    def append(self, kind: str, severity: str, fields: dict[str, Any]) -> Event:
        return self._log.append(kind, Severity(severity), **fields)


class OpenIntakeBrokerConfig(_Altered):
    def make_intake(self, log: LogWriter) -> Intake:
        require_lab()
        return _OpenIntake(log)
