"""One sink's sending thread: critical messages first, retries with back-off, and the heartbeat."""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable

from tightbox.evidence.alarms.message import Message, heartbeat
from tightbox.evidence.alarms.pending import Spool
from tightbox.evidence.alarms.sinks import (
    MessageRefused,
    OpenSink,
    RetryLater,
    SendFailed,
    cause_of,
)

FIRST_RETRY, _MAX_RETRY = 0.25, 30.0

_MAX_REFUSALS_IN_A_ROUND = 10


class Sender:
    """Its thread starts at once."""

    def __init__(self, sink: OpenSink, spool: Spool, running: Callable[[], int]) -> None:
        self.sink = sink
        self.problem: str | None = None
        """Why the last attempt that failed did."""
        self.is_down = False
        self.delivered = 0
        self._spool = spool
        self._running = running
        self._refused: dict[str, Message] = {}
        """By id, in the order of their next tries. They hold up no other message."""
        self._unexplained: dict[str, Message] = {}
        """Those that have failed for no known cause since one last went."""
        self._not_before = 0.0
        """Until then the sink has asked for nothing, however urgent."""
        self._deadline = math.inf
        self._wakeup = threading.Event()
        self._is_urgent = self._is_finishing = self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="tightbox-alarm-sender", daemon=True)
        self._thread.start()

    def wake(self, *, is_urgent: bool) -> None:
        """An urgent message is tried at once, even during a back-off."""
        if is_urgent:
            self._is_urgent = True
        self._wakeup.set()

    def finish(self) -> None:
        """Try what is left once more, and end."""
        self._is_finishing = True
        self._wakeup.set()

    def stop(self, deadline: float) -> None:
        self._deadline = deadline
        self._wakeup.set()
        try:
            self._thread.join(max(0, deadline - time.monotonic()))
        finally:
            self._is_stopped = True

    def _run(self) -> None:
        interval = self.sink.config.heartbeat
        retry_at, delay = 0.0, FIRST_RETRY
        beat_at = 0.0 if interval else math.inf
        while self._wait_as_asked():
            self._wakeup.clear()
            is_last = self._is_finishing
            is_due = is_last or time.monotonic() >= retry_at
            if is_due or self._is_urgent or not self.is_down:
                self._is_urgent = False
                retries = math.inf if is_last else _MAX_REFUSALS_IN_A_ROUND * is_due
                if self._send_waiting(retries):
                    retry_at, delay = 0.0, FIRST_RETRY
                elif is_due:
                    # The jitter keeps many programs from returning to a sink in step.
                    retry_at = time.monotonic() + delay * random.uniform(0.5, 1)
                    delay = min(delay * 2, _MAX_RETRY)
            if time.monotonic() < self._not_before:
                continue
            if is_last:
                return
            if interval and time.monotonic() >= beat_at:
                beat_at = time.monotonic() + interval
                self._beat(interval)
            until = min(beat_at, retry_at or math.inf)
            self._wakeup.wait(None if until == math.inf else max(0, until - time.monotonic()))

    def _wait_as_asked(self) -> bool:
        """Returns False if the program cannot stay that long."""
        while (left := self._not_before - time.monotonic()) > 0:
            self._wakeup.clear()
            if self._not_before >= self._deadline:
                return False
            self._wakeup.wait(left)
        return True

    def _send_waiting(self, retries: float) -> bool:
        """Whether everything went. Refused messages are tried until `retries` have failed again."""
        again = deque(self._refused.values() if retries else ())
        while not self._is_stopped:
            if message := self._spool.next_message(self._refused):
                self._send(message)
            elif again and retries:
                retries -= not self._send(again.popleft())
            else:
                break
            if self.is_down and not self._try_another():
                return False
            self._unexplained.clear()
        return not self._refused

    def _try_another(self) -> bool:
        """If another message goes, the sink is up, and it refused the unexplained ones.

        A round tries one other message, and the last round tries all.
        """
        while self._unexplained and not self._is_stopped:
            message = self._spool.next_message(self._refused.keys() | self._unexplained.keys())
            if message is None:
                self._unexplained.clear()
            elif self._send(message):
                self._refused |= self._unexplained
                return True
            elif not self._is_finishing:
                break
        return False

    def _send(self, message: Message) -> bool:
        was_refused = self._refused.pop(message["id"], None) is not None
        try:
            self.sink.send(message)
        except Exception as error:
            self._note(error)
            is_unclear = isinstance(error, SendFailed)
            self.is_down = not (isinstance(error, MessageRefused) or (is_unclear and was_refused))
            if not self.is_down:
                self._refused[message["id"]] = message
            elif is_unclear:
                self._unexplained[message["id"]] = message
            return False
        self.is_down = False
        self.delivered += message["count"]
        self._spool.mark_sent(message)
        return True

    def _beat(self, interval: float) -> None:
        # It is never retried or saved: a late one would hide the silence that it is there to show.
        try:
            self.sink.send(heartbeat(interval, self._running(), self._spool.alarms_left()))
        except Exception as error:
            self._note(error)

    def _note(self, error: Exception) -> None:
        self.problem = cause_of(error)
        if isinstance(error, RetryLater):
            self._not_before = time.monotonic() + error.seconds
