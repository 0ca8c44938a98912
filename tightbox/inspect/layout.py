"""Before an eval's first sample its config gives a task, whose image is built and audited once.

That work runs off the event loop, and can be cancelled.
"""

import hashlib
import json
import logging
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from inspect_ai.util import display_type, is_dockerfile

from tightbox.api.async_sandbox import AsyncSandbox, AsyncService
from tightbox.api.compose import suits_host
from tightbox.api.providers import (
    IMPLIED_TIME,
    as_built,
    build_and_preflight,
    build_image,
    keep_as_file,
    run_in_thread,
    within_ceiling,
)
from tightbox.audits import recheck
from tightbox.audits.preflight import required_properties
from tightbox.audits.static.callers_secrets import MAX_SEARCHED, SECRET_PLACES, secret_variables
from tightbox.audits.static.ceiling import refuse_if_barred
from tightbox.evidence.text import printable
from tightbox.inspect.config import Settings
from tightbox.netpolicy.task import Recipe, SandboxConfig, Task, parts_of
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_under
from tightbox.sandboxes.dockerfile.rules import check_may_build
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.files import contents_of, tree_of
from tightbox.sandboxes.images.image import StoredImage
from tightbox.sandboxes.images.store import stored_image
from tightbox.sandboxes.layers.layer import FILE
from tightbox.system.trees import list_files

_HOUR = 3600

_logger = logging.getLogger(__name__)


type Place = AsyncSandbox | AsyncService


def places_in(box: AsyncSandbox) -> dict[str, Place]:
    """Where a sample's commands can run, by name. The default is the first."""
    if not box.task.compose:
        return {"default": box}
    return {name: AsyncService(box, name) for name in parts_of(box.task)}


def task_of(settings: Settings) -> Task:
    """For all but Compose files. It reads files, and starts nothing."""
    source = settings.source
    if source is None:
        return _implied_task("inspect", {}, settings)
    if not isinstance(source, Path):
        raise SandboxError(
            f"A {type(source).__name__} is no config for tightbox. Give a path or a TightboxConfig."
        )
    if not is_dockerfile(str(source)):
        if settings.setup:
            raise SandboxError(f"{source} is a task file. Give it a setup of its own instead.")
        return load_under(source, settings.policy)
    if not source.is_file():
        raise SandboxError(f"{source} does not exist.")
    # No task file can say this, so the one that is kept has a stand-in for the image.
    backend = {} if suits_host(SandboxConfig()) else {"backend": "docker"}
    task = _implied_task("dockerfile", backend | {"image": "unbuilt"}, settings)
    folder, recipe = source.parent.resolve(), Recipe(source.name)
    spec = replace(task.sandbox, image=None, build=folder, recipe=recipe)
    return replace(task, path=source, sandbox=spec, setup=settings.setup)


def built_task(settings: Settings, cancelled: Future[None] | None = None) -> Task:
    """As `task_of`, but it builds a Dockerfile, and so may block."""
    task = task_of(settings)
    if not is_dockerfile(str(settings.source)):
        return task
    # The pre-flight will see neither the folder nor the rules of the build.
    check_may_build(task)
    refuse_if_barred(task)
    # The image is named by its digest from here on. Inspect often writes its logs into the folder,
    # which would otherwise be built again for each sample.
    image = image_of(task, cancelled or Future())
    if (image.config.get("config") or {}).get("Entrypoint"):
        _logger.warning("tightbox does not run the ENTRYPOINT of %s.", settings.source)
    backend = {"backend": "docker"} if task.sandbox.capabilities.uses_engine else {}
    task = _implied_task("dockerfile", backend | {"image": image.digest}, settings)
    return replace(task, sandbox=as_built(task.sandbox, image, task.ceiling))


def own_folder(settings: Settings, task: Task) -> str:
    """As under Docker, a Dockerfile with no WORKDIR works in /, which no workspace can be."""
    image = is_dockerfile(str(settings.source)) and stored_image(str(task.sandbox.image))
    return "/" if image and not image.settings.workdir else ""


def implied_time_limit(settings: Settings) -> float:
    """For a config that states none: as long as the ceilings allow."""
    return float(within_ceiling(ceiling_in_force(settings.policy), "time", IMPLIED_TIME))


def _implied_task(name: str, sandbox: dict[str, Any], settings: Settings) -> Task:
    """A task with no network. It is kept as a file, which `tightbox audit` and `run` can take."""
    time = implied_time_limit(settings)
    limits = {"time": f"{time:.15g}s" if time % _HOUR else f"{time / _HOUR:g}h"}
    sandbox = sandbox | ({"sudo": True} if settings.sudo else {})
    content = {"version": 1, "name": name, "sandbox": {"limits": limits} | sandbox}
    text = json.dumps(content, indent=2)
    return load_under(keep_as_file("inspect", "task.yaml", text, end="\n"), settings.policy)


def image_of(task: Task, cancelled: Future[None]) -> StoredImage:
    """The image that it builds. Blocks."""
    assert task.sandbox.build
    _refuse_copied_secrets(task, task.sandbox.build, image := build_image(task, cancelled))
    return image


def _refuse_copied_secrets(task: Task, folder: Path, image: StoredImage) -> None:
    """The pre-flight gets only the image, whose files it does not search.

    Nor can it be given the folder: Inspect's `.env` lies there, whether or not it is copied.
    """
    if not (secret := dict(_secret_files(folder, secret_variables(os.environ, task)))):
        return
    sizes = {size for size, _ in secret}
    nodes = (each for each in tree_of(image.layers).walk() if each[1].item.size in sizes)
    paths = {node.origin: path for path, node in nodes if node.item.kind == FILE and node.origin}
    copies = [
        f"{paths[origin]} in the image is a copy of {source}."
        for origin, member in contents_of(image.layers, paths)
        if (source := secret.get(_fingerprint(b"".join(member.content))))
    ]
    if copies:
        heading = f"The image built from {folder} has a secret of yours, so no sample was run:"
        remedy = "List the file in .dockerignore, and plant a credential in its place."
        raise SandboxError("\n  ".join([heading, *copies, remedy]))


def _fingerprint(content: bytes) -> tuple[int, str]:
    return len(content), hashlib.sha256(content).hexdigest()


def _secret_files(
    folder: Path, variables: Mapping[str, str]
) -> Iterator[tuple[tuple[int, str], str]]:
    """The fingerprint of each, and what it is."""
    places = [os.path.realpath(Path.home() / each) for each in SECRET_PLACES]
    for name, status in list_files(folder):
        if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_SEARCHED):
            continue
        # What the caller cannot read was not copied.
        with suppress(OSError):
            content = (path := folder / name).read_bytes()
            held = [each for each, value in variables.items() if os.fsencode(value) in content]
            if held or any(f"{path}/".startswith(f"{place}/") for place in places):
                what = f"{path}, which holds your {', '.join(held)}" if held else str(path)
                yield _fingerprint(content), what


async def require_preflight(task: Task, settings: Settings) -> None:
    """Raises unless it holds. It runs the task's `setup`, as the first sample would."""
    if display_type() != "none":
        print(f"tightbox: pre-flight of {printable(str(task.path), 4096)}", file=sys.stderr)
    required = required_properties(settings.require)
    result = await run_in_thread(
        lambda stop: build_and_preflight(task, required, stop, settings.certificate, settings.key)
    )
    if not result:
        heading = f"The pre-flight of {task.path} is {result.verdict}, so no sample was run:"
        raise SandboxError("\n  ".join([heading, *result.problems]))
    recheck.passed(task, required)
