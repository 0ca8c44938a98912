"""All that mocks, replay, recording and faults do to one exchange. The gate knows no more of them.

None of it can let anything out: it answers in a server's place, or delays or cuts a response.
"""

from typing import Protocol

from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.mocks.spec import Collection, Fault, FaultKind, Handler
from tightbox.netpolicy.mocks.store import json_reply
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.http_types import Headers, Reply, RequestHead, mock_reply
from tightbox.proxy.mocks.handler_client import RunFailed
from tightbox.proxy.mocks.record import ExchangeWriter, RecordingWriter
from tightbox.proxy.mocks.serve import MockServices
from tightbox.proxy.recorder import Recorder


class _Trial(Protocol):
    policy: Policy
    recorder: Recorder
    mocks: MockServices
    recording: RecordingWriter | None


class Simulation:
    # Most exchanges meet none of this, so they do not pay to set it up.
    _decision: Decision
    _is_mocked = False
    _failure: Fault | None = None
    _room: int | None = None
    """How much more of the body a cut lets through. None stands for half of what comes next."""
    _recorded: ExchangeWriter | None = None
    will_cut = False
    """Whether a fault keeps the response from ending well."""

    def __init__(self, trial: _Trial, head: RequestHead, request: Request) -> None:
        self._trial, self._head, self._request = trial, head, request

    # For the gate, in the order of its steps.

    def begin_recording(self) -> None:
        if self._trial.recording and not self._head.is_websocket:
            self._recorded = self._trial.recording.begin(self._request)

    def record_sent(self, chunk: bytes) -> None:
        if self._recorded:
            self._recorded.sent(chunk)

    def pick_faults(self, decision: Decision) -> float:
        """From those of the rules that matched. Returns the seconds to wait."""
        if not (faults := decision.faults):
            return 0
        self._decision, request = decision, self._request
        delay, self._failure = self._trial.mocks.faults.pick(
            faults, request.method, request.host, request.target
        )
        if delay:
            detail = f"the request was delayed by {delay:g} s"
            self._note("fault", detail, fault=FaultKind.DELAY, seconds=delay)
        return delay

    def divert(self, decision: Decision, request: Request) -> bool:
        """Whether a fault, a mock or a recording answers. `request` has any body that they need."""
        self._decision, self._request = decision, request
        if failure := self._failure:
            if failure.kind is not FaultKind.CUT:
                self._inject(failure)
                return True
            self.will_cut, self._room = True, failure.after
        self._is_mocked = decision.verdict is Verdict.MOCKED
        return self._is_mocked

    @property
    def has_failed(self) -> bool:
        """Whether it was diverted by a fault."""
        return self._failure is not None and not self.will_cut

    def stand_down(self) -> None:
        """The proxy answers for itself, with a refusal or a 502."""
        self._is_mocked = self.will_cut = False
        self._failure = None

    def reply(self) -> Reply | None:
        """The answer of a diverted request, unless it `is_computed`. A reset has none."""
        if self._failure and self.has_failed:
            answer = json_reply(self._failure.status, {"error": "the request failed"})
            return None if self.resets else mock_reply(answer)
        if mock := self._mock:
            return self._trial.mocks.answer(mock, self._request)
        if self._is_mocked and (recording := self._trial.policy.replay):
            return self._trial.mocks.replay(recording, self._request)
        return None

    def end(self, *, is_complete: bool, is_kept: bool) -> None:
        if self._recorded:
            self._recorded.end(is_complete=is_complete, is_kept=is_kept)
            self._recorded = None

    # For an adapter.

    @property
    def resets(self) -> bool:
        return self._failure is not None and self._failure.kind is FaultKind.RESET

    @property
    def is_large(self) -> bool:
        """Whether the reply may be as large as a whole collection."""
        return (mock := self._mock) is not None and isinstance(mock.answer, Collection)

    @property
    def is_computed(self) -> bool:
        """Whether a handler or a template makes the reply."""
        answer = mock.answer if (mock := self._mock) else None
        return answer is not None and answer.reads_body and not self.is_large

    async def compute(self) -> Reply | None:
        """None if the request was refused before this could begin."""
        if not (mock := self._mock):
            return None
        try:
            return await self._trial.mocks.compute(mock, self._request)
        except RunFailed as failure:
            what = "handler" if isinstance(mock.answer, Handler) else "template"
            self._note("mock-error", f"the {what} of {mock.label} {failure}")
            return mock_reply(json_reply(500, {"error": "internal error"}))

    def pass_head(self, version: str, status: int, headers: Headers, length: int | None) -> bool:
        """Whether a response's head may go to the client. If not, it is time to `cut`."""
        if self.will_cut and length is not None:
            if not length:
                return False  # The head would be the whole response.
            # A body of stated length always loses its end.
            self._room = length // 2 if self._room is None else min(self._room, length - 1)
        if self._recorded:
            self._recorded.answered(version, status, headers)
        return True

    def pass_data(self, data: bytes) -> bytes:
        """The part of it that may go to the client."""
        if self._recorded:
            self._recorded.received(data)
        if not self.will_cut:
            return data
        room = len(data) // 2 if self._room is None else self._room
        self._room = max(0, room - len(data))
        return data[:room]

    @property
    def is_cut_due(self) -> bool:
        return self.will_cut and self._room == 0

    def cut(self) -> str:
        """Log the fault. Returns the problem with which to close the exchange."""
        if self._failure:
            self._inject(self._failure)
        return "a fault cut the response"

    @property
    def _mock(self) -> Mock | None:
        if not (self._is_mocked and self._decision.reason is Reason.MOCK):
            return None
        assert isinstance(self._decision.rule, Mock)
        return self._decision.rule

    def _inject(self, fault: Fault) -> None:
        # A recording holds what servers said. A replay under the same rules adds faults again.
        self._recorded = None
        if fault.kind is FaultKind.STATUS:
            detail = f"the request was answered with {fault.status}"
            self._note("fault", detail, fault=fault.kind, status=fault.status)
        else:
            effect = "reset" if fault.kind is FaultKind.RESET else "cut off"
            self._note("fault", f"the response was {effect}", fault=fault.kind)

    def _note(self, type: str, detail: str, **fields: object) -> None:
        rule, request = self._decision.rule, self._request
        self._trial.recorder.note(
            type,
            Severity.NOTICE,
            rule=rule.label if rule else None,
            host=request.host,
            port=request.port,
            method=request.method,
            path=self._head.loggable_path,
            **fields,
            detail=detail,
        )
