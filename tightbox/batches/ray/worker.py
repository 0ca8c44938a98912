"""What runs in Ray's workers. Ray reuses a worker, and with it the imports and the supervisor.

Only bytes and text go back to the driver.
"""

from __future__ import annotations

import tarfile
import tempfile
import threading
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import ray

from tightbox.api.runtime import get_runtime
from tightbox.audits.preflight import preflight
from tightbox.batches.local import Attempt
from tightbox.batches.plan import Order
from tightbox.batches.ray.upload import Shipment, received, with_drivers_paths
from tightbox.batches.spec import OUTPUT_NAMES
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import LOG_NAME
from tightbox.evidence.keys import public_pem, signing_key
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.plan import UnsetVariable, real_values, route

_PIECE_BYTES = 8 * 1024 * 1024
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_SEAL = 30


def check(shipment: Shipment) -> tuple[bytes, list[str]]:
    """This node's public key, and why it must not run the task."""
    key, problems = _check(shipment)
    return key, list(map(with_drivers_paths, problems))


def _check(shipment: Shipment) -> tuple[bytes, list[str]]:
    try:
        key = public_pem(signing_key().public_key())
        with received(shipment, _fetch) as (task, gate):
            real_values(task)
            route(task)
            if gate:
                gate.admit(get_runtime().supervisor)
            result = preflight(task, require=shipment.require, build=True)
    except UnsetVariable as error:
        return b"", [f"{error.cause} Export it where Ray is started on this node."]
    except (SandboxError, EvidenceError, OSError) as error:
        return b"", [str(error)]
    return key, [] if result else [f"The pre-flight is {result.verdict}:", *result.problems]


def run(shipment: Shipment, order: Order) -> Iterator[tuple[str, bytes]]:
    """Yields `node`, the `log` as it grows, an `archive` of the rest, and any `problem`."""
    yield "node", ray.get_runtime_context().get_node_id().encode()
    news, sent = threading.Event(), 0
    with received(shipment, _fetch) as (task, gate):
        attempt = Attempt(task, gate, order, None, lambda _: news.set(), delivers=False)
        outcome, is_over = attempt.running.outcome, False
        outcome.add_done_callback(lambda _: news.set())
        try:
            while not is_over:
                news.wait(_SECONDS_BETWEEN_LOOKS)
                news.clear()
                is_over = outcome.done()
                while piece := _read_log(attempt.folder, sent):
                    sent += len(piece)
                    yield "log", piece
        finally:
            # Ray cancels with KeyboardInterrupt, and then keeps the worker.
            attempt.running.cancel()
            futures.wait([outcome], _SECONDS_TO_SEAL)
    if attempt.folder and sent:
        yield from (("archive", piece) for piece in _archive(attempt.folder))
    if problem := outcome.result():
        yield "problem", with_drivers_paths(problem).encode(errors="replace")


def _fetch(reference: Any) -> bytes:
    piece: bytes = ray.get(reference)
    return piece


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
