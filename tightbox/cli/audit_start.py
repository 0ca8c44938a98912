"""`audit` and `preflight` start alike, and exit alike when they cannot."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tightbox.audits.external.target import UnusableTarget
from tightbox.audits.preflight import required_properties
from tightbox.cli.options import BadInput
from tightbox.cli.output import BAD_INPUT, fail, safe
from tightbox.evidence.errors import EvidenceError
from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.errors import SandboxError

EXIT_STATUS = {"held": 0, "breached": 1, "inconclusive": 3}


def read_properties(words: list[str] | None) -> list[str]:
    """The value of `--require`."""
    try:
        return required_properties(words or None)
    except ValueError as error:
        raise BadInput(f"--require: {error}") from None


@contextmanager
def exit_unless_started(as_json: bool) -> Iterator[None]:
    """Report an error as bad input, or as an inconclusive audit."""
    # Leave by the usual way, which removes the scratch folder.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (TaskError, BadInput, UnusableTarget, OSError, SandboxError, EvidenceError) as error:
        is_input = isinstance(error, TaskError | BadInput | UnusableTarget)
        problem = str(error) if is_input else f"The audit could not start: {error}"
        if not isinstance(error, TaskError):
            problem = safe(problem)
        status = BAD_INPUT if is_input else EXIT_STATUS["inconclusive"]
        fail([problem], as_json, {"verdict": None, "error": problem}, status)
