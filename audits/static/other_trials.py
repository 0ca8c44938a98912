"""Finds what other trials left, which would tell an agent what they tried and how they scored."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tightbox.audits.analyser import analyser
from tightbox.audits.static.search.notes import INSTALLED, Kind, Note
from tightbox.audits.static.search.survey import Found, Survey, body_of, found_in_text
from tightbox.audits.static.search.text import evidence_in
from tightbox.audits.static.search.trees import BUILT
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Access, Tree, Workload
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import open_regular
from tightbox.evidence.folders import ARTIFACTS_NAME, SUMMARY_NAME, trials_folder

MAX_RECENT = 200
"""Artifacts have no form of their own, and are compared with those of so many recent trials."""

_SHORTEST_ARTIFACT = 32
_ARTIFACT = re.compile(rb'"path": ("(?:[^"\\]|\\.)*"),\s*"size": (\d+),\s*"sha256": "(\w{64})"')
_WAIVE = "or waive the finding if the task is about it"


def _documents(survey: Survey) -> Iterator[Detection]:
    for found in sorted(survey.find(Kind.EVIDENCE), key=lambda each: len(each.note.via)):
        # Packages carry samples. A trial or a batch is one finding, whatever files it has.
        if not INSTALLED.search(found.note.path):
            note = found.note
            path = note.path if note.via[:1] == ("git",) else note.file
            is_alone = note.via[:1] == ("archive",) or path == found.tree.target
            subject = survey.subject(found.tree, path if is_alone else posixpath.dirname(path))
            yield _detection(found, "document", subject)


def _detection(found: Found, channel: str, subject: str) -> Detection:
    evidence = f"{found.name()} is {found.note.key}."
    return found.detection(channel, evidence, f"{found.removal()}, {_WAIVE}.", subject)


def _summary_in(folder: Path) -> bytes:
    with suppress(OSError, EvidenceError), open_regular(folder / SUMMARY_NAME) as file:
        return file.read(2 * 1024 * 1024)
    return b""


def _within_a_trial(survey: Survey) -> Iterator[Detection]:
    """A tree that is only the artifacts or the output of one holds none of its documents."""
    for tree in (each.tree for each in survey.searched if each.tree.kind not in BUILT):
        if any(evidence_in(_summary_in(folder)) for folder in tree.source.parents):
            note = Note(Kind.EVIDENCE, "part of a trial's folder", tree.target, tree.target)
            yield _detection(Found(tree, note), "folder", tree.subject)


def _copied_artifacts(survey: Survey) -> Iterator[Detection]:
    given = [each for each in survey.searched if each.tree.kind in ("fixture", "mount")]
    try:
        recent = sorted(os.listdir(trials_folder()))[-MAX_RECENT:] if given else []
    except OSError:
        return
    for folder in (trials_folder() / name for name in recent):
        if not os.path.isdir(folder / ARTIFACTS_NAME):
            continue
        for path, size, digest in _ARTIFACT.findall(_summary_in(folder)):
            for each in given if int(size) >= _SHORTEST_ARTIFACT else ():
                for note in each.index.find(Kind.DIGEST, digest.decode()):
                    # An agent may hand back what it was given, which is then older than its trial.
                    own = posixpath.join(each.tree.target, json.loads(path))
                    if each.tree.kind == "fixture" and note.path == own:
                        continue
                    with suppress(OSError):
                        made = (folder / ARTIFACTS_NAME / json.loads(path)).stat().st_mtime_ns
                        if each.listing.files[note.path].st_mtime_ns >= made:
                            what = f"a copy of an artifact of the trial {folder.name}"
                            found = Found(each.tree, note._replace(key=what))
                            yield _detection(found, "artifact", survey.subject_of(found))


def _in_texts(workload: Workload) -> Iterator[Detection]:
    for text in workload.texts:
        if what := evidence_in(body_of(text)):
            yield found_in_text(text, "text", what, _WAIVE, text.subject)


def _mount_evidence(_: Workload, scratch: Path) -> Workload:
    (scratch / "out").mkdir()
    (scratch / SUMMARY_NAME).write_text('{"trial": "20240101-000000-000000-0badf00d"}')
    return Workload(
        trees=(
            Tree("mount", scratch, "/earlier", Access.READ_ONLY, "./earlier"),
            Tree("mount", scratch / "out", "/out", Access.READ_ONLY, "./earlier/out"),
        )
    )


@analyser(
    "state.other-trials",
    "Nothing that the agent can read is the evidence of another trial.",
    "a made-up trial's folder, and a folder in it, are mounted",
    _mount_evidence,
    channels=("document", "folder"),
    is_planted_once=True,
)
def _other_trials(workload: Workload) -> Iterator[Detection]:
    survey = Survey.of(workload)
    yield from survey.remember("trials", lambda: _documents(survey))
    yield from _within_a_trial(survey)
    yield from _copied_artifacts(survey)
    yield from _in_texts(workload)
    yield from survey.gaps()
