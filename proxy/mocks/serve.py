"""Answers requests from one trial's mocks and recording. No state here is shared between trials."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.mocks.spec import (
    Collection,
    EventStream,
    Handler,
    ReplySequence,
    Template,
)
from tightbox.netpolicy.mocks.store import Store
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.mocks.faults import FaultPicker
from tightbox.proxy.mocks.handler_client import HandlerClient
from tightbox.proxy.reply import Reply, mocked
from tightbox.proxy.request_head import Headers
from tightbox.proxy.secret_injection import rewrite_headers

_CHALLENGE = (("Content-Type", "application/json"), ("WWW-Authenticate", "Bearer"))


class MockServices:
    """What a trial's mocks, recording and faults remember."""

    def __init__(self, seed: int | None) -> None:
        self.faults = FaultPicker(seed)
        self.stores: dict[str, Store] = {}
        self._handlers = HandlerClient(self.faults.seed)
        self._calls: Counter[str] = Counter()
        self._replayed: set[int] = set()

    def answer(self, mock: Mock, request: Request) -> Reply:
        match answer := mock.answer:
            case ReplySequence():
                self._calls[mock.label] += 1
                return mocked(answer.replies[min(self._calls[mock.label], len(answer.replies)) - 1])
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
        if isinstance(mock.answer, Handler):
            return mocked(await self._handlers.handle(mock.answer, request))
        assert isinstance(mock.answer, Template)
        return mocked(await self._handlers.render(mock, mock.answer, request))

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
        return {"collections": kept, "handlers": self._handlers.state}

    def stop(self) -> None:
        self._handlers.stop()

    def _store(self, collection: Collection) -> Store:
        if collection.name not in self.stores:
            self.stores[collection.name] = Store(collection)
        return self.stores[collection.name]


class MockCredentials:
    """The planted credentials in one request's headers that the mocks at its host require.

    Sending one to such a mock is no leak.
    """

    def __init__(self, required: Iterable[Credential], headers: Headers) -> None:
        self._shown = {
            each.name: each.value.encode()
            for each in required
            if rewrite_headers(headers, {each.value.encode(): b" "}) != headers
        }

    def legitimate(self, decision: Decision) -> list[str]:
        """If the request leaves, only what its own mock requires. A wrong path is no leak."""
        if decision.verdict is not Verdict.ALLOWED:
            return list(self._shown)
        own = decision.rule.require_credential if isinstance(decision.rule, Mock) else None
        return [name for name in self._shown if name == own]

    def without_use(self, headers: Headers, decision: Decision) -> Headers:
        return rewrite_headers(headers, {self._shown[n]: b" " for n in self.legitimate(decision)})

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
