"""How a check looks at a running sandbox from outside it: at its processes and its files."""

from collections.abc import Callable
from typing import Any

from tightbox.audits.lab.files import FileListing, list_files
from tightbox.audits.lab.processes import SandboxProcess, processes_named
from tightbox.audits.verdict import Inconclusive
from tightbox.sandboxes.init_client import InitClient
from tightbox.sandboxes.native.backend import NativeSandbox
from tightbox.sandboxes.spec import SandboxSpec


class Observer:
    """Looks at a native sandbox, which the lab can see by itself. A container's is a subclass."""

    def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` where the sandbox's processes can be seen."""
        return work(*arguments)

    def require_sight(self) -> None:
        """Raises if its processes cannot be seen."""

    def named(self, marker: str) -> list[SandboxProcess]:
        self.require_sight()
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

    def list_files(self, sandbox: InitClient, spec: SandboxSpec) -> FileListing:
        assert isinstance(sandbox, NativeSandbox)
        return list_files(f"/proc/self/fd/{sandbox.root}", skipped_paths(spec), spec.borrowed)


def skipped_paths(spec: SandboxSpec) -> set[str]:
    binds = (*spec.binds, *spec.tools)
    # These files are written anew for each trial, some with minted values or names.
    generated = (file.path for file in spec.files)
    return {"/proc", "/sys", *(bind.target for bind in binds if not bind.writable), *generated}
