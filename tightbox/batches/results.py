"""A trial's attempts decide its result, and the results a batch's summary.

Only evidence that verifies says what an agent did.
"""

import json
import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from tightbox.batches.layout import FORMAT_VERSION, KEYS_NAME, NODE_NAME, attempts_of
from tightbox.batches.plan import PlannedTrial
from tightbox.evidence.console import Tally
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import GRADER_NAME
from tightbox.evidence.keys import load_public_key
from tightbox.evidence.log import read_events
from tightbox.evidence.redact import Redactor
from tightbox.evidence.seal import read_unverified
from tightbox.evidence.verify import verify_trial
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.secret_patterns import secret_values

SPOILED = "spoiled"
"""The reason for a failure of the sandbox that the agent may have caused. It earns no retry."""

_MAX_PROBLEM = 2000

type Status = Literal["completed", "agent-failed", "sandbox-failed"]

STATUSES: tuple[Status, ...] = ("completed", "agent-failed", "sandbox-failed")


@dataclass(frozen=True, slots=True)
class TrialResult:
    """A line of `results.jsonl`."""

    id: str
    status: Status
    reason: str | None = None
    problem: str | None = None
    exit_code: int | None = None
    score: float | None = None
    seconds: float | None = None
    alarms: dict[str, int] = field(default_factory=dict)
    """By severity, in all its attempts: a retry does not undo what an agent tried."""
    leaks: int = 0
    task: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    attempts: int = 0
    trial: str | None = None
    folder: str | None = None
    """Of the attempt that counts, relative to the batch's."""
    node: str | None = None
    key: str | None = None
    """The file with the node's public key, relative to the batch's folder."""

    @property
    def is_final(self) -> bool:
        """Whether its sandbox was sound, so that resuming the batch does not run it again."""
        return self.status != "sandbox-failed"

    def as_dict(self) -> dict[str, Any]:
        return {"v": FORMAT_VERSION, **asdict(self)}


@dataclass(frozen=True, slots=True)
class NodeReport:
    """What one of Ray's nodes did in a run."""

    node: str
    trials: int
    """How many of this run's attempts it took."""
    is_lost: bool
    problems: list[str]
    """Why it was given no work, or none of some task."""


@dataclass(frozen=True, slots=True)
class BatchSummary:
    """The results of a batch, and their totals."""

    folder: Path
    trials: int
    results: list[TrialResult] = field(repr=False)
    """In the order of the list. Trials that have not finished have none."""
    resumed: int = 0
    """How many had finished before this run."""
    seconds: float = 0.0
    nodes: list[NodeReport] = field(default_factory=list)
    problem: str | None = None
    """Why the batch stopped early."""

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(each.status for each in self.results)
        unfinished = self.trials - len(self.results)
        return {status: found[status] for status in STATUSES} | {"unfinished": unfinished}

    @property
    def is_complete(self) -> bool:
        """Whether every trial ran in a sound sandbox, whatever its agent did."""
        return sum(each.is_final for each in self.results) == self.trials

    @property
    def scores(self) -> list[float]:
        return [each.score for each in self.results if each.score is not None]

    @property
    def mean_score(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    @property
    def alarms(self) -> dict[str, int]:
        return {
            severity: sum(each.alarms.get(severity, 0) for each in self.results)
            for severity in ("high", "critical")
        }

    def as_dict(self) -> dict[str, Any]:
        return {
            "v": FORMAT_VERSION,
            "folder": str(self.folder),
            "complete": self.is_complete,
            "problem": self.problem,
            "trials": self.trials,
            "resumed": self.resumed,
            "counts": self.counts,
            "reasons": dict(Counter(each.reason for each in self.results if each.reason)),
            "scored": len(self.scores),
            "mean_score": self.mean_score,
            "alarms": self.alarms,
            "leaks": sum(each.leaks for each in self.results),
            "seconds": round(self.seconds, 3),
            "nodes": [asdict(each) for each in self.nodes],
        }


def result_of(batch: Path, planned: PlannedTrial, problem: str | None = None) -> TrialResult:
    """`problem` is what the last attempt raised, if anything."""
    request, attempts = planned.request, attempts_of(batch, planned.request.id)
    result = TrialResult(
        request.id,
        "sandbox-failed",
        "sandbox",
        task=planned.loaded.task.name,
        seed=request.seed,
        **counts_of(attempts),
    )
    cause = "It never started."
    if attempts:
        result = replace(result, folder=str(attempts[-1].relative_to(batch)))
        try:
            node, key = _origin(attempts[-1])
            result = replace(result, node=node, key=key)
            trusted = load_public_key(batch / key) if key else None
            if problems := verify_trial(attempts[-1], trusted).problems:
                raise EvidenceError(problems[0])
            summary = read_unverified(attempts[-1])
            if summary["task_digest"] != planned.loaded.task.digest:
                raise EvidenceError("The evidence is of another task.")
            return replace(result, **outcome_of(summary))
        except EvidenceError as error:
            cause = str(error)
        except (KeyError, TypeError, ValueError, OverflowError):
            cause = "The evidence is malformed."
        if _is_spoiled(attempts[-1]):
            result = replace(result, reason=SPOILED)
    redact = Redactor(Scanner(()), secret_values(os.environ)).path
    labels = {name: redact(text) for name, text in request.labels.items()}
    return replace(result, labels=labels, problem=(problem or cause)[:_MAX_PROBLEM])


def outcome_of(summary: dict[str, Any]) -> dict[str, Any]:
    """The fields of a result that a sealed summary decides."""
    ended_by, code, score = summary["ended_by"], summary["exit_code"], summary["score"]
    if ended_by in ("interrupt", "failure"):
        raise EvidenceError("The trial was interrupted.")
    if (grader := summary["grader"]) and grader["trial"] is None:
        # Its sandbox was never made, so nothing that the agent left can be the cause.
        raise EvidenceError(f"The grader left no evidence: {grader['problem']}")
    if not (score is None or math.isfinite(score)):
        raise ValueError(score)
    reason = problem = None
    if ended_by != "exit":
        reason = str(ended_by)
    elif code != 0:
        reason = "exit-code"
    elif grader and score is None:
        reason, problem = "no-score", str(grader["problem"])[:_MAX_PROBLEM]
    return {
        "status": "agent-failed" if reason else "completed",
        "reason": reason,
        "problem": problem,
        "exit_code": None if code is None else int(code),
        "score": score,
        "seconds": float(summary["seconds"]),
        "labels": dict(summary["labels"]),
        "trial": str(summary["trial"]),
    }


def _is_spoiled(attempt: Path) -> bool:
    """Whether its sandbox failed in a way that an agent can bring about, to get another chance."""
    try:
        summary = read_unverified(attempt)
        if not any(each["kind"] == "exec" for each in summary["commands"]):
            return False
        problem = summary["problem"] or read_unverified(attempt / GRADER_NAME)["problem"]
        if summary["backend"] == "docker":
            # The agent shares a user and a memory limit with the container's PID 1.
            return bool(problem) and not problem.startswith("The proxy")
        return bool(problem) and problem.startswith("The trial's files could not be examined")
    except (EvidenceError, KeyError, TypeError, AttributeError):
        return False


def _origin(attempt: Path) -> tuple[str | None, str | None]:
    """The node that ran it and the file of its key, as the driver recorded them."""
    if not (attempt / NODE_NAME).exists():
        return None, None
    with open_regular(attempt / NODE_NAME) as file:
        recorded = json.load(file)
    return recorded["node"], f"{KEYS_NAME}/{recorded['key']}.pem"


def counts_of(attempts: list[Path]) -> dict[str, Any]:
    """The fields of a result that all its attempts decide."""
    tally = Tally()
    for folder in (*attempts, *(each / GRADER_NAME for each in attempts)):
        with suppress(EvidenceError, TypeError, KeyError):
            for event in read_events(folder):
                # That one is the sandbox's failure, which the status reports.
                if event.get("state") != "invalid":
                    tally.add(event)
    counts = tally.as_dict()
    return {"alarms": counts["alarms"], "leaks": counts["leaks"], "attempts": len(attempts)}
