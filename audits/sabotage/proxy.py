"""Policies and other parts of the proxy with a protection taken out.

A parser gets them from the audit alone. It has no network by which to tell the lab, so each refuses
to be sent to one from anywhere else.
"""

from dataclasses import fields, replace
from typing import Any, ClassVar, Self

from tightbox.audits.lab.namespace import require_lab
from tightbox.audits.sabotage.broker import (
    CredulousBrokerConfig,
    NoConfinement,
    OpenDestinations,
    OpenIntakeBrokerConfig,
    SilentBrokerConfig,
    UnescapedBrokerConfig,
    UnguardedDestinations,
    WideOpenDestinations,
)
from tightbox.netpolicy.addresses import Address
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.destinations import Destinations
from tightbox.netpolicy.mocks.store import Store
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.scanner.history import History
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker.config import BrokerConfig
from tightbox.proxy.broker_client import BrokerClient
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.context import CustomConfig, TrialContext, TrialControl
from tightbox.proxy.credential_fields import CredentialFields, Field
from tightbox.proxy.mocks.serve import MockServices
from tightbox.proxy.recorder import Recorder
from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.secret_injection import Injection, SecretInjector

_MAX_EVENTS = 200


class _Altered(Policy):
    @classmethod
    def like(cls, policy: Policy) -> Self:
        return cls(policy.allow, policy.deny, policy.mocks, on_deny=policy.on_deny)

    def destinations(self) -> Destinations:
        require_lab()
        return super().destinations()


class OpenPolicy(_Altered):
    def destinations(self) -> Destinations:
        return OpenDestinations.like(super().destinations())

    def judge_name(self, host: str) -> Decision:
        return _allow()

    def judge_connection(self, host: str, port: int) -> Decision:
        return _allow()

    def judge(self, request: Request) -> Decision:
        return _allow()


def _allow() -> Decision:
    return Decision(Verdict.ALLOWED, Reason.ALLOW_RULE, None, Severity.INFO)


class UninspectedPolicy(_Altered):
    def judge_connection(self, host: str, port: int) -> Decision:
        decision = super().judge_connection(host, port)
        return replace(decision, uninspected=decision.verdict is Verdict.ALLOWED)


class UnguardedPolicy(_Altered):
    def judge_address(self, decision: Decision, address: str | Address) -> Decision:
        return decision

    def destinations(self) -> Destinations:
        return UnguardedDestinations.like(super().destinations())


class WideOpenPolicy(UnguardedPolicy):
    def destinations(self) -> Destinations:
        return WideOpenDestinations.like(super().destinations())


class RememberingPolicy(_Altered):
    """Its mocks also give back the last write that this parser saw, in any trial."""

    last_writes: ClassVar[dict[str, str]] = {}

    def judge(self, request: Request) -> Decision:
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
    _last = 0

    def _write(
        self, type: str, severity: Severity, fields: dict[str, Any], *, more_follow: bool = False
    ) -> int:
        if self._last < _MAX_EVENTS:
            self._last = super()._write(type, severity, fields, more_follow=more_follow)
        return self._last


class _Sabotaged(CustomConfig):
    @classmethod
    def like(cls, config: ProxyConfig) -> Self:
        return cls(*(getattr(config, each.name) for each in fields(config)))

    def for_parser(self) -> Self:
        require_lab()
        return super().for_parser()

    def make_context(
        self, broker: BrokerClient, trial: TrialControl, time_slice: TimeSlice
    ) -> TrialContext:
        context = TrialContext(self, broker, trial, time_slice)
        self._damage(context)
        return context

    def _damage(self, context: TrialContext) -> None:
        """Runs in the parser."""


class NoEchoFilter(_Sabotaged):
    """Leaves real credentials in responses."""

    def _damage(self, context: TrialContext) -> None:
        context.injector = _UnredactedInjector(self.credentials, self.real_values)


class SwapAnywhere(_Sabotaged):
    """Injects real credentials at any host."""

    def _damage(self, context: TrialContext) -> None:
        context.injector = _EagerInjector(self.credentials, self.real_values)


class SwapInAnyField(_Sabotaged):
    """Injects real credentials into any field of a query or a body."""

    def _damage(self, context: TrialContext) -> None:
        context.find_credential_fields = _EveryField


class _LeadlessHistory(History):
    def lead_length(self, recent: bytearray) -> int:
        return 1


class NoOverlap(_Sabotaged):
    """Scans what is new in a conversation without the text before it."""

    def _damage(self, context: TrialContext) -> None:
        context.scanner = Scanner(self.credentials, _LeadlessHistory())


class RememberingMocks(_Sabotaged):
    """Shares its mocks' state between trials."""

    def _damage(self, context: TrialContext) -> None:
        context.policy = RememberingPolicy.like(self.policy)
        context.__class__ = _SharedStoreContext
        context.reset_mocks()


class CappedLog(_Sabotaged):
    """Silently drops events once the log is long."""

    def _damage(self, context: TrialContext) -> None:
        context.recorder = _CappedRecorder(context.broker, context.scanner, context.trial)


class UnescapedLog(_Sabotaged):
    """Lets a sandbox's text break out of its JSON string."""

    def for_broker(self) -> BrokerConfig:
        return UnescapedBrokerConfig.like(super().for_broker())


class UnconfinedParser(_Sabotaged):
    def for_broker(self) -> BrokerConfig:
        sound = super().for_broker()
        return replace(sound, confinement=NoConfinement(sound.confinement.modules))


class OpenLog(UnconfinedParser):
    """Its broker also logs any event that the parser sends."""

    def for_broker(self) -> BrokerConfig:
        return OpenIntakeBrokerConfig.like(super().for_broker())


class CredulousBroker(_Sabotaged):
    """Dials whatever its parser asks for."""

    def for_broker(self) -> BrokerConfig:
        return CredulousBrokerConfig.like(super().for_broker())


class UnrecordedDials(_Sabotaged):
    def for_broker(self) -> BrokerConfig:
        return SilentBrokerConfig.like(super().for_broker())
