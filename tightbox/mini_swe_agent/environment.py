"""Runs mini-swe-agent's commands in one trial. The agent and its model calls stay outside."""

import atexit
import json
import os
import platform
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel, ConfigDict

from tightbox.api.providers import (
    IMPLIED_TIME,
    build_baseline,
    keep_as_file,
    require_preflight,
    within_ceiling,
)
from tightbox.api.sync_sandbox import Sandbox
from tightbox.audits.preflight import prepare, required_properties
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_under
from tightbox.netpolicy.taskfile.load import with_image
from tightbox.sandboxes.errors import SandboxError

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
# The agent reads one stream, in the order in which it was written.
_ONE_STREAM = ("/bin/sh", "-c", 'exec "$@" 2>&1', "sh")


class Config(BaseModel):
    """The first six are those of its Docker environment. `run_args` could not be honoured."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    image: str | None = None
    cwd: str = ""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: float = 30
    interpreter: list[str] = ["bash", "-lc"]
    task: Path | None = None
    policy: Path | None = None
    require: str | list[str] | None = None
    out: Path | None = None
    labels: dict[str, str] = {}


class TightboxEnvironment:
    """The pre-flight runs first. `cleanup` ends the trial, as does the end of the program."""

    def __init__(self, **options: Any) -> None:
        self.config = config = Config(**options)
        task = _task_of(config)
        required = required_properties(config.require)
        # Pre-flights take turns, and a pull need not wait for one.
        prepare(task, True, partial(build_baseline, cancelled=Future()))
        require_preflight(task, required, Future())
        self.sandbox = Sandbox(task, out=config.out, labels=config.labels).open()
        atexit.register(self.sandbox.close)

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """A failure of the sandbox is raised, so that it ends the run and is no observation."""
        config, seconds = self.config, timeout or self.config.timeout
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        command = [*_ONE_STREAM, *config.interpreter, action.get("command", "")]
        try:
            result = self.sandbox.exec(
                command, cwd=cwd or config.cwd or None, env=forwarded | config.env, timeout=seconds
            )
        except ValueError as error:
            return {"output": "", "returncode": -1, "exception_info": str(error)}
        output = result.stdout + result.stderr
        first, _, submission = output.lstrip().partition("\n")
        if first.strip() == _SUBMIT and result.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        code, problem = result.exit_code, ""
        if result.timed_out:
            code, problem = -1, f"The command timed out after {seconds:g} seconds."
        elif result.limit and code:
            problem = f"The command reached the sandbox's limit on {result.limit}."
        return {"output": output, "returncode": code, "exception_info": problem}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return {**self.config.model_dump(), **platform.uname()._asdict(), **more}

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{__package__}.{type(self).__name__}",
        }
        trial = {"trial": self.sandbox.id, "evidence": str(self.sandbox.folder)}
        return {"info": {"config": config, "tightbox": trial}}

    def cleanup(self) -> dict[str, Any]:
        """Returns the trial's summary."""
        atexit.unregister(self.sandbox.close)
        return self.sandbox.close()

    def __del__(self) -> None:
        """mini-swe-agent's runners only drop an environment. This may be any thread."""
        if sandbox := vars(self).get("sandbox"):
            atexit.unregister(sandbox.close)
            with suppress(RuntimeError):
                threading.Thread(target=sandbox.close).start()


def _task_of(config: Config) -> Task:
    if not (config.task or config.image):
        raise SandboxError("Give the environment an image, a task file, or both.")
    task = load_under(config.task or _implied_task(config.policy), config.policy)
    if not config.image:
        return task
    task = with_image(task, config.image, None if config.cwd in ("", "/") else config.cwd)
    return task if config.task else replace(task, name=config.image)


def _implied_task(policy: Path | None) -> Path:
    """It has no network."""
    seconds = within_ceiling(ceiling_in_force(policy), "time", IMPLIED_TIME)
    content = {"version": 1, "sandbox": {"limits": {"time": f"{seconds:.15g}s"}}}
    return keep_as_file("mini-swe-agent", "task.yaml", json.dumps(content), end="\n")
