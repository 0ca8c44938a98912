"""Answers requests from one trial's mocks and recording, and picks the faults that they meet.

No state here is shared between trials.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.mocks import spec
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.mocks.secret_fields import comparable_target
from tightbox.netpolicy.mocks.store import Store
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker_client import BrokerClient
from tightbox.proxy.http_types import Headers, Reply, mock_reply
from tightbox.proxy.mocks.handler_client import HandlerClient
from tightbox.proxy.secret_injection import rewrite_headers

_MAX_COUNTED = 100_000
_CHALLENGE = (("Content-Type", "application/json"), ("WWW-Authenticate", "Bearer"))


class PickedFaults(NamedTuple):
    delay: float
    failure: spec.Fault | None


class FaultPicker:
    """Picks by the seed, the request's method and URL, and how many such requests came before.

    So the order in which different URLs are asked for changes nothing.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = seed or 0
        self._seen: Counter[bytes] = Counter()

    def pick(
        self, faults: Sequence[spec.Fault], method: str, host: str, target: str
    ) -> PickedFaults:
        """Delays add up. Of the other faults that come up, the first counts."""
        request = _digest(self.seed, method, host, comparable_target(target))
        # Past the bound, new URLs share one count.
        counter = request if request in self._seen or len(self._seen) < _MAX_COUNTED else b""
        self._seen[counter] += 1
        delay, failure = 0.0, None
        for position, fault in enumerate(faults):
            digest = _digest(request, self._seen[counter], position)
            chance, share = (int.from_bytes(each) / 2**48 for each in (digest[:6], digest[6:12]))
            if chance >= fault.rate:
                continue
            if fault.kind is spec.FaultKind.DELAY:
                shortest, longest = fault.seconds
                delay += shortest + share * (longest - shortest)
            else:
                failure = failure or fault
        return PickedFaults(round(delay, 3), failure)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:12]


class MockServices:
    """What a trial's mocks, recording and faults remember."""

    def __init__(self, seed: int | None, broker: BrokerClient) -> None:
        self.faults = FaultPicker(seed)
        self.stores: dict[str, Store] = {}
        self._handlers = HandlerClient(self.faults.seed, broker)
        self._calls: Counter[str] = Counter()
        self._replayed: set[int] = set()

    def answer(self, mock: Mock, request: Request) -> Reply:
        match answer := mock.answer:
            case spec.ReplySequence():
                self._calls[mock.label] += 1
                number = min(self._calls[mock.label], len(answer.replies))
                return mock_reply(answer.replies[number - 1])
            case spec.EventStream():
                return replace(mock_reply(mock), parts=answer.events)
            case spec.Collection():
                store, base, body = self._store(answer), str(mock.path), request.body or b""
                return mock_reply(store.answer(request.method, request.target, base, body))
        return mock_reply(mock)

    async def compute(self, mock: Mock, request: Request) -> Reply:
        """For a handler or a template. Raises `RunFailed`."""
        if isinstance(mock.answer, spec.Handler):
            return mock_reply(await self._handlers.handle(mock, mock.answer, request))
        assert isinstance(mock.answer, spec.Template)
        return mock_reply(await self._handlers.render(mock, request))

    def replay(self, recording: Recording, request: Request) -> Reply:
        """For a request that is known to have a match."""
        place = int(recording.find(request, self._replayed))
        self._replayed.add(place)
        recorded = recording.exchange(place)
        reply = mock_reply(recorded.reply_to(request))
        if recorded.is_cut_off:
            return replace(reply, body=b"", parts=((0, reply.body),), is_cut_off=True)
        return reply

    def state(self, mocks: Iterable[Mock]) -> dict[str, Any]:
        answers = (mock.answer for mock in mocks)
        kept = {
            each.name: self._store(each).items
            for each in answers
            if isinstance(each, spec.Collection)
        }
        return {"collections": kept, "handlers": self._handlers.state}

    def stop(self) -> None:
        self._handlers.stop()

    def _store(self, collection: spec.Collection) -> Store:
        if collection.name not in self.stores:
            self.stores[collection.name] = Store(collection)
        return self.stores[collection.name]


class MockCredentials:
    """The planted credentials that one request shows, of those that the mocks at its host require.

    Sending one to such a mock is no leak.
    """

    def __init__(self, required: Iterable[Credential], headers: Headers) -> None:
        self._required = {each.name: each.value.encode() for each in required}
        self._shown = {
            name: value
            for name, value in self._required.items()
            if rewrite_headers(headers, {value: b" "}) != headers
        }

    def show(self, names: Iterable[str]) -> None:
        """These authenticate in a field of the query or the body."""
        self._shown |= {name: self._required[name] for name in names if name in self._required}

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
