"""Mounts a native sandbox's root: read-only layers under throw-away overlays.

`namespaces.build` calls `open_sources`, `stage_root`, `show_limits` and `enter_root`, in that
order. Every write lands on the stage, which ends with the sandbox. Where overlays cannot remove
folders, the places that an agent works in are copied instead. So is a small workspace with
folders, which can then be renamed with no help from PID 1.

Until `enter_root` the host's files are in reach, and a layer may be hostile, so no link in one is
followed.
"""

import os
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from tightbox.sandboxes.cgroups.view import CGROUP_FOLDER, ShownUsage
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init.files import (
    clear,
    make_home,
    make_reachable,
    replace_own_stores,
    write_own_file,
)
from tightbox.sandboxes.layers.layer import parent_of, with_parents
from tightbox.sandboxes.layers.overlay import (
    Area,
    copy_tree,
    holds_attributes,
    is_small,
    subfolders,
)
from tightbox.sandboxes.native import stage
from tightbox.sandboxes.native.cgroup_mounts import mount_cgroups
from tightbox.sandboxes.native.grader_links import (
    AGENTS_ROOT,
    AGENTS_STAGE,
    GraderSpec,
    LinkSanitiser,
)
from tightbox.sandboxes.native.grader_mounts import ANY_SIZE, writable_view
from tightbox.sandboxes.native.step_mounts import StepSpec, attach_mounts, open_mounts
from tightbox.sandboxes.spec import IMAGE_LAYER, Bind, SandboxSpec
from tightbox.sandboxes.userns import Identity, IdRange, open_user_namespace
from tightbox.system import syscalls
from tightbox.system.layout import GRADERS_OWN, WORKSPACE
from tightbox.system.paths import enclosing_mount, is_within, link_destination_in, resolution_steps
from tightbox.system.syscalls import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC

_INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_READ_ONLY_IN_PROC = ("sys", "sysrq-trigger", "irq", "bus", "fs")
# These describe the host, whatever the namespace.
_HIDDEN_IN_PROC = (
    "acpi",
    "asound",
    "cmdline",
    "interrupts",
    "kallsyms",
    "kcore",
    "key-users",
    "keys",
    "latency_stats",
    "sched_debug",
    "scsi",
    "timer_list",
)
_HIDDEN_IN_SYS = ("firmware", "devices/virtual/dmi", "devices/virtual/powercap")

_ROOT = "root"
_PROC = "proc"

_HOST_SETTINGS = ("/usr/etc", "/usr/local/etc", "/usr/local/share/ca-certificates")
_CHANGES = ("snapshot", "setup")
_PLAIN_PATH = re.compile(r"[\w./+-]+", re.ASCII)
# The files and bytes that each start can afford to copy.
_SMALL = 256, 4 * 2**20

_PAGE = 4096
_PLAIN = syscalls.MOUNT_ATTR_NOSUID | syscalls.MOUNT_ATTR_NODEV


@dataclass(frozen=True, slots=True)
class Sources:
    """Detached copies of the host folders that a spec names."""

    layers: Mapping[str, int]
    binds: tuple[tuple[Bind, int], ...]
    stage: int | None


def open_sources(spec: SandboxSpec, volume: int | None) -> Sources:
    """Runs with the caller's own rights, which the sandbox's user may lack."""
    binds = sorted((*spec.tools, *spec.binds), key=lambda bind: bind.target)
    return Sources(
        {name: _open_layer(folder) for name, folder in spec.lowers.items()},
        tuple((bind, _open_bind(bind, spec.identity)) for bind in binds),
        stage.open_room(spec, volume),
    )


def _open_layer(path: str) -> int:
    return _read_only(syscalls.open_tree(path), path)


def _read_only(tree: int, name: str) -> int:
    syscalls.mount_setattr(tree, name, _PLAIN | syscalls.MOUNT_ATTR_RDONLY)
    return tree


def _open_bind(bind: Bind, identity: Identity) -> int:
    tree = syscalls.open_tree(bind.source) if bind.writable else _open_layer(bind.source)
    syscalls.mount_setattr(tree, bind.source, _PLAIN)
    if not identity.privileged:
        return tree
    # The workload is nobody on the host. In this one mount it stands in for the folder's owner.
    owner = os.fstat(tree)
    user, group = identity.workload_owner
    users, groups = [IdRange(owner.st_uid, user, 1)], [IdRange(owner.st_gid, group, 1)]
    if identity.sudo and identity.id and bind.writable:
        # A user with no id in the mount could make no file there. Root's stay a spare id's.
        for ranges, root in zip((users, groups), identity.system_owner, strict=True):
            ranges += [IdRange(root, root, 1)] * (ranges[0].inside != root)
    mapping = open_user_namespace(users, groups)
    try:
        syscalls.mount_setattr(tree, bind.source, syscalls.MOUNT_ATTR_IDMAP, mapping)
    except OSError as error:
        if bind.writable:
            raise SandboxError(
                f"{bind.source} cannot be mounted writable by root: its file system does not "
                "support idmapped mounts. Use a folder on a local disk, or run as an ordinary user."
            ) from error
        # Left as it is, a read-only mount shows only what any user may read.
    finally:
        os.close(mapping)
    return tree


def stage_root(
    spec: SandboxSpec, layers: Mapping[str, int], mount_proc: Callable[[str], None]
) -> list[Area]:
    """The stage is the working folder. It gets the new root in `_ROOT`, and /proc in `_PROC`."""
    host_mounts = syscalls.mount_points()
    for folder in (_ROOT, _PROC, "empty", "upper", "work", "copy", *layers):
        os.mkdir(folder)
    for name, tree in layers.items():
        syscalls.move_mount(tree, name)

    areas: list[Area] = []
    image = [name for name in reversed(spec.lowers) if name.startswith(IMAGE_LAYER)]
    system = [*image, *_folders("system/base", "system/under")]
    _overlay(spec, areas, "", system)
    for folder in spec.borrowed:
        _borrow(spec, areas, folder, host_mounts)
    for folder in _HOST_SETTINGS if spec.borrowed else ():
        if _is_folder(folder) and folder != spec.workspace:
            _empty_folder(spec, areas, folder, 0o755)
    is_step = isinstance(spec, StepSpec)
    if _is_one_mount(spec) and not is_step:
        _make_work_folders(spec)
    elif not is_step:
        # Not on an overlay unless it must be: there, renaming a folder or opening a nameless file
        # can fail.
        if spec.workspace != "/tmp":
            _empty_folder(spec, areas, "/tmp", 0o1777, image)
        _mount_workspace(areas, spec, system)
    if _sees_machine(spec):
        if _agents_area(spec, home := spec.identity.home) and home not in (e.target for e in areas):
            _overlay(spec, areas, home, [])
        for number, folder in enumerate(GRADERS_OWN):
            # Whatever the agent left there is covered.
            _bind_new_folder(spec, f"copy/own-{number}", folder, 0o755)
    before = os.statvfs(".")
    if not is_step:
        _copy_areas(areas, spec)
    stage.limit_stage(spec, before)

    mount_proc(_PROC)
    _mount_point("/proc")
    _mount_sys(_mount_point("/sys"))
    _mount_dev(_mount_point("/dev"))
    if spec.limits.is_on_disk:
        options = stage.shared_memory_options(spec)
        syscalls.mount("tmpfs", _mount_point("/dev/shm"), "tmpfs", MS_NOSUID | MS_NODEV, options)
    else:
        _bind_new_folder(spec, "shm", "/dev/shm", 0o1777)
    return areas


def open_stage() -> int:
    """A read-only mount of the stage, with none of the mounts on it."""
    return _read_only(syscalls.open_tree(".", recursive=False), "the stage")


def _sees_machine(spec: SandboxSpec) -> bool:
    return isinstance(spec, GraderSpec) and spec.sees_machine


def _agents_area(spec: SandboxSpec, target: str) -> list[str]:
    """For a grader that sees the machine, the layers of all that the agent had at this mount."""
    for area in spec.agents_areas if isinstance(spec, GraderSpec) else ():
        if area.target == target:
            return [f"{AGENTS_STAGE}/{area.upper}", *(() if area.is_copy else area.lowers)]
    return []


def _is_one_mount(spec: SandboxSpec) -> bool:
    """As in a container, files can then be renamed or linked into the workspace, and it can go."""
    if isinstance(spec, GraderSpec):
        return spec.sees_machine and all(
            each.target != spec.workspace for each in spec.agents_areas
        )
    targets = (bind.target for bind in spec.binds)
    meets = (is_within(each, spec.workspace) or is_within(spec.workspace, each) for each in targets)
    return bool(spec.image_layers) and not (spec.fixture or any(meets)) and holds_attributes("work")


def _make_work_folders(spec: SandboxSpec) -> None:
    """Those that the image lacks."""
    if not _folders(f"{_ROOT}/tmp"):
        os.chmod(_mount_point("/tmp"), 0o1777)
    home, workspace = spec.identity.home, spec.workspace
    for folder in (*[home] * workspace.startswith(f"{home}/"), workspace):
        if not _folders(_ROOT + folder):
            os.chown(_mount_point(folder), *spec.identity.owner)


def _mount_workspace(areas: list[Area], spec: SandboxSpec, system: Sequence[str]) -> None:
    """It is the workload's own, unless it is a folder of an image with no fixture over it."""
    target, identity = spec.workspace, spec.identity
    if target.startswith(f"{identity.home}/") and not _folders(_ROOT + identity.home):
        os.chown(_mount_point(identity.home), *identity.owner)
    fixture, own = _folders("fixture"), _shown_folders(system, target)
    if fixture and target == WORKSPACE and not identity.has_image:
        own = []
    top = os.stat(own[0]) if own and (identity.has_image or target != WORKSPACE) else None
    is_images = top and own[0].startswith(IMAGE_LAYER)
    mode = stat.S_IMODE(top.st_mode) if top else 0o755
    owner = (top.st_uid, top.st_gid) if top and is_images and not fixture else identity.owner
    if target == "/tmp" and not is_images:
        mode = 0o1777
    _pin_way_to(target)
    _overlay(spec, areas, target, [*fixture, *own], mode, owner)


def _pin_way_to(target: str) -> None:
    """A folder above the workspace must stay in place, or a snapshot would hold it twice.

    A mount point cannot be renamed, whichever view of it has the mount. These views are stacked at
    `target`, where the workspace will cover them.
    """
    place = _mount_point(target)
    for folder in sorted(with_parents([parent_of(target)])):
        above, name = os.path.split(_ROOT + folder)
        syscalls.mount(above, place, None, MS_BIND)
        syscalls.mount("empty", f"{place}/{name}", None, MS_BIND)


def show_limits(spec: SandboxSpec) -> ShownUsage:
    return mount_cgroups(spec.limits, _mount_point(CGROUP_FOLDER), _PROC)


def _copy_areas(areas: list[Area], spec: SandboxSpec) -> None:
    wanted = [] if holds_attributes("work") else ["/tmp", spec.identity.home]
    workspace = _ROOT + spec.workspace
    is_covered = isinstance(spec, GraderSpec) and not spec.sees_machine  # By the agent's.
    if not is_covered and (wanted or (subfolders(workspace) and is_small(workspace, *_SMALL))):
        wanted.append(spec.workspace)
    for number, area in enumerate(areas):
        # A copy would cover the mounts inside it.
        is_innermost = not any(each.target.startswith(f"{area.target}/") for each in areas)
        if area.target in wanted and area.lowers and is_innermost:
            copy_tree(_ROOT + area.target, copy := f"copy/{number}")
            syscalls.detach_mount(_ROOT + area.target)
            syscalls.mount(stage.plain_view(spec, copy), _ROOT + area.target, None, MS_BIND)
            areas[number] = area._replace(upper=copy, is_copy=True)
    home = spec.identity.home
    is_changed = _folders(_ROOT + home) and _folders(*(each + home for each in _CHANGES))
    meets = (is_within(home, each.target) or is_within(each.target, home) for each in areas[1:])
    if home in wanted and is_changed and not any(meets):
        copy_tree(_ROOT + home, "copy/home")
        syscalls.mount("copy/home", _ROOT + home, None, MS_BIND)
        lowers = _folders(*(layer + home for layer in areas[0].lowers))
        areas.append(Area(home, "copy/home", lowers, is_copy=True))


def has_lower_folders(spec: SandboxSpec, areas: Sequence[Area]) -> bool:
    """Whether the task's layers leave a folder on an overlay. Asked on the stage."""
    targets = {area.target for area in areas}
    return not spec.borrowed or any(
        f"{area.target}/{name}" not in targets
        for area in areas
        for lower in area.lowers
        if not area.is_copy and lower.partition("/")[0] in ("fixture", *_CHANGES)
        for name in subfolders(lower)
    )


def views_have_lower_folders(spec: GraderSpec) -> bool:
    """Whether a folder of the agent's is on an overlay. Asked inside the grader's root."""
    for view in filter(subfolders, (spec.workspace, *spec.agents_mounts)):
        with syscalls.closing_fd(os.open(view, os.O_PATH)) as top:
            if syscalls.file_system_type(top) == syscalls.OVERLAYFS_SUPER_MAGIC:
                return True
    return False


def _borrow(spec: SandboxSpec, areas: list[Area], folder: str, host_mounts: list[str]) -> None:
    if not any(point.startswith(f"{folder}/") for point in host_mounts):
        _overlay(spec, areas, folder, [*_folders(f"system/over{folder}"), folder])
        return
    # In a user namespace a lower layer cannot hold a mount, so take this one entry by entry.
    _mount_point(folder)
    for entry in os.scandir(folder):
        inside = _ROOT + entry.path
        if entry.is_dir(follow_symlinks=False):
            if os.access(entry.path, os.R_OK | os.X_OK):
                _borrow(spec, areas, entry.path, host_mounts)
        elif entry.is_symlink():
            if not os.path.lexists(inside):
                os.symlink(os.readlink(entry.path), inside)
        elif entry.is_file() and not os.path.islink(inside):
            _make_mount_point(inside, folder=False)
            _bind_read_only(entry.path, inside)


def _overlay(
    spec: SandboxSpec,
    areas: list[Area],
    target: str,
    base: list[str],
    mode: int = 0o755,
    owner: tuple[int, int] = (-1, -1),
) -> None:
    changes = _folders(*(layer + target for layer in _CHANGES))
    if agents := _agents_area(spec, target):
        changes, base = agents, []
    upper, work = f"upper/{len(areas)}", f"work/{len(areas)}"
    os.mkdir(upper)
    os.mkdir(work)
    # An overlay's top folder takes nothing from the layers beneath.
    if agents or (target and changes):
        status = os.stat(changes[0])
        mode, owner = stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid)
    os.chown(upper, *owner)
    os.chmod(upper, mode)
    lowers = [*changes, *base] or ["empty"]
    options = f"lowerdir={_listed(lowers, work)},upperdir={upper},workdir={work}"
    stage.mount_overlay(spec, _mount_point(target), options)
    areas.append(Area(target, upper, lowers))


def _shown_folders(layers: Sequence[str], target: str) -> list[str]:
    """What an overlay would merge there. A whiteout or a file on the way hides the rest."""
    path = ""
    for name in target.split("/")[1:]:
        path = f"{path}/{name}"
        present = (each for each in layers if os.path.lexists(each + path))
        layers = list(takewhile(lambda each: _is_folder(each + path), present))  # noqa: B023
    return [each + target for each in layers]


def _empty_folder(
    spec: SandboxSpec, areas: list[Area], target: str, mode: int, image: Sequence[str] = ()
) -> None:
    own = _agents_area(spec, target) or _shown_folders(image, target)
    if any(map(os.listdir, own)) or _folders(*(layer + target for layer in _CHANGES)):
        _overlay(spec, areas, target, own, stat.S_IMODE(os.stat(own[0]).st_mode) if own else mode)
        return
    areas.append(Area(target, f"upper/{len(areas)}", ()))
    _bind_new_folder(spec, areas[-1].upper, target, mode)


def _bind_new_folder(spec: SandboxSpec, source: str, target: str, mode: int) -> None:
    os.mkdir(source)
    os.chmod(source, mode)
    syscalls.mount(stage.plain_view(spec, source), _mount_point(target), None, MS_BIND)


def _mount_point(target: str) -> str:
    """A real folder at `target`, in place of whatever else a layer has on the way."""
    path = _ROOT
    for name in target.split("/")[1:]:
        path = f"{path}/{name}"
        if os.path.lexists(path) and not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        if not os.path.lexists(path):
            os.mkdir(path)
    return path


def _folders(*paths: str) -> list[str]:
    """Those that are folders, and are reached through no link."""
    return [
        path
        for path in paths
        if os.path.isdir(path) and os.path.realpath(path) == os.path.abspath(path)
    ]


def _listed(lowers: Sequence[str], prefix: str) -> str:
    """For a mount's options, which hold one page. If need be, short links stand for the folders."""
    if len(text := ":".join(lowers)) < _PAGE // 2 and all(map(_PLAIN_PATH.fullmatch, lowers)):
        return text
    for number, folder in enumerate(lowers):
        os.symlink(os.path.abspath(folder), f"{prefix}.{number}")
    return ":".join(f"{prefix}.{number}" for number in range(len(lowers)))


def enter_root(spec: SandboxSpec, sources: Sources, workspace: int | None) -> int:
    """Returns a read-only view of the workspace, or of the root if that is the workspace's mount.

    `workspace` is a view of another sandbox's.
    """
    proc = syscalls.open_tree(_PROC)
    if _is_one_mount(spec) and not isinstance(spec, GraderSpec):
        own_workspace = _read_only(syscalls.open_tree(_ROOT, recursive=False), "the root")
    else:
        own_workspace = _open_layer(_ROOT + spec.workspace)
    if isinstance(spec, GraderSpec):
        if os.path.isdir(AGENTS_ROOT):
            # The agent may have removed its workspace, or left a link in its place.
            workspace = _open_layer(*_folders(AGENTS_ROOT + spec.workspace) or ["empty"])
        sources, workspace = _throw_away_views(spec, sources, workspace)
    mounted = open_mounts(spec) if isinstance(spec, StepSpec) else []
    os.chdir(_ROOT)
    syscalls.pivot_root(".", ".")
    syscalls.detach_mount(".")
    os.chdir("/")
    # From here a link in a layer can only lead to somewhere inside. Files come before the task's
    # mounts, so that none is written to the host.
    if isinstance(spec, StepSpec):
        _restore_set_id(spec, sources.layers)
        attach_mounts(spec, mounted)
    elif not _sees_machine(spec):
        _place_own_files(spec, sources.layers)
    if workspace is not None:
        syscalls.move_mount(workspace, spec.workspace)
    links = LinkSanitiser(spec, own_workspace) if isinstance(spec, GraderSpec) else None
    _mount_binds(sources.binds, spec.workspace, links)
    # A grader has no network, and its mounts may hold what the agent wrote.
    for path, store in () if links else spec.mounted_stores:
        with suppress(PermissionError):
            _bind_read_only(store, path)
    # Last, since a link through /proc/self/fd would lead to the host folders that are open here.
    syscalls.move_mount(proc, "/proc")
    if links:
        links.sanitise()
    return own_workspace


def _place_own_files(spec: SandboxSpec, layers: Mapping[str, int]) -> None:
    """A grader that sees the machine has these already, as the agent left them."""
    if "snapshot" in layers:
        _unlink_inherited(spec, layers["snapshot"])
    if spec.image_layers or (spec.identity.sudo and not spec.identity.is_sole_user):
        _restore_set_id(spec, layers)
    make_home(spec.identity)
    for file in spec.files:
        write_own_file(file, spec.identity)
    replace_own_stores(spec.own_stores)
    for path in (*(tool.target for tool in spec.tools), *dict(spec.links)):
        make_reachable(path)
    for folder in spec.folders:
        if not os.path.lexists(folder):
            os.makedirs(folder)
    for path, destination in spec.links:
        clear(path)
        os.symlink(destination, path)


def _restore_set_id(spec: SandboxSpec, layers: Mapping[str, int]) -> None:
    """Each file is thereby copied up to the stage, so the cache's copy stays as it is."""
    names = list(spec.lowers)
    first_names: dict[tuple[int, int], str] = {}
    for name, path, mode in spec.set_id:
        above = (layers[each] for each in names[names.index(name) + 1 :])
        is_covered = any(
            os.access(path[1:], os.F_OK, dir_fd=each, effective_ids=True, follow_symlinks=False)
            for each in above
        )
        if not is_covered and os.path.isfile(path) and os.path.realpath(path) == path:
            status = os.stat(path)
            # Copying up would part the names of one file.
            if (first := first_names.setdefault((status.st_dev, status.st_ino), path)) != path:
                os.unlink(path)
                os.link(first, path)
            os.chmod(path, mode)


def _throw_away_views(
    spec: GraderSpec, sources: Sources, workspace: int | None
) -> tuple[Sources, int | None]:
    view = partial(writable_view, spec, has_attributes=holds_attributes("work"))
    binds = tuple(
        (bind, view(tree, f"copy/mount-{number}", spec.limits.disk))
        if bind.target in spec.agents_mounts
        else (bind, tree)
        for number, (bind, tree) in enumerate(sources.binds)
    )
    if workspace is not None:
        sudo = spec.identity.sudo
        workspace = view(
            workspace, "copy/workspace", ANY_SIZE, copies_small=True, honours_set_id=sudo
        )
    return replace(sources, binds=binds), workspace


def _unlink_inherited(spec: SandboxSpec, snapshot: int) -> None:
    """An ancestor's link would send what is put here somewhere else. The baseline's own stay."""
    placed = (*(file.path for file in spec.files), *dict(spec.links))
    mounts = (bind.target for bind in (*spec.tools, *spec.binds))
    for path in {spec.identity.home, *map(os.path.dirname, placed), *mounts}:
        for place in resolution_steps(path):
            if link_destination_in(snapshot, place) and os.path.islink(place):
                os.unlink(place)


def _mount_binds(
    binds: Sequence[tuple[Bind, int]], workspace: str, links: LinkSanitiser | None
) -> None:
    targets = [bind.target for bind, _ in binds]
    if links is None and not is_within(workspace, *targets):
        _pin_parents(workspace, targets)
    for bind, tree in binds:
        if links:
            links.check_way_to(bind.target)
        _make_mount_point(bind.target, folder=stat.S_ISDIR(os.fstat(tree).st_mode))
        syscalls.move_mount(tree, bind.target)
        if bind.writable:
            _pin_parents(bind.target, targets)


def _pin_parents(top: str, targets: Sequence[str]) -> None:
    """Keep the folders between `top` and the mounts in it in place, for the grader's mounts.

    A mount point cannot be renamed. These are then covered, so that files still move in and out.
    """
    folders: set[str] = set()
    for target in targets:
        if enclosing_mount(target, (top, *targets)) == top:
            os.makedirs(parent := os.path.dirname(target), exist_ok=True)
            folders.update(filter(_is_folder, resolution_steps(parent)))
    if pinned := sorted(each for each in folders if each.startswith(f"{top}/")):
        cover = syscalls.open_tree(top)
        for folder in pinned:
            syscalls.mount(folder, folder, None, MS_BIND | MS_REC)
        syscalls.move_mount(cover, top)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def mount_proc(target: str) -> None:
    syscalls.mount("proc", target, "proc", _INERT)
    for name in _READ_ONLY_IN_PROC:
        if os.path.exists(path := f"{target}/{name}"):
            _bind_read_only(path, path)
    for name in _HIDDEN_IN_PROC:
        _hide(f"{target}/{name}")


def _mount_sys(target: str) -> None:
    try:
        syscalls.mount("sysfs", target, "sysfs", _INERT | MS_RDONLY)
    except PermissionError:
        # A host that masks parts of its own /sys allows no fresh one. An empty folder shows less.
        return
    for name in _HIDDEN_IN_SYS:
        _hide(f"{target}/{name}")


def _mount_dev(target: str) -> None:
    syscalls.mount("tmpfs", target, "tmpfs", MS_NOSUID | MS_NOEXEC, "mode=755,size=1m")
    for name in _DEVICES:
        _make_mount_point(f"{target}/{name}", folder=False)
        # A device still takes writes on a read-only mount; its times and mode do not.
        _bind_read_only(f"/dev/{name}", f"{target}/{name}")
    for name, destination in _DEVICE_LINKS.items():
        os.symlink(destination, f"{target}/{name}")
    os.mkdir(f"{target}/pts")
    options = "newinstance,ptmxmode=666,mode=620,max=256"
    syscalls.mount("devpts", f"{target}/pts", "devpts", MS_NOSUID | MS_NOEXEC, options)
    os.mkdir(f"{target}/shm")


def _bind_read_only(source: str, target: str) -> None:
    tree = syscalls.open_tree(source)
    syscalls.mount_setattr(tree, source, syscalls.MOUNT_ATTR_RDONLY | syscalls.MOUNT_ATTR_NOSUID)
    syscalls.move_mount(tree, target)
    os.close(tree)


def _make_mount_point(path: str, *, folder: bool) -> None:
    if os.path.exists(path):
        return
    os.makedirs(path if folder else os.path.dirname(path), exist_ok=True)
    if not folder:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))


def _hide(path: str) -> None:
    if os.path.isdir(path):
        syscalls.mount("tmpfs", path, "tmpfs", _INERT | MS_RDONLY, "mode=555")
    elif os.path.exists(path):
        _bind_read_only("/dev/null", path)
