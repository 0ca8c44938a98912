"""An egress-policing proxy and containment auditor for AI-agent sandboxes."""

from importlib import import_module
from typing import TYPE_CHECKING

from tightbox.version import __version__ as __version__

# Every layer lives under this root, and each child process would pay for the others. So type
# checkers and editors read the imports, and a program gets each name from the table on first use.
if TYPE_CHECKING:
    from tightbox.api.async_sandbox import AsyncJob as AsyncJob
    from tightbox.api.async_sandbox import AsyncSandbox as AsyncSandbox
    from tightbox.api.async_sandbox import AsyncService as AsyncService
    from tightbox.api.async_sandbox import Change as Change
    from tightbox.api.async_sandbox import Chunk as Chunk
    from tightbox.api.compose import load_compose as load_compose
    from tightbox.api.runtime import configure as configure
    from tightbox.api.sync_sandbox import Job as Job
    from tightbox.api.sync_sandbox import Sandbox as Sandbox
    from tightbox.audits.preflight import Preflight as Preflight
    from tightbox.audits.preflight import preflight as preflight
    from tightbox.batches.batch import Batch as Batch
    from tightbox.batches.results import BatchSummary as BatchSummary
    from tightbox.batches.results import TrialResult as TrialResult
    from tightbox.batches.spec import BatchError as BatchError
    from tightbox.batches.spec import BatchTrial as BatchTrial
    from tightbox.evidence.errors import EvidenceError as EvidenceError
    from tightbox.netpolicy.errors import TaskError as TaskError
    from tightbox.netpolicy.taskfile.ceiling import load_ceiling as load_ceiling
    from tightbox.netpolicy.taskfile.load import load_task as load_task
    from tightbox.sandboxes.errors import SandboxError as SandboxError
    from tightbox.sandboxes.errors import SetupError as SetupError
    from tightbox.sandboxes.errors import SnapshotError as SnapshotError
    from tightbox.sandboxes.errors import TrialEnded as TrialEnded
    from tightbox.sandboxes.snapshots import Snapshot as Snapshot
    from tightbox.sandboxes.snapshots import find_snapshot as find_snapshot
    from tightbox.sandboxes.snapshots import list_snapshots as list_snapshots
    from tightbox.sandboxes.snapshots import remove_snapshot as remove_snapshot
    from tightbox.sandboxes.trial.export import Patch as Patch
    from tightbox.sandboxes.trial.grader import Grade as Grade
    from tightbox.sandboxes.trial.job import ExecResult as ExecResult
    from tightbox.sandboxes.trial.oversight import Question as Question
else:
    _EXPORTS = {
        "api.async_sandbox": "AsyncJob AsyncSandbox AsyncService Change Chunk",
        "api.runtime": "configure",
        "api.sync_sandbox": "Job Sandbox",
        "api.compose": "load_compose",
        "audits.preflight": "Preflight preflight",
        "batches.batch": "Batch",
        "batches.results": "BatchSummary TrialResult",
        "batches.spec": "BatchError BatchTrial",
        "evidence.errors": "EvidenceError",
        "netpolicy.errors": "TaskError",
        "netpolicy.taskfile.ceiling": "load_ceiling",
        "netpolicy.taskfile.load": "load_task",
        "sandboxes.errors": "SandboxError SetupError SnapshotError TrialEnded",
        "sandboxes.trial.job": "ExecResult",
        "sandboxes.snapshots": "Snapshot find_snapshot list_snapshots remove_snapshot",
        "sandboxes.trial.export": "Patch",
        "sandboxes.trial.grader": "Grade",
        "sandboxes.trial.oversight": "Question",
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tightbox' has no attribute {name!r}")
        return getattr(import_module(f"tightbox.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
