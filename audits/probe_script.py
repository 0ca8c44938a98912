"""Turns a list of probes into the program that runs in a sandbox, and reads what it prints."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tightbox.audits import probe
from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.etc import SYSTEM_PATH
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.system import syscalls

Step = tuple[Any, ...]
"""A function of `probe`, then its arguments."""

# The system's own Python, whatever the task has done to PATH or put in /usr/local.
INTERPRETER = ("/usr/bin/env", f"PATH=/usr/bin:{SYSTEM_PATH}", "python3", "-I", "-S", "-")

_INTERPRETERS_FILES = re.compile(
    r"/(usr|etc|etc/ld\.so\.\w+|etc/alternatives(/python3)?|usr/(bin/)?pyvenv\.cfg)"
    r"|(/usr)?/(bin(/env|/python3[\d.]*(\._pth)?)?|lib(64)?(/[\w-]+-linux-\w+)?(/(ld-|libc\.).*)?)"
    r"|/usr/lib(64)?/python3[\d.]*(\.zip|/(?!(dist|site)-packages).*)?"
)


def interpreter_for(task: Task) -> tuple[str, ...]:
    """A container's is the one that tightbox mounts."""
    if not task.sandbox.capabilities.mounts_python:
        return INTERPRETER
    return (*runtime_bundle.PYTHON, "-I", "-S", "-")


def require_own_interpreter(task: Task) -> None:
    """Raise if a mount of the task's could put its own code in the probe's place."""
    for mount in () if task.sandbox.capabilities.mounts_python else task.sandbox.mounts:
        if _INTERPRETERS_FILES.fullmatch(mount.target):
            raise Inconclusive(
                f"{task.path}:{mount.line}: the mount at {mount.target} could replace the python3 "
                "that runs the probe. Mount it elsewhere."
            )


def system_call(name: str, *arguments: int | str) -> Step:
    return probe.call, syscalls.syscall_number(name), *arguments


def script_for(steps: Sequence[Step]) -> bytes:
    """The program prints what each step returned, for `results_in`."""
    calls = json.dumps([[function.__name__, *arguments] for function, *arguments in steps])
    # By way of JSON, so that each argument is a plain literal.
    return f"{probe_source()}\nmain({json.loads(calls)!a})\n".encode()


def results_in(output: bytes) -> list[Any] | None:
    try:
        results = json.loads(output, strict=False)
    except ValueError:
        return None
    return results if isinstance(results, list) else None


def probe_source() -> str:
    return Path(probe.__file__).read_text()
