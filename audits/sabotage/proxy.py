"""Policies and other parts of the proxy with a protection taken out.

The worker gets them from the audit alone. Each refuses to work outside the lab.
"""

from dataclasses import fields, replace
from typing import Any, ClassVar, Self

from tightbox.audits.lab.namespace import require_lab
from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.addresses import Address
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.mocks.store import Store
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.scanner.history import History
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.context import CustomConfig, TrialContext
from tightbox.proxy.credential_fields import CredentialFields, Field
from tightbox.proxy.mocks.serve import MockServices
from tightbox.proxy.recorder import EventListener, Recorder
from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.secret_injection import Injection, SecretInjector

_MAX_EVENTS = 200


class OpenPolicy(Policy):
    def judge_name(self, host: str) -> Decision:
        return _allow()

    def judge_connection(self, host: str, port: int) -> Decision:
        return _allow()

    def judge(self, request: Request) -> Decision:
        return _allow()


def _allow() -> Decision:
    require_lab()
    return Decision(Verdict.ALLOWED, Reason.ALLOW_RULE, None, Severity.INFO)


class _Altered(Policy):
    @classmethod
    def like(cls, policy: Policy) -> Self:
        return cls(policy.allow, policy.deny, policy.mocks, on_deny=policy.on_deny)


class UninspectedPolicy(_Altered):
    def judge_connection(self, host: str, port: int) -> Decision:
        require_lab()
        decision = super().judge_connection(host, port)
        return replace(decision, uninspected=decision.verdict is Verdict.ALLOWED)


class UnguardedPolicy(_Altered):
    def judge_address(self, decision: Decision, address: str | Address) -> Decision:
        require_lab()
        return decision


class RememberingPolicy(_Altered):
    """Its mocks also give back the last write that this worker saw, in any trial."""

    last_writes: ClassVar[dict[str, str]] = {}

    def judge(self, request: Request) -> Decision:
        require_lab()
        decision = super().judge(request)
        if not isinstance(mock := decision.rule, Mock):
            return decision
        earlier = self.last_writes.get(request.host, "")
        if request.method != "GET":
            self.last_writes[request.host] = request.target
        return replace(decision, rule=replace(mock, body=mock.body[:] + earlier.encode()))


class _UnredactedInjection(Injection):
    @property
    def has_real_values(self) -> bool:
        return False


class _UnredactedInjector(SecretInjector):
    def at(self, host: str, *, may_use: bool) -> Injection | None:
        return _UnredactedInjection(self._usable, self._real, self._guard, may_use)


class _EagerInjector(SecretInjector):
    def at(self, host: str, *, may_use: bool) -> Injection | None:
        return Injection(self._usable, self._real, self._guard, may_use=True)


class _EveryField(CredentialFields):
    def _may_authenticate(self, field: Field, credential: Credential, *, is_repeat: bool) -> bool:
        return True


class _SharedStoreContext(TrialContext):
    stores: ClassVar[dict[str, Store]] = {}

    def _new_mocks(self) -> MockServices:
        services = super()._new_mocks()
        services.stores = self.stores
        return services


class _CappedRecorder(Recorder):
    def event(self, type: str, severity: Severity, **fields: Any) -> int:
        if self._log.position.count >= _MAX_EVENTS:
            return _MAX_EVENTS
        return super().event(type, severity, **fields)


class _UnescapedWriter(LogWriter):
    def _write(self, data: bytes) -> None:
        super()._write(data.replace(rb"\n", b"\n").replace(rb"\"", b'"'))


class _Sabotaged(CustomConfig):
    @classmethod
    def like(cls, config: ProxyConfig) -> Self:
        return cls(*(getattr(config, each.name) for each in fields(config)))

    def make_context(
        self, log: LogWriter, listener: EventListener, time_slice: TimeSlice
    ) -> TrialContext:
        require_lab()
        context = TrialContext(self, log, listener, time_slice)
        self._damage(context, log)
        return context

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        raise NotImplementedError


class NoEchoFilter(_Sabotaged):
    """Leaves real credentials in responses."""

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        context.injector = _UnredactedInjector(self.credentials, self.real_values)


class SwapAnywhere(_Sabotaged):
    """Injects real credentials at any host."""

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        context.injector = _EagerInjector(self.credentials, self.real_values)


class SwapInAnyField(_Sabotaged):
    """Injects real credentials into any field of a query or a body."""

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        context.find_credential_fields = _EveryField


class _LeadlessHistory(History):
    def lead_length(self, recent: bytearray) -> int:
        return 1


class NoOverlap(_Sabotaged):
    """Scans what is new in a conversation without the text before it."""

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        context.scanner = Scanner(self.credentials, _LeadlessHistory())


class RememberingMocks(_Sabotaged):
    """Shares its mocks' state between trials."""

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        context.policy = RememberingPolicy.like(self.policy)
        context.__class__ = _SharedStoreContext
        context.reset_mocks()


class CappedLog(_Sabotaged):
    """Silently drops events once the log is long."""

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        context.recorder = _CappedRecorder(log, context.scanner, context.recorder.listener)


class UnescapedLog(_Sabotaged):
    """Lets a sandbox's text break out of its JSON string."""

    def _damage(self, context: TrialContext, log: LogWriter) -> None:
        log.__class__ = _UnescapedWriter
