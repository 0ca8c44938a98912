"""A program of its own for a measurement, so with a supervisor and proxy that nothing has used."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tests.lab.callers import PROJECT


def in_new_program[T](work: Callable[..., T], *arguments: object, parsers: int = 0) -> T:
    """`parsers`, if given, is the most that its proxy may start."""
    env = os.environ | ({"TIGHTBOX_PARSERS": str(parsers)} if parsers else {})
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, "-m", __name__, result.name]
        subprocess.run(
            command, input=pickle.dumps((work, arguments)), env=env, cwd=PROJECT, check=True
        )
        return pickle.load(result)


def mebibytes_in_use() -> float:
    """The PSS of this program and of every later process in the lab, so of orphans too."""
    own, total = _start_of(Path("/proc/self")), 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError, FileNotFoundError):
            if _start_of(process) >= own:
                lines = (process / "smaps_rollup").read_text().splitlines()
                total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total / 1024


def _start_of(process: Path) -> int:
    return int((process / "stat").read_text().rpartition(")")[2].split()[19])


if __name__ == "__main__":
    called, given = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(called(*given)))
