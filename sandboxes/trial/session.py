"""Interpreters that keep their state between calls.

Each call is sent on standard input, and ends when a random mark has appeared on both outputs. The
workload could forge one, and would only spoil its own result.
"""

import asyncio
import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

from tightbox.sandboxes.init.command import SHELL
from tightbox.sandboxes.trial.job import KILLED, TIMED_OUT, ExecResult, Job, command_for
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.sandboxes.trial.output import STREAMS, Stream, write_all

_MARK_LENGTH = 32
_ROOM_FOR_MARKS = 2 * (_MARK_LENGTH + len(" 000\n"))
_ENDING = re.compile(rb" ([0-9]{3})\n")


@dataclass(frozen=True, slots=True)
class Language:
    """How one interpreter is started and called."""

    name: str
    argv: Callable[[], tuple[str, ...]]
    preamble: str
    call: Callable[[str, str], str]
    """From the code and the mark, to what is sent."""


def _shell_call(code: str, mark: str) -> str:
    # In halves, so that a shell that echoes its input does not print the mark.
    halves = f"{mark[:16]} {mark[16:]}"
    # The empty line resets bash 5.2's parser, which an open quote in the last call upsets.
    return (
        f"\n{{ command eval {shlex.quote(code)}; }} </dev/null 8>&- 9>&-; "
        f"{{ command printf '%s%s %03d\\n' {halves} $? >&8; "
        f"command printf '%s%s 000\\n' {halves} >&9; }} 2>/dev/null\n"
    )


def _python_argv() -> tuple[str, ...]:
    driver = resources.files("tightbox.sandboxes.init").joinpath("python_session.py")
    return "python3", "-u", "-c", driver.read_text()


# The marks go to copies of the outputs, which a call's own redirections leave alone.
SHELL_LANGUAGE = Language("shell", lambda: (SHELL, "-s"), "exec 8>&1 9>&2\n", _shell_call)
PYTHON_LANGUAGE = Language("python", _python_argv, "", lambda *call: json.dumps(call) + "\n")


class Session:
    """One interpreter in a trial's sandbox. Hold `lock` from `prepare` to the end of `run`."""

    def __init__(self, trial: BaseTrial, language: Language) -> None:
        self._trial = trial
        self._language = language
        self._job: Job | None = None
        self._is_fresh = True
        self.lock = asyncio.Lock()

    async def prepare(self) -> None:
        """Start an interpreter, if there has been none, or the last one ended or timed out."""
        if self._job is None or self._job.process.exited.done():
            command = command_for(self._trial, self._language.argv())
            self._job = await Job.start(self._trial, command, None, stdin=None)
            self._is_fresh = True

    async def run(self, code: str, timeout: float | None) -> ExecResult:
        trial, job = self._trial, self._job
        assert job, "prepare() comes first"
        fresh, self._is_fresh = self._is_fresh, False
        record = trial.telemetry.begin(self._language.name, code, None)
        if job.outputs.room >= 0:
            waiting = sum(map(len, job.outputs.kept.values()))
            job.outputs.room = trial.limits.output + _ROOM_FOR_MARKS - waiting
        mark = os.urandom(_MARK_LENGTH // 2).hex()
        text = self._language.preamble * fresh + self._language.call(code, mark)
        call = asyncio.ensure_future(self._call(job, os.fsencode(text), mark.encode()))
        try:
            timed_out = await trial.clock.outlasts(call, timeout)
        except asyncio.CancelledError:
            record.finish(None if call.done() else KILLED)
            # Nobody is left to take its result.
            call.add_done_callback(lambda _: call.cancelled() or call.exception())
            raise
        finally:
            if not call.done():
                self._job = None
                job.abandon()
        result = await call
        await trial.sandbox.request({"type": "check_limits"})
        limit = record.limit_hit() or ("time" if result.timed_out else None)
        timed_out |= result.timed_out
        exit_code = TIMED_OUT if timed_out else result.exit_code
        seconds = record.finish(exit_code, timed_out=timed_out, limit=limit)
        record.add_output(result.stdout_bytes, result.stderr_bytes)
        return replace(
            result,
            exit_code=exit_code,
            seconds=seconds,
            timed_out=timed_out,
            limit=limit,
            fresh=fresh,
        )

    async def _call(self, job: Job, text: bytes, mark: bytes) -> ExecResult:
        if not job.finished.done():
            # A copy, since the job's end closes the original.
            pipe = os.dup(job.process.stdin)
            try:
                await write_all(pipe, text)
            finally:
                os.close(pipe)
        kept = job.outputs.kept
        searched = dict.fromkeys(STREAMS, 0)
        endings: dict[Stream, re.Match[bytes]] = {}
        while not job.finished.done():
            for name in searched.keys() - endings.keys():
                place = kept[name].find(mark, searched[name])
                if place >= 0 and (ending := _ENDING.match(bytes(kept[name]), place + len(mark))):
                    endings[name] = ending
                searched[name] = max(len(kept[name]) - 2 * _MARK_LENGTH, 0)
            if len(endings) == len(STREAMS):
                stdout, stderr = (_cut(kept[name], endings[name]) for name in STREAMS)
                return ExecResult(int(endings["stdout"][1]), stdout, stderr, 0)
            either: list[asyncio.Future[Any]] = [job.finished, job.outputs.changed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return await job.wait()


def _cut(kept: bytearray, ending: re.Match[bytes]) -> bytes:
    """What a background job prints after the mark stays for the next call."""
    output = bytes(kept[: ending.start() - _MARK_LENGTH])
    del kept[: ending.end()]
    return output
