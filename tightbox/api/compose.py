"""Loads a Compose file, and gives it the backend that it needs on this host."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import replace

from tightbox.api.runtime import get_runtime
from tightbox.netpolicy.task import DEFAULT_TIME_LIMIT, SandboxConfig, Task
from tightbox.sandboxes.compose import to_task
from tightbox.sandboxes.docker.client import answering_engine
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.helper import CheckIdMapping
from tightbox.sandboxes.userns import identity_for, with_subordinate_ids


def load_compose(
    path: str | os.PathLike[str],
    variables: Mapping[str, str] | None = None,
    *,
    time_limit: float = DEFAULT_TIME_LIMIT,
    sudo: bool = False,
) -> Task:
    """Return the task, or raise `TaskError` with every problem that was found.

    `variables` are filled in beside the caller's own. `time_limit` and `sudo` hold unless the file
    has its own.
    """
    return to_task.load_compose(
        path, variables, time_limit=time_limit, sudo=sudo, suits_host=suits_host
    )


def suits_host(config: SandboxConfig) -> bool:
    """Whether what was written for Docker is to run natively. Blocks.

    With no engine the native backend is all there is, and it says what it lacks.
    """
    return (_has_limits(config) and _has_several_users()) or not answering_engine()


def _has_limits(config: SandboxConfig) -> bool:
    stated = {name for name in ("cpus", "memory", "processes") if getattr(config.limits, name)}
    return not stated or stated <= get_runtime().supervisor.cgroups().mechanisms.keys()


def _has_several_users() -> bool:
    """With only one, an agent could read what the image keeps for root, and score by it."""
    runtime = get_runtime()
    try:
        own = identity_for("root")
        if identity := with_subordinate_ids(own) if own.is_sole_user else own:
            # A host may grant the ids, and no namespace to use them in, even to root.
            job = CheckIdMapping(replace(identity, privileged=False))
            check = runtime.supervisor.run_file_job(job)
            asyncio.run_coroutine_threadsafe(check, runtime.loop).result()
    except SandboxError:
        return False
    return identity is not None
