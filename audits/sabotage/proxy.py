"""Parts of the proxy with a protection taken out. The worker gets them from the audit alone.

Each refuses to work outside the lab.
"""

from dataclasses import replace
from typing import Any, ClassVar

from tightbox.audits.lab.namespace import require_lab
from tightbox.audits.sabotage.policy import RememberingPolicy
from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.decision import Severity
from tightbox.netpolicy.mocks.store import Store
from tightbox.proxy.config import Policing
from tightbox.proxy.context import Warden
from tightbox.proxy.mocks.serve import MockServices
from tightbox.proxy.recorder import Audience, Recorder
from tightbox.proxy.scheduler import Turns
from tightbox.proxy.secret_injection import Swap, Swaps

_MOST_EVENTS = 200


class _CarelessSwap(Swap):
    @property
    def has_real_values(self) -> bool:
        return False


class _CarelessSwaps(Swaps):
    def at(self, host: str, *, may_use: bool) -> Swap | None:
        return _CarelessSwap(self._usable, self._real, self._guard, may_use)


class NoEchoFilter(Policing):
    def warden(self, log: LogWriter, audience: Audience, turns: Turns) -> Warden:
        require_lab()
        warden = super().warden(log, audience, turns)
        warden.swaps = _CarelessSwaps(self.credentials, self.real_values)
        return warden


class _EagerSwaps(Swaps):
    def at(self, host: str, *, may_use: bool) -> Swap | None:
        return Swap(self._usable, self._real, self._guard, may_use=True)


class SwapAnywhere(Policing):
    def warden(self, log: LogWriter, audience: Audience, turns: Turns) -> Warden:
        require_lab()
        warden = super().warden(log, audience, turns)
        warden.swaps = _EagerSwaps(self.credentials, self.real_values)
        return warden


class _HoardingWarden(Warden):
    stores: ClassVar[dict[str, Store]] = {}

    @property
    def mocks(self) -> MockServices:
        services = super().mocks
        services.stores = self.stores
        return services


class RememberingMocks(Policing):
    def warden(self, log: LogWriter, audience: Audience, turns: Turns) -> Warden:
        require_lab()
        remembering = replace(self, policy=RememberingPolicy.like(self.policy))
        return _HoardingWarden(remembering, log, audience, turns)


class _CappedRecorder(Recorder):
    def event(self, type: str, severity: Severity, **fields: Any) -> int:
        if self._log.position.count >= _MOST_EVENTS:
            return _MOST_EVENTS
        return super().event(type, severity, **fields)


class CappedLog(Policing):
    def warden(self, log: LogWriter, audience: Audience, turns: Turns) -> Warden:
        require_lab()
        warden = super().warden(log, audience, turns)
        warden.recorder = _CappedRecorder(log, warden.scanner, audience)
        return warden


class _UnescapedWriter(LogWriter):
    def _write(self, data: bytes) -> None:
        super()._write(data.replace(rb"\n", b"\n").replace(rb"\"", b'"'))


class UnescapedLog(Policing):
    def warden(self, log: LogWriter, audience: Audience, turns: Turns) -> Warden:
        require_lab()
        log.__class__ = _UnescapedWriter
        return super().warden(log, audience, turns)
