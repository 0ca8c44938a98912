"""The trial that `setup` and a build's steps share. It runs under the rules of `setup`."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from tightbox.evidence.log import SETUP_MARK, Event
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import SandboxConfig, Setup, Task
from tightbox.sandboxes.init.command import Command
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.job import Job, describe_output
from tightbox.sandboxes.trial.lifecycle import BaseTrial


class UnattendedTrial(BaseTrial):
    """It has no credentials, and nobody to ask."""

    def __init__(
        self,
        task: Task,
        config: SandboxConfig,
        setup: Setup,
        supervisor: Supervisor,
        on_alarm: Callable[[Event], None],
    ) -> None:
        config = replace(config, time_limit=setup.time_limit, limits=setup.limits)
        policy = Policy(
            setup.allow,
            setup.deny,
            origin="setup.allow",
            synthetic_range=task.policy.synthetic_range,
            open=setup.open,
        )
        policy = policy.protecting(task.production)
        own = replace(
            task, name=task.name + SETUP_MARK, sandbox=config, policy=policy, credentials=()
        )
        super().__init__(own, supervisor, None, on_alarm)

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        # An interruption now would leave its evidence unsealed.
        sealing = asyncio.ensure_future(super().__aexit__(kind, error))
        try:
            await asyncio.shield(sealing)
        finally:
            await asyncio.wait([sealing])

    async def failure_of(
        self, command: Command, on_output: Callable[[bytes], None] | None
    ) -> str | None:
        """Runs it. Unless it succeeds, returns how it ended and what it printed last."""
        job = await Job.start(self, command, "setup", keeps_all=False, on_output=on_output)
        result = await job.wait()
        self._ending.exit_code = result.exit_code
        if not result.exit_code:
            return None
        cause = f"exited with status {result.exit_code}"
        if result.limit:
            cause += f" at its limit on {result.limit} (see setup.limits)"
        words = describe_output(self, result.stdout_bytes, result.stderr_bytes)
        return f"{cause}.{words}" + (f"\n{self.sudo_advice}." if self.sudo_advice else "")
