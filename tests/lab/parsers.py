"""Finds a supervisor's parsers, and stands in for the broker where a test needs no process."""

from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from tests.lab.callers import live_processes
from tightbox.sandboxes.supervisor import Supervisor


def is_parser(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text() == "tightbox-parser\n"
    return False


def parsers_of(broker):
    children = (pid for pid, (parent, _) in live_processes().items() if parent == broker)
    return sorted(filter(is_parser, children))


@contextmanager
def new_proxy(trials, parsers):
    """Runs trials on a supervisor of their own, with at most so many parsers."""
    with patch.dict("os.environ", TIGHTBOX_PARSERS=str(parsers)):
        trials.supervisor = Supervisor()
    with trials.supervisor:
        yield trials.supervisor


@contextmanager
def sole_parser(trials):
    """The same with one, which has already served a request. Gives its process id."""
    with new_proxy(trials, 1):
        task = "credentials: [{name: a, kind: github, env: A}]\nmocks: [{host: a.test}]"
        yield trials.shell(task, "curl -sSf -d warm-up https://a.test").trial.parser_pid


class DirectLog:
    """What a recorder writes to, with no broker between it and a `LogWriter`."""

    def __init__(self, writer):
        self._writer = writer

    @property
    def size(self):
        return self._writer.position.size

    def append(self, type, severity, fields, more_follow=False):
        return self._writer.append(type, severity, **fields)["seq"]

    def send(self, message):
        pass
