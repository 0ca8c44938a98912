"""Finds where cached parts of a baseline no longer hold what they were built with."""

import os
import shlex
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tightbox.audits.analyser import analyser
from tightbox.audits.static.inputs import Gaps
from tightbox.audits.static.search.memo import Memo, key_of
from tightbox.audits.static.search.trees import list_tree
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Access, Tree, Workload
from tightbox.sandboxes.baseline.fixture import copy_fixture
from tightbox.sandboxes.cache import FILES
from tightbox.sandboxes.manifest import differences
from tightbox.system.trees import list_files

_MAX_SHOWN = 20


def _differences(entry: Path) -> list[tuple[str, str]]:
    """An entry in which nothing has moved since it was last found whole is not read again."""
    # No manifest covers a borrowed system's upper layer, which has a folder for each of the host's.
    listing = list_tree(Tree("cached", entry, "/", Access.COPY, "", hidden=(entry / "over",)))
    # What lies in a folder that cannot even be entered has a second name, which is listed.
    is_partial = any(os.access(f"{entry}{gap.path}", os.X_OK) for gap in listing.gaps)
    if is_partial or not (version := listing.version):
        return list(islice(differences(entry), _MAX_SHOWN))
    with Memo() as memo:
        if memo.get(key := key_of("whole", entry, version)):
            return []
        if not (found := list(islice(differences(entry), _MAX_SHOWN))):
            memo.put(key, True)
    return found


def _edit_a_cached_fixture(_: Workload, scratch: Path) -> Workload:
    source, entry = scratch / "source", scratch / "entry"
    source.mkdir()
    entry.mkdir()
    for name in ("changed", "removed"):
        (source / name).write_text("before")
    copy_fixture(source, list_files(source), entry, (os.geteuid(), os.getegid()))
    (entry / FILES / "changed").write_text("BEFORE")
    (entry / FILES / "removed").rename(entry / FILES / "added")
    return Workload(cached=(("fixture", entry),))


@analyser(
    "state.baseline-drift",
    "The cached baseline holds what it held when it was built.",
    "a cached fixture has a file changed, one added and one removed",
    _edit_a_cached_fixture,
    channels=("changed", "added", "removed"),
    is_planted_once=True,
)
def _baseline_drift(workload: Workload) -> Iterator[Detection]:
    """These have no subject, so no waiver can accept one: the cure is always to build again."""
    if not workload.cached:
        raise NotApplicable("It stands on no cached baseline.")
    gaps = Gaps()
    for name, entry in workload.cached:
        folder = shlex.quote(str(entry))
        remedy = f"Once no trial runs, remove the folder {folder}. It is built again when needed."
        if name == "setup":
            remedy = "Once no trial runs, run tightbox build --again."
        try:
            for path, kind in _differences(entry):
                inside = "/" + path.partition("/")[2]
                evidence = f"In the cached {name}, {inside} was {kind} after it was built."
                yield Detection(kind, evidence, remedy)
        except (OSError, ValueError) as error:
            gaps.add(f"The cached {name} cannot be compared with its manifest: {error}. {remedy}")
    gaps.raise_if_any()
