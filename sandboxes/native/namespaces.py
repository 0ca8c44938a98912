"""Making one native sandbox. The order of the steps matters.

A failed step is reported on the sandbox's channel, so it never looks like a command's exit code.

What a sandbox gives up, step by step. The builder decides their order.
"""

import os
import select
import signal
import socket
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init.main import Init
from tightbox.sandboxes.layers.overlay import Stage
from tightbox.sandboxes.messages import ChildEvent, ChildRequest, InitEvent, InitRequest
from tightbox.sandboxes.native import mounts
from tightbox.sandboxes.native.mounts import stage_root
from tightbox.sandboxes.native.seccomp import filter_programs
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.sandboxes.userns import Identity, enter_user_namespace
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, close_all, pack_json
from tightbox.system.layout import HOSTNAME
from tightbox.system.syscalls import CLONE_NEWCGROUP, pidfd_open

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID: what package tools need of root.
# They count only towards ids that the sandbox's user namespace maps.
KEPT_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7)


@dataclass(frozen=True)
class Privileges:
    identity: Identity
    host_writable: bool

    def filters(self) -> tuple[bytes, ...]:
        return filter_programs(
            sole_user=self.identity.is_sole_user, host_writable=self.host_writable
        )

    def forbid_new_ones(self) -> None:
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)

    def forbid_user_namespaces(self) -> None:
        syscalls.write_proc("sys/user/max_user_namespaces", "0")

    def check_no_user_namespace(self) -> None:
        try:
            os.unshare(os.CLONE_NEWUSER)
        except OSError:
            return
        raise SandboxError("The kernel still lets the sandbox make user namespaces.")

    def drop_capabilities(self) -> None:
        with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
            last = int(file.read())
        for capability in range(last + 1):
            if capability not in KEPT_CAPABILITIES:
                syscalls.prctl(syscalls.PR_CAPBSET_DROP, capability)
        syscalls.capset(KEPT_CAPABILITIES)

    def hide_init(self) -> None:
        """It was forked, not executed: keep its memory and descriptors out of /proc."""
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)


class StepFailed(Exception):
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


def build(
    spec: SandboxSpec,
    channel: Channel[ChildEvent, ChildRequest],
    handles: Mapping[str, int] | None = None,
    server: int | None = None,
) -> None:
    """Runs in a child of the fork server, with the caller's rights. Leaves PID 1 behind.

    `handles` are the cgroup's and, for a grader, the agent's `workspace`. `server` is a pidfd of
    the fork server.
    """
    cgroup = dict(handles or {})
    workspace = cgroup.pop("workspace", None)
    identity, privileges = spec.identity, spec.privileges()
    launcher = spec.launcher(cgroup)
    os.umask(0o022)
    with _step("seccomp"):
        filters = privileges.filters()
    # Root can copy mounts only before it leaves its user namespace, anyone else only after.
    with _step("mounts"):
        sources = mounts.open_sources(spec) if identity.privileged else None
    with _step("user namespace"):
        enter_user_namespace(identity)
        # No sooner: subordinate ids are mapped by a set-id program.
        privileges.forbid_new_ones()
        os.unshare(os.CLONE_NEWUTS | CLONE_NEWCGROUP)
        spec.isolate_ipc()
    with _step("network"):
        spec.isolate_network()
    with _step("process namespace"):
        spec.isolate_processes()
        builder = pidfd_open(os.getpid())
        is_builder = os.fork() != 0
    if is_builder:
        # Meanwhile PID 1 makes the files. It is not ready until this process has ended.
        with _step("network"):
            listeners = spec.join_network()
        channel.send({"type": "network"}, listeners)
        return
    with _step("user namespace"):
        os.unshare(os.CLONE_NEWNS)
    with _step("mounts"):
        sources = sources or mounts.open_sources(spec)
    _become_init(privileges)
    with _step("file system"):
        views = _make_files(spec, sources, workspace)
    _confine(privileges, filters, builder, server, [channel.fileno(), *cgroup.values(), *views])
    handles_out = [pidfd_open(os.getpid()), *views]
    channel.send({"type": "ready"}, handles_out)
    close_all(handles_out)
    Init(cast("Channel[InitEvent, InitRequest]", channel), launcher).serve(spec.time_limit)


def _become_init(privileges: Privileges) -> None:
    """Runs as PID 1, with every capability of the sandbox's user namespace."""
    with _step("user namespace"):
        syscalls.wipe_command_line()
        syscalls.prctl(syscalls.PR_SET_NAME, b"init")
        if privileges.identity.privileged:
            os.setresgid(0, 0, 0)
            os.setresuid(0, 0, 0)
        socket.sethostname(HOSTNAME)
        privileges.forbid_user_namespaces()


def _make_files(spec: SandboxSpec, sources: mounts.Sources, workspace: int | None) -> list[int]:
    """Returns the descriptors of `native.Files`, then a document that describes the stage."""
    areas = stage_root(spec, sources.layers)
    stage = os.open(".", os.O_PATH)
    # Python must never load code from the workload's files into this process.
    sys.meta_path.clear()
    sys.path.clear()
    own_workspace = mounts.enter_root(spec, sources, workspace)
    scaffold = Stage(stage, areas).read(sys.maxsize)
    return [
        os.open("/", os.O_PATH),
        stage,
        own_workspace,
        os.open("/proc/self/ns/mnt", os.O_RDONLY),
        pack_json({"areas": areas, "scaffold": scaffold}),
    ]


def _confine(
    privileges: Privileges,
    filters: tuple[bytes, ...],
    builder: int,
    server: int | None,
    kept: Collection[int],
) -> None:
    with _step("privileges"):
        privileges.check_no_user_namespace()
        privileges.drop_capabilities()
        privileges.hide_init()
        os.setsid()
        # The signal follows the parent, so wait until that is the fork server.
        waiting = select.poll()
        waiting.register(builder)
        waiting.poll()
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
        if server is not None:
            _require_alive(server)
        null = os.open("/dev/null", os.O_RDWR)
        for standard in range(3):
            os.dup2(null, standard)
        syscalls.close_all_but(kept)
    with _step("seccomp"):
        for program in filters:
            syscalls.load_seccomp_filter(program)


def _require_alive(server: int) -> None:
    """A parent that has died already sends no signal, and its successor sweeps its cgroups."""
    ending = select.poll()
    ending.register(server)
    if ending.poll(0):
        raise SandboxError("The fork server ended before the sandbox was ready.")
