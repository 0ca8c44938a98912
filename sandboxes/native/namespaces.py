"""Makes one native sandbox: its namespaces, its root, and then its loss of privileges.

`build` is the whole set-up, in one straight line, and the order of its steps matters. Two processes
run it: the builder, a child of the fork server, and PID 1, which the builder forks. The user
namespace comes from `userns`, and the network from `gateway`.

A failed step is reported on the sandbox's channel, so it never looks like a command's exit code.
"""

import os
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast

from tightbox.sandboxes.cgroups.fs import Gauges, enter_namespace
from tightbox.sandboxes.cgroups.view import ShownUsage
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.gateway import attach_gateway
from tightbox.sandboxes.init.command import Launcher, kept_capabilities
from tightbox.sandboxes.init.main import Init
from tightbox.sandboxes.layers.overlay import Stage
from tightbox.sandboxes.messages import ChildEvent, ChildRequest, InitEvent, InitRequest
from tightbox.sandboxes.native import mounts, stage
from tightbox.sandboxes.native.grader_links import AGENTS_ROOT, AGENTS_STAGE, GraderSpec
from tightbox.sandboxes.native.seccomp import filter_programs, load_filters
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.sandboxes.userns import Identity, enter_user_namespace
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, close_all, pack_json
from tightbox.system.layout import HOSTNAME

_CAP_SYS_PTRACE = 19


def drop_capabilities(identity: Identity, *own: int) -> None:
    """From the bounding set too, so that no set-id program brings one back. PID 1 keeps `own`."""
    with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
        last = int(file.read())
    kept = kept_capabilities(identity)
    for capability in range(last + 1):
        if capability not in kept:
            syscalls.prctl(syscalls.PR_CAPBSET_DROP, capability)
    syscalls.capset([*kept, *own])


class Isolation:
    """The protections that `build` applies. A spec that inherits them can override one."""

    def launcher(self, spec: SandboxSpec, handles: Mapping[str, int]) -> Launcher:
        return Launcher(spec.identity, spec.limits, Gauges(handles))

    def filters(self, spec: SandboxSpec) -> tuple[bytes, ...]:
        is_writable = any(bind.writable for bind in spec.binds)
        return filter_programs(
            sole_user=spec.identity.is_sole_user,
            host_writable=is_writable,
            measured=stage.is_measured(spec),
        )

    def isolate_ipc(self) -> None:
        os.unshare(os.CLONE_NEWIPC)

    def isolate_network(self) -> None:
        os.unshare(os.CLONE_NEWNET)

    def isolate_processes(self) -> None:
        os.unshare(os.CLONE_NEWPID)

    def join_network(self, spec: SandboxSpec) -> list[int]:
        return attach_gateway(spec.direct_endpoints, spec.direct_ports, spec.synthetic_range)

    def mount_proc(self, target: str) -> None:
        mounts.mount_proc(target)

    def forbid_new_privileges(self) -> None:
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)

    def forbid_user_namespaces(self) -> None:
        syscalls.write_proc("sys/user/max_user_namespaces", "0")

    def check_no_user_namespace(self) -> None:
        try:
            os.unshare(os.CLONE_NEWUSER)
        except OSError:
            return
        raise SandboxError("The kernel still lets the sandbox make user namespaces.")

    def drop_capabilities(self, spec: SandboxSpec) -> None:
        # To measure a process that is another user's, or not dumpable. No command keeps it.
        own = [_CAP_SYS_PTRACE] * spec.limits.is_watched_through_proc
        drop_capabilities(spec.identity, *own)

    def hide_init(self) -> None:
        """It was forked, not executed: keep its memory and descriptors out of /proc."""
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)


class StepFailed(Exception):
    """The kernel refused a step of `build`."""

    def __init__(self, step: str, cause: OSError) -> None:
        where = f": {cause.filename}" if cause.filename else ""
        super().__init__(f"{cause.strerror or cause}{where}")
        self.step = step


@contextmanager
def _step(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepFailed(name, error) from error


@contextmanager
def _files_as_root(identity: Identity) -> Iterator[None]:
    """PID 1 itself stays an ordinary caller's, who could not otherwise move it between cgroups."""
    own = {"setfsgid": identity.account.group, "setfsuid": identity.id}
    for call in own if identity.needs_owned_system else ():
        syscalls.syscall(call, 0)
    yield
    for call in own if identity.needs_owned_system else ():
        syscalls.syscall(call, own[call])


def build(
    spec: SandboxSpec,
    channel: Channel[ChildEvent, ChildRequest],
    handles: Mapping[str, int],
    server: int,
) -> None:
    """Returns in the builder once the network is made, and in PID 1 when the sandbox ends.

    `handles` are the cgroup's, any `volume` with its `image`, and for a grader the agent's
    `workspace`, root or stage. `server` is a pidfd of the fork server.
    """
    # The builder, with the caller's rights.
    cgroup = dict(handles)
    lent = {e: cgroup.pop(e) for e in ("workspace", AGENTS_ROOT, AGENTS_STAGE) if e in handles}
    volume, image = cgroup.pop("volume", None), cgroup.pop("image", None)
    identity, isolation = spec.identity, spec if isinstance(spec, Isolation) else Isolation()
    os.umask(0o022)
    with _step("seccomp"):
        filters = isolation.filters(spec)
    # Root can copy mounts only before it leaves its user namespace, anyone else only after.
    with _step("mounts"):
        sources = mounts.open_sources(spec, volume) if identity.privileged else None

    # The builder, with every capability of the new user namespace. That comes first, so that it
    # owns all the others.
    with _step("user namespace"):
        enter_user_namespace(identity)
        # No sooner: subordinate ids are mapped by a set-id program.
        if not identity.sudo:
            isolation.forbid_new_privileges()
        os.unshare(os.CLONE_NEWUTS)
        isolation.isolate_ipc()
    with _step("cgroup namespace"):
        enter_namespace(cgroup)
    launcher = isolation.launcher(spec, cgroup)
    with _step("network"):
        isolation.isolate_network()
    # A process cannot enter a new PID namespace itself: its first child becomes PID 1 there.
    with _step("process namespace"):
        isolation.isolate_processes()
        builder = syscalls.pidfd_open(os.getpid())
        is_builder = os.fork() != 0
    if is_builder:
        # Meanwhile PID 1 makes the files. It is not ready until this process has ended.
        with _step("network"):
            listeners = isolation.join_network(spec)
        channel.send({"type": "network"}, listeners)
        return

    # PID 1, with the same capabilities, and with the host's files still in reach. The mount
    # namespace is made after the fork, so that the builder keeps the host's /proc.
    with _step("user namespace"):
        os.unshare(os.CLONE_NEWNS)
    with _step("mounts"):
        sources = sources or mounts.open_sources(spec, volume)
    with _step("user namespace"):
        syscalls.wipe_command_line()
        syscalls.prctl(syscalls.PR_SET_NAME, b"init")
        if identity.privileged:
            os.setresgid(0, 0, 0)
            os.setresuid(0, 0, 0)
        socket.sethostname(HOSTNAME)
        # Before the new root, in which /proc/sys is read-only.
        isolation.forbid_user_namespaces()
    with _step("file system"), _files_as_root(identity):
        stage.mount_stage(spec, sources.stage)
        disk = stage.open_disk(spec, image)
        files, shown, has_lower_folders = _make_root(spec, isolation, sources, lent)

    # PID 1, inside its own root. It gives up what it needed for the mounts.
    with _step("privileges"):
        isolation.check_no_user_namespace()
        os.setsid()
        # The signal follows the parent, so wait until that is the fork server.
        syscalls.has_exited(builder, milliseconds=None)
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        # A parent that has died already sends no signal, and its successor sweeps its cgroups.
        if syscalls.has_exited(server, milliseconds=0):
            raise SandboxError("The fork server ended before the sandbox was ready.")
        null = os.open("/dev/null", os.O_RDWR)
        for standard in range(3):
            os.dup2(null, standard)
        syscalls.close_all_but([channel.fileno(), *cgroup.values(), *files, shown.fd, *disk.fds])
    # Late, since the filter refuses calls that the steps above make.
    with _step("seccomp"):
        # A signal can fail a rename that waits for PID 1, so none waits where none needs to.
        listener = load_filters(filters, renames=has_lower_folders)
    # No sooner: where set-id programs work, loading a filter takes CAP_SYS_ADMIN.
    with _step("privileges"):
        isolation.drop_capabilities(spec)
        isolation.hide_init()

    # PID 1, confined. No command has run yet.
    fds = [syscalls.pidfd_open(os.getpid()), *files]
    channel.send({"type": "ready"}, fds)
    close_all(fds)
    init = Init(cast("Channel[InitEvent, InitRequest]", channel), launcher, shown, disk)
    init.serve(spec.time_limit, listener)


def _make_root(
    spec: SandboxSpec, isolation: Isolation, sources: mounts.Sources, lent: dict[str, int]
) -> tuple[list[int], ShownUsage, bool]:
    """Returns descriptors for `NativeSandbox`, of which the last describes the stage.

    The flag says whether there are folders that only PID 1 can make fit for renaming.
    """
    workspace = lent.pop("workspace", None)
    areas = mounts.stage_root(spec, {**sources.layers, **lent}, isolation.mount_proc)
    for_grader = [mounts.open_stage()] if spec.lends_stage else []
    shown = mounts.show_limits(spec)
    top = os.open(".", os.O_PATH)
    # Python must never load code from the workload's files into this process.
    sys.meta_path.clear()
    sys.path.clear()
    has_lower_folders = mounts.has_lower_folders(spec, areas)
    own_workspace = mounts.enter_root(spec, sources, workspace)
    if isinstance(spec, GraderSpec):
        has_lower_folders = spec.sees_machine or mounts.views_have_lower_folders(spec)
    scaffold = Stage(top, areas).read(sys.maxsize)
    return (
        [
            os.open("/", os.O_PATH),
            top,
            own_workspace,
            os.open("/proc/self/ns/mnt", os.O_RDONLY),
            *for_grader,
            pack_json({"areas": areas, "scaffold": scaffold}),
        ],
        shown,
        has_lower_folders,
    )
