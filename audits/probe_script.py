"""Turns a list of probes into the program that runs in a sandbox, and reads what it prints."""

import json
import os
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

OWN_PYTHON = f"/.probe-{os.urandom(8).hex()}"
"""Where a native sandbox is shown tightbox's Python. No image can have put a link there."""
# A locale's converter and OpenSSL's settings can each name a library, which would be the image's.
PLAIN_SETTINGS = {"LC_ALL": "C", "OPENSSL_CONF": os.devnull}

# So can the image's nsswitch.conf.
_WITH_PLAIN_LOOK_UPS = """\
import ctypes, sys
if configure := getattr(ctypes.CDLL(None), "__nss_configure_lookup", None):
    configure(b"hosts", b"files dns")
exec(sys.stdin.buffer.read())
"""

_HOSTS_PYTHON = Path("/usr/bin/python3")
_INTERPRETERS_FILES = re.compile(
    r"/(usr|etc|etc/ld\.so\.\w+|etc/alternatives(/python3)?|usr/(bin/)?pyvenv\.cfg)"
    r"|(/usr)?/(bin(/env|/python3[\d.]*(\._pth)?)?|lib(64)?(/[\w-]+-linux-\w+)?(/(ld-|libc\.).*)?)"
    r"|/usr/lib(64)?/python3[\d.]*(\.zip|/(?!(dist|site)-packages).*)?"
)


def uses_own_python(task: Task) -> bool:
    """Whether probes run on a copy of tightbox's Python, and not on that of the host's system."""
    is_usable = _HOSTS_PYTHON.exists() and not re.search(r"3\.[0-7]$", _HOSTS_PYTHON.resolve().name)
    return not (task.sandbox.borrows_system and is_usable)


def interpreter_for(task: Task) -> tuple[str, ...]:
    if not uses_own_python(task):
        return INTERPRETER
    top = runtime_bundle.INSIDE if task.sandbox.capabilities.mounts_python else OWN_PYTHON
    return own_python(_WITH_PLAIN_LOOK_UPS, top)


def own_python(program: str, top: str = OWN_PYTHON) -> tuple[str, ...]:
    python = (each.replace(runtime_bundle.INSIDE, top) for each in runtime_bundle.PYTHON)
    return (*python, "-I", "-S", "-c", program)


def require_own_interpreter(task: Task) -> None:
    """Raise if a mount of the task's could put its own code in the probe's place."""
    for mount in () if uses_own_python(task) else task.sandbox.mounts:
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
