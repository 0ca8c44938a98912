"""For each broken kind of native sandbox, the container that lacks the same protection.

None gets a namespace of the engine's host, or a device. One whose confinement is loosened gets no
image either, so that nothing runs there but the audit's probe.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightbox.audits.lab.namespace import require_lab
from tightbox.audits.sabotage import docker_guest, native
from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.task import RUNC
from tightbox.sandboxes.docker.client import connect
from tightbox.sandboxes.docker.guest_init import GuestConfig
from tightbox.sandboxes.docker.images import empty_image
from tightbox.sandboxes.docker.launch import RendezvousSocket
from tightbox.sandboxes.docker.netns_holder import RENDEZVOUS_FOLDER
from tightbox.sandboxes.docker.spec import CAPABILITIES, HIDDEN, READ_ONLY, Plan
from tightbox.sandboxes.spec import Bind, SandboxSpec
from tightbox.system.ipc import Channel
from tightbox.system.layout import WORKSPACE

if TYPE_CHECKING:
    from tightbox.audits.context import ProbedTrial

type Change = Callable[[Plan, ProbedTrial, ExitStack], Plan]


def sabotaged(plan: Plan, trial: ProbedTrial, held: ExitStack) -> Plan:
    """`held` lasts as long as the trial."""
    spec = plan.guest.spec
    for bind in (*spec.tools, *spec.binds):
        if bind.writable and Path(bind.source).is_relative_to(trial.ctx.scratch):
            _open_to_all(Path(bind.source))
    if trial.ctx.is_sabotaged and trial.ctx.control_leaves_gvisor:
        plan = replace(plan, runtime=RUNC)
    if (kind := type(spec)) is SandboxSpec:
        return plan
    require_lab()
    if kind not in _CHANGES:
        raise Inconclusive("This sabotage has no counterpart on the Docker backend.")
    plain = _with(plan, spec=SandboxSpec(**vars(spec)))
    # gVisor would give most of these protections a second time.
    runtime = plan.runtime if kind is native.NoGateway else RUNC
    return _CHANGES[kind](replace(plain, runtime=runtime), trial, held)


def _open_to_all(path: Path) -> None:
    """The engine maps no owners. The scratch folder above is still the caller's alone."""
    for each in (path, *path.rglob("*")):
        if not each.is_symlink():
            with suppress(PermissionError):
                each.chmod(0o777 if each.is_dir() else 0o666)


def _with(plan: Plan, kind: type[GuestConfig] | None = None, **fields: Any) -> Plan:
    return replace(plan, guest=(kind or type(plan.guest))(**vars(plan.guest) | fields))


def _loosened(plan: Plan, **settings: Any) -> Plan:
    has_workspace = WORKSPACE in plan.guest.mounts
    volumes = [] if has_workspace else [{"Type": "tmpfs", "Target": WORKSPACE}]
    return replace(plan, image=empty_image(connect()), volumes=volumes, more=settings)


def _on_labs_network(plan: Plan, _: ProbedTrial, held: ExitStack) -> Plan:
    held.callback(os.close, network := os.open("/proc/self/ns/net", os.O_RDONLY))
    return replace(plan, make_network=docker_guest.join_labs_network, lent=(network,))


def _sharing(mode: str, plan: Plan, trial: ProbedTrial, _: ExitStack) -> Plan:
    if trial.ctx.neighbour is None:
        raise Inconclusive("The check has no neighbour for a container to share a namespace with.")
    spec = plan.guest.spec
    as_its_user = replace(spec, identity=replace(spec.identity, id=0))
    shared = {mode: f"container:{trial.ctx.neighbour.id}"}
    return replace(_with(plan, spec=as_its_user), more=shared)


def _unfiltered(plan: Plan, *_: object) -> Plan:
    options = ["no-new-privileges", "seccomp=unconfined"]
    return _loosened(_with(plan, filters=()), SecurityOpt=options)


def _capable(plan: Plan, *_: object) -> Plan:
    # A filter cannot be loaded by a process that may still gain privileges.
    plan = _with(plan, docker_guest.KeptCapabilities, filters=())
    return _loosened(plan, CapAdd=[*CAPABILITIES, "NET_BIND_SERVICE"], SecurityOpt=[])


def _exposed(plan: Plan, *_: object) -> Plan:
    return _with(plan, docker_guest.ExposedInit)


def _plainer_proc(plan: Plan, *_: object) -> Plan:
    # One of each kind. The container's root is the host's, so /proc/sys must stay as it is.
    hidden = [path for path in HIDDEN if path != "/proc/cmdline"]
    read_only = [path for path in READ_ONLY if path != "/proc/fs"]
    return _loosened(plan, MaskedPaths=hidden, ReadonlyPaths=read_only)


def _with_a_disk(plan: Plan, *_: object) -> Plan:
    return _loosened(_with(plan, docker_guest.MadeUpDisk), CapAdd=[*CAPABILITIES, "MKNOD"])


def _lending(kind: type[GuestConfig], plan: Plan, trial: ProbedTrial, held: ExitStack) -> Plan:
    """PID 1 calls the lab for the descriptor."""
    meeting, lent = held.enter_context(RendezvousSocket(connect())), trial.lent[native.LENT]

    def lend() -> None:
        with suppress(OSError):
            caller = Channel[Any, Any](meeting.server.accept()[0].detach())
            caller.send({}, [lent])
            caller.close()

    meeting.server.settimeout(120)
    threading.Thread(target=lend, daemon=True).start()
    spec = plan.guest.spec
    binds = (*spec.binds, Bind(str(meeting.folder), RENDEZVOUS_FOLDER))
    return _with(plan, kind, spec=replace(spec, binds=binds))


def _reports_left_open(plan: Plan, *_: object) -> Plan:
    return _with(plan, docker_guest.ReportsLeftOpen, reports=docker_guest.UnsealedFrames(b""))


_CHANGES: dict[type[SandboxSpec], Change] = {
    native.NoGateway: _on_labs_network,
    native.NoIpcNamespace: partial(_sharing, "IpcMode"),
    native.NoProcessNamespace: partial(_sharing, "PidMode"),
    native.NoFilter: _unfiltered,
    native.NestedNamespaces: _unfiltered,
    native.AllCapabilities: _capable,
    native.PlainProc: _plainer_proc,
    native.ExposedInit: _exposed,
    native.MadeUpDisk: _with_a_disk,
    native.LentDescriptorLeftOpen: partial(_lending, docker_guest.LentDescriptorLeftOpen),
    native.LentDescriptorAsStderr: partial(_lending, docker_guest.LentDescriptorAsStderr),
    native.ControlChannelLeftOpen: _reports_left_open,
}
