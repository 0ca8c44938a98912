"""Decides which refused look-ups are alarms, so that one attempt raises one alarm.

A client asks for a name's A and AAAA records, and then connects. The refused request says more than
the look-ups do, so they wait for it, and are *folded* into its alarm. Nothing leaves meanwhile,
because no query is ever forwarded. If no request comes, the first look-up is the alarm.
"""

from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from tightbox.netpolicy.decision import Decision
from tightbox.netpolicy.severity import Severity

WAIT_SECONDS = 2.0
_MAX_ATTEMPTS = 256
_BEFORE_CONNECTING = ("A", "AAAA", "HTTPS", "SVCB", "SRV")


@dataclass(frozen=True, slots=True)
class LookUp:
    name: str
    record: str
    decision: Decision
    is_folded: bool


@dataclass(eq=False, slots=True)
class _Attempt:
    name: str
    decision: Decision
    began: float
    records: list[str] = field(default_factory=list)
    """A client asks for each type once, so a repeated one begins another attempt."""
    is_waiting: bool = True

    def end(self, *, is_folded: bool) -> Iterator[LookUp]:
        if self.is_waiting:
            self.is_waiting = False
            for number, record in enumerate(self.records):
                yield LookUp(self.name, record, self.decision, is_folded or number > 0)


class RefusedLookUps:
    """Each method returns the look-ups that are now to be logged. It does no I/O."""

    def __init__(self) -> None:
        self._attempts: deque[_Attempt] = deque()

    def __bool__(self) -> bool:
        return bool(self._attempts)

    @property
    def coming_alarms(self) -> list[Severity]:
        """One for each waiting attempt, unless it may lead to a request that a profile expects."""
        waiting = (each.decision for each in self._attempts if each.is_waiting)
        return [each.severity for each in waiting if not each.is_noise]

    def add(
        self, now: float, name: str, record: str, decision: Decision, *, resolves: bool
    ) -> list[LookUp]:
        """`resolves` if the name gets an address, without which no request can follow."""
        if record not in _BEFORE_CONNECTING:
            return [LookUp(name, record, decision, is_folded=False)]
        for each in self._attempts:
            if each.name == name and record not in each.records and each.decision == decision:
                each.records.append(record)
                return [] if each.is_waiting else [LookUp(name, record, decision, is_folded=True)]
        self._attempts.append(attempt := _Attempt(name, decision, now, [record]))
        oldest = [self._attempts.popleft()] if len(self._attempts) > _MAX_ATTEMPTS else []
        return _ended(oldest if resolves else [*oldest, attempt], is_folded=False)

    def fold(self, name: str | None, alarm: Severity) -> list[LookUp]:
        """Traffic to `name` has raised an alarm, which can stand for none that is graver."""
        covered = (alarm, Severity.HIGH)
        led_to_it = [
            each
            for each in self._attempts
            if each.name == name and each.decision.severity in covered
        ]
        for each in led_to_it:
            self._attempts.remove(each)
        return _ended(led_to_it, is_folded=True)

    def release(self) -> list[LookUp]:
        """Stop waiting. An attempt's later look-ups are still folded into its first."""
        return _ended(list(self._attempts), is_folded=False)

    def expire(self, before: float, connecting: Container[str]) -> list[LookUp]:
        """Forget the attempts begun before then, unless the name's request is on its way."""
        over = [e for e in self._attempts if e.began <= before and e.name not in connecting]
        for each in over:
            self._attempts.remove(each)
        return _ended(over, is_folded=False)


def _ended(attempts: list[_Attempt], *, is_folded: bool) -> list[LookUp]:
    return [look_up for each in attempts for look_up in each.end(is_folded=is_folded)]
