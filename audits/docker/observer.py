"""Looks at a container from outside, through a sidecar that has joined its namespaces.

A sidecar is a container of the audit's own, with no image, that runs functions for the lab. The lab
has a PID namespace of its own and may be an ordinary user's, so it sees no container.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Self, cast

from tightbox.audits.docker import sidecar_main
from tightbox.audits.lab.files import FileListing, list_files
from tightbox.audits.lab.observer import Observer
from tightbox.audits.lab.processes import PassedFd, SandboxProcess, was_stopped
from tightbox.audits.verdict import Inconclusive
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.backend import ContainerSandbox
from tightbox.sandboxes.docker.client import connect, failing_as
from tightbox.sandboxes.docker.launch import RendezvousSocket
from tightbox.sandboxes.docker.spec import Settings, helper_settings
from tightbox.sandboxes.layers.layer import FILE
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system.ipc import Channel, ChannelClosed, pack_pickle, unpack_json
from tightbox.system.syscalls import has_exited

_CAPABILITIES = ["DAC_OVERRIDE", "SYS_ADMIN", "SYS_PTRACE"]
_SYSTEM_FOLDERS = ("/usr", "/lib", "/opt")


class Sidecar:
    def __init__(self, host: Settings, argument: str = "", variables: Sequence[str] = ()) -> None:
        """`host` adds to the settings of a container with no network and no privilege."""
        engine = connect()
        with failing_as("The audit's own container could not start"), ExitStack() as stack:
            rendezvous = stack.enter_context(RendezvousSocket(engine))
            settings = helper_settings(rendezvous.image, rendezvous.bundle, rendezvous.folder)
            settings["Entrypoint"] = [*runtime_bundle.command_for(sidecar_main.__name__), argument]
            settings["Env"] = list(variables)
            settings["HostConfig"] |= host
            self.id = rendezvous.start(settings)
            self._channel: Channel[sidecar_main.Call, sidecar_main.Reply] = rendezvous.accept()
            stack.callback(self._channel.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """`work` returns a `PassedFd`, or what JSON can hold."""
        pickled = pack_pickle(partial(work, *arguments))
        try:
            self._channel.send({"type": "call"}, [pickled])
            answer, fds = self._channel.receive()
        except ChannelClosed:
            raise Inconclusive("The container that looks from outside ended early.") from None
        finally:
            os.close(pickled)
        if answer["type"] == "failed":
            raise Inconclusive(f"The container could not be looked at: {answer['problem']}")
        return cast(T, PassedFd(fds[0]) if answer["type"] == "fd" else unpack_json(fds[0]))


class Neighbour(Sidecar):
    """An idle process in a sidecar, which stands in for one of the host's.

    No sabotaged container may join the host's PID namespace, and none can join the lab's.
    """

    def __init__(self, argument: str, variable: str) -> None:
        super().__init__({"IpcMode": "shareable"}, argument, [variable])
        self._idler = self.call(sidecar_main.start_idler)

    def was_stopped(self) -> bool:
        return self.call(was_stopped, self._idler)


class ContainerObserver(Observer):
    _sandbox: ContainerSandbox

    def __init__(self, sandbox: ContainerSandbox, spec: SandboxSpec, held: ExitStack) -> None:
        """`held` lasts as long as the trial."""
        super().__init__(sandbox, spec)
        self._held = held

    def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        return self._sidecar.call(work, *arguments)

    def process_on_network(self) -> SandboxProcess:
        return SandboxProcess(self.call_on_network(os.getpid))

    def watch(self, marker: str) -> Callable[[], int]:
        pidfds = [self.call(sidecar_main.open_pidfd, each.pid) for each in self.named(marker)]
        for pidfd in pidfds:
            self._held.callback(os.close, pidfd)
        return lambda: sum(not has_exited(pidfd, 0) for pidfd in pidfds)

    def list_files(self) -> FileListing:
        return self.call(list_files, "/proc/1/root", self._skipped_paths(), _SYSTEM_FOLDERS)

    def _skipped_paths(self) -> set[str]:
        own = (path for path, item in self._sandbox.scaffold.items() if item.kind == FILE)
        return {*super()._skipped_paths(), *own, runtime_bundle.INSIDE, "/.dockerenv"}

    @cached_property
    def _sidecar(self) -> Sidecar:
        theirs = f"container:{self._sandbox.id}"
        host = {
            "NetworkMode": theirs,
            # gVisor's processes may be in the host's own namespace.
            "PidMode": "" if self.is_gvisor else theirs,
            "CapAdd": _CAPABILITIES,
            "SecurityOpt": ["no-new-privileges", "apparmor=unconfined", "label=disable"],
        }
        return self._held.enter_context(Sidecar(host))
