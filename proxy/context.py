"""What judges, scans and records one trial's traffic, whichever protocol carries it.

What a trial has spent of its budgets. Only what is sent to a real server counts.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Decision, OnDeny, Reason, Verdict, deny
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Budget, Rule
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.proxy.approvals import Approvals
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.recorder import EventListener, Recorder
from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.secret_injection import SecretInjector

if TYPE_CHECKING:
    from tightbox.proxy.connection import ClientConnection
    from tightbox.proxy.mocks.record import RecordingWriter
    from tightbox.proxy.mocks.serve import MockServices
    from tightbox.proxy.tls import Interceptor


_LOOKUP_THREADS = 4


@dataclass
class _Account:
    requests: int = 0
    bytes_sent: int = 0
    recent: deque[float] = field(default_factory=deque)


class BudgetCounter:
    """A request is charged to the trial and to every rule that allows it, or else to none."""

    def __init__(self) -> None:
        self._accounts: dict[str | None, _Account] = {}

    def charge(
        self, policy: Policy, decision: Decision, *, requests: int, size: int
    ) -> Decision | None:
        """Returns the refusal, if a budget does not cover it."""
        now = time.monotonic()
        accounts = list(self._accounts_for(policy, decision))
        for rule, budget, account in accounts:
            if budget and (exceeded := _exceeded(budget, account, requests, size, now)):
                return Decision(Verdict.DENIED, Reason.OVER_BUDGET, rule, detail=exceeded)
        for _, budget, account in accounts:
            account.requests += requests
            account.bytes_sent += size
            if requests and budget and budget.rate:
                account.recent.append(now)
        return None

    def _accounts_for(
        self, policy: Policy, decision: Decision
    ) -> Iterator[tuple[Rule | None, Budget | None, _Account]]:
        # Kept even with no budget: a later policy may set one.
        yield None, policy.budget, self._account(None)
        for rule in decision.rules:
            yield rule, rule.budget, self._account(f"{rule.label} {rule.host}")

    def _account(self, key: str | None) -> _Account:
        return self._accounts.get(key) or self._accounts.setdefault(key, _Account())


def _exceeded(
    budget: Budget, account: _Account, requests: int, size: int, now: float
) -> str | None:
    if requests and budget.requests is not None and account.requests + requests > budget.requests:
        return f"requests: {budget.requests}"
    if budget.bytes_sent is not None and account.bytes_sent + size > budget.bytes_sent:
        return f"bytes_sent: {budget.bytes_sent}"
    if requests and budget.rate:
        while account.recent and account.recent[0] <= now - budget.rate.seconds:
            account.recent.popleft()
        if len(account.recent) >= budget.rate.count:
            return f"rate: {budget.rate.count} in {budget.rate.seconds:g} s"
    return None


class TrialContext:
    def __init__(
        self, policing: ProxyConfig, log: LogWriter, audience: EventListener, turns: TimeSlice
    ) -> None:
        self.policy = policing.policy
        self.route = policing.route
        self.scanner = Scanner(policing.credentials)
        self.swaps = SecretInjector(policing.credentials, policing.real_values)
        self.recorder = Recorder(log, self.scanner, audience, policing.patterns)
        self.approvals = Approvals(self.recorder)
        self.turns = turns
        # Its own, so that a trial whose names resolve slowly holds up no other's.
        self.lookups = ThreadPoolExecutor(_LOOKUP_THREADS)
        self.judging = asyncio.Lock()
        """Held while a large body is judged, which can take many times its size in memory."""
        self.visits: set[ClientConnection] = set()
        self.open_exchanges = 0
        self.buffered = 0
        """Bytes that the trial's connections hold in memory."""
        self._ledger = BudgetCounter()
        self.tape: RecordingWriter | None = None
        # The trial's own credentials come last, so they displace an ancestor's of the same name.
        required = {mock.require_credential for mock in self.policy.mocks}
        self.logins = {each.name: each for each in policing.credentials if each.name in required}
        self._authority = policing.authority
        self._seed = policing.seed
        self._mocks: MockServices | None = None

    @cached_property
    def interceptor(self) -> Interceptor:
        from tightbox.proxy.ca import Authority
        from tightbox.proxy.tls import Interceptor

        return Interceptor(Authority.load(self._authority))

    @property
    def mocks(self) -> MockServices:
        if self._mocks is None:
            from tightbox.proxy.mocks.serve import MockServices

            self._mocks = MockServices(self._seed)
        return self._mocks

    def discard_mocks(self) -> None:
        """End their processes. If they are needed again, they start afresh."""
        if self._mocks:
            self._mocks.stop()
        self._mocks = None

    def close(self) -> None:
        self.lookups.shutdown(wait=False, cancel_futures=True)
        self.turns.close()
        self.discard_mocks()

    @property
    def plays_offline(self) -> bool:
        return self.policy.on_deny is OnDeny.REFUSE

    def watch_for(self, credentials: Iterable[Credential]) -> None:
        self.scanner = self.recorder.scanner = Scanner(credentials)

    def follow(self, policy: Policy, cause: str) -> int:
        """In one step, so that no byte moves in between. Returns how many connections it cut."""
        self.policy = policy
        self.approvals.refuse_all(cause)
        return sum(not visit.follow_new_policy() for visit in list(self.visits))

    def admit(self, decision: Decision, size: int) -> Decision:
        """Charge a new request or connection to the budgets. Returns `decision` if it may go."""
        if self.recorder.is_full:
            return replace(deny(Reason.OVER_LIMIT), detail="the trial's log is full")
        return self._ledger.charge(self.policy, decision, requests=1, size=size) or decision

    def spend(self, decision: Decision, size: int) -> Decision:
        """The same, for more bytes of one that was admitted."""
        return self._ledger.charge(self.policy, decision, requests=0, size=size) or decision
