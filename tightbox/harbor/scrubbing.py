"""Keeps Harbor from editing sealed evidence.

It blanks the values of secret variables throughout a trial's folder, even one such as `test` that
occurs by chance, and has no setting for that. So its function is wrapped. The trial itself keeps
those values out of the evidence.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from harbor.trial import trial
from harbor.utils.redaction import scrub_file_text

_LIKE_A_KEY = re.compile(r"(?=.*\d)[\w+=-]{24,}")

# Not found by their names or content, which the agent's downloaded files could copy.
_spared: set[Path] = set()


def spare(evidence: Path) -> None:
    _spared.add(evidence)
    vars(trial)["scrub_file_text"] = _scrub


def _scrub(path: Path, text: str, secrets: Sequence[str]) -> str:
    if not _spared.isdisjoint(path.resolve().parents):
        # A key may come by a way that the trial cannot see, and matters more than the seal.
        secrets = [each for each in secrets if _LIKE_A_KEY.fullmatch(each)]
    return str(scrub_file_text(path, text, secrets))
