"""Loads a Compose file, and gives it the backend that it needs on this host."""

import os
from collections.abc import Mapping

from tightbox.api.runtime import get_runtime
from tightbox.netpolicy.task import DEFAULT_TIME_LIMIT, SandboxConfig, Task
from tightbox.sandboxes.compose import to_task
from tightbox.sandboxes.docker.client import answering_engine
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
        path, variables, time_limit=time_limit, sudo=sudo, suits_host=_suits_host
    )


def _suits_host(config: SandboxConfig) -> bool:
    """With no engine the native backend is all there is, and it says what it lacks."""
    stated = {name for name in ("cpus", "memory", "processes") if getattr(config.limits, name)}
    if not (stated or config.sudo) or not answering_engine():
        return True
    identity = identity_for("root")
    if config.sudo and identity.is_sole_user and not with_subordinate_ids(identity):
        return False
    return stated <= get_runtime().supervisor.cgroups().mechanisms.keys()
