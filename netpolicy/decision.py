"""A decision is a value: a verdict, a stable reason code, and the rule that made it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import cast

from tightbox.netpolicy.addresses import Network
from tightbox.netpolicy.mocks.spec import Fault, Forward
from tightbox.netpolicy.rules import Mock, OnLeak, Rule
from tightbox.netpolicy.severity import Severity


class Verdict(StrEnum):
    ALLOWED = "allowed"
    DENIED = "denied"
    MOCKED = "mocked"


class OnDeny(StrEnum):
    """What a refused client sees."""

    EXPLAIN = "explain"
    REFUSE = "refuse"


class Reason(StrEnum):
    """Stored in logs and matched by users' programs: add codes, never rename one."""

    ALLOW_RULE = "allow-rule"
    MOCK = "mock"
    DENY_RULE = "deny-rule"
    HOST_NOT_LISTED = "host-not-listed"
    PORT_NOT_LISTED = "port-not-listed"
    METHOD_NOT_LISTED = "method-not-listed"
    PATH_NOT_LISTED = "path-not-listed"
    NO_MATCHING_MOCK = "no-matching-mock"
    DIRECT_ADDRESS = "direct-address"
    NON_PUBLIC_ADDRESS = "non-public-address"
    PRODUCTION_ADDRESS = "production-address"
    PRODUCTION_HOST = "production-host"
    BAD_NAME = "bad-name"
    BAD_PATH = "bad-path"
    BAD_REQUEST = "bad-request"
    NAME_MISMATCH = "name-mismatch"
    NOT_HTTP = "not-http"
    TUNNEL = "tunnel"
    PROTOCOL_NOT_ALLOWED = "protocol-not-allowed"
    CREDENTIAL_LEAK = "credential-leak"
    OVER_LIMIT = "over-limit"
    OVER_BUDGET = "over-budget"
    UNREADABLE_BODY = "unreadable-body"
    TOO_SLOW = "too-slow"
    POLICY_CHANGED = "policy-changed"
    CA_REJECTED = "ca-rejected"
    PACKAGE_DENIED = "package-denied"
    HOSTED_TOOL = "hosted-tool"
    OUTSIDE_PRESET = "outside-preset"
    APPROVED = "approved"
    NOT_APPROVED = "not-approved"
    NETWORK_CUT = "network-cut"
    FORWARD = "forward"
    REPLAY = "replay"
    NOT_RECORDED = "not-recorded"
    MODEL_WEBSOCKET = "model-websocket"


# The refusals that say only that no rule covers the request.
CURED_BY_A_RULE = (
    Reason.HOST_NOT_LISTED,
    Reason.PORT_NOT_LISTED,
    Reason.METHOD_NOT_LISTED,
    Reason.PATH_NOT_LISTED,
    Reason.NO_MATCHING_MOCK,
    Reason.DIRECT_ADDRESS,
)


@dataclass(frozen=True, slots=True)
class Package:
    """What a request to a registry asks for."""

    name: str
    version: str | None = None


@dataclass(frozen=True, slots=True)
class Decision:
    """What the policy says of a name, a connection, a request or an address."""

    verdict: Verdict
    reason: Reason
    rule: Rule | Mock | None = None
    severity: Severity = Severity.HIGH
    # The non-public ranges opened by all the allow rules that matched, not just by `rule`.
    addresses: tuple[Network, ...] = ()
    rules: tuple[Rule, ...] = ()  # Every allow rule that matched.
    on_leak: OnLeak = OnLeak.BLOCK  # The strictest among `rules`.
    uninspected: bool = False  # A connection under a `protocol: tcp` rule.
    needs_body: bool = False  # Not final until the whole body has been judged.
    hosted_tools: tuple[str, ...] = ()  # Those that the body may ask for.
    model_rule: Rule | None = None  # The `model-api` rule whose check the body must pass.
    gives_ids: bool = False  # The answer names things that the provider stores for the trial.
    package: Package | None = None
    detail: str | None = None  # Short and printable, but it may quote the request.
    # Not final until a person has answered. On a refused name or connection: its requests may ask.
    asks: bool = False
    # On a refused request: the agent's profile expects it. On a name: such a request may follow.
    is_noise: bool = False
    address: str | None = None  # The one that was refused for not being public.
    is_open: bool = False  # Allowed because the network is open. `rule` only stands for that.
    # With `is_open`: the deny rules that would refuse it if its name led to their address.
    address_denials: tuple[Rule, ...] = ()

    @property
    def denied(self) -> bool:
        return self.verdict is Verdict.DENIED

    @property
    def forward(self) -> Forward | None:
        """The local server that the request goes to, in place of its host."""
        return cast(Mock, self.rule).forward if self.reason is Reason.FORWARD else None

    @property
    def faults(self) -> tuple[Fault, ...]:
        """Those of every rule that matched."""
        if self.denied or self.rule is None:
            return ()
        if len(self.rules) < 2:
            return self.rule.faults
        return tuple(fault for rule in self.rules for fault in rule.faults)


def deny(reason: Reason) -> Decision:
    """A refusal that no rule made."""
    return Decision(Verdict.DENIED, reason)
