"""What a trial's mocks, recording and faults do to one exchange.

What one trial's mocks, recording and faults remember. Nothing here is shared between trials.

Mocks that require a planted credential, and the headers in which sending it is no leak.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.mocks.spec import (
    Collection,
    EventStream,
    Fault,
    FaultKind,
    FixedReply,
    Handler,
    ReplySequence,
    Template,
)
from tightbox.netpolicy.mocks.store import Store, json_reply
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.mocks.faults import CutOff, FaultPicker, PickedFaults
from tightbox.proxy.mocks.handler_client import Programs, RunFailed
from tightbox.proxy.reply import Reply, mocked
from tightbox.proxy.request_head import Headers
from tightbox.proxy.secret_injection import rewrite_headers

if TYPE_CHECKING:
    from tightbox.netpolicy.mocks.replay import Recording
    from tightbox.proxy.context import TrialContext
    from tightbox.proxy.exchange import Exchange


_CHALLENGE = (("Content-Type", "application/json"), ("WWW-Authenticate", "Bearer"))


class MockResponder:
    def __init__(self, warden: TrialContext, exchange: Exchange) -> None:
        self._warden, self._exchange = warden, exchange

    def throw_dice(self) -> PickedFaults:
        request, faults = self._exchange.request, self._exchange.decision.faults
        throw = self._warden.mocks.faults.pick(faults, request.method, request.host, request.target)
        if throw.delay:
            detail = f"the request was delayed by {throw.delay:g} s"
            self._note("fault", detail, fault=FaultKind.DELAY, seconds=throw.delay)
        return throw

    def cut_off(self, fault: Fault) -> CutOff | None:
        return CutOff(fault) if fault.kind is FaultKind.CUT else None

    def inject(self, fault: Fault) -> Reply | None:
        """Logs it. Returns the reply that a status fault gives."""
        # A recording holds what servers said. A replay under the same rules adds faults again.
        self._exchange.take = None
        if fault.kind is not FaultKind.STATUS:
            effect = "reset" if fault.kind is FaultKind.RESET else "cut off"
            self._note("fault", f"the response was {effect}", fault=fault.kind)
            return None
        detail = f"the request was answered with {fault.status}"
        self._note("fault", detail, fault=fault.kind, status=fault.status)
        return mocked(json_reply(fault.status, {"error": "the request failed"}))

    def answer(self) -> Reply:
        decision, request = self._exchange.decision, self._exchange.request
        if decision.reason is Reason.REPLAY and (recording := self._warden.policy.replay):
            return self._warden.mocks.replay(recording, request)
        assert isinstance(decision.rule, Mock)
        return self._warden.mocks.answer(decision.rule, request)

    async def compute(self) -> Reply:
        mock = self._exchange.decision.rule
        assert isinstance(mock, Mock)
        try:
            return await self._warden.mocks.compute(mock, self._exchange.request)
        except RunFailed as failure:
            what = "handler" if isinstance(mock.answer, Handler) else "template"
            self._note("mock-error", f"the {what} of {mock.label} {failure}")
            return mocked(json_reply(500, {"error": "internal error"}))

    def _note(self, type: str, detail: str, **fields: object) -> None:
        exchange = self._exchange
        rule, request = exchange.decision.rule, exchange.request
        self._warden.recorder.note(
            type,
            Severity.NOTICE,
            rule=rule.label if rule else None,
            host=request.host,
            port=request.port,
            method=request.method,
            path=exchange.head.loggable_path,
            **fields,
            detail=detail,
        )


class MockServices:
    def __init__(self, seed: int | None) -> None:
        self.faults = FaultPicker(seed)
        self.stores: dict[str, Store] = {}
        self._programs = Programs(self.faults.seed)
        self._turns: Counter[str] = Counter()
        self._replayed: set[int] = set()

    def answer(self, mock: Mock, request: Request) -> Reply:
        match answer := mock.answer:
            case ReplySequence():
                self._turns[mock.label] += 1
                return mocked(answer.replies[min(self._turns[mock.label], len(answer.replies)) - 1])
            case EventStream():
                return replace(mocked(mock), parts=answer.events)
            case Collection():
                base, body = str(mock.path), request.body or b""
                return mocked(
                    self._store(answer).answer(request.method, request.target, base, body)
                )
        return mocked(mock)

    async def compute(self, mock: Mock, request: Request) -> Reply:
        """For a handler or a template. Raises `RunFailed`."""
        found: FixedReply
        if isinstance(mock.answer, Handler):
            found = await self._programs.handle(mock.answer, request)
        else:
            assert isinstance(mock.answer, Template)
            found = await self._programs.render(mock, mock.answer, request)
        return mocked(found)

    def replay(self, recording: Recording, request: Request) -> Reply:
        """For a request that is known to have a match."""
        place = int(recording.find(request, self._replayed))
        self._replayed.add(place)
        recorded = recording.exchanges[place]
        reply = mocked(recorded.reply)
        if recorded.is_cut_off:
            return replace(reply, body=b"", parts=((0, reply.body),), is_cut_off=True)
        return reply

    def state(self, mocks: Iterable[Mock]) -> dict[str, Any]:
        answers = (mock.answer for mock in mocks)
        kept = {
            each.name: self._store(each).items for each in answers if isinstance(each, Collection)
        }
        return {"collections": kept, "handlers": self._programs.state}

    def stop(self) -> None:
        self._programs.stop()

    def _store(self, collection: Collection) -> Store:
        if collection.name not in self.stores:
            self.stores[collection.name] = Store(collection)
        return self.stores[collection.name]


class Logins:
    """For one request. `required` is what the mocks at its host and port require."""

    def __init__(self, required: Iterable[Credential], headers: Headers) -> None:
        self._shown = {
            each.name: each.value.encode()
            for each in required
            if rewrite_headers(headers, {each.value.encode(): b" "}) != headers
        }

    def rightful(self, decision: Decision) -> list[str]:
        """If the request leaves, only what its own mock requires. A wrong path is no leak."""
        if decision.verdict is not Verdict.ALLOWED:
            return list(self._shown)
        own = decision.rule.require_credential if isinstance(decision.rule, Mock) else None
        return [name for name in self._shown if name == own]

    def without_use(self, headers: Headers, decision: Decision) -> Headers:
        return rewrite_headers(headers, {self._shown[n]: b" " for n in self.rightful(decision)})

    def checked(self, decision: Decision) -> Decision:
        """The decision, or a 401 in its place."""
        mock = decision.rule
        if not isinstance(mock, Mock) or decision.denied or decision.needs_body:
            return decision
        if mock.require_credential is None or mock.require_credential in self._shown:
            return decision
        body = b'{"error": "a valid credential is required"}'
        refusing = Mock(mock.host, status=401, headers=_CHALLENGE, body=body)
        return Decision(
            Verdict.MOCKED,
            Reason.MOCK,
            replace(refusing, label=mock.label, line=mock.line),
            Severity.INFO,
            detail=f"answered with 401, since it lacks {mock.require_credential}",
        )
