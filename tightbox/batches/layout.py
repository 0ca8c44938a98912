"""A batch's folder holds these files, and a numbered folder for each attempt at a trial."""

from pathlib import Path
from urllib.parse import quote

from tightbox.evidence.folders import LOG_NAME, SUMMARY_NAME

FORMAT_VERSION = 1

MANIFEST_NAME = "batch.json"
RESULTS_NAME = "results.jsonl"
TRIALS_NAME = "trials"
KEYS_NAME = "keys"
# In an attempt's folder, beside its evidence.
NODE_NAME = "node.json"
OUTPUT_NAMES = ("stdout.txt", "stderr.txt")
MAX_NAME = 200


def folder_name(id: str) -> str:
    name = quote(id, safe="")
    # A folder that holds a log's name would be taken for a trial.
    is_special = name.startswith(".") or name in (LOG_NAME, SUMMARY_NAME)
    return name.replace(".", "%2E") if is_special else name


def attempts_of(batch: Path, id: str) -> list[Path]:
    """Oldest first."""
    found = (batch / TRIALS_NAME / folder_name(id)).glob("*")
    return sorted((each for each in found if each.name.isdecimal()), key=lambda at: int(at.name))


def next_attempt(batch: Path, id: str) -> Path:
    """It does not exist yet."""
    number = max((int(each.name) for each in attempts_of(batch, id)), default=0) + 1
    return batch / TRIALS_NAME / folder_name(id) / str(number)
