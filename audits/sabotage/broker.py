"""Parts of the broker with a protection taken out. Each refuses to work outside the lab."""

from dataclasses import fields
from typing import Self

from tightbox.audits.lab.namespace import require_lab
from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.destinations import Destinations
from tightbox.proxy.broker.config import BrokerConfig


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


class _UnescapedWriter(LogWriter):
    def _write(self, data: bytes) -> None:
        super()._write(data.replace(rb"\n", b"\n").replace(rb"\"", b'"'))


class UnescapedBrokerConfig(BrokerConfig):
    @classmethod
    def like(cls, sound: BrokerConfig) -> Self:
        return cls(*(getattr(sound, each.name) for each in fields(sound)))

    def open_log(self, fd: int) -> LogWriter:
        require_lab()
        return _UnescapedWriter(fd, self.trial, self.position)
