"""A long-lived sandbox, for plain code and threads. `AsyncSandbox` documents each method."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from tightbox.api.async_sandbox import MAX_READ, AsyncSandbox, Rules
from tightbox.api.handles import AsyncJob, Change, Chunk
from tightbox.api.options import PathText, Program, SandboxBase, check_callback
from tightbox.api.runtime import wait_for
from tightbox.evidence.log import Event
from tightbox.sandboxes.exec.job import ExecResult
from tightbox.sandboxes.snapshots import Snapshot
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.export import Patch
from tightbox.sandboxes.trial.grader import Grade
from tightbox.sandboxes.trial.oversight import Question


class Job:
    """A command that runs in the background."""

    def __init__(self, job: AsyncJob) -> None:
        self._job = job

    @property
    def done(self) -> bool:
        return self._job.done

    def wait(self, timeout: float | None = None) -> ExecResult:
        return wait_for(self._job.wait(timeout))

    def signal(self, number: int) -> None:
        wait_for(self._job.signal(number))

    def kill(self) -> None:
        wait_for(self._job.kill())

    def output(self) -> Iterator[Chunk]:
        reader = self._job.reader()
        while chunks := wait_for(reader.read()):
            yield from chunks


class Sandbox(SandboxBase):
    """One trial. Closing it ends its processes, collects artifacts, grades, and seals the log."""

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        wait_for(self._box.__aexit__(kind))

    def open(self) -> Self:
        wait_for(self._box.open(), undo=AsyncSandbox._abandon)
        return self

    def close(self) -> dict[str, Any]:
        return wait_for(self._box.close())

    def grade(self) -> Grade:
        return wait_for(self._box.grade())

    def exec(
        self,
        command: Program,
        *,
        input: str | bytes = b"",
        cwd: PathText | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        on_output: Callable[[Chunk], object] | None = None,
    ) -> ExecResult:
        check_callback(on_output, "on_output")
        job = self.spawn(command, input=input, cwd=cwd, env=env, user=user, timeout=timeout)
        try:
            if on_output:
                for chunk in job.output():
                    if inspect.iscoroutine(shown := on_output(chunk)):
                        shown.close()
                        raise TypeError("An async on_output needs an AsyncSandbox.")
            return job.wait()
        except BaseException:
            job.kill()
            raise

    def spawn(
        self,
        command: Program,
        *,
        input: str | bytes = b"",
        cwd: PathText | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
    ) -> Job:
        starting = self._box.spawn(
            command, input=input, cwd=cwd, env=env, user=user, timeout=timeout
        )
        return Job(wait_for(starting, undo=AsyncJob._abandon))

    def shell(
        self, code: str, *, name: str = "default", timeout: float | None = None
    ) -> ExecResult:
        return wait_for(self._box.shell(code, name=name, timeout=timeout))

    def python(
        self, code: str, *, name: str = "default", timeout: float | None = None
    ) -> ExecResult:
        return wait_for(self._box.python(code, name=name, timeout=timeout))

    def read_file(
        self, path: PathText, *, user: str | int | None = None, max_bytes: int = MAX_READ
    ) -> bytes:
        return wait_for(self._box.read_file(path, user=user, max_bytes=max_bytes))

    def write_file(
        self,
        path: PathText,
        data: str | bytes,
        *,
        user: str | int | None = None,
        mode: int | None = None,
    ) -> None:
        wait_for(self._box.write_file(path, data, user=user, mode=mode))

    def set_network(
        self, allow: Rules, deny: Rules | None = None, *, keep_processes: bool = False
    ) -> int:
        return wait_for(self._box.set_network(allow, deny, keep_processes=keep_processes))

    def events(self) -> list[Event]:
        return wait_for(self._box.events())

    def diff(self) -> list[Change]:
        return wait_for(self._box.diff())

    def patch(self) -> Patch:
        return wait_for(self._box.patch())

    def snapshot(self) -> Snapshot:
        return wait_for(self._box.snapshot())

    def revert(self, snapshot: Snapshot | str | None = None) -> None:
        wait_for(self._box.revert(snapshot))

    def pause(self) -> None:
        wait_for(self._box.pause())

    def resume(self) -> None:
        wait_for(self._box.resume())

    def held(self) -> list[Question]:
        return wait_for(self._box.held())

    def approve(
        self, question: Question | str, *, by: str | None = None, note: str | None = None
    ) -> None:
        wait_for(self._box.approve(question, by=by, note=note))

    def refuse(
        self, question: Question | str, *, by: str | None = None, note: str | None = None
    ) -> None:
        wait_for(self._box.refuse(question, by=by, note=note))

    def respond(self, action: str, *, by: str | None = None) -> None:
        wait_for(self._box.respond(action, by=by))

    @cached_property
    def _box(self) -> AsyncSandbox:
        box = AsyncSandbox(self.task, out=self._out, on_alarm=self._on_alarm, on_ask=self._on_ask)
        box._options = self._options
        # Another thread may be here too, to close what this one opens.
        first: AsyncSandbox = vars(self).setdefault("_box", box)
        return first

    @property
    def _trial(self) -> Trial:
        return self._box._trial
