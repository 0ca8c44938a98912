"""Before an eval's first sample its config gives a task, whose image is built and audited once.

That work runs off the event loop, and can be cancelled.
"""

import asyncio
import hashlib
import json
import logging
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from inspect_ai.util import display_type, is_dockerfile

from tightbox.api.async_sandbox import AsyncSandbox, AsyncService
from tightbox.api.runtime import get_runtime
from tightbox.audits import recheck
from tightbox.audits.preflight import Preflight, prepare, required_properties, run_preflight
from tightbox.audits.static.callers_secrets import MAX_SEARCHED, SECRET_PLACES, secret_variables
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.evidence.folders import state_folder
from tightbox.evidence.text import printable
from tightbox.inspect.config import Settings
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.task import Recipe, SandboxConfig, Task, parts_of
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_under
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import FILE, LISTING, read_listing
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.sandboxes.trial.setup import Preparation
from tightbox.system.layout import WORKSPACE
from tightbox.system.trees import list_files

# An eval that brings no task file has Inspect's own time limits, and expects no other.
_HOUR = 3600
_IMPLIED_TIME = 168 * _HOUR

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ExecContext:
    """Where a sample's commands run, and as whom, unless a call says otherwise."""

    box: AsyncSandbox | AsyncService
    folder: str = WORKSPACE
    user: str | None = None


@dataclass(frozen=True, slots=True)
class Layout:
    """What each sample gets: one trial of `task`."""

    task: Task
    folder: str = WORKSPACE
    user: str | None = None

    def contexts(self, box: AsyncSandbox) -> dict[str, ExecContext]:
        """By name, the default first."""
        if not self.task.compose:
            return {"default": ExecContext(box, self.folder, self.user)}
        services = (AsyncService(box, name) for name in parts_of(self.task))
        return {each.name: ExecContext(each, each.folder, each.user) for each in services}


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
        return load_under(source, settings.policy)
    if not source.is_file():
        raise SandboxError(f"{source} does not exist.")
    # No task file can say this, so the one that is kept has a stand-in for the image.
    task = _implied_task("dockerfile", {"backend": "docker", "image": "unbuilt"}, settings)
    folder, recipe = source.parent.resolve(), Recipe(source.name)
    spec = replace(task.sandbox, image=None, build=folder, recipe=recipe)
    return replace(task, path=source, sandbox=spec)


def build_layout(settings: Settings, cancelled: Future[None] | None = None) -> Layout:
    """As `task_of`, but it builds the image, and so may block."""
    task = task_of(settings)
    if is_dockerfile(str(settings.source)):
        # The image is named by its digest from here on. Inspect often writes its logs into the
        # folder, which would otherwise be built again for each sample.
        image, config = image_of(task, cancelled)
        if config.get("Entrypoint"):
            _logger.warning("tightbox does not run the ENTRYPOINT of %s.", settings.source)
        task = _implied_task("dockerfile", {"backend": "docker", "image": image}, settings)
        task = replace(task, sandbox=as_built(task.sandbox, task.ceiling))
        return Layout(task, config.get("WorkingDir") or "/", config.get("User") or None)
    spec = task.sandbox
    if not spec.has_image or spec.workspace:
        return Layout(task)
    # A task that goes beyond its ceiling has nothing made for it. The pre-flight says why.
    if task.ceiling and unwaived_findings(task):
        return Layout(task)
    return Layout(task, image_of(task, cancelled)[1].get("WorkingDir") or WORKSPACE)


def as_built(spec: SandboxConfig, ceiling: Ceiling | None) -> SandboxConfig:
    """For an image that was just built. A recipe keeps a ceiling from looking for its name."""
    lists_images = ceiling and any(each.images is not None for each in ceiling.layers)
    recipe = (spec.recipe or Recipe("Dockerfile")) if lists_images else None
    return replace(spec, build=None, recipe=recipe)


def implied_time_limit(settings: Settings) -> float:
    """For a config that states none: as long as the ceilings allow."""
    layers = ceiling.layers if (ceiling := ceiling_in_force(settings.policy)) else ()
    allowed = (each.maxima_of("sandbox").get("time", _IMPLIED_TIME) for each in layers)
    return float(min([_IMPLIED_TIME, *allowed]))


def _implied_task(name: str, sandbox: dict[str, Any], settings: Settings) -> Task:
    """A task with no network. It is kept as a file, which `tightbox audit` and `run` can take."""
    time = implied_time_limit(settings)
    limits = {"time": f"{time:.15g}s" if time % _HOUR else f"{time / _HOUR:g}h"}
    sandbox = sandbox | ({"sudo": True} if settings.sudo else {})
    content = {"version": 1, "name": name, "sandbox": {"limits": limits} | sandbox}
    text = json.dumps(content, indent=2)
    return load_under(keep_as_file("task.yaml", text, end="\n"), settings.policy)


def keep_as_file(name: str, text: str, end: str = "") -> Path:
    """In a folder that is named by the digest of `text`."""
    folder = state_folder() / "inspect" / hashlib.sha256(text.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    # Another eval may be reading it.
    (draft := folder / os.urandom(4).hex()).write_text(text + end)
    return draft.replace(folder / name)


def image_of(task: Task, cancelled: Future[None] | None = None) -> tuple[str, dict[str, Any]]:
    """Its digest and its settings. Blocks. A build is broken off once `cancelled` is done."""
    # Imported here so that native evals start without the engine's client.
    from tightbox.sandboxes.docker.images import image_for

    spec = task.sandbox
    found = image_for(task, list(hidden_from_agent(task, None).values()), cancelled)
    baseline = gather_baseline(replace(task, sandbox=replace(spec, image=found["Id"], build=None)))
    try:
        if spec.build and spec.recipe:
            _refuse_copied_secrets(task, spec.build, baseline.entries["system"].path / LISTING)
    finally:
        baseline.release()
    return found["Id"], found.get("Config") or {}


def _refuse_copied_secrets(task: Task, folder: Path, listing: Path) -> None:
    """The pre-flight gets only the image, whose files it does not search.

    Nor can it be given the folder: Inspect's `.env` lies there, whether or not it is copied.
    """
    if not (secret := dict(_secret_files(folder, secret_variables(os.environ, task)))):
        return
    copies = [
        f"{path} in the image is a copy of {secret[item.content]}."
        for path, item in read_listing(listing).items()
        if item.kind == FILE and item.content in secret
    ]
    if copies:
        heading = f"The image built from {folder} has a secret of yours, so no sample was run:"
        remedy = "List the file in .dockerignore, and plant a credential in its place."
        raise SandboxError("\n  ".join([heading, *copies, remedy]))


def _secret_files(folder: Path, variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The digest of each, and what it is."""
    places = [os.path.realpath(Path.home() / each) for each in SECRET_PLACES]
    for name, status in list_files(folder):
        if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_SEARCHED):
            continue
        # What the caller cannot read was not sent to the engine.
        with suppress(OSError):
            content = (path := folder / name).read_bytes()
            held = [each for each, value in variables.items() if os.fsencode(value) in content]
            if held or any(f"{path}/".startswith(f"{place}/") for place in places):
                what = f"{path}, which holds your {', '.join(held)}" if held else str(path)
                yield hashlib.sha256(content).hexdigest(), what


async def require_preflight(task: Task, settings: Settings) -> None:
    """Raises unless it holds. It runs the task's `setup`, as the first sample would."""
    if display_type() != "none":
        print(f"tightbox: pre-flight of {printable(str(task.path), 4096)}", file=sys.stderr)
    result = await run_in_thread(partial(_preflight, task, settings))
    if not result:
        heading = f"The pre-flight of {task.path} is {result.verdict}, so no sample was run:"
        raise SandboxError("\n  ".join([heading, *result.problems]))
    recheck.passed(task, required_properties(settings.require))


def _preflight(task: Task, settings: Settings, cancelled: Future[None]) -> Preflight:
    def stop_if_cancelled(*_: object) -> None:
        if cancelled.done():
            raise CancelledError

    def build(task: Task) -> None:
        building = asyncio.run_coroutine_threadsafe(_build(task), get_runtime().loop)
        cancelled.add_done_callback(lambda _: building.cancel())
        building.result()

    required = required_properties(settings.require)
    run_setup = partial(prepare, may_use_network=True, build=build)
    return run_preflight(
        task, settings.certificate, settings.key, required, run_setup, stop_if_cancelled
    )


async def run_in_thread[T](work: Callable[[Future[None]], T]) -> T:
    """A caller that is cancelled waits for `work` to clear away what it started.

    The future that `work` is given is done once the caller is cancelled.
    """
    cancelled: Future[None] = Future()
    running = asyncio.get_running_loop().run_in_executor(None, work, cancelled)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set_result(None)
        with anyio.CancelScope(shield=True), suppress(Exception, asyncio.CancelledError):
            await running
        raise


async def _build(task: Task) -> None:
    (await Preparation(task, get_runtime().supervisor).baseline()).release()
