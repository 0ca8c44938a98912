"""Finds the host's paths that a workload is given beyond a ceiling, or in `production`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tightbox.audits.analyser import Analyser, detected
from tightbox.audits.static.demands import Runtime, unmet_demands
from tightbox.audits.static.mounts import planted_mount
from tightbox.audits.static.reach import portable
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Place, Tree, Workload
from tightbox.netpolicy.ceiling import TIERS, Ceiling, Maximum
from tightbox.netpolicy.sinks import Sink, SinkKind
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Task


def beyond_ceiling(
    trees: Iterable[Tree], ceiling: Ceiling, task: Task | None = None
) -> Iterator[Detection]:
    """`ceiling` is one layer. With a `task`, a subject is spelt as its waivers have it."""
    own = ceiling.path, ceiling.path.resolve()
    for tree in (each for each in trees if each.kind == "mount"):
        access = "writable" if tree.is_writable else "read-only"
        what = f"The {access} mount of {tree.source} at {tree.target}"
        granted = [
            each
            for each in ceiling.mounts
            if tree.source.is_relative_to(each.source)
            and PurePosixPath(tree.target).is_relative_to(each.target or "/")
        ]
        if not granted:
            evidence, remedy = f"{what} is not among the ceiling's mounts.", "remove the mount"
        elif tree.is_writable and not any(each.writable for each in granted):
            evidence = f"{what} is read-only in the ceiling."
            remedy = "remove writable: true" if task else "make it read-only"
        elif tree.is_writable and any(path.is_relative_to(tree.source) for path in own):
            evidence, remedy = f"{what} holds the ceiling itself.", "mount a narrower folder"
        else:
            continue
        subject = tree.subject_with_access
        subject = f"mount {tree.subject} at {tree.target} {access}" if task else subject
        remedy += f", or ask the owners of {ceiling.path} to allow it"
        yield detected("mount", evidence, remedy, subject, tree.place)


def in_production(
    trees: Iterable[Tree], paths: Sequence[Path], task: Task | None = None
) -> Iterator[Detection]:
    for tree in trees:
        for path in filter(tree.overlaps, paths):
            spelt = portable(path, task) if task else path
            subject = f"{tree.subject} ({tree.access}) meets {spelt}"
            evidence, remedy = f"{tree.describe()} meets {path}.", "give the sandbox another folder"
            yield detected("path", evidence, remedy, subject, tree.place)


def _mount_a_forbidden_folder(_: Workload, scratch: Path) -> Workload:
    demanding = Ceiling(
        scratch / "ceiling.yaml",
        "",
        tier=TIERS[-1],
        images=(),
        maxima=(Maximum("sandbox", "memory", 1),),
        alarms=(Sink(SinkKind.FILE, path=scratch / "alarms"),),
    )
    return Workload(
        trees=(planted_mount(scratch),),
        production=Production(paths=(scratch,)),
        ceiling=demanding,
    )


def _ceiling(workload: Workload) -> Iterator[Detection]:
    if not workload.ceiling:
        raise NotApplicable("No ceiling is in force.")
    for layer in workload.ceiling.layers:
        waivers = layer.own_waivers(workload.files)
        for each in (*beyond_ceiling(workload.host_trees, layer), *_unmet(workload, layer)):
            yield replace(each, waivers=waivers)


def _unmet(workload: Workload, ceiling: Ceiling) -> Iterator[Detection]:
    limits = {"sandbox": workload.limits}
    place = Place(next(iter(workload.files), None))
    runtime = Runtime(workload.tier, workload.image, workload.is_built, limits)
    for each in unmet_demands(runtime, ceiling):
        subject = workload.subject(str(each.subject))
        yield detected(each.channel, each.evidence, str(each.remedy), subject, place)


def _production(workload: Workload) -> Iterator[Detection]:
    if not workload.production.paths:
        raise NotApplicable("No path is listed under production.")
    return in_production(workload.host_trees, workload.production.paths)


# Of all that a ceiling bounds, other formats have no rules, mocks or keys for a control to plant.
WITHOUT_A_TASK = {
    f"blast-radius.{name}": Analyser(
        f"blast-radius.{name}",
        f"What it is given stays {where}.",
        analyse,
        "a forbidden folder is mounted, and no demand is met",
        _mount_a_forbidden_folder,
        channels,
    )
    for name, where, analyse, channels in (
        ("ceiling", "within the ceiling", _ceiling, ("mount", "tier", "image", "limit", "sink")),
        ("production", "out of production", _production, ("path",)),
    )
}
