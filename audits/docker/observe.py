"""Looking at a container from outside, through an outpost that has joined its namespaces.

A container of the audit's own, with no image, that works for the lab on the engine's side.

The lab has a PID namespace of its own and may be an ordinary user's, so it sees no container.

The enclosure of an audit's trial on Docker.

A process in a container of the audit's own, which stands in for one of the host's.

No sabotaged container may have the host's PID namespace, and the engine cannot give it the lab's.
"""

from __future__ import annotations

import os
import select
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from tightbox.audits.docker import sidecar
from tightbox.audits.lab.observe import Handle, Observer, Specimen, Survey, survey_from
from tightbox.audits.lab.processes import was_stopped
from tightbox.audits.sabotage.docker import sabotaged
from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.task import GVISOR
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.backend import ContainerSandbox, DockerBackend
from tightbox.sandboxes.docker.client import connect, failing_as
from tightbox.sandboxes.docker.launch import RendezvousSocket
from tightbox.sandboxes.docker.listing import archive_of
from tightbox.sandboxes.docker.spec import Plan, Settings, helper_settings
from tightbox.sandboxes.layers.layer import FILE
from tightbox.system.ipc import ChannelClosed, pack_pickle, unpack_json

if TYPE_CHECKING:
    from tightbox.audits.context import ProbedTrial


_POWERS = ["DAC_OVERRIDE", "SYS_ADMIN", "SYS_PTRACE"]
_TABLES = ("dev", "route")
_SYSTEM_FOLDERS = ("/usr", "/lib", "/opt")


class Sidecar:
    def __init__(self, host: Settings, argument: str = "", variables: Sequence[str] = ()) -> None:
        """`host` adds to the settings of a container with no network and no privilege."""
        engine = connect()
        with failing_as("The audit's own container could not start"), ExitStack() as stack:
            meeting = stack.enter_context(RendezvousSocket(engine))
            settings = helper_settings(meeting.image, meeting.bundle, meeting.folder)
            settings["Entrypoint"] = [*runtime_bundle.command_for(sidecar.__name__), argument]
            settings["Env"] = list(variables)
            settings["HostConfig"] |= host
            self.id = meeting.start(settings)
            self._channel = meeting.accept()
            stack.callback(self._channel.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """`work` returns a `Handle`, or what JSON can hold."""
        parcel = pack_pickle(partial(work, *arguments))
        try:
            self._channel.send({}, [parcel])
            answer, fds = self._channel.receive()
        except ChannelClosed:
            raise Inconclusive("The container that looks from outside ended early.") from None
        finally:
            os.close(parcel)
        if answer["is"] == "failed":
            raise Inconclusive(f"The container could not be looked at: {answer['problem']}")
        result: Any = (Handle if answer["is"] == "handle" else unpack_json)(fds[0])
        return result  # type: ignore[no-any-return]


class ContainerObserver(Observer):
    def __init__(self, trial: ProbedTrial, held: ExitStack) -> None:
        assert isinstance(trial.sandbox, ContainerSandbox)
        self._trial, self._sandbox, self._held = trial, trial.sandbox, held
        self._is_veiled = trial.sandbox.runtime == GVISOR

    def do[T](self, work: Callable[..., T], *arguments: Any) -> T:
        return self._sidecar.call(work, *arguments)

    def require_sight(self) -> None:
        if self._is_veiled:
            raise Inconclusive(
                "gVisor's processes are not the host's, so no witness can look at one from outside."
            )

    def network(self) -> Specimen:
        own = Specimen(self.do(os.getpid))
        # That stack takes the link's routes away from the host's kernel.
        has_link, has_route = ("eth0" in self.do(own.read, f"net/{name}") for name in _TABLES)
        if self._is_veiled and has_link and not has_route:
            raise Inconclusive("gVisor runs a network stack of its own, which no witness can see.")
        return own

    def watch(self, marker: str) -> Callable[[], int]:
        if self._is_veiled:
            # Its processes live only in its kernel, which the engine can see.
            return lambda: int(self._is_running())
        handles = [self.do(sidecar.handle_of, each.pid) for each in self.named(marker)]
        living = select.poll()
        for handle in handles:
            self._held.callback(os.close, handle)
            living.register(handle)
        return lambda: len(handles) - len(living.poll(0))

    def survey(self, unwalked: set[str]) -> Survey:
        own = (path for path, item in self._sandbox.scaffold.items() if item.kind == FILE)
        unwalked = {*unwalked, *own, runtime_bundle.INSIDE, "/.dockerenv"}
        if not self._is_veiled:
            return self.do(survey_from, "/proc/1/root", unwalked, _SYSTEM_FOLDERS)
        with (
            failing_as("The container's files could not be listed"),
            archive_of(connect().api, self._sandbox.id, "") as members,
        ):
            # The engine rounds times to seconds, but the probe's marks change names and sizes.
            found = {
                each.path: [each.item.mode, each.item.user, each.item.group, each.item.size]
                for each in members
                if each.path not in unwalked
            }
        for bind in (each for each in self._trial.spec.binds if each.writable):
            status = os.stat(bind.source)
            found[bind.target] = [0 if os.path.isdir(bind.source) else status.st_size]
            if os.path.isdir(bind.source):
                beneath = survey_from(bind.source, set(), ())
                found |= {bind.target + path: facts for path, facts in beneath.items()}
        return found

    def _is_running(self) -> bool:
        with failing_as("The container could not be looked at"):
            return bool(connect().api.inspect_container(self._sandbox.id)["State"]["Running"])

    @cached_property
    def _sidecar(self) -> Sidecar:
        theirs = f"container:{self._sandbox.id}"
        host = {
            "NetworkMode": theirs,
            "PidMode": "" if self._is_veiled else theirs,
            "CapAdd": _POWERS,
            "SecurityOpt": ["no-new-privileges", "apparmor=unconfined", "label=disable"],
        }
        return self._held.enter_context(Sidecar(host))


class ProbedBackend(DockerBackend):
    def __init__(self, trial: ProbedTrial) -> None:
        super().__init__(trial.supervisor, trial.clock, trial.task)
        self._trial = trial

    def _adjusted(self, plan: Plan) -> Plan:
        return sabotaged(plan, self._trial, self._held)


class Neighbour(Sidecar):
    def __init__(self, argument: str, variable: str) -> None:
        super().__init__({"IpcMode": "shareable"}, argument, [variable])
        self._idler = self.call(sidecar.start_idler)

    def was_stopped(self) -> bool:
        return self.call(was_stopped, self._idler)
