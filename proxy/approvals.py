"""Holds requests until a person answers. Whatever is not allowed in time is refused."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.messages import Answer, Asked, HeldRequest, Settled
from tightbox.proxy.recorder import Recorder

MAX_WAITING = 64
SHOWN_BODY = 2048

_MAX_SHOWN_TARGET = 2048
# A credential that the cut would split must still be recognised.
_READ_PAST_THE_CUT = 4096


@dataclass(frozen=True, slots=True)
class Subject:
    """What is held. With no `method` it is a connection under a tcp rule."""

    host: str
    port: int
    method: str | None = None
    target: str = ""
    loggable_path: str | None = None
    body: bytes = b""
    is_whole: bool = True
    """False if more of the body is still to come."""


@dataclass
class _Question:
    number: int
    subject: Subject
    place: tuple[str, int] | None
    """Set for an unlisted host, whose answer holds for the rest of the trial."""
    timer: asyncio.TimerHandle
    answer: asyncio.Future[tuple[bool, str]] = field(default_factory=asyncio.Future)
    """Whether it is allowed, and what to tell the sandbox."""


class Approvals:
    def __init__(self, recorder: Recorder, tell: Callable[[Asked | Settled], None]) -> None:
        self._recorder = recorder
        self._tell = tell
        self._open: dict[int, _Question] = {}
        self._for_hosts: dict[tuple[str, int], _Question] = {}

    async def settle(self, decision: Decision, subject: Subject, timeout: float) -> Decision:
        """The decision once a person has answered, or `timeout` seconds have passed."""
        place = (subject.host, subject.port) if decision.reason is Reason.APPROVED else None
        question = self._for_hosts.get(place) if place else None
        if question is None:
            if len(self._open) >= MAX_WAITING or self._recorder.is_crowded:
                return unapproved(decision, "too many requests have been held")
            question = self._ask(decision, subject, place, timeout)
        try:
            is_allowed, detail = await asyncio.shield(question.answer)
        except asyncio.CancelledError:
            # A client that gives up on an unlisted host usually tries again.
            if not place:
                self._close(question, "withdrawn", "the client left before anyone answered")
            raise
        return replace(decision, asks=False) if is_allowed else unapproved(decision, detail)

    def answer(self, answer: Answer) -> bool:
        """Returns whether the question was still open."""
        if question := self._open.get(answer["number"]):
            by, note = answer["by"], answer["note"]
            state = "allowed" if answer["allow"] else "refused"
            detail = f"{state} by {by}" + (f": {note}" if note else "")
            self._close(question, state, detail, by=by, via=answer["via"])
        return question is not None

    def refuse_all(self, cause: str) -> None:
        for question in list(self._open.values()):
            self._close(question, "withdrawn", cause)
        self._for_hosts.clear()

    def _ask(
        self, decision: Decision, subject: Subject, place: tuple[str, int] | None, timeout: float
    ) -> _Question:
        body, rule = subject.body, decision.rule.label if decision.rule else None
        number = self._recorder.event(
            "approval",
            Severity.NOTICE,
            state="asked",
            rule=rule,
            **_described(subject),
            body_bytes=len(body),
            body_sha256=hashlib.sha256(body).hexdigest() if body else None,
            detail="it is held until a person decides",
        )
        timer = asyncio.get_running_loop().call_later(timeout, self._expire, number, timeout)
        question = self._open[number] = _Question(number, subject, place, timer)
        if place:
            self._for_hosts[place] = question
        redact = self._recorder.scanner.redact
        text = redact(body[: SHOWN_BODY + _READ_PAST_THE_CUT].decode(errors="replace"))
        target = redact(subject.target)
        shown: HeldRequest = {
            "rule": rule,
            "host": redact(subject.host),
            "port": subject.port,
            "method": subject.method and redact(subject.method)[:32],
            "target": target[:_MAX_SHOWN_TARGET],
            "body": text[:SHOWN_BODY],
            "is_whole": subject.is_whole
            and max(len(body), len(text)) <= SHOWN_BODY
            and len(target) <= _MAX_SHOWN_TARGET,
            "covers_host": place is not None,
        }
        self._tell({"type": "asked", "number": number, "seconds": timeout, "question": shown})
        return question

    def _expire(self, number: int, timeout: float) -> None:
        self._close(self._open[number], "expired", f"nobody answered in {timeout:g} s")

    def _close(self, question: _Question, state: str, detail: str, **who: str) -> None:
        if self._open.pop(question.number, None) is None:
            return
        question.timer.cancel()
        if question.place and not who:
            self._for_hosts.pop(question.place, None)
        self._tell({"type": "settled", "number": question.number})
        self._recorder.event(
            "approval",
            Severity.NOTICE,
            state=state,
            question=question.number,
            **_described(question.subject),
            **who,
            detail=detail,
        )
        # The sandbox is told why it was refused. A person's name and note are for the log alone.
        told = f"{state} by a person" if who else detail
        question.answer.set_result((state == "allowed", told))


def unapproved(decision: Decision, detail: str) -> Decision:
    return Decision(Verdict.DENIED, Reason.NOT_APPROVED, decision.rule, detail=detail)


def _described(subject: Subject) -> dict[str, Any]:
    place = {"host": subject.host, "port": subject.port}
    request = {"method": subject.method, "path": subject.loggable_path}
    return place | request if subject.method else place
