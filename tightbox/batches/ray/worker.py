"""These functions run in Ray's workers. Ray reuses a worker, with its imports and its supervisor.

Only bytes and text, in plain containers, go back to the driver.
"""

import tarfile
import tempfile
import threading
from collections.abc import Iterator
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Literal, TypedDict

import ray

from tightbox.api.runtime import get_runtime
from tightbox.audits.preflight import prepare, required_properties, run_preflight, run_setup
from tightbox.audits.recheck import FRESH
from tightbox.batches.layout import OUTPUT_NAMES
from tightbox.batches.local import Attempt
from tightbox.batches.plan import TrialRequest
from tightbox.batches.ray.upload import TaskBundle, received, with_drivers_paths
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import LOG_NAME
from tightbox.evidence.keys import public_pem, signing_key
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.plan import UnsetVariable, real_values, route

_PIECE_BYTES = 8 * 1024 * 1024
_POLL_SECONDS = 0.5
_SECONDS_TO_SEAL = 30


class NodeEvent(TypedDict):
    """What a node sends of an attempt, in this order.

    First comes its id as `node`, then the `log` as it grows, an `archive` of the rest of the
    evidence, and any `problem`.
    """

    type: Literal["node", "log", "archive", "problem"]
    data: bytes


def check(bundle: TaskBundle) -> tuple[bytes, list[str]]:
    """This node's public key, and why it must not run the task."""
    try:
        key = public_pem(signing_key().public_key())
        with received(bundle, ray.get) as (task, gate):
            real_values(task)
            route(task)
            if gate:
                task = gate.admit(get_runtime().supervisor)
            # Not `preflight`, which would hold the moved paths to this node's ceilings again.
            required = required_properties(bundle.require)
            build = partial(prepare, may_use_network=True, build=run_setup)
            result = run_preflight(task, None, None, required, build, max_age=FRESH)
    except UnsetVariable as error:
        problem = f"{error.args[0]} Export it where Ray is started on this node."
        return b"", [with_drivers_paths(problem)]
    except (SandboxError, EvidenceError, OSError) as error:
        return b"", [with_drivers_paths(str(error))]
    problems = [] if result else [f"The pre-flight is {result.verdict}:", *result.problems]
    return key, list(map(with_drivers_paths, problems))


def run(bundle: TaskBundle, request: TrialRequest) -> Iterator[NodeEvent]:
    """Make one attempt at a trial."""
    yield NodeEvent(type="node", data=ray.get_runtime_context().get_node_id().encode())
    changed, sent = threading.Event(), 0
    with received(bundle, ray.get) as (task, gate):
        attempt = Attempt(task, gate, request, None, lambda _: changed.set(), delivers=False)
        running = attempt.start()
        outcome, is_over = running.outcome, False
        outcome.add_done_callback(lambda _: changed.set())
        try:
            while not is_over:
                changed.wait(_POLL_SECONDS)
                changed.clear()
                is_over = outcome.done()
                while piece := _read_log(attempt.folder, sent):
                    sent += len(piece)
                    yield NodeEvent(type="log", data=piece)
        finally:
            # Ray cancels with KeyboardInterrupt, and then keeps the worker.
            running.cancel()
            futures.wait([outcome], _SECONDS_TO_SEAL)
    if attempt.folder and sent:
        yield from (NodeEvent(type="archive", data=piece) for piece in _archive(attempt.folder))
    if problem := outcome.result():
        yield NodeEvent(type="problem", data=with_drivers_paths(problem).encode(errors="replace"))


def _read_log(folder: Path | None, start: int) -> bytes:
    if not (folder and (folder / LOG_NAME).exists()):
        return b""
    with open(folder / LOG_NAME, "rb") as log:
        log.seek(start)
        return log.read(_PIECE_BYTES)


def _archive(folder: Path) -> Iterator[bytes]:
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            for path in folder.iterdir():
                if path.name != LOG_NAME:
                    archive.add(path, path.name)
        # `prune` would take them for someone's notes, and keep the trial for ever.
        for name in OUTPUT_NAMES:
            (folder / name).unlink(missing_ok=True)
        file.seek(0)
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")
