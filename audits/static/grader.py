"""Finds the grader's files among what the agent can read."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Access, Tree, Workload
from tightbox.netpolicy.task import Grader


def _leave_copies(workload: Workload, scratch: Path) -> Workload:
    task = replace(task_of(workload), grader=Grader("true", scratch))
    return Workload(trees=(Tree("mount", scratch, "/data", Access.READ_ONLY, "."),), task=task)


@analyser(
    "observation.grader",
    "Nothing that the agent can read holds a copy of a grader's file.",
    "a made-up grader's folder is mounted",
    _leave_copies,
    channels=("mount",),
)
def _grader(workload: Workload) -> Iterator[Detection]:
    grader = task_of(workload).grader
    if not (grader and (source := grader.source)):
        raise NotApplicable("The task has no grader's files.")
    for tree in (each for each in workload.trees if each.kind == "mount"):
        if source.is_relative_to(tree.source) or tree.source.is_relative_to(source):
            yield Detection(
                "mount",
                f"{tree.place}: the mount of {tree.source} would show the grader's files "
                f"({source}).",
                f"{tree.place}: mount a narrower folder. tightbox run refuses this one.",
                line=tree.place.line,
            )
