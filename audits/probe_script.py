"""The program that carries probes into a sandbox.

Cutting Python source down to what some of its names need, so that less is compiled.
"""

import ast
import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tightbox.audits import probe
from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.etc import SYSTEM_PATH
from tightbox.system import syscalls

Step = tuple[Any, ...]
"""A function of a probe's module, then its arguments."""

# The system's own Python, whatever the task has done to PATH or put in /usr/local.
INTERPRETER = ("/usr/bin/env", f"PATH=/usr/bin:{SYSTEM_PATH}", "python3", "-I", "-S", "-")

_MODULES = (probe,)
_INTERPRETERS_FILES = re.compile(
    r"/(usr|etc|etc/ld\.so\.\w+|etc/alternatives(/python3)?|usr/(bin/)?pyvenv\.cfg)"
    r"|(/usr)?/(bin(/env|/python3[\d.]*(\._pth)?)?|lib(64)?(/[\w-]+-linux-\w+)?(/(ld-|libc\.).*)?)"
    r"|/usr/lib(64)?/python3[\d.]*(\.zip|/(?!(dist|site)-packages).*)?"
)


@dataclass(frozen=True, slots=True)
class _Definition:
    name: str
    text: str
    uses: frozenset[str]


@functools.cache
def excerpt(sources: tuple[str, ...], names: frozenset[str]) -> str:
    """One program from modules that import from each other, and share no name otherwise."""
    definitions = _definitions(sources)
    needed = set(names)
    while (
        more := {use for each in definitions if each.name in needed for use in each.uses} - needed
    ):
        needed |= more
    texts = dict.fromkeys(each.text for each in definitions if each.name in needed)
    return "\n".join(["from __future__ import annotations", *texts])


@functools.cache
def _definitions(sources: tuple[str, ...]) -> list[_Definition]:
    found: list[_Definition] = []
    for source in sources:
        lines = source.splitlines()
        for statement in ast.parse(source).body:
            text = "\n".join(lines[statement.lineno - 1 : statement.end_lineno])
            uses = frozenset(each.id for each in ast.walk(statement) if isinstance(each, ast.Name))
            found += (_Definition(name, text, uses) for name in _names_bound_by(statement))
    return found


def _names_bound_by(statement: ast.stmt) -> Iterator[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.Assign(targets=[ast.Name(id=name)]):
            yield name
        # The one serves only annotations, and the other's definitions are among the sources.
        case ast.ImportFrom(module=str(module)) if module.split(".")[0] in ("typing", "tightbox"):
            pass
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            yield from (each.name for each in aliases)


def interpreter_for(task: Task) -> tuple[str, ...]:
    """A container's is the one that tightbox mounts."""
    if not task.sandbox.capabilities.mounts_python:
        return INTERPRETER
    from tightbox.sandboxes.docker import runtime_bundle

    return (*runtime_bundle.PYTHON, "-I", "-S", "-")


def require_own_interpreter(task: Task) -> None:
    for mount in () if task.sandbox.capabilities.mounts_python else task.sandbox.mounts:
        if _INTERPRETERS_FILES.fullmatch(mount.target):
            raise Inconclusive(
                f"{task.path}:{mount.line}: the mount at {mount.target} could replace the python3 "
                "that runs the probe. Mount it elsewhere."
            )


def system_call(name: str, *arguments: int | str) -> Step:
    return probe.call, syscalls.syscall_number(name), *arguments


def script_for(steps: Sequence[Step]) -> bytes:
    """It prints what each step returned, for `results_in`. It holds only what the steps use."""
    sources = tuple(source_of(module.__name__) for module in _MODULES)
    calls = [[function.__name__, *arguments] for function, *arguments in steps]
    definitions = excerpt(sources, frozenset({"main", *(call[0] for call in calls)}))
    # By way of JSON, so that each argument is a plain literal.
    return f"{definitions}\nmain({json.loads(json.dumps(calls))!a})\n".encode()


def results_in(output: bytes) -> list[Any] | None:
    try:
        results = json.loads(output, strict=False)
    except ValueError:
        return None
    return results if isinstance(results, list) else None


@functools.cache
def source_of(module: str) -> str:
    return Path(__file__).with_name(f"{module.rpartition('.')[2]}.py").read_text()
