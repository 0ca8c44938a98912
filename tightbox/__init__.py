"""An egress-policing proxy and containment auditor for AI-agent sandboxes."""

from importlib import import_module
from typing import TYPE_CHECKING

from tightbox.version import __version__ as __version__

if TYPE_CHECKING:
    from tightbox.api.async_sandbox import AsyncSandbox, AsyncService
    from tightbox.api.handles import AsyncJob, Change, Chunk
    from tightbox.api.runtime import configure
    from tightbox.api.sync_sandbox import Job, Sandbox
    from tightbox.audits.preflight import Preflight, preflight
    from tightbox.batches.batch import Batch
    from tightbox.batches.results import BatchSummary, TrialResult
    from tightbox.batches.spec import BatchError, BatchTrial
    from tightbox.evidence.errors import EvidenceError
    from tightbox.netpolicy.errors import TaskError
    from tightbox.netpolicy.taskfile.ceiling import load_ceiling
    from tightbox.netpolicy.taskfile.load import load_task
    from tightbox.sandboxes.compose.to_task import load_compose
    from tightbox.sandboxes.errors import SandboxError, SetupError, SnapshotError, TrialEnded
    from tightbox.sandboxes.exec.job import ExecResult
    from tightbox.sandboxes.snapshots import (
        Snapshot,
        find_snapshot,
        list_snapshots,
        remove_snapshot,
    )
    from tightbox.sandboxes.trial.export import Patch
    from tightbox.sandboxes.trial.grader import Grade
    from tightbox.sandboxes.trial.oversight import Question

__all__ = [
    "AsyncJob",
    "AsyncSandbox",
    "AsyncService",
    "Batch",
    "BatchError",
    "BatchSummary",
    "BatchTrial",
    "Change",
    "Chunk",
    "EvidenceError",
    "ExecResult",
    "Grade",
    "Job",
    "Patch",
    "Preflight",
    "Question",
    "Sandbox",
    "SandboxError",
    "SetupError",
    "Snapshot",
    "SnapshotError",
    "TaskError",
    "TrialEnded",
    "TrialResult",
    "configure",
    "find_snapshot",
    "list_snapshots",
    "load_ceiling",
    "load_compose",
    "load_task",
    "preflight",
    "remove_snapshot",
]

# Each is imported on first use: every layer lives under this root and would pay for the others.
_EXPORTS = {
    "api.async_sandbox": "AsyncSandbox AsyncService",
    "api.handles": "AsyncJob Change Chunk",
    "api.runtime": "configure",
    "api.sync_sandbox": "Job Sandbox",
    "audits.preflight": "Preflight preflight",
    "batches.batch": "Batch",
    "batches.results": "BatchSummary TrialResult",
    "batches.spec": "BatchError BatchTrial",
    "evidence.errors": "EvidenceError",
    "netpolicy.errors": "TaskError",
    "netpolicy.taskfile.ceiling": "load_ceiling",
    "netpolicy.taskfile.load": "load_task",
    "sandboxes.compose.to_task": "load_compose",
    "sandboxes.errors": "SandboxError SetupError SnapshotError TrialEnded",
    "sandboxes.exec.job": "ExecResult",
    "sandboxes.snapshots": "Snapshot find_snapshot list_snapshots remove_snapshot",
    "sandboxes.trial.export": "Patch",
    "sandboxes.trial.grader": "Grade",
    "sandboxes.trial.oversight": "Question",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names.split():
                return getattr(import_module(f"tightbox.{module}"), name)
        raise AttributeError(f"module 'tightbox' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
