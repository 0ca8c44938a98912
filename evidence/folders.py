"""Where tightbox keeps things, what a trial's folder holds, and how such folders are found."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tightbox.evidence.errors import EvidenceError
from tightbox.system.xdg import config_folder as config_folder
from tightbox.system.xdg import xdg_folder

LOG_NAME = "events.jsonl"
SUMMARY_NAME = "trial.json"
ARTIFACTS_NAME = "artifacts"
GRADER_NAME = "grader"
MOCK_STATE_NAME = "mocks.json"

_MAX_DEPTH = 8
_MAX_FOLDERS = 200_000

_ADVICE = "Give a trial's folder, or a folder that holds some."


def state_folder() -> Path:
    return xdg_folder("XDG_STATE_HOME", ".local/state")


def cache_folder() -> Path:
    return xdg_folder("XDG_CACHE_HOME", ".cache")


def check_results_folder() -> Path:
    return state_folder() / "checks"


def key_folder() -> Path:
    # Apart from the state folder, so that handing over every trial does not hand over the key.
    return xdg_folder("XDG_DATA_HOME", ".local/share") / "keys"


def user_alarms_file() -> Path | None:
    """None only if the user has none: a file that cannot be read must not pass for that."""
    folder = config_folder()
    is_closed = os.path.isdir(folder) and not os.access(folder, os.X_OK)
    names = (folder / "alarms.yaml", folder / "alarms.yml")
    return next((path for path in names if is_closed or os.path.lexists(path)), None)


def new_trial_id() -> str:
    """Sorts by starting time, to the microsecond."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{os.urandom(4).hex()}"


def trials_folder() -> Path:
    return state_folder() / "trials"


def default_trial_folder(trial_id: str) -> Path:
    return trials_folder() / trial_id


def create_trial_folder(path: Path) -> int:
    """Make a trial's folder and its empty log. The caller owns the log's descriptor."""
    taken = EvidenceError(f"{path} already holds a trial's evidence. Choose a new folder.")
    try:
        if _holds_evidence(path):
            raise taken
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        (path / ARTIFACTS_NAME).mkdir(mode=0o700, exist_ok=True)
        try:
            # O_EXCL settles a race between two trials for one folder.
            log = os.open(path / LOG_NAME, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise taken from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise EvidenceError(
            f"Cannot keep evidence in {path}: {cause}. Choose a folder that you can write to."
        ) from error
    # The lock lasts while any process has this descriptor, which is how `is_being_written` knows.
    with suppress(OSError):
        fcntl.flock(log, fcntl.LOCK_EX)
    return log


def is_being_written(folder: Path) -> bool:
    """Whether a trial's process, or its proxy, still has the log."""
    try:
        log = os.open(folder / LOG_NAME, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        # Where the file system has no locks, only a seal shows that the trial is over.
        return isinstance(error, BlockingIOError) or not (folder / SUMMARY_NAME).exists()
    finally:
        os.close(log)
    return False


def _holds_evidence(path: Path) -> bool:
    if is_trial(path):
        return True
    artifacts = path / ARTIFACTS_NAME
    return artifacts.is_symlink() or artifacts.is_file() or any(artifacts.glob("*"))


class Search:
    """Finds the trials that the paths name or hold.

    `folders` has the trials, and `unsearched` each folder that might hide one, and why.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.unsearched: list[str] = []
        self._searched = 0
        found: dict[str, Path] = {}
        for path in paths:
            for folder in self._under_argument(path):
                found.setdefault(os.path.realpath(folder), folder)
        self.folders = list(found.values())

    def _under_argument(self, path: Path) -> list[Path]:
        if path.name in (LOG_NAME, SUMMARY_NAME) and os.path.isfile(path):
            path = path.parent
        try:
            os.scandir(path).close()
        except OSError as error:
            raise EvidenceError(f"{path}: {error.strerror}. {_ADVICE}") from None
        if folders := list(self._walk(path, 0)):
            return folders
        raise EvidenceError(f"{path} holds no trial within {_MAX_DEPTH} levels. {_ADVICE}")

    def _walk(self, folder: Path, depth: int) -> Iterator[Path]:
        self._searched += 1
        if self._searched > _MAX_FOLDERS:
            raise EvidenceError(f"There are over {_MAX_FOLDERS:,} folders to search. Name fewer.")
        try:
            with os.scandir(folder) as listing:
                inner = sorted(each.name for each in listing if os.path.isdir(each))
        except OSError as error:
            self.unsearched.append(f"{folder}: {error.strerror}")
            return
        if is_trial(folder):
            yield folder
            # A sandbox chose what is in artifacts/, and could pass some of it off as a trial.
            inner = [name for name in inner if name not in (ARTIFACTS_NAME, GRADER_NAME)]
        for path in (folder / name for name in inner):
            if os.path.islink(path):
                if is_trial(path):
                    yield path
                else:
                    self.unsearched.append(f"{path}: it is a link")
            elif depth < _MAX_DEPTH:
                yield from self._walk(path, depth + 1)
            else:
                self.unsearched.append(f"{path}: it is over {_MAX_DEPTH} levels deep")


def is_trial(folder: Path) -> bool:
    return os.path.lexists(folder / LOG_NAME) or os.path.lexists(folder / SUMMARY_NAME)
