"""`Sandbox` serves plain code and threads: it waits for each call of an `AsyncSandbox`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping
from functools import cached_property
from typing import Any, Concatenate, Self

from tightbox.api.async_sandbox import AsyncJob, AsyncSandbox, Chunk, OutputReader
from tightbox.api.options import PathText, Program, SandboxBase, check_callback
from tightbox.api.runtime import wait_for
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.job import ExecResult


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
        reader = OutputReader(self._job._job)
        while chunks := wait_for(reader.read()):
            yield from chunks


def _blocking[**P, T](
    method: Callable[Concatenate[AsyncSandbox, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Sandbox, P], T]:
    """The method of `Sandbox` that has this one's arguments and docstring, and waits for it."""

    def wait(self: Sandbox, /, *arguments: P.args, **options: P.kwargs) -> T:
        return wait_for(method(self._box, *arguments, **options))

    # Not `functools.wraps`: through `__wrapped__`, a mock of `Sandbox` would take it for async.
    wait.__name__, wait.__qualname__ = method.__name__, f"Sandbox.{method.__name__}"
    wait.__doc__, wait.__dict__["__signature__"] = method.__doc__, inspect.signature(method)
    return wait


class Sandbox(SandboxBase):
    """One trial. Closing it ends its processes, collects artifacts, grades, and seals the log."""

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        wait_for(self._box.__aexit__(kind))

    def open(self) -> Self:
        wait_for(self._box.open(), undo=AsyncSandbox._abandon)
        return self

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

    close = _blocking(AsyncSandbox.close)
    grade = _blocking(AsyncSandbox.grade)
    shell = _blocking(AsyncSandbox.shell)
    python = _blocking(AsyncSandbox.python)
    read_file = _blocking(AsyncSandbox.read_file)
    write_file = _blocking(AsyncSandbox.write_file)
    set_network = _blocking(AsyncSandbox.set_network)
    events = _blocking(AsyncSandbox.events)
    diff = _blocking(AsyncSandbox.diff)
    patch = _blocking(AsyncSandbox.patch)
    snapshot = _blocking(AsyncSandbox.snapshot)
    revert = _blocking(AsyncSandbox.revert)
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    held = _blocking(AsyncSandbox.held)
    approve = _blocking(AsyncSandbox.approve)
    refuse = _blocking(AsyncSandbox.refuse)
    respond = _blocking(AsyncSandbox.respond)

    @cached_property
    def _box(self) -> AsyncSandbox:
        # Not by its constructor, which would load the task and admit it a second time.
        box = AsyncSandbox.__new__(AsyncSandbox)
        vars(box).update(vars(self))
        # Another thread may be here too, to close what this one opens.
        first: AsyncSandbox = vars(self).setdefault("_box", box)
        return first

    @property
    def _trial(self) -> Trial:
        return self._box._trial
