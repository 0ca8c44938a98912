"""Harbor's container runs the image's ENTRYPOINT, with a command that only keeps it alive."""

import asyncio
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harbor.models.task.config import HealthcheckConfig

from tightbox.harbor.sandbox import Call, HarborSandbox
from tightbox.sandboxes.errors import SetupError

# One that is itself a server never reaches its command.
_SECONDS_TO_REACH_COMMAND = 5
_QUOTED_CHARACTERS = 2000
_NANOSECONDS = 1e9
_POLL_SECONDS = 0.5


async def start_entrypoint(box: HarborSandbox, config: Mapping[str, Any], user: str) -> None:
    """Under Docker, seconds pass before the agent starts. Here the entrypoint is waited for."""
    if not (entrypoint := config.get("Entrypoint")):
        return
    mark, loop, reached = os.urandom(8).hex(), asyncio.get_running_loop(), asyncio.Event()

    def listen(chunk: bytes) -> None:
        if mark.encode() in chunk:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(reached.set)

    # In halves, since an entrypoint may print its arguments.
    command = f"printf '%s%s\\n' {mark[:8]} {mark[8:]}; sleep infinity"
    argv = (*entrypoint, "sh", "-c", command)
    job = await box.begin(Call(argv, config.get("WorkingDir") or "/", {}, user), listen)
    either = [asyncio.ensure_future(each) for each in (reached.wait(), job.wait())]
    try:
        await asyncio.wait(
            either, timeout=_SECONDS_TO_REACH_COMMAND, return_when=asyncio.FIRST_COMPLETED
        )
    finally:
        for each in either:
            each.cancel()
    if job.done and (result := await job.wait()).exit_code:
        output = (result.stdout + result.stderr)[-_QUOTED_CHARACTERS:].strip()
        raise SetupError(f"The image's ENTRYPOINT exited with status {result.exit_code}. {output}")


def image_healthcheck(config: Mapping[str, Any]) -> HealthcheckConfig | None:
    """Its HEALTHCHECK, which is asked more often than Docker would, and given as long."""
    own = config.get("Healthcheck") or {}
    kind, *words = own.get("Test") or ["NONE"]
    if kind == "NONE":
        return None

    def seconds(name: str, default: float) -> float:
        return float(own.get(name) or 0) / _NANOSECONDS or default

    patience = seconds("StartPeriod", 0) + (own.get("Retries") or 3) * seconds("Interval", 30)
    return HealthcheckConfig(
        command=words[0] if kind == "CMD-SHELL" else shlex.join(words),
        timeout_sec=max(seconds("Timeout", 30), 1),
        start_period_sec=patience,
        start_interval_sec=_POLL_SECONDS,
        retries=1,
    )
