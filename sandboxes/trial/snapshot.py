"""Saves a live trial's files as a snapshot, while its processes are held still."""

import os
from contextlib import suppress
from typing import Any

from tightbox.evidence.log import timestamp
from tightbox.evidence.summary import Traffic
from tightbox.netpolicy.severity import Severity
from tightbox.sandboxes import snapshots
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.cache import remove_tree
from tightbox.sandboxes.errors import SandboxError, SnapshotError
from tightbox.sandboxes.layers.helper_jobs import KeepAsSnapshot, SnapshotMade
from tightbox.sandboxes.trial.lifecycle import BaseTrial


async def take_snapshot(trial: BaseTrial) -> snapshots.Snapshot:
    baseline, backend = trial.baseline, trial.backend
    draft, lock = snapshots.new_draft_name(), None
    try:
        lock = await in_thread(snapshots.lock_store, undo=os.close)
        draft.mkdir()
        async with backend.held_still():
            job = KeepAsSnapshot(baseline.identity, backend.layers, baseline.digest, draft)
            made = await backend.run_file_job(job)
        description = await _describe(trial, made)
        for entry in baseline.kept_entries().values():
            entry.pin(draft.with_name(made["id"]))
        known = [snapshots.as_ancestor(each) for each in trial.watched]
        saved = await in_thread(lambda: snapshots.publish(draft, description, trial.id, known))
    except (SandboxError, OSError) as error:
        raise SnapshotError(f"No snapshot was made: {error}") from error
    finally:
        with suppress(OSError):
            remove_tree(draft)
        if lock is not None:
            os.close(lock)
    trial.record("lifecycle", Severity.INFO, state="snapshot", snapshot=saved.id)
    return saved


async def _describe(trial: BaseTrial, made: SnapshotMade) -> dict[str, Any]:
    traffic = Traffic()
    for event in await trial.events():
        traffic.add(event)
    return {
        "snapshot": made["id"],
        "task": trial.task.name,
        "trial": trial.id,
        "created": timestamp(),
        "size": made["size"],
        "baseline_digest": trial.baseline.digest,
        "baseline": trial.baseline.as_record(),
        **trial.telemetry.activity(traffic, {"changes": trial.telemetry.changes(made["changes"])}),
    }
