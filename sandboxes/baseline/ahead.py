"""Scans a large fixture's cached copy in another process, while the caller scans the fixture.

A thread would gain nothing: the interpreter's lock would change hands for each file.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tightbox.system.versions import Version, scanned_version, watching_ahead

_MODULE = "tightbox.sandboxes.baseline.ahead"


@contextmanager
def scanning_ahead(copy: Path, folders: list[str]) -> Iterator[None]:
    """`folders` are those that it should have. If anything fails, the caller scans it as usual."""
    # The other process does without this.
    from tightbox.sandboxes.spawn import child_environment, command_for

    process = None

    def result() -> Version | None:
        output = process and process.communicate()[0]
        return pickle.loads(output) if output and process and not process.returncode else None

    with ExitStack() as held:
        if len(os.sched_getaffinity(0)) > 1:
            with suppress(OSError):
                if held.enter_context(watching_ahead(copy, folders, result)):
                    process = subprocess.Popen(
                        [*command_for(_MODULE), copy.absolute()],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.DEVNULL,
                        env=child_environment(),
                        cwd="/",
                    )
                    held.enter_context(process)
                    held.callback(process.kill)
        yield


if __name__ == "__main__":
    pickle.dump(scanned_version(Path(sys.argv[1])), sys.stdout.buffer)
