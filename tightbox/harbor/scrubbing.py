"""Keeps Harbor from editing sealed evidence.

It blanks the values of secret variables throughout a trial's folder, even one such as `test` that
occurs by chance, and has no setting for that. So its function is wrapped. The trial itself keeps
those values out of the evidence.
"""

from collections.abc import Sequence
from pathlib import Path

from harbor.trial import trial
from harbor.utils.redaction import scrub_file_text

# Not found by their names or content, which the agent's downloaded files could copy.
_spared: set[Path] = set()


def spare(evidence: Path) -> None:
    _spared.add(evidence)
    vars(trial)["scrub_file_text"] = _unless_evidence


def _unless_evidence(path: Path, text: str, secrets: Sequence[str]) -> str:
    is_evidence = not _spared.isdisjoint(path.resolve().parents)
    return text if is_evidence else scrub_file_text(path, text, secrets)
