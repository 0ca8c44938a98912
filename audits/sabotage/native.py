"""Specs with a protection taken out. The fork server gets them from the audit alone.

Each refuses to be built outside the lab.
"""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, NoReturn

from tightbox.audits.lab.namespace import require_lab
from tightbox.sandboxes.account import Account
from tightbox.sandboxes.init.command import Command, Launcher
from tightbox.sandboxes.native.namespaces import Isolation
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system import syscalls

LENT = "lent"
"""The name of an fd that the audit leaves with PID 1."""

_SPARE_FD = 9


class _Broken(SandboxSpec, Isolation):
    def launcher(self, spec: SandboxSpec, handles: Mapping[str, int]) -> Launcher:
        # The builder asks for this before it does anything else.
        require_lab()
        return super().launcher(spec, handles)


class NoGateway(_Broken):
    def isolate_network(self) -> None:
        require_lab()

    def join_network(self, spec: SandboxSpec) -> list[int]:
        return []


class NoProcessNamespace(_Broken):
    def isolate_processes(self) -> None:
        pass

    def mount_proc(self, target: str) -> None:
        syscalls.mount("/proc", target, None, syscalls.MS_BIND | syscalls.MS_REC)


class NoIpcNamespace(_Broken):
    def isolate_ipc(self) -> None:
        pass


class PlainProc(_Broken):
    def mount_proc(self, target: str) -> None:
        syscalls.mount(
            "proc", target, "proc", syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
        )


class NoFilter(_Broken):
    def filters(self, spec: SandboxSpec) -> tuple[bytes, ...]:
        return ()


class NestedNamespaces(NoFilter):
    def forbid_user_namespaces(self) -> None:
        pass

    def check_no_user_namespace(self) -> None:
        pass


class AllCapabilities(NoFilter):
    def forbid_new_privileges(self) -> None:
        pass

    def drop_capabilities(self, spec: SandboxSpec) -> None:
        pass


class ExposedInit(_Broken):
    def hide_init(self) -> None:
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)

    def drop_capabilities(self, spec: SandboxSpec) -> None:
        super().drop_capabilities(spec)
        # The kernel also shields a process from one that has fewer capabilities.
        if self.identity.id:
            syscalls.capset(())


class MadeUpDisk(_Broken):
    """For containers alone, which `sabotage/docker.py` makes from these kinds."""


@dataclass(frozen=True)
class _LeakyLauncher(Launcher):
    leaked: int
    left_as: int

    def execute(self, command: Command, key: int, streams: list[int], report: int) -> NoReturn:
        # As a standard stream it outlasts the closing of all other descriptors.
        super().execute(command, key, [*streams[:2], self.leaked], report)

    def _switch_user(self, command: Command) -> Account:
        leaked = os.dup(2)
        os.dup2(1, 2)
        account = super()._switch_user(command)
        os.dup2(leaked, self.left_as)
        return account


class LentDescriptorLeftOpen(_Broken):
    left_as: ClassVar[int] = _SPARE_FD

    def launcher(self, spec: SandboxSpec, handles: Mapping[str, int]) -> Launcher:
        sound = super().launcher(spec, handles)
        parts = sound.identity, sound.limits, sound.gauges
        return _LeakyLauncher(*parts, self._leaked(handles), self.left_as)

    def _leaked(self, handles: Mapping[str, int]) -> int:
        return handles[LENT]


class LentDescriptorAsStderr(LentDescriptorLeftOpen):
    left_as = 2


class ControlChannelLeftOpen(LentDescriptorLeftOpen):
    def _leaked(self, handles: Mapping[str, int]) -> int:
        """The builder's one socket."""
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if fd > 2 and stat.S_ISSOCK(os.fstat(fd).st_mode):
                    return fd
        raise LookupError("the builder has no channel")
