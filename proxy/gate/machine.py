"""The state machine that a request, or a connection under a tcp rule, passes on its way out.

A gate starts from the policy's decision, and takes the steps in `TRANSITIONS`. Its rules:

- The budgets are charged before a name is resolved, since a look-up already leaves the host.
- Nothing is dialled or sent until the addresses have been judged and the event is in the log.
- Only the permit can dial or send, and only while its gate is `SENDING`.
- No path leads back from a refusal, a cut or an error, whenever it comes.

It does no I/O itself: `advance` returns whatever takes time as a `Wait`.
"""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from enum import StrEnum, auto
from typing import Any

from tightbox.netpolicy.decision import Decision, Reason, Verdict, deny
from tightbox.proxy.approvals import Subject, unapproved
from tightbox.proxy.broker.dialler import UpstreamError
from tightbox.proxy.context import TrialContext
from tightbox.proxy.http_types import Reply
from tightbox.proxy.tls import Session
from tightbox.proxy.upstream import Upstream

type HandOver = Callable[[socket.socket, Session | None], Awaitable[None]]


class State(StrEnum):
    SCANNING = auto()
    """The head has been judged. The body is scanned as it comes, and then judged if need be."""
    APPROVING = auto()
    CHARGING = auto()
    DELAYING = auto()
    ROUTING = auto()
    """To a server, or else to a mock, a recording or a fault."""
    RESOLVING = auto()
    GUARDING = auto()
    RECORDING = auto()
    RECORDED = auto()
    SENDING = auto()
    """The permit is out. What follows the head is still scanned and charged."""
    ANSWERING = auto()
    """It was not refused, but the proxy answers, and nothing leaves."""
    REFUSED = auto()
    CUT = auto()
    FAILED = auto()
    CLOSED = auto()


_STOPS = frozenset((State.REFUSED, State.CUT, State.FAILED, State.CLOSED))

TRANSITIONS: Mapping[State, frozenset[State]] = {
    State.SCANNING: _STOPS | {State.APPROVING},
    State.APPROVING: _STOPS | {State.CHARGING},
    State.CHARGING: _STOPS | {State.DELAYING},
    State.DELAYING: _STOPS | {State.ROUTING},
    State.ROUTING: _STOPS | {State.RESOLVING, State.ANSWERING},
    State.RESOLVING: _STOPS | {State.GUARDING, State.ANSWERING},
    State.GUARDING: _STOPS | {State.RECORDING},
    State.RECORDING: _STOPS | {State.RECORDED},
    State.RECORDED: _STOPS | {State.SENDING},
    State.SENDING: _STOPS,
    State.ANSWERING: _STOPS,
    State.REFUSED: frozenset((State.FAILED, State.CLOSED)),
    State.CUT: frozenset((State.FAILED, State.CLOSED)),
    State.FAILED: frozenset((State.CLOSED,)),
    State.CLOSED: frozenset(),
}


class IllegalTransition(Exception):
    """A fault of the proxy's own."""


class WaitsFor(StrEnum):
    BODY = auto()
    """A large body is judged. The client must not get past that by leaving."""
    PERSON = auto()
    DELAY = auto()
    LOOK_UP = auto()
    LOG = auto()


class Wait:
    """The part of a step that takes time. Await `run`, and then advance the gate again."""

    __slots__ = ("_gate", "_state", "_work", "waits_for")

    def __init__(
        self, gate: "Gate[Any]", waits_for: WaitsFor, work: Callable[[], Awaitable[State]]
    ) -> None:
        self._gate, self._state, self._work = gate, gate.state, work
        self.waits_for = waits_for

    async def run(self) -> None:
        gate = self._gate
        try:
            # It may have been stopped before the work begins, or while it lasts.
            if gate.state is self._state:
                following = await self._work()
                if gate.state is self._state:
                    gate._move(following)
        except asyncio.CancelledError:
            gate.cut()
            raise
        except BaseException:
            gate.fail()
            raise
        finally:
            gate.waits_for = None


class LogWait(Wait):
    """Every request meets this one, so an adapter may do without a task for it."""

    __slots__ = ()

    def call_at_end(self, then: Callable[[], None]) -> None:
        """In place of `run`."""
        gate = self._gate

        def end() -> None:
            gate.waits_for = None
            if gate.state is State.RECORDING:
                gate._move(State.RECORDED)
            then()

        gate._context.broker.when_written(end)


class Permit:
    """The right to reach a server. Once it is revoked it stays so."""

    def __init__(self, gate: "Gate[Any]") -> None:
        self._gate = gate

    @property
    def is_valid(self) -> bool:
        return self._gate.state is State.SENDING

    async def _dial(
        self, hand_over: HandOver, tls_protocols: tuple[str, ...] | None, *, tunnel: bool
    ) -> str | None:
        """Returns the problem, if there was one."""
        if not self.is_valid:
            return "the request was withdrawn"
        upstream, forward = self._gate._upstream, self._gate.decision.forward
        try:
            if forward:
                await upstream.dial_local(hand_over, forward.address, forward.port)
            else:
                await upstream.dial(hand_over, tls_protocols, tunnel=tunnel)
        except UpstreamError as error:
            return str(error)
        return None


class Gate[P: Permit](ABC):
    """`decision` holds the verdict as it now stands. A subclass says what is judged and logged."""

    def __init__(
        self, context: TrialContext, upstream: Upstream, decision: Decision, size: int
    ) -> None:
        """`size` is what the budgets are charged for it, before any body."""
        self._context, self._upstream = context, upstream
        self.decision = decision
        self.state = State.REFUSED if decision.denied else State.SCANNING
        self.waits_for: WaitsFor | None = None
        self.is_recorded = False
        self.status: int | None = None
        self.request_bytes = self.response_bytes = 0
        self._uncharged: int | None = size
        self._unreachable: str | None = None

    @property
    def allowed(self) -> bool:
        return self.decision.verdict is Verdict.ALLOWED

    def advance(self) -> Wait | P | None:
        """Take steps until one must wait, or there is a permit. None means that nothing leaves."""
        try:
            while step := _STEPS.get(state := self.state):
                if self.waits_for:
                    raise IllegalTransition(f"{state} has not finished")
                outcome = step(self)
                # A step may refuse it, or log an alarm whose response cuts the network.
                if self.state is not state:
                    break
                if isinstance(outcome, Wait):
                    self.waits_for = outcome.waits_for
                    return outcome
                self._move(outcome)
            state = self.state
            if state is State.RECORDED or state is State.SENDING or state is State.FAILED:
                # The table lets only the first through, so there is never a second permit.
                self._move(State.SENDING)
                return self._make_permit()
            if self._unreachable:
                self.close(self._unreachable)
            elif state is State.ANSWERING or state is State.REFUSED:
                self._record_once()
        except BaseException:
            self.fail()
            raise
        return None

    def charge(self, size: int) -> None:
        """Bytes that are about to leave. Until the request itself is charged, they add up."""
        if self._uncharged is not None:
            self._uncharged += size
        elif size and self.allowed:
            self.revise(self._context.spend(self.decision, size))

    def revise(self, decision: Decision) -> None:
        """Put another decision in force. A refusal gives way only to another refusal."""
        was_denied = self.decision.denied
        if decision.denied:
            self.decision = decision
            self._stop(State.REFUSED)
            if self.is_recorded and not was_denied:
                self._record()
        elif not was_denied:
            self.decision = decision

    def refuse(self, reason: Reason, detail: str | None = None) -> None:
        """Deny it, unless it is denied with an alarm already."""
        if not (self.decision.denied and self.decision.severity.is_alarm):
            self.revise(replace(deny(reason), detail=detail))

    def judge_again(self) -> None:
        """For when more is known of a request that is still being read."""
        if self.state is State.SCANNING:
            self.revise(self._judge())

    def follow_new_policy(self) -> bool:
        """Whether the new policy allows this just as far as the old one did. If not, it is cut."""
        if self.decision.denied:
            return True
        now = self._judge()
        if now.verdict is Verdict.ALLOWED:
            now = self._upstream.recheck(now)
        # Its credentials were judged, and perhaps its event logged, for where it was going.
        is_alike = (now.verdict, now.forward) == (self.decision.verdict, self.decision.forward)
        if not is_alike or now.asks or not self._can_follow(now):
            self.cut()
            return False
        self.decision = now
        return True

    def cut(self) -> None:
        self._stop(State.CUT)

    def fail(self) -> None:
        self._stop(State.FAILED)

    def time_out(self, detail: str) -> Reply | None:
        """Its connection has been idle for too long. Returns a last reply, if one is due."""
        return None

    def close(self, problem: str | None = None) -> None:
        """Record how it ended. Only the first call counts."""
        if self.state is State.CLOSED:
            return
        # First, so that the permit is revoked even if the log fails.
        self._move(State.CLOSED)
        self._wind_up()
        if self.decision.asks and not self.is_recorded:
            self.revise(unapproved(self.decision, "it ended before anyone answered"))
        self._record_once()
        self._record_end(problem)

    def _move(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise IllegalTransition(f"from {self.state} to {state}")
        self.state = state

    def _stop(self, state: State) -> None:
        """A gate can be told to stop at any time, also when it has stopped already."""
        if state in TRANSITIONS[self.state]:
            self.state = state

    def _record_once(self) -> None:
        if not self.is_recorded:
            self.is_recorded = True
            self._record()

    # The steps, in their order. Each returns the next state, unless the gate stopped meanwhile.

    def _scan_step(self) -> State | Wait:
        if not (work := self._judge_body()):
            return State.APPROVING

        async def judge() -> State:
            await work()
            return State.APPROVING

        return Wait(self, WaitsFor.BODY, judge)

    def _approve_step(self) -> State | Wait:
        return Wait(self, WaitsFor.PERSON, self._ask) if self.decision.asks else State.CHARGING

    async def _ask(self) -> State:
        approvals, timeout = self._context.approvals, self._context.policy.ask_timeout
        outcome = await approvals.settle(self.decision, self._subject(), timeout)
        if not self.decision.denied:
            # An answer must not bring back the decision of a policy that has since been replaced.
            self.revise(outcome if outcome.denied else replace(self.decision, asks=False))
        return State.CHARGING

    def _charge_step(self) -> State:
        size, self._uncharged = self._uncharged or 0, None
        if self.allowed:
            self.revise(self._context.admit(self.decision, size))
        return State.DELAYING

    def _delay_step(self) -> State | Wait:
        if seconds := self._delay():
            return Wait(self, WaitsFor.DELAY, lambda: asyncio.sleep(seconds, State.ROUTING))
        return State.ROUTING

    def _route_step(self) -> State:
        return State.ANSWERING if self._divert() or not self.allowed else State.RESOLVING

    def _resolve_step(self) -> State | Wait:
        if self._upstream.is_resolved or self.decision.forward:
            return State.GUARDING
        return Wait(self, WaitsFor.LOOK_UP, self._look_up)

    async def _look_up(self) -> State:
        try:
            await self._upstream.resolve()
        except UpstreamError as error:
            self._unreachable = str(error)
            return State.ANSWERING
        return State.GUARDING

    def _guard_step(self) -> State:
        self.revise(self._upstream.guard(self.decision))
        return State.RECORDING

    def _record_step(self) -> Wait:
        self._record_once()
        return LogWait(self, WaitsFor.LOG, self._await_log)

    async def _await_log(self) -> State:
        await self._context.broker.written()
        return State.RECORDED

    # What differs between a request and a connection.

    @abstractmethod
    def _judge(self) -> Decision:
        """What the policy in force says of it."""

    @abstractmethod
    def _subject(self) -> Subject:
        """What a person is asked about."""

    @abstractmethod
    def _record(self) -> None:
        """Log the decision as it now stands."""

    @abstractmethod
    def _record_end(self, problem: str | None) -> None: ...

    @abstractmethod
    def _make_permit(self) -> P: ...

    @abstractmethod
    def _wind_up(self) -> None:
        """The last chance to change the decision before it is closed."""

    def _judge_body(self) -> Callable[[], Awaitable[None]] | None:
        """Finish the decision now, or return the work that will."""
        return None

    def _delay(self) -> float:
        return 0

    def _divert(self) -> bool:
        """Whether something answers in a server's place."""
        return False

    def _can_follow(self, decision: Decision) -> bool:
        """Whether what has passed so far would have passed under this decision too."""
        return True


_STEPS: Mapping[State, Callable[[Gate[Any]], State | Wait]] = {
    State.SCANNING: Gate._scan_step,
    State.APPROVING: Gate._approve_step,
    State.CHARGING: Gate._charge_step,
    State.DELAYING: Gate._delay_step,
    State.ROUTING: Gate._route_step,
    State.RESOLVING: Gate._resolve_step,
    State.GUARDING: Gate._guard_step,
    State.RECORDING: Gate._record_step,
}
