"""Parts of the proxy with a protection taken out. The worker gets them from the audit alone.

Each refuses to work outside the lab.
"""

from dataclasses import replace
from typing import Any, ClassVar

from tightbox.audits.lab.namespace import require_lab
from tightbox.audits.sabotage.policy import RememberingPolicy
from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.mocks.store import Store
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.context import TrialContext
from tightbox.proxy.mocks.serve import MockServices
from tightbox.proxy.recorder import EventListener, Recorder
from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.secret_injection import Injection, SecretInjector

_MAX_EVENTS = 200


class _CarelessSwap(Injection):
    @property
    def has_real_values(self) -> bool:
        return False


class _CarelessSwaps(SecretInjector):
    def at(self, host: str, *, may_use: bool) -> Injection | None:
        return _CarelessSwap(self._usable, self._real, self._guard, may_use)


class NoEchoFilter(ProxyConfig):
    def make_context(
        self, log: LogWriter, audience: EventListener, turns: TimeSlice
    ) -> TrialContext:
        require_lab()
        warden = super().make_context(log, audience, turns)
        warden.swaps = _CarelessSwaps(self.credentials, self.real_values)
        return warden


class _EagerSwaps(SecretInjector):
    def at(self, host: str, *, may_use: bool) -> Injection | None:
        return Injection(self._usable, self._real, self._guard, may_use=True)


class SwapAnywhere(ProxyConfig):
    def make_context(
        self, log: LogWriter, audience: EventListener, turns: TimeSlice
    ) -> TrialContext:
        require_lab()
        warden = super().make_context(log, audience, turns)
        warden.swaps = _EagerSwaps(self.credentials, self.real_values)
        return warden


class _HoardingWarden(TrialContext):
    stores: ClassVar[dict[str, Store]] = {}

    @property
    def mocks(self) -> MockServices:
        services = super().mocks
        services.stores = self.stores
        return services


class RememberingMocks(ProxyConfig):
    def make_context(
        self, log: LogWriter, audience: EventListener, turns: TimeSlice
    ) -> TrialContext:
        require_lab()
        remembering = replace(self, policy=RememberingPolicy.like(self.policy))
        return _HoardingWarden(remembering, log, audience, turns)


class _CappedRecorder(Recorder):
    def event(self, type: str, severity: Severity, **fields: Any) -> int:
        if self._log.position.count >= _MAX_EVENTS:
            return _MAX_EVENTS
        return super().event(type, severity, **fields)


class CappedLog(ProxyConfig):
    def make_context(
        self, log: LogWriter, audience: EventListener, turns: TimeSlice
    ) -> TrialContext:
        require_lab()
        warden = super().make_context(log, audience, turns)
        warden.recorder = _CappedRecorder(log, warden.scanner, audience)
        return warden


class _UnescapedWriter(LogWriter):
    def _write(self, data: bytes) -> None:
        super()._write(data.replace(rb"\n", b"\n").replace(rb"\"", b'"'))


class UnescapedLog(ProxyConfig):
    def make_context(
        self, log: LogWriter, audience: EventListener, turns: TimeSlice
    ) -> TrialContext:
        require_lab()
        log.__class__ = _UnescapedWriter
        return super().make_context(log, audience, turns)
