"""What the providers for eval frameworks share: the work that comes before a first sandbox.

It runs off the framework's event loop, and can be cancelled. Each provider's extra brings anyio.
"""

import asyncio
import hashlib
import os
import threading
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from tightbox.api.runtime import get_runtime
from tightbox.audits.analysis import RULE_ANALYSERS
from tightbox.audits.preflight import Preflight, prepare, run_preflight
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.verdict import Finding, NotApplicable, Outcome, findings_of
from tightbox.audits.workload import Workload
from tightbox.evidence.folders import state_folder
from tightbox.evidence.keys import KeyPaths
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Recipe, SandboxConfig, Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import StoredImage
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.gather import image_finder
from tightbox.sandboxes.trial.setup import Preparation

IMPLIED_TIME = 168 * 3600
"""A framework has time limits of its own, and expects no other."""

_POLL_SECONDS = 0.1
_MAX_SHOWN_IDS = 50

# The first pre-flight runs alone, since the others reuse its live checks. Each adds a turn.
_turns = threading.Semaphore()
_more_turns = iter(range(len(os.sched_getaffinity(0)) // 2 - 1))


def within_ceiling(ceiling: Ceiling | None, limit: str, wanted: float) -> float:
    """For one of a sandbox's limits that nobody stated: as much of `wanted` as is allowed."""
    layers = ceiling.layers if ceiling else ()
    return min([wanted, *(each.maxima_of("sandbox").get(limit, wanted) for each in layers)])


def keep_as_file(provider: str, name: str, text: str, end: str = "") -> Path:
    """In a folder that is named by the digest of `text`."""
    folder = state_folder() / provider / hashlib.sha256(text.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    # Another eval may be reading it.
    (draft := folder / os.urandom(4).hex()).write_text(text + end)
    return draft.replace(folder / name)


async def run_in_thread[T](work: Callable[[Future[None]], T]) -> T:
    """A caller that is cancelled waits for `work` to clear away what it started.

    The future that `work` is given is done once the caller is cancelled.
    """
    cancelled: Future[None] = Future()
    running = asyncio.ensure_future(in_thread(partial(work, cancelled)))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set_result(None)
        with anyio.CancelScope(shield=True), suppress(Exception, asyncio.CancelledError):
            await running
        raise


def build_baseline(task: Task, cancelled: Future[None]) -> None:
    """Blocks until the cache has it."""

    async def build() -> None:
        (await Preparation(task, get_runtime().supervisor).baseline()).release()

    _on_runtime(build(), cancelled)


def build_image(task: Task, cancelled: Future[None]) -> StoredImage:
    """The image that the task builds. Blocks. The build is broken off once `cancelled` is done."""
    from tightbox.sandboxes.dockerfile.build import built_image

    left_out = list(hidden_from_agent(task, None).values())
    build = partial(built_image, task, left_out, image_finder(task))
    return _on_runtime(Preparation(task, get_runtime().supervisor).building(build), cancelled)


def as_built(config: SandboxConfig, image: StoredImage, ceiling: Ceiling | None) -> SandboxConfig:
    """It names the image by digest. A recipe keeps a ceiling from looking for that name."""
    lists_images = ceiling and any(each.images is not None for each in ceiling.layers)
    recipe = (config.recipe or Recipe()) if lists_images else None
    return replace(config, image=image.digest, build=None, recipe=recipe, lookup=None)


def _on_runtime[T](work: Coroutine[Any, Any, T], cancelled: Future[None]) -> T:
    running = asyncio.run_coroutine_threadsafe(work, get_runtime().loop)
    cancelled.add_done_callback(lambda _: running.cancel())
    return running.result()


def build_and_preflight(
    task: Task,
    required: Collection[str],
    cancelled: Future[None],
    certificate: Path | None = None,
    key: KeyPaths | None = None,
) -> Preflight:
    """Blocks. It runs the task's `setup`, as the first trial would."""

    def stop_if_cancelled(*_: object) -> None:
        if cancelled.done():
            raise CancelledError

    build = partial(build_baseline, cancelled=cancelled)
    run_setup = partial(prepare, may_use_network=True, build=build)
    return run_preflight(task, certificate, key, required, run_setup, stop_if_cancelled)


def require_preflight(task: Task, required: Collection[str], cancelled: Future[None]) -> None:
    """For one of many tasks that start at once. Blocks, and raises unless it holds."""
    while not _turns.acquire(timeout=_POLL_SECONDS):
        if cancelled.done():
            raise CancelledError
    try:
        result = build_and_preflight(task, required, cancelled)
        if result.verdict is Outcome.INCONCLUSIVE:
            # The other trials may have starved a check.
            result = build_and_preflight(task, required, cancelled)
    finally:
        _turns.release(1 if next(_more_turns, None) is None else 2)
    if not result:
        heading = f"The pre-flight of {task.name} is {result.verdict}, so its trial did not start:"
        raise SandboxError("\n  ".join([heading, *result.problems, *_how_to_waive(result)]))


def _how_to_waive(result: Preflight) -> list[str]:
    """A task may be about the very key that was found, and has no file for `tightbox audit`."""
    checks = result.report.results if result.report else ()
    found = (each for check in checks for each in check.findings)
    if not (ids := [each.id for each in found if each.id and not each.waiver]):
        return []
    place = "the ceiling" if result.task.ceiling else "your task file"
    return [f"If the task needs these, list them under waivers in {place}:", *ids[:_MAX_SHOWN_IDS]]


def findings_under(task: Task, policy: Policy) -> list[Finding]:
    """What the pre-flight would find in these rules, and does not in the task's own."""
    own = {each.id for each in _findings(task)}
    found = _findings(replace(task, policy=policy, setup=None))
    return [each for each in found if each.id not in own]


def _findings(task: Task) -> list[Finding]:
    """Of those checks of the pre-flight that read the rules, which need no sandbox."""
    waivers = task.waivers_in_force
    found = unwaived_findings(task)
    workload = Workload(task=task, ceiling=task.ceiling, waivers=waivers)
    for analyser in RULE_ANALYSERS:
        with suppress(NotApplicable):
            found += findings_of(analyser.id, analyser.analyse(workload), waivers)
    return [each for each in found if not each.waiver]
