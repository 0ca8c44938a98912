"""A batch's manifest and results are written, read and verified here."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tightbox.batches.layout import FORMAT_VERSION, MANIFEST_NAME, RESULTS_NAME, attempts_of
from tightbox.batches.plan import ID_LABEL, PlannedTrial
from tightbox.batches.results import STATUSES, TrialResult, counts_of, outcome_of, result_of
from tightbox.batches.spec import BatchError, raise_problems
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import write_atomically
from tightbox.evidence.seal import read_unverified
from tightbox.evidence.text import printable
from tightbox.evidence.verify import Verification, signer_among, verify_trial
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.scanner.scanner import REDACTED

_START_AFRESH = "Undo that to resume, or choose a new folder."
_FIELDS = [each.name for each in fields(TrialResult)]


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
                found = json.loads(line)
                result = TrialResult(**{name: found[name] for name in _FIELDS})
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
        facts = outcome_of(summary) | counts_of(attempts)
        sealed = replace(result, task=summary["task"], seed=summary["seed"], **facts)
    except (EvidenceError, KeyError, TypeError, ValueError, OverflowError):
        sealed = None
    if sealed != result:
        yield f"Its line in {RESULTS_NAME} is not what its evidence says."
    elif (label := result.labels.get(ID_LABEL)) != result.id and REDACTED not in str(label):
        yield "Its evidence is another trial's."
