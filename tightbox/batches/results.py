"""A trial's attempts decide its result. A batch's results are summed up, stored and verified here.

Only evidence that verifies says what an agent did.
"""

import fcntl
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tightbox.batches import layout
from tightbox.batches.layout import FORMAT_VERSION, MANIFEST_NAME, RESULTS_NAME, attempts_of
from tightbox.batches.plan import ID_LABEL, PlannedTrial
from tightbox.batches.spec import BatchError, raise_problems
from tightbox.evidence.console import Tally
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular, write_atomically
from tightbox.evidence.folders import GRADER_NAME
from tightbox.evidence.keys import load_public_key
from tightbox.evidence.log import read_events
from tightbox.evidence.redact import Redactor
from tightbox.evidence.seal import read_unverified
from tightbox.evidence.text import printable
from tightbox.evidence.verify import Verification, signer_among, verify_trial
from tightbox.netpolicy.backends import BACKENDS
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.scanner.scanner import REDACTED, Scanner
from tightbox.netpolicy.secret_patterns import secret_values

SPOILED = "spoiled"
"""The reason for a failure of the sandbox that the agent may have caused. It earns no retry."""

_MAX_PROBLEM = 2000
# A line has these only with a score of 0 or None, and never if an earlier release wrote it.
_NO_OUTPUT: dict[str, Any] = {"grader_output": None, "grader_stderr": None}

type Status = Literal["completed", "agent-failed", "sandbox-failed"]

STATUSES: tuple[Status, ...] = ("completed", "agent-failed", "sandbox-failed")

_START_AFRESH = "Undo that to resume, or choose a new folder."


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
    grader_output: str | None = None
    grader_stderr: str | None = None
    """The ends of the grader's two streams, if its score is 0 or None."""

    @property
    def is_final(self) -> bool:
        """Whether its sandbox was sound, so that resuming the batch does not run it again."""
        return self.status != "sandbox-failed"

    def as_dict(self) -> dict[str, Any]:
        line = {"v": FORMAT_VERSION, **asdict(self)}
        return {
            key: each for key, each in line.items() if each is not None or key not in _NO_OUTPUT
        }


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
        **_counts_of(attempts),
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
            return replace(result, **_outcome_of(summary))
        except EvidenceError as error:
            cause = str(error)
        except (KeyError, TypeError, ValueError, OverflowError):
            cause = "The evidence is malformed."
        if _is_spoiled(attempts[-1]):
            result = replace(result, reason=SPOILED)
    redact = Redactor(Scanner(()), secret_values(os.environ)).path
    labels = {name: redact(text) for name, text in request.labels.items()}
    return replace(result, labels=labels, problem=(problem or cause)[:_MAX_PROBLEM])


def _outcome_of(summary: dict[str, Any]) -> dict[str, Any]:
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
        **(_output_of(grader) if grader and not score else _NO_OUTPUT),
    }


def _output_of(grader: dict[str, Any]) -> dict[str, Any]:
    return {f"grader_{name}": str(grader[name])[-_MAX_PROBLEM:] for name in ("output", "stderr")}


def _is_spoiled(attempt: Path) -> bool:
    """Whether its sandbox failed in a way that an agent can bring about, to get another chance."""
    try:
        summary = read_unverified(attempt)
        if not any(each["kind"] == "exec" for each in summary["commands"]):
            return False
        problem = summary["problem"] or read_unverified(attempt / GRADER_NAME)["problem"]
        if (backend := BACKENDS.get(str(summary["backend"]))) and backend.exposes_init:
            return bool(problem) and not problem.startswith("The proxy")
        return bool(problem) and problem.startswith("The trial's files could not be examined")
    except (EvidenceError, KeyError, TypeError, AttributeError):
        return False


def _origin(attempt: Path) -> tuple[str | None, str | None]:
    """The node that ran it and the file of its key, as the driver recorded them."""
    if not (attempt / layout.NODE_NAME).exists():
        return None, None
    with open_regular(attempt / layout.NODE_NAME) as file:
        recorded = json.load(file)
    return recorded["node"], f"{layout.KEYS_NAME}/{recorded['key']}.pem"


def _counts_of(attempts: list[Path]) -> dict[str, Any]:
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


class ResultStore:
    """A batch's folder, which one run holds at a time. Its methods block."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.results: dict[str, TrialResult] = {}
        self._held = ExitStack()

    def open(self, plan: Sequence[PlannedTrial]) -> None:
        """Lock the folder, and find what has finished. Nothing in it changes yet."""
        with self._writing():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            self._held.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatchError(
                    f"Another batch is running in {self.folder}. Wait, or choose a new folder."
                ) from None
            self._compare(plan)
            written = {each.id: each for each in _read_results(self.folder) if each.is_final}
            for planned in plan:
                id = planned.request.id
                result = written.get(id)
                # A run may have been killed between a trial's seal and its line.
                if result is None and attempts_of(self.folder, id):
                    result = result_of(self.folder, planned)
                if result and result.is_final:
                    self.results[id] = result

    def begin(self, plan: Sequence[PlannedTrial]) -> None:
        """Write the manifest, and the lines of the trials that have finished."""
        trials = {
            each.request.id: {"task": each.loaded.digest, "trial": each.request.digest}
            for each in plan
        }
        manifest = json.dumps({"v": FORMAT_VERSION, "trials": trials}) + "\n"
        with self._writing():
            write_atomically(self.folder / MANIFEST_NAME, manifest.encode())
            lines = b"".join(map(_line_of, self.results.values()))
            write_atomically(self.folder / RESULTS_NAME, lines)

    def add(self, result: TrialResult) -> None:
        # Not synced: a line that is lost is made again from the evidence.
        with self._writing(), open(self.folder / RESULTS_NAME, "ab") as file:
            file.write(_line_of(result))
        self.results[result.id] = result

    def close(self) -> None:
        self._held.close()

    def _compare(self, plan: Sequence[PlannedTrial]) -> None:
        if not (self.folder / MANIFEST_NAME).exists():
            if any(not name.startswith(".") for name in os.listdir(self.folder)):
                raise BatchError(f"{self.folder} holds files, and no batch. Choose a new folder.")
            return
        before, problems = _read_manifest(self.folder), []
        for each in plan:
            if not (recorded := before.pop(each.request.id, None)):
                continue
            if recorded["task"] != each.loaded.digest:
                what = f"{each.loaded.task.path}, its fixture, its grader or what it is held to"
            elif recorded["trial"] != each.request.digest:
                what = f"{each.place}: the trial {quoted(each.request.id)}"
            else:
                continue
            problems.append(f"{what} has changed since {self.folder} began. {_START_AFRESH}")
        gone = [f"The trial {quoted(id)} of {self.folder} was removed." for id in before]
        raise_problems([*problems, *(f"{each} {_START_AFRESH}" for each in gone)])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise BatchError(
                f"Cannot keep the batch in {self.folder}: {cause}. Choose a folder that you can "
                "write to."
            ) from None


def _read_manifest(folder: Path) -> dict[str, dict[str, str]]:
    """The digests of each trial, by its id."""
    path = folder / MANIFEST_NAME
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["v"] == FORMAT_VERSION:
            return {
                id: {part: str(recorded[part]) for part in ("task", "trial")}
                for id, recorded in manifest["trials"].items()
            }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise BatchError(
        f"{path} is not a manifest of format {FORMAT_VERSION}. It is damaged, or needs a newer "
        "tightbox."
    )


def _read_results(folder: Path) -> Iterator[TrialResult]:
    """A line that is torn or damaged is passed over."""
    if not (folder / RESULTS_NAME).is_file():
        return
    with open(folder / RESULTS_NAME, "rb") as file:
        for line in file:
            try:
                found = _NO_OUTPUT | json.loads(line)
                result = TrialResult(**{key.name: found[key.name] for key in fields(TrialResult)})
            except (ValueError, KeyError, TypeError, RecursionError):
                continue
            is_sound = isinstance(result.id, str) and isinstance(result.score, int | float | None)
            if is_sound and found.get("v") == FORMAT_VERSION and result.status in STATUSES:
                yield result


def _line_of(result: TrialResult) -> bytes:
    return json.dumps(result.as_dict()).encode() + b"\n"


def verify_batch(folder: Path, keys: Sequence[Ed25519PublicKey]) -> Verification:
    """Whether every trial has one line, and every line says what its seal says.

    Raises `BatchError` if the folder has no manifest.
    """
    lines: dict[str, list[TrialResult]] = {id: [] for id in _read_manifest(folder)}
    problems, events = [], 0
    for result in _read_results(folder):
        if result.id in lines:
            lines[result.id].append(result)
        else:
            problems.append(f"{printable(result.id)}: It is not in the manifest.")
    for id, results in lines.items():
        attempts = attempts_of(folder, id)
        if len(results) != 1:
            found = [f"It has {len(results)} lines in {RESULTS_NAME}."]
        elif not results[0].is_final:
            found = ["Its sandbox failed."]
        elif not attempts or results[0].folder != str(attempts[-1].relative_to(folder)):
            found = ["Its evidence is missing, or is not its last attempt's."]
        else:
            verified = verify_trial(attempts[-1], signer_among(keys, attempts[-1]))
            events += verified.events
            found = list(verified.problems or _mismatches(results[0], attempts))
        problems += [f"{printable(id)}: {each}" for each in found]
    return Verification(not problems, tuple(problems), events)


def _mismatches(result: TrialResult, attempts: list[Path]) -> Iterator[str]:
    try:
        summary = read_unverified(attempts[-1])
        facts = _outcome_of(summary) | _counts_of(attempts)
        if result.grader_output is result.grader_stderr is None:
            facts |= _NO_OUTPUT
        sealed = replace(result, task=summary["task"], seed=summary["seed"], **facts)
    except (EvidenceError, KeyError, TypeError, ValueError, OverflowError):
        sealed = None
    if sealed != result:
        yield f"Its line in {RESULTS_NAME} is not what its evidence says."
    elif (label := result.labels.get(ID_LABEL)) != result.id and REDACTED not in str(label):
        yield "Its evidence is another trial's."
