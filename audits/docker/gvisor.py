"""Looks at a container under gVisor, whose processes are not the host's.

The engine starts a witness of the audit's own on gVisor's kernel, with every capability there, so
that kernel answers and not the probe. The limits on CPU and memory are read from the host's cgroup.
"""

import json
import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from docker.utils.socket import frames_iter

from tightbox.audits.docker import exec_main
from tightbox.audits.docker.observer import ContainerObserver
from tightbox.audits.lab.files import FileListing, list_files
from tightbox.audits.lab.observer import HostCgroup
from tightbox.audits.lab.processes import GuestProcess, SandboxProcess, processes_named
from tightbox.audits.verdict import Inconclusive
from tightbox.netpolicy.task import GVISOR
from tightbox.sandboxes.cgroups.fs import counters
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.backend import ContainerSandbox
from tightbox.sandboxes.docker.client import connect, failing_as
from tightbox.sandboxes.docker.diff import archive_of
from tightbox.sandboxes.docker.launch import own_socket
from tightbox.sandboxes.init_client import InitClient
from tightbox.sandboxes.spec import SandboxSpec

_TABLES = ("dev", "route")
_CGROUPS = "/sys/fs/cgroup"


class GvisorObserver(ContainerObserver):
    is_gvisor = True

    def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        command, api = runtime_bundle.command_for(exec_main.__name__), connect().api
        with failing_as("The container could not be looked at"):
            made = api.exec_create(self._sandbox.id, command, stdin=True, privileged=True, user="0")
            # It waits for its input, since the client would lose output that came with the headers.
            with own_socket(api.exec_start(made, socket=True)) as stream:
                stream.sendall(pickle.dumps(partial(work, *arguments)))
                frames = list(frames_iter(stream, tty=False))
        output, errors = (b"".join(data for fd, data in frames if fd == each) for each in (1, 2))
        if not output:
            last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise Inconclusive(f"The container could not be looked at: {last_words}")
        return cast(T, json.loads(output))

    def call_on_network[T](self, work: Callable[..., T], *arguments: Any) -> T:
        return self._sidecar.call(work, *arguments)

    def named(self, marker: str) -> list[SandboxProcess]:
        return list(map(GuestProcess, self.call(processes_named, marker)))

    def process_on_network(self) -> SandboxProcess:
        own = super().process_on_network()
        # gVisor's own network stack takes the link's routes away from the host's kernel.
        tables = (self.call_on_network(own.read, f"net/{name}") for name in _TABLES)
        has_link, has_route = ("eth0" in table for table in tables)
        if has_link and not has_route:
            raise Inconclusive(
                "gVisor runs a network stack of its own, which no witness can see. Add "
                '"--network=host" to the "runtimeArgs" of runsc in /etc/docker/daemon.json.'
            )
        return own

    def watch(self, marker: str) -> Callable[[], int]:
        # They live only in its kernel, whose end the engine can see.
        count = len(self.named(marker))
        return lambda: count * self._is_running()

    def list_files(self) -> FileListing:
        skipped = self._skipped_paths()
        with (
            failing_as("The container's files could not be listed"),
            archive_of(connect().api, self._sandbox.id, "") as members,
        ):
            # The engine rounds times to seconds, but the probe's marks change names and sizes.
            found = {
                each.path: [each.item.mode, each.item.user, each.item.group, each.item.size]
                for each in members
                if each.path not in skipped
            }
        for bind in (each for each in self._spec.binds if each.writable):
            status = os.stat(bind.source)
            found[bind.target] = [0 if os.path.isdir(bind.source) else status.st_size]
            if os.path.isdir(bind.source):
                beneath = list_files(bind.source, set(), ())
                found |= {bind.target + path: facts for path, facts in beneath.items()}
        return found

    def host_cgroup(self) -> HostCgroup:
        def read(*names: str) -> str:
            """Whichever of these its cgroups have. The first is version 2's name."""
            paths = (folder / name for name in names for folder in self._cgroups)
            if not (texts := [path.read_text() for path in paths if path.exists()]):
                raise Inconclusive(f"No cgroup of the container in {_CGROUPS} has {names[0]}.")
            return " ".join(texts)

        def limit(text: str) -> float:
            return float("inf" if text in ("max", "-1") else text)

        quota, period = read("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split()
        return HostCgroup(
            limit(quota) / int(period),
            counters(read("cpu.stat")).get("nr_throttled", 0),
            limit(read("memory.max", "memory.limit_in_bytes").strip()),
            int(read("memory.current", "memory.usage_in_bytes")),
        )

    @cached_property
    def _cgroups(self) -> list[Path]:
        """Each of the engine's drivers names them after the container."""
        folders = (Path(folder) for folder, _, _ in os.walk(_CGROUPS))
        return [folder for folder in folders if self._sandbox.id in folder.name]

    def _is_running(self) -> bool:
        with failing_as("The container could not be looked at"):
            return bool(connect().api.inspect_container(self._sandbox.id)["State"]["Running"])


def observer_of(sandbox: InitClient, spec: SandboxSpec, held: ExitStack) -> ContainerObserver:
    """By the runtime that it really has, which a sabotage may have changed."""
    assert isinstance(sandbox, ContainerSandbox)
    kind = GvisorObserver if sandbox.runtime == GVISOR else ContainerObserver
    return kind(sandbox, spec, held)
