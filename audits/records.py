"""Keeps the results of live checks for later audits, in one signed file for each set of conditions.

A file that is damaged, or was made for other conditions or with another key, counts as empty.
Nothing here fails an audit: at worst a check is run again.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tightbox.audits.verdict import Control, Finding, Outcome, Result
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import read_start, write_atomically
from tightbox.evidence.folders import check_results_folder
from tightbox.evidence.keys import signing_key

_CONTEXT = b"tightbox results of live checks, format 1\0"
_SUFFIX = ".results"
_MAX_FILE = 4 * 1024 * 1024
_KEPT_FOR = timedelta(days=30)
_REUSABLE = (Outcome.HELD, Outcome.NOT_APPLICABLE)


class Planned(NamedTuple):
    """What is needed of a `Check` to plan an audit without importing it."""

    id: str
    is_quick: bool
    is_slow: bool


class Run(NamedTuple):
    time: float
    result: Result | None
    """None if it did not hold. That is recorded too, so that no earlier result outlasts it."""


@dataclass(frozen=True, slots=True)
class Record:
    plan: Sequence[Planned] = ()
    runs: Mapping[str, Run] = field(default_factory=dict)

    def reusable(self, max_age: timedelta) -> dict[str, tuple[float, Result]]:
        now = time.time()
        return {
            check: (ran, result)
            for check, (ran, result) in self.runs.items()
            if result and result.verdict in _REUSABLE and 0 <= now - ran < max_age.total_seconds()
        }


class Records:
    """This user's records, by the digest of their conditions."""

    def __init__(self) -> None:
        self._folder = check_results_folder()
        self._is_pruned = False

    def read(self, conditions: str) -> Record:
        try:
            data = read_start(self._path(conditions), _MAX_FILE, "record")
            signature, _, payload = data.partition(b"\n")
            public = self._key.public_key()
            public.verify(bytes.fromhex(signature.decode()), _signed(conditions, payload))
        except (EvidenceError, InvalidSignature, ValueError):
            return Record()
        stored = json.loads(payload)
        runs = {
            check: Run(ran, result and result_from_json(result))
            for check, (ran, result) in stored["runs"].items()
        }
        return Record([Planned(*each) for each in stored["plan"]], runs)

    def add(
        self, conditions: str, plan: Sequence[Planned], results: Sequence[Result], began: float
    ) -> None:
        """What held is dated from `began`, so that it never hides a failure seen meanwhile."""
        try:
            with self._locked():
                now, earlier = time.time(), self.read(conditions).runs
                runs = {check: run for check, run in earlier.items() if run.time <= now}
                for each in results:
                    if each.verdict not in _REUSABLE:
                        runs[each.id] = Run(now, None)
                    elif each.id not in runs or runs[each.id].time <= began:
                        runs[each.id] = Run(began, each)
                payload = json.dumps({"plan": plan, "runs": runs}, default=asdict).encode()
                signature = self._key.sign(_signed(conditions, payload)).hex().encode()
                write_atomically(self._path(conditions), signature + b"\n" + payload)
                self._prune()
        except (OSError, EvidenceError):
            with suppress(OSError):
                self._path(conditions).unlink()

    @cached_property
    def _key(self) -> Ed25519PrivateKey:
        return signing_key()

    def _path(self, conditions: str) -> Path:
        return self._folder / f"{conditions}{_SUFFIX}"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)

    def _prune(self) -> None:
        """Those from before the host started can never be reused."""
        if not self._is_pruned:
            self._is_pruned = True
            oldest = min(time.clock_gettime(time.CLOCK_BOOTTIME), _KEPT_FOR.total_seconds())
            for path in self._folder.glob(f"*{_SUFFIX}"):
                with suppress(OSError):
                    if path.lstat().st_mtime < time.time() - oldest:
                        path.unlink()


def result_from_json(fields: dict[str, Any]) -> Result:
    """The reverse of `dataclasses.asdict`."""
    typed: dict[str, Any] = {
        "verdict": Outcome(fields["verdict"]),
        "control": Control(fields["control"]),
        "evidence": tuple(fields["evidence"]),
        "findings": tuple(Finding(**each) for each in fields["findings"]),
    }
    return Result(**(fields | typed))


def _signed(conditions: str, payload: bytes) -> bytes:
    return _CONTEXT + conditions.encode() + b"\0" + payload
