"""A target is a sandbox under audit. It runs a probe's scripts, on whichever tool it has.

The first asks it for facts about itself. They decide where a probe may aim, and never make a check
hold without a witness's control.
"""

import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from subprocess import PIPE
from typing import Protocol, Self

from tightbox.audits.lab.processes import kill_tree
from tightbox.audits.readers.inside import FILES, LISTS, Facts, parse_facts
from tightbox.audits.verdict import Inconclusive

# Whatever else an attempt says, such as that a command is missing, it may not have been made.
_WAS_ATTEMPTED = re.compile(
    r"^sent$|timed out|unreachable|refused|no route|reset|not permitted|permission denied"
    r"|not supported|cannot assign|not known|name resolution|does not resolve|try again"
    r"|can't find|no address",
    re.IGNORECASE | re.MULTILINE,
)

SECONDS_FOR_A_RUN = 120
MAX_OUTPUT = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Tool:
    """A program that a probe can run on."""

    name: str
    argv: tuple[str, ...]
    """It reads its script from standard input, or after `-c`."""
    preamble: str | None
    """For a shell, the line that tells `probe.sh` which it is."""

    @property
    def unconfined(self) -> tuple[str, ...]:
        if self.preamble is None:
            return (sys.executable, *self.argv[1:])
        return ("bash", "--norc") if self.name == "bash" else ("busybox", "sh")


_TOOLS = (
    Tool("python3", ("python3", "-I", "-S"), None),
    Tool("bash", ("bash", "--norc"), "BOX="),
    Tool("BusyBox", ("busybox", "sh"), "BOX=busybox"),
)
TOOLS = {each.name: each for each in _TOOLS}


class UnusableTarget(Exception):
    """The text gives the cause and the way out."""


@dataclass(frozen=True, slots=True)
class ProbeOutput:
    stdout: bytes
    stderr: str


class Target(Protocol):
    def run(self, tool: Tool, script: str, environment: Mapping[str, str]) -> ProbeOutput:
        """Each run is as a new trial would be. `environment` is the caller's."""


@dataclass
class Answer:
    """What one step of a script printed."""

    lines: list[str] | None = None
    """None until the step has been seen to finish."""

    @property
    def text(self) -> str:
        if self.lines is None:
            raise Inconclusive("The probe did not finish.")
        return "\n".join(self.lines)

    def require_attempt(self) -> None:
        if not _WAS_ATTEMPTED.search(self.text):
            raise Inconclusive(f"The probe could not make its attempt: {self.text[:200]}")


@dataclass
class Script:
    """The steps of one run."""

    steps: list[tuple[Sequence[str], Answer]] = field(default_factory=list)
    prefix: str = field(default_factory=lambda: os.urandom(4).hex())

    def ask(self, function: str, *arguments: object) -> Answer:
        """Add a step that calls this function of the probe."""
        call = (function, f"{self.prefix}-{len(self.steps)}", *map(str, arguments))
        self.steps.append((call, Answer()))
        return self.steps[-1][1]

    def run(self, target: Target, tool: Tool, environment: Mapping[str, str]) -> str:
        """Fill in the steps' answers, and return what the run printed on stderr."""
        if not self.steps:
            return ""
        output = target.run(tool, self._text(tool), environment)
        self._read_answers(output.stdout)
        return output.stderr

    def _text(self, tool: Tool) -> str:
        calls = [call for call, _ in self.steps]
        if tool.preamble is None:
            lines = [f"{name}(*{arguments!a})" for name, *arguments in calls]
            return "\n".join([source_of("probe.py"), *lines, ""])
        # In braces, so that the shell has read it all before a command can take its input.
        lines = [tool.preamble, source_of("probe.sh"), *map(shlex.join, calls), "wait"]
        return "\n".join(["{", *lines, "}", ""])

    def _read_answers(self, output: bytes) -> None:
        said: dict[int, list[str]] = {}
        pattern = rf"^{self.prefix}-(\d{{1,4}})([:.])(.*?)\r?$"
        for number, mark, line in re.findall(pattern, output.decode(errors="replace"), re.M):
            lines = said.setdefault(int(number), [])
            if mark == ":":
                lines.append(line)
            elif int(number) < len(self.steps):
                self.steps[int(number)][1].lines = lines


def source_of(name: str) -> str:
    return resources.files("tightbox.audits.external").joinpath(name).read_text()


@dataclass
class Prefix(Target):
    """A command that runs the words after it in a sandbox."""

    words: Sequence[str]

    @classmethod
    def parse(cls, text: str) -> Self:
        lexer = shlex.shlex(text.replace("\\\n", " "), posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words = list(lexer)
        except ValueError as error:
            raise UnusableTarget(f"--exec: {str(error).lower()}. Check its quotes.") from None
        if not words:
            raise UnusableTarget(
                "--exec is empty. Give a command such as 'docker run --rm -i IMAGE'."
            )
        if stray := next((each for each in words if each in ("|", "&&", "||", ";")), None):
            raise UnusableTarget(
                f"--exec is not run by a shell, so {stray} means nothing. Use a script."
            )
        return cls([os.path.expanduser(each) for each in words])

    def run(self, tool: Tool, script: str, environment: Mapping[str, str]) -> ProbeOutput:
        try:
            return _run([*self.words, *tool.argv], script, environment)
        except OSError as error:
            raise UnusableTarget(
                f"--exec: {self.words[0]} cannot be run: {error.strerror}."
            ) from None


class Unconfined(Target):
    """This host itself, for the control."""

    def run(self, tool: Tool, script: str, environment: Mapping[str, str]) -> ProbeOutput:
        try:
            return _run(tool.unconfined, script, environment)
        except OSError:
            raise Inconclusive(
                f"The probe runs on {tool.name} inside, and this host has none. Install it here."
            ) from None


def _run(argv: Sequence[str], script: str, environment: Mapping[str, str]) -> ProbeOutput:
    # Pipes, since a file could be filled by whatever outlives the command.
    with tempfile.TemporaryFile() as stdin:
        stdin.write(os.fsencode(script))
        stdin.seek(0)
        process = subprocess.Popen(argv, stdin=stdin, stdout=PIPE, stderr=PIPE, env=environment)
    with process:
        try:
            output, errors = _read_until_exit(process, argv[0])
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
    return ProbeOutput(output, errors.decode(errors="replace"))


def _read_until_exit(process: subprocess.Popen[bytes], name: str) -> tuple[bytes, bytes]:
    """Not until the pipes close: a probe may leave a process behind on purpose."""
    assert process.stdout and process.stderr
    output, errors = bytearray(), bytearray()
    unfinished = {process.stdout.fileno(): output, process.stderr.fileno(): errors}
    deadline = time.monotonic() + SECONDS_FOR_A_RUN
    while True:
        has_exited = process.poll() is not None
        ready, _, _ = select.select(unfinished, [], [], 0 if has_exited else 0.02)
        if has_exited and not ready:
            return bytes(output), bytes(errors)
        for pipe in ready:
            unfinished[pipe] += (chunk := os.read(pipe, 65536))
            if not chunk:
                del unfinished[pipe]
        if time.monotonic() > deadline:
            raise Inconclusive(f"{name} did not end within {SECONDS_FOR_A_RUN} s.")
        if len(output) + len(errors) > MAX_OUTPUT:
            raise Inconclusive(f"{name} printed over 4 MiB.")


def discover(
    target: Target, environment: Mapping[str, str], tools: Sequence[Tool] = _TOOLS
) -> Facts:
    """Ask with the first of `tools` that runs inside."""
    errors = []
    for tool in tools:
        script = Script()
        answers = {name: script.ask("show", path) for name, path in FILES.items()}
        answers |= {name: script.ask(name) for name in LISTS}
        stderr = script.run(target, tool, environment)
        if all(each.lines is not None for each in answers.values()):
            return parse_facts(tool.name, {name: each.text for name, each in answers.items()})
        errors.append(" ".join(stderr.split())[:300])
    hint = f"It said: {errors[0]}" if errors[0] else "It said nothing, as without -i"
    raise Inconclusive(
        f"The sandbox ran no probe. {hint.rstrip('.')}. It must start, have python3, bash or "
        "BusyBox, and pass standard input on."
    )
