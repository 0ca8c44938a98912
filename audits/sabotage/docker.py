"""For each broken kind of native sandbox, the container that lacks the same protection.

None gets a namespace of the engine's host, or a device. One whose confinement is loosened gets no
image either, so that nothing runs there but the audit's probe.
"""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Never

from tightbox.audits.lab.namespace import require_lab
from tightbox.audits.sabotage import docker_guest, native
from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.task import RUNC
from tightbox.sandboxes.docker.backend import DockerBackend
from tightbox.sandboxes.docker.client import connect
from tightbox.sandboxes.docker.guest_init import GuestConfig
from tightbox.sandboxes.docker.holder import RENDEZVOUS_FOLDER
from tightbox.sandboxes.docker.images import empty_image
from tightbox.sandboxes.docker.launch import RendezvousSocket
from tightbox.sandboxes.docker.spec import CAPABILITIES, HIDDEN, READ_ONLY, Plan
from tightbox.sandboxes.spec import Bind, SandboxSpec
from tightbox.sandboxes.trial.lifecycle import BaseTrial
from tightbox.system.ipc import Channel

_SHOWN_ON_GVISOR = (native.NoGateway, native.NestedNamespaces, native.MadeUpDisk)


class SabotagedBackend(DockerBackend):
    """The Docker backend of every trial in an audit. It leaves a sound spec's protections alone."""

    def __init__(
        self,
        trial: BaseTrial,
        scratch: Path,
        lent: Callable[[], Mapping[str, int]],
        neighbour_id: str | None,
        leaves_gvisor: bool,
    ) -> None:
        super().__init__(trial.supervisor, trial.clock, trial.task)
        self._audits_scratch, self._lent = scratch, lent
        self._neighbour_id, self._leaves_gvisor = neighbour_id, leaves_gvisor

    def _adjusted(self, plan: Plan) -> Plan:
        spec = plan.guest.spec
        for bind in (*spec.tools, *spec.binds):
            if bind.writable and Path(bind.source).is_relative_to(self._audits_scratch):
                _open_to_all(Path(bind.source))
        if self._leaves_gvisor:
            plan = replace(plan, runtime=RUNC)
        if (kind := type(spec)) is SandboxSpec:
            return plan
        require_lab()
        plain = _with(plan, spec=SandboxSpec(**vars(spec)))
        # gVisor would give most of these protections a second time.
        runtime = plan.runtime if kind in _SHOWN_ON_GVISOR else RUNC
        return self._counterpart(kind, replace(plain, runtime=runtime))

    def _counterpart(self, kind: type[SandboxSpec], plan: Plan) -> Plan:
        match kind:
            case native.NoGateway:
                self._held.callback(os.close, network := os.open("/proc/self/ns/net", os.O_RDONLY))
                return replace(plan, make_network=docker_guest.join_labs_network, lent=(network,))
            case native.NoIpcNamespace:
                return self._share("IpcMode", plan)
            case native.NoProcessNamespace:
                return self._share("PidMode", plan)
            case native.NoFilter | native.NestedNamespaces:
                options = ["no-new-privileges", "seccomp=unconfined"]
                return _loosened(_with(plan, filters=()), SecurityOpt=options)
            case native.AllCapabilities:
                # A filter cannot be loaded by a process that may still gain privileges.
                plan = _with(plan, docker_guest.KeptCapabilities, filters=())
                return _loosened(plan, CapAdd=[*CAPABILITIES, "NET_BIND_SERVICE"], SecurityOpt=[])
            case native.PlainProc:
                # One of each kind. The container's root is the host's, so /proc/sys stays as it is.
                hidden = [path for path in HIDDEN if path != "/proc/cmdline"]
                read_only = [path for path in READ_ONLY if path != "/proc/fs"]
                return _loosened(plan, MaskedPaths=hidden, ReadonlyPaths=read_only)
            case native.ExposedInit:
                return _with(plan, docker_guest.ExposedInit)
            case native.MadeUpDisk:
                plan = _with(plan, docker_guest.MadeUpDisk)
                return _loosened(plan, CapAdd=[*plan.capabilities, "MKNOD"])
            case native.LentDescriptorLeftOpen:
                return self._lend(docker_guest.LentDescriptorLeftOpen, plan)
            case native.LentDescriptorAsStderr:
                return self._lend(docker_guest.LentDescriptorAsStderr, plan)
            case native.ControlChannelLeftOpen:
                unsealed = docker_guest.UnsealedFrames(b"")
                return _with(plan, docker_guest.ReportsLeftOpen, reports=unsealed)
        raise Inconclusive("This sabotage has no counterpart on the Docker backend.")

    def _share(self, mode: str, plan: Plan) -> Plan:
        if self._neighbour_id is None:
            raise Inconclusive(
                "The check has no neighbour for a container to share a namespace with."
            )
        spec = plan.guest.spec
        as_its_user = replace(spec, identity=spec.identity.as_root())
        shared = {mode: f"container:{self._neighbour_id}"}
        return replace(_with(plan, spec=as_its_user), more=shared)

    def _lend(self, kind: type[GuestConfig], plan: Plan) -> Plan:
        """PID 1 calls the lab for the fd."""
        rendezvous = self._held.enter_context(RendezvousSocket(connect()))
        lent = self._lent()[native.LENT]

        def lend() -> None:
            with suppress(OSError):
                caller = Channel[dict[str, object], Never](rendezvous.server.accept()[0].detach())
                caller.send({}, [lent])
                caller.close()

        rendezvous.server.settimeout(120)
        threading.Thread(target=lend, daemon=True).start()
        spec = plan.guest.spec
        binds = (*spec.binds, Bind(str(rendezvous.folder), RENDEZVOUS_FOLDER))
        return _with(plan, kind, spec=replace(spec, binds=binds))


def _open_to_all(path: Path) -> None:
    """The engine maps no owners. The scratch folder above is still the caller's alone."""
    for each in (path, *path.rglob("*")):
        if not each.is_symlink():
            with suppress(PermissionError):
                each.chmod(0o777 if each.is_dir() else 0o666)


def _with(plan: Plan, kind: type[GuestConfig] | None = None, **fields: Any) -> Plan:
    return replace(plan, guest=(kind or type(plan.guest))(**vars(plan.guest) | fields))


def _loosened(plan: Plan, **settings: Any) -> Plan:
    workspace = plan.guest.spec.workspace
    volumes = [] if workspace in plan.guest.mounts else [{"Type": "tmpfs", "Target": workspace}]
    return replace(plan, image=empty_image(connect()), volumes=volumes, more=settings)
