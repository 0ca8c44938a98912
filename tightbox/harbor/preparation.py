"""What comes before a sandbox: its image is built, its users are chosen, and it is audited."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from harbor.environments.base import SandboxBuildFailedError

from tightbox.api.runtime import get_runtime, hand_over
from tightbox.audits.static.ceiling import barring_findings, refuse_findings
from tightbox.harbor.errors import PermissionDeniedError
from tightbox.harbor.sandbox import ROOT
from tightbox.netpolicy.task import GVISOR, Task, parts_of
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.baseline.baseline import Image
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.job import is_root
from tightbox.sandboxes.trial.setup import Preparation


@dataclass(frozen=True, slots=True)
class Built:
    config: Mapping[str, Any]
    """The main image's settings, as Docker names them."""
    is_sole_user: bool


@dataclass(frozen=True, slots=True)
class Users:
    usual: str
    """Whom a command runs as if Harbor names nobody."""
    agent: str
    verifier: str


async def build(task: Task) -> Built:
    """Pulls or builds every image. A task that goes beyond its ceiling has nothing made for it."""
    try:
        await in_thread(lambda: refuse_findings(task, barring_findings(task), "The task"))
    except SandboxError as error:
        raise PermissionDeniedError(str(error)) from None
    try:
        return (await hand_over(_build_parts(task)))[0]
    except SandboxError as error:
        raise SandboxBuildFailedError(str(error)) from None


async def _build_parts(task: Task) -> list[Built]:
    found = []
    for part in parts_of(task).values():
        baseline = await Preparation(part, get_runtime().supervisor).baseline()
        baseline.release()
        assert baseline.image
        config = await in_thread(partial(_config_of, baseline.image))
        found.append(Built(config, baseline.identity.is_sole_user))
    return found


def _config_of(image: Image) -> Mapping[str, Any]:
    if image.stored:
        return image.stored.config.get("config") or {}
    # Imported here so that native trials start without the engine's client.
    from tightbox.sandboxes.docker.client import connect

    return (connect().find_image(image.id) or {}).get("Config") or {}


def with_users(task: Task, users: Users, built: Built, *, is_sudo_stated: bool) -> Task:
    """The sandbox's own user is the agent's, who must be able to read the planted files."""
    others = [each for each in (users.agent, users.verifier, users.usual) if not is_root(each)]
    # With one id, only root can be feigned.
    own = others[0] if others and built.is_sole_user else users.agent
    sandbox = replace(
        task.sandbox, user=ROOT if is_root(own) else own, insists_on_root=is_root(own)
    )
    if others and not is_sudo_stated:
        # As under Docker, such a user may do what the image's sudoers grant.
        layers = task.ceiling.layers if task.ceiling else ()
        can_work = not built.is_sole_user and sandbox.runtime != GVISOR
        sandbox = replace(sandbox, sudo=can_work and all(each.may_sudo for each in layers))
    services = (each if each.sandbox else replace(each, user=users.usual) for each in task.compose)
    return replace(task, sandbox=sandbox, compose=tuple(services))
