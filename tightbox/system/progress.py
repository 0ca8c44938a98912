"""Says what a long build is doing. A short one says nothing.

Lines go to this module's logger, at level INFO, unless the command line has taken them.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_QUIET_SECONDS = 3.0
_LONGEST_PAUSE = 30.0


def _log(line: str) -> None:
    import logging

    logging.getLogger(__name__).info("%s", line)


_show: Callable[[str], None] = _log


def report_to(show: Callable[[str], None]) -> None:
    """For the whole process. `show` is called from any thread."""
    global _show
    _show = show


class Progress:
    """The work may count itself here, in any unit."""

    done = total = 0


@contextmanager
def showing(work: str) -> Iterator[Progress]:
    """Whole lines, ever further apart, which suit a log and mix with other output on a terminal."""
    progress, ended, start = Progress(), threading.Event(), time.monotonic()
    has_spoken = False

    def say(state: str) -> None:
        # A closed standard error must not end the build.
        with suppress(OSError, ValueError):
            _show(f"{work}: {state} {time.monotonic() - start:.0f} s")

    def report() -> None:
        nonlocal has_spoken
        pause = _QUIET_SECONDS
        while not ended.wait(pause):
            share = progress.total and min(100 * progress.done // progress.total, 99)
            say(f"{share}% after" if progress.total else "at work for")
            has_spoken, pause = True, min(2 * pause, _LONGEST_PAUSE)

    thread = threading.Thread(target=report, daemon=True)
    # No thread starts once the interpreter is shutting down.
    with suppress(RuntimeError):
        thread.start()
    try:
        yield progress
    finally:
        ended.set()
        if thread.ident:
            thread.join()
    if has_spoken:
        say("done in")
