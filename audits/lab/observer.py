"""How a check looks at a running sandbox from outside it: at its processes and its files."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from tightbox.audits.lab.files import FileListing, list_files
from tightbox.audits.lab.processes import SandboxProcess, processes_named
from tightbox.audits.verdict import Inconclusive
from tightbox.sandboxes.init_client import InitClient
from tightbox.sandboxes.native.backend import NativeSandbox
from tightbox.sandboxes.spec import SandboxSpec

USUAL_PLACES = ("/etc", "/run", "/var/tmp", "/usr/local")
"""Where a probe leaves marks, beside its home and every mount."""


@dataclass(frozen=True, slots=True)
class HostCgroup:
    """What the host's kernel allows the whole sandbox, and has counted of it."""

    cpus: float
    times_throttled: int
    memory_limit: float
    memory: int


class Observer:
    """Looks at a native sandbox, which the lab can see by itself. A container's is a subclass."""

    is_gvisor = False

    def __init__(self, sandbox: InitClient, spec: SandboxSpec) -> None:
        self._sandbox, self._spec = sandbox, spec

    def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` where the sandbox's processes can be seen."""
        return work(*arguments)

    def call_on_network[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` where `process_on_network` can be seen."""
        return self.call(work, *arguments)

    def named(self, marker: str) -> list[SandboxProcess]:
        return list(map(SandboxProcess, self.call(processes_named, marker)))

    def first_named(self, marker: str) -> SandboxProcess:
        if not (found := self.named(marker)):
            raise Inconclusive("The probe left no process to look at.")
        return found[0]

    def process_on_network(self) -> SandboxProcess | None:
        """A process of the observer's own in the sandbox's network namespace, if it has one."""
        return None

    def watch(self, marker: str) -> Callable[[], int]:
        """Counts the processes of this name that are alive, even once the sandbox has ended."""
        return lambda: len(processes_named(marker))

    def list_files(self) -> FileListing:
        assert isinstance(self._sandbox, NativeSandbox)
        root = f"/proc/self/fd/{self._sandbox.root}"
        return list_files(root, self._skipped_paths(), self._shallow_folders())

    def host_cgroup(self) -> HostCgroup:
        raise Inconclusive("The sandbox is not on gVisor, though its task asks for that.")

    def _shallow_folders(self) -> Collection[str]:
        """Any folder of an image may be huge, so only those near a probe's marks are listed."""
        spec = self._spec
        if not spec.image_layers:
            return spec.borrowed
        targets = (bind.target for bind in spec.binds)
        marked = map(PurePosixPath, (*USUAL_PLACES, spec.workspace, spec.identity.home, *targets))
        return {str(each).rstrip("/") for path in marked for each in (path, *path.parents)}

    def _skipped_paths(self) -> set[str]:
        binds = (*self._spec.binds, *self._spec.tools)
        # These files are written anew for each trial, some with minted values or names.
        generated = (file.path for file in self._spec.files)
        return {"/proc", "/sys", *(bind.target for bind in binds if not bind.writable), *generated}
