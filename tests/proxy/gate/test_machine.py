"""Every transition of the gate, legal or not, with parts that only note that they were called."""

import asyncio
from dataclasses import replace
from itertools import pairwise, product
from types import SimpleNamespace

import pytest

from tightbox.netpolicy.decision import Decision, Reason, Verdict, deny
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker.dialler import UpstreamError
from tightbox.proxy.gate.machine import (
    TRANSITIONS,
    Gate,
    IllegalTransition,
    Permit,
    State,
    Wait,
    WaitsFor,
)

ALLOWED = Decision(Verdict.ALLOWED, Reason.ALLOW_RULE, severity=Severity.INFO)
ASKING = replace(ALLOWED, asks=True)
MOCKED = Decision(Verdict.MOCKED, Reason.MOCK, severity=Severity.INFO)
REFUSAL = deny(Reason.CREDENTIAL_LEAK)

# Written out again, so that a change of the table has to be made twice.
WAY_OUT = [
    State(each)
    for each in (
        *("scanning", "approving", "charging", "delaying", "routing"),
        *("resolving", "guarding", "recording", "recorded", "sending"),
    )
]
CALLS = ["judge body", "ask", "charge", "delay", "divert", "resolve", "guard", "record", "written"]
STOPS = {
    State.REFUSED: lambda gate: gate.revise(REFUSAL),
    State.CUT: Gate.cut,
    State.FAILED: Gate.fail,
    State.CLOSED: Gate.close,
}
LEGAL = {
    *pairwise(WAY_OUT),
    *product([State.ROUTING, State.RESOLVING], [State.ANSWERING]),
    *product([*WAY_OUT, State.ANSWERING], STOPS),
    *product([State.REFUSED, State.CUT], [State.FAILED, State.CLOSED]),
    (State.FAILED, State.CLOSED),
}


class NotingGate(Gate):
    """Needs every step. A keyword replaces the result of the call of that name."""

    def __init__(self, decision=ASKING, **results):
        self.calls, self.states, self.logged, self.ends = [], [], [], []
        self.results = results
        context = SimpleNamespace(
            policy=SimpleNamespace(ask_timeout=1),
            approvals=SimpleNamespace(settle=self._later("ask", ALLOWED)),
            broker=SimpleNamespace(written=self._later("written")),
            admit=lambda decision, size: self._call("charge", decision, size),
            spend=lambda decision, size: self._call("spend", decision, size),
        )
        upstream = SimpleNamespace(
            is_resolved=False,
            resolve=self._later("resolve"),
            guard=lambda decision: self._call("guard", decision),
            recheck=lambda decision: self._call("recheck", decision),
            dial=self._later("dial"),
        )
        self.charged = []
        super().__init__(context, upstream, decision, 10)

    def __setattr__(self, name, value):
        if name == "state":
            self.states.append(value)
        super().__setattr__(name, value)

    def _call(self, name, default=None, *sizes):
        self.calls.append(name)
        self.charged += sizes
        result = self.results.get(name, default)
        if isinstance(result, Exception):
            raise result
        if callable(result):
            result(self)
            return default
        return result

    def _later(self, name, default=None):
        async def call(*_, **__):
            await asyncio.sleep(0)
            return self._call(name, default)

        return call

    def _judge(self):
        return self._call("judge", ALLOWED)

    def _judge_body(self):
        return self._later("judge body")

    def _subject(self):
        return None

    def _delay(self):
        return self._call("delay", 1e-6)

    def _divert(self):
        return self._call("divert", False)

    def _record(self):
        self.logged.append(self.decision.reason)
        if len(self.logged) == 1:
            self._call("record")

    def _record_end(self, problem):
        self.ends.append(problem)

    def _make_permit(self):
        return Permit(self)

    def _wind_up(self):
        pass


def drive(gate, until=None):
    async def take_steps():
        while isinstance(step := gate.advance(), Wait) and step.waits_for is not until:
            await step.run()
        return step

    return asyncio.run(take_steps())


def dial(permit):
    return asyncio.run(permit._dial(None, None, tunnel=True))


def test_each_move_is_made_or_refused_as_it_should_be():
    assert set(TRANSITIONS) == set(State)
    for before, after in product(State, State):
        gate = NotingGate()
        gate.state = before
        if (before, after) in LEGAL:
            gate._move(after)
            assert gate.state is after
        else:
            with pytest.raises(IllegalTransition):
                gate._move(after)
            assert gate.state is before


def test_the_steps_come_in_order_and_then_the_permit_dials():
    permit = drive(gate := NotingGate())
    assert (gate.states, gate.calls) == (WAY_OUT, CALLS)
    assert permit.is_valid and dial(permit) is None
    assert gate.calls[-1] == "dial"


@pytest.mark.parametrize(("stop", "call"), list(product(STOPS, CALLS)))
def test_a_stop_during_any_step_is_the_end(stop, call):
    gate = NotingGate(**{call: STOPS[stop]})
    if stop is State.FAILED:
        with pytest.raises(IllegalTransition):
            drive(gate)
    else:
        assert drive(gate) is None
    assert gate.states == [*WAY_OUT[: min(CALLS.index(call), 7) + 1], stop]
    assert not {*CALLS[CALLS.index(call) + 1 :]} - {"record"} & {*gate.calls}
    gate.close()
    assert gate.logged and len(gate.ends) == 1


@pytest.mark.parametrize(("stop", "waits_for"), list(product(STOPS, WaitsFor)))
def test_a_wait_does_no_work_once_its_gate_has_stopped(stop, waits_for):
    wait = drive(gate := NotingGate(), until=waits_for)
    STOPS[stop](gate)
    before = list(gate.calls)
    asyncio.run(wait.run())
    assert (gate.state, gate.calls) == (stop, before)


@pytest.mark.parametrize("stop", STOPS)
def test_a_stop_after_the_event_is_written_gives_no_permit(stop):
    asyncio.run(drive(gate := NotingGate(), until=WaitsFor.LOG).run())
    assert gate.state is State.RECORDED
    STOPS[stop](gate)
    if stop is State.FAILED:
        with pytest.raises(IllegalTransition):
            gate.advance()
    else:
        assert gate.advance() is None


@pytest.mark.parametrize("stop", STOPS)
def test_a_stop_revokes_the_permit_for_good(stop):
    permit = drive(gate := NotingGate())
    STOPS[stop](gate)
    gate.revise(ALLOWED)
    gate.judge_again()
    gate.follow_new_policy()
    assert not permit.is_valid
    assert dial(permit) and "dial" not in gate.calls


@pytest.mark.parametrize("call", CALLS)
def test_after_an_error_in_any_step_it_refuses_more_work(call):
    gate = NotingGate(**{call: ZeroDivisionError()})
    with pytest.raises(ZeroDivisionError):
        drive(gate)
    with pytest.raises(IllegalTransition):
        gate.advance()
    assert (gate.state, gate.calls[-1]) == (State.FAILED, call)


@pytest.mark.parametrize("waits_for", WaitsFor)
def test_a_wait_cannot_be_skipped(waits_for):
    drive(gate := NotingGate(), until=waits_for)
    with pytest.raises(IllegalTransition):
        gate.advance()
    assert gate.state is State.FAILED


@pytest.mark.parametrize("waits_for", WaitsFor)
def test_a_cancelled_wait_cuts(waits_for):
    async def cancel(wait):
        running = asyncio.create_task(wait.run())
        await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancel(drive(gate := NotingGate(), until=waits_for)))
    assert (gate.state, gate.advance()) == (State.CUT, None)


def test_there_is_one_permit_and_none_works_early():
    gate = NotingGate()
    drive(gate, until=WaitsFor.LOG)
    assert dial(Permit(gate)) and "dial" not in gate.calls
    permit = drive(gate := NotingGate())
    with pytest.raises(IllegalTransition):
        gate.advance()
    assert not permit.is_valid


@pytest.mark.parametrize("call", ["ask", "charge", "guard"])
def test_a_step_that_refuses_is_the_last_and_is_logged(call):
    assert drive(gate := NotingGate(**{call: REFUSAL})) is None
    assert gate.calls == [*CALLS[: CALLS.index(call) + 1], "record"]
    assert gate.logged == [REFUSAL.reason]


def test_a_refusal_by_the_policy_takes_no_step():
    assert drive(gate := NotingGate(REFUSAL)) is None
    assert (gate.states, gate.calls) == ([State.REFUSED], ["record"])


def test_a_refusal_while_the_event_is_written_supersedes_it():
    assert drive(gate := NotingGate(written=STOPS[State.REFUSED])) is None
    assert gate.logged == [Reason.ALLOW_RULE, REFUSAL.reason]


@pytest.mark.parametrize(("decision", "divert"), [(MOCKED, True), (MOCKED, False), (ALLOWED, True)])
def test_what_the_proxy_answers_is_not_looked_up(decision, divert):
    assert drive(gate := NotingGate(decision, divert=divert)) is None
    assert (gate.state, gate.calls[-2:]) == (State.ANSWERING, ["divert", "record"])
    assert ("charge" in gate.calls) is (decision is ALLOWED)


def test_a_failed_look_up_is_logged_with_its_cause():
    assert drive(gate := NotingGate(resolve=UpstreamError("no such name"))) is None
    assert gate.states[-3:] == [State.RESOLVING, State.ANSWERING, State.CLOSED]
    assert (gate.logged, gate.ends) == ([Reason.ALLOW_RULE], ["no such name"])


def test_what_ends_unanswered_is_logged_as_not_approved():
    drive(gate := NotingGate(), until=WaitsFor.PERSON)
    gate.close()
    assert gate.logged == [Reason.NOT_APPROVED]


def test_bytes_are_charged_with_the_request_and_then_as_they_go():
    gate = NotingGate()
    gate.charge(5)
    permit = drive(gate)
    gate.charge(7)
    assert permit.is_valid and gate.charged == [15, 7]
    gate.results["spend"] = deny(Reason.OVER_BUDGET)
    gate.charge(1)
    assert not permit.is_valid and gate.logged[-1] is Reason.OVER_BUDGET


@pytest.mark.parametrize(
    ("results", "stands"),
    [
        ({}, True),
        ({"judge": REFUSAL}, False),
        ({"judge": MOCKED}, False),
        ({"judge": ASKING}, False),
        ({"recheck": REFUSAL}, False),
    ],
)
def test_a_new_policy_must_allow_it_as_far_as_the_old_one(results, stands):
    permit = drive(gate := NotingGate(**results))
    assert gate.follow_new_policy() is permit.is_valid is stands


@pytest.mark.parametrize("stop", [None, State.REFUSED, State.CUT, State.CLOSED])
def test_with_no_task_a_permit_still_needs_the_log_and_a_gate_that_has_not_stopped(stop):
    wait, callbacks, outcomes = drive(gate := NotingGate(), until=WaitsFor.LOG), [], []
    gate._context.broker.when_written = callbacks.append
    wait.call_at_end(lambda: outcomes.append(gate.advance()))
    assert (gate.state, outcomes) == (State.RECORDING, [])
    if stop:
        STOPS[stop](gate)
    callbacks.pop()()
    assert [isinstance(each, Permit) for each in outcomes] == [stop is None]
