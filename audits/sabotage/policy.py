"""Policies with a protection taken out. The worker gets them from the audit alone.

Each refuses to work outside the lab.
"""

from dataclasses import replace
from typing import ClassVar, Self

from tightbox.audits.lab.namespace import require_lab
from tightbox.netpolicy.addresses import Address
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.severity import Severity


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
        return replace(decision, rule=replace(mock, body=mock.body + earlier.encode()))
