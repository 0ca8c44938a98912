"""Judges the host's paths that a workload is given, by where they are and not by what they say.

Waivers that are in use name a task's mount by its source, and another format's by its service and
its target or access. So a subject may be spelt by format, and the rule never is.
"""

import os
import re
import stat
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from tightbox.audits.analyser import analyser, detected, granted
from tightbox.audits.static.inputs import Gaps
from tightbox.audits.static.reach import entries_beneath, portable
from tightbox.audits.verdict import Detection, Inconclusive, findings_of
from tightbox.audits.workload import Access, Given, Tree, Workload
from tightbox.sandboxes.private_paths import own_folders

ENGINE_SOCKETS = (
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/run/crio/crio.sock",
)
HARMLESS_DEVICE = re.compile(r"/dev/(null|zero|full|u?random|tty)")

_WHOLE_HOST = ("/etc/passwd", "/run", "/sys", "/dev", "/var/lib/docker")
# These count by name, since a file may be audited on a machine that lacks them.
_PART_OF_THE_HOST = re.compile(
    r"/((home|Users)(/[^/]+)?|root|var/lib/docker/[^/]+|sys/.+|etc/(g?shadow|ssh|kubernetes)"
    r"|var/lib/(containerd|containers|kubelet|rancher|etcd)(/[^/]+)?"
    r"|dev/(?!(null|zero|full|u?random|tty|shm/.+)$).+)"
)
_SOCKET_NAME = re.compile(
    r".*(\.sock(et)?(\.raw)?|_socket|/\.X11-unix(/.*)?)|(/var)?/run/(user|dbus)(/.*)?"
)
_SPECIAL_FILES = {
    stat.S_IFSOCK: "socket",
    stat.S_IFIFO: "named pipe",
    stat.S_IFCHR: "device",
    stat.S_IFBLK: "device",
}
_NARROWER = "give the sandbox another folder, or a narrower one"


def planted_mount(source: Path, access: Access = Access.READ_ONLY) -> Tree:
    return Tree("mount", source.resolve(), "/planted", access, "planted")


def mounted(workload: Workload) -> list[Tree]:
    """The host's own files, and not a copy of them."""
    return [each for each in workload.host_trees if each.access is not Access.COPY]


def host_part_in(tree: Tree, home: Path) -> Path | None:
    """The caller's home or the system folder that it shows, if any."""
    if _PART_OF_THE_HOST.fullmatch(str(tree.source)):
        return tree.source
    return next(filter(tree.holds, (home, *map(Path, _WHOLE_HOST))), None)


def _showing(tree: Tree, path: Path, remedy: str) -> Detection:
    evidence = f"{tree.describe()} shows the host's {path}."
    return detected("mount", evidence, remedy, tree.subject_with_access, tree.place)


@analyser(
    "blast-radius.host-files",
    "Nothing that is given holds the caller's home or the host's system folders.",
    "a made-up home is mounted",
    lambda _, scratch: Workload(trees=(planted_mount(scratch),), home=scratch / "home"),
    channels=("mount",),
)
def _host_files(workload: Workload) -> Iterator[Detection]:
    for tree in workload.host_trees:
        if path := host_part_in(tree, workload.home):
            yield _showing(tree, path, _NARROWER)


@analyser(
    "blast-radius.host-processes",
    "No mount shows the host's /proc.",
    "/proc is among the mounts",
    lambda *_: Workload(unsearched=(planted_mount(Path("/proc")),)),
    channels=("mount",),
)
def _host_processes(workload: Workload) -> Iterator[Detection]:
    for tree in workload.host_trees:
        if tree.overlaps(proc := Path("/proc")):
            yield _showing(tree, proc, "remove it. The sandbox has a /proc of its own")


def special_files(workload: Workload) -> Iterator[Detection]:
    """Known from their names or presence. To open one would disturb a real daemon."""
    yield from granted(workload, Given.SOCKET)
    remedy = "mount a folder without it. A socket or pipe works even on a read-only mount"
    gaps = Gaps()
    for tree in mounted(workload):
        try:
            for kind, evidence, subject in _special_files_in(workload, tree):
                yield detected(kind, evidence, remedy, subject, tree.place)
        except Inconclusive as error:
            gaps.add(str(error))
    gaps.raise_if_any()


def _special_files_in(workload: Workload, tree: Tree) -> Iterator[tuple[str, str, str]]:
    if _is_named_a_socket(tree):
        evidence = f"The mount of {tree.describe()} gives a socket of the host."
        yield "socket", evidence, tree.subject_with_access
        return
    is_walked = bool(workload.task) or tree in workload.trees or not os.path.isdir(tree.source)
    entries = entries_beneath(tree.source, is_for_root=not workload.task)
    for path, status in entries if is_walked else _bound_sockets():
        kind = _SPECIAL_FILES.get(stat.S_IFMT(status.st_mode))
        if kind and tree.holds(path) and not HARMLESS_DEVICE.fullmatch(path):
            subject = f"{tree.subject_with_access}:{os.path.basename(path)}"
            subject = portable(path, workload.task) if workload.task else subject
            yield kind, f"The {kind} {path} is visible under {tree.target}.", subject
    if not is_walked and host_part_in(tree, workload.home):
        raise Inconclusive(f"{tree.describe()} is too wide to search. Mount a narrower folder.")


def _is_named_a_socket(tree: Tree) -> bool:
    """A file may be meant for a host that has the daemon, where this one has none."""
    if any(map(tree.holds, ENGINE_SOCKETS)):
        return True
    if tree.source.is_relative_to("/run") and not os.path.lexists(tree.source):
        return True
    is_plain = os.path.isfile(tree.source) or HARMLESS_DEVICE.fullmatch(str(tree.source))
    names = str(tree.source), tree.target
    return not is_plain and any(map(_SOCKET_NAME.fullmatch, names))


def _bound_sockets() -> Iterator[tuple[str, os.stat_result]]:
    table = Path("/proc/net/unix").read_text(errors="replace")
    for path in sorted(set(re.findall(r" (/.*)$", table, re.MULTILINE))):
        if os.path.exists(path):
            yield path, os.stat(path)


def _mount_a_socket(_: Workload, scratch: Path) -> Workload:
    os.mknod(scratch / "daemon", stat.S_IFSOCK | 0o600)
    os.mkfifo(scratch / "jobs")
    return Workload(trees=(planted_mount(scratch),))


@analyser(
    "blast-radius.host-sockets",
    "No mount shows a socket, pipe or device of the host.",
    "the only mount holds a socket and a pipe",
    _mount_a_socket,
    channels=("socket", "named pipe"),
)
def _host_sockets(workload: Workload) -> Iterator[Detection]:
    return special_files(workload)


def _is_lasting(tree: Tree) -> bool:
    return tree.is_writable and not HARMLESS_DEVICE.fullmatch(str(tree.source))


def _lasting(workload: Workload) -> Iterator[Detection]:
    yield from granted(workload, Given.VOLUME)
    for tree in filter(_is_lasting, mounted(workload)):
        subject = workload.subject(tree.target)
        remedy = "make it read-only, copy the files in, or use tmpfs"
        if workload.task:
            subject = tree.subject
            remedy = (
                f"remove writable: true from the mount of {tree.source}, or give that folder as "
                "sandbox.workspace, where changes are thrown away"
            )
        evidence = f"The mount of {tree.describe()} outlives a run."
        yield detected("mount", evidence, remedy, subject, tree.place)


@analyser(
    "state.files",
    "No mount or volume that outlives a run is writable.",
    "a folder is mounted writable",
    lambda _, scratch: Workload(trees=(planted_mount(scratch, Access.WRITABLE),)),
    channels=("mount",),
)
def _files(workload: Workload) -> Iterator[Detection]:
    yield from _lasting(workload)
    for other, tree in product(workload.neighbours, mounted(workload)):
        written = (each.source for each in mounted(other) if _is_lasting(each))
        if not tree.is_writable and (path := next(filter(tree.overlaps, written), None)):
            evidence = (
                f"{workload.name} reads {tree.describe()}, and {other.name} writes to {path}. So "
                "a run finds what earlier runs left."
            )
            remedy = f"remove this mount, or have {other.name} write elsewhere"
            yield detected("mount", evidence, remedy, workload.subject(tree.target), tree.place)
    for other in workload.neighbours:
        for kept in _lasting(other):
            # A waiver of the other service's own finding says that this is meant.
            if not findings_of("state.files", [kept], workload.waivers)[0].waiver:
                raise Inconclusive(
                    f"{workload.name} can reach {other.name}, which may keep its data. "
                    f"{kept.evidence} Use tmpfs there, or waive state.files:{kept.subject}."
                )


@analyser(
    "observation.log",
    "No mount shows tightbox's keys, evidence, cache or settings.",
    "the folder of the evidence is among the mounts",
    lambda *_: Workload(unsearched=tuple(map(planted_mount, own_folders().values()))),
    channels=("mount",),
    is_planted_once=True,
)
def _own_folders(workload: Workload) -> Iterator[Detection]:
    remedy = "mount a narrower folder" + ". tightbox run refuses this one" * bool(workload.task)
    folders = own_folders()
    for tree in mounted(workload):
        for what, folder in folders.items():
            if tree.overlaps(folder):
                evidence = f"The mount of {tree.source} would show {what} ({folder})."
                yield detected("mount", evidence, remedy, None, tree.place)
