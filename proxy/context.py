"""The state that all of one trial's connections and DNS queries share in its parser."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from ipaddress import IPv4Network
from typing import Protocol

from tightbox.netpolicy.decision import Decision, OnDeny, Reason, Verdict, deny
from tightbox.netpolicy.policy import LOG_IS_FULL
from tightbox.netpolicy.presets.model_history import ModelHistory
from tightbox.netpolicy.rules import Budget
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.approvals import Approvals
from tightbox.proxy.broker_client import BrokerClient
from tightbox.proxy.ca import Authority
from tightbox.proxy.capacity import Buffers, Sockets
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.credential_fields import CredentialFields
from tightbox.proxy.mocks.record import RecordingWriter
from tightbox.proxy.mocks.serve import MockServices
from tightbox.proxy.recorder import AlarmListener, Recorder
from tightbox.proxy.response_ids import OwnIds
from tightbox.proxy.scheduler import TimeSlice
from tightbox.proxy.secret_injection import SecretInjector
from tightbox.proxy.tls import Interceptor, Verifier

_MAX_UNSUPPORTED = 100
# Unlisted names get only part of the pool, so that a flood of them cannot shut out listed ones.
_MAX_NAMES = 16384
_UNLISTED_SHARE = 4


class TrialControl(AlarmListener, Protocol):
    """What can be asked of a trial's `ParserSession`."""

    def fail(self, error: BaseException) -> None:
        """Report a fault of the proxy's own. It closes the trial's network and voids the trial."""

    def kill(self) -> None: ...


class TrialContext:
    """A trial's policy, scanner, log, budgets and mocks."""

    def __init__(
        self, config: ProxyConfig, broker: BrokerClient, trial: TrialControl, time_slice: TimeSlice
    ) -> None:
        self.broker, self.trial = broker, trial
        self.policy = config.policy
        self.synthetic_range = config.policy.synthetic_range
        self.route = config.route
        self.caveat = config.caveat
        self.scanner = Scanner(config.credentials)
        self.injector = SecretInjector(config.credentials, config.real_values)
        self.find_credential_fields = CredentialFields
        self.recorder = Recorder(broker, self.scanner, trial, config.patterns)
        self.approvals = Approvals(self.recorder, broker.send)
        self.time_slice = time_slice
        self.large_body_lock = asyncio.Lock()
        """Held while a large body is judged, which can take many times its size in memory."""
        self.sockets, self.buffers = Sockets(), Buffers()
        self._unsupported: set[tuple[str, int, str]] = set()
        self.trusting_clients: dict[str, int] = {}
        """By host, the TLS library that last accepted the trial's certificate for it."""
        self.recent_answers: dict[str, tuple[float, dict[str, str]]] = {}
        """By a host that was just reached: until when its addresses are reused, and those."""
        self.recording: RecordingWriter | None = None
        self.own_ids: dict[str, OwnIds] = {}
        """By model host, what it has stored for this trial."""
        self.model_history = ModelHistory()
        # The trial's own credentials come last, so they displace an ancestor's of the same name.
        required = {mock.require_credential for mock in self.policy.mocks}
        self.mock_credentials = {c.name: c for c in config.credentials if c.name in required}
        self._accounts: defaultdict[str | None, _Account] = defaultdict(_Account)
        self._config = config
        self.mocks = self._new_mocks()

    @cached_property
    def interceptor(self) -> Interceptor:
        return Interceptor(Authority.load(self._config.authority))

    @cached_property
    def verifier(self) -> Verifier:
        return Verifier(self.route.extra_ca)

    @property
    def simulates_offline(self) -> bool:
        """Whether a refusal must look like no network at all."""
        return self.policy.on_deny is OnDeny.REFUSE

    def admit(self, decision: Decision, size: int) -> Decision:
        """Charge a new request or connection to the budgets. Returns `decision` if it may go."""
        if self.recorder.is_full:
            return replace(deny(Reason.OVER_LIMIT), detail=LOG_IS_FULL)
        return self.spend(decision, size, requests=1)

    def spend(self, decision: Decision, size: int, *, requests: int = 0) -> Decision:
        """Charge the trial and every rule that allows it, or else none, and return the refusal.

        Only what is sent to a real server counts. Returns `decision` if the budgets cover it.
        """
        now = time.monotonic()
        # Accounts are kept even with no budget: a later policy may set one.
        payers = [
            (None, self.policy.budget, self._accounts[None]),
            *((r, r.budget, self._accounts[f"{r.label} {r.host}"]) for r in decision.rules),
        ]
        for rule, budget, account in payers:
            if budget and (exceeded := _exceeded(budget, account, requests, size, now)):
                return Decision(Verdict.DENIED, Reason.OVER_BUDGET, rule, detail=exceeded)
        for _, budget, account in payers:
            account.requests += requests
            account.bytes_sent += size
            if requests and budget and budget.rate:
                account.recent.append(now)
        return decision

    def report_unsupported(self, host: str, port: int, detail: str) -> str:
        """Log, once, why an allowed server cannot be used through the proxy. Returns `detail`."""
        known = self._unsupported
        if (host, port, detail) not in known and len(known) < _MAX_UNSUPPORTED:
            known.add((host, port, detail))
            self.recorder.event("unsupported", Severity.NOTICE, host=host, port=port, detail=detail)
        return detail

    def reset_mocks(self) -> None:
        """End their processes, and forget their state."""
        self.mocks.stop()
        self.mocks = self._new_mocks()

    def close(self) -> None:
        self.time_slice.close()
        self.sockets.close()
        self.reset_mocks()

    def _new_mocks(self) -> MockServices:
        return MockServices(self._config.seed, self.broker)


class CustomConfig(ProxyConfig, ABC):
    """A configuration that makes its own context, as an audit's sabotage does."""

    @abstractmethod
    def make_context(
        self, broker: BrokerClient, trial: TrialControl, time_slice: TimeSlice
    ) -> TrialContext:
        """Runs in the parser."""


@dataclass
class _Account:
    """What the trial, or one rule, has spent."""

    requests: int = 0
    bytes_sent: int = 0
    recent: deque[float] = field(default_factory=deque)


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


class NamePool:
    """Synthetic addresses: a connection to one says which name the sandbox looked up.

    An address is never reused within a trial, so a cached one cannot come to mean another.
    """

    def __init__(self, block: IPv4Network) -> None:
        self._block = block
        self._size = min(_MAX_NAMES, block.num_addresses - 2)
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def address_for(self, name: str, *, listed: bool) -> str | None:
        """None once the pool is full."""
        if name not in self._addresses:
            if len(self._addresses) >= (self._size if listed else self._size // _UNLISTED_SHARE):
                return None
            address = str(self._block[len(self._addresses) + 1])
            self._addresses[name], self._names[address] = address, name
        return self._addresses[name]

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)
