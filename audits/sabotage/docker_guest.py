"""Parts of a container's PID 1 and holder with a protection taken out. They run in containers."""

import os
import stat
from dataclasses import dataclass
from typing import ClassVar, NoReturn

from tightbox.audits.lab.namespace import require_lab
from tightbox.sandboxes.account import Account
from tightbox.sandboxes.cgroups.fs import Gauges
from tightbox.sandboxes.docker.guest_init import ContainerLauncher, GuestConfig
from tightbox.sandboxes.docker.holder import connect_to_supervisor
from tightbox.sandboxes.docker.mux import SEAL_BYTES, Frames
from tightbox.sandboxes.init.command import Command
from tightbox.system import syscalls

_SPARE_FD = 9
# Linux keeps this major number for experiments, so no driver answers to it.
_NO_SUCH_DISK = os.makedev(60, 0)


def join_labs_network(namespace: int) -> list[int]:
    """The workload then joins the holder, and so the lab."""
    os.setns(namespace, os.CLONE_NEWNET)
    require_lab()
    # An ordinary user's lab lets only that user ping.
    syscalls.write_proc("sys/net/ipv4/ping_group_range", f"0 {2**31 - 1}")
    return []


class UnsealedFrames(Frames):
    def _seal(self, frame: bytes) -> bytes:
        return bytes(SEAL_BYTES)


@dataclass(frozen=True, slots=True)
class _CapableLauncher(ContainerLauncher):
    def _drop_capabilities(self) -> None:
        pass


class KeptCapabilities(GuestConfig):
    def launcher(self, gauges: Gauges, reports: int) -> ContainerLauncher:
        return _CapableLauncher(self.spec.identity, self.spec.limits, gauges)

    def drop_capabilities(self) -> None:
        pass


class ExposedInit(GuestConfig):
    def launcher(self, gauges: Gauges, reports: int) -> ContainerLauncher:
        syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)
        return super().launcher(gauges, reports)


class MadeUpDisk(GuestConfig):
    def launcher(self, gauges: Gauges, reports: int) -> ContainerLauncher:
        os.mknod("/dev/disk", stat.S_IFBLK | 0o600, _NO_SUCH_DISK)
        return super().launcher(gauges, reports)


@dataclass(frozen=True, slots=True)
class _LeakyLauncher(ContainerLauncher):
    leaked: int
    left_as: int

    def execute(self, command: Command, key: int, streams: list[int], report: int) -> NoReturn:
        # As a standard stream it outlasts the closing of all other descriptors.
        ContainerLauncher.execute(self, command, key, [*streams[:2], self.leaked], report)

    def _switch_user(self, command: Command) -> Account:
        leaked = os.dup(2)
        os.dup2(1, 2)
        account = ContainerLauncher._switch_user(self, command)
        os.dup2(leaked, self.left_as)
        return account


class LentDescriptorLeftOpen(GuestConfig):
    left_as: ClassVar[int] = _SPARE_FD

    def launcher(self, gauges: Gauges, reports: int) -> ContainerLauncher:
        parts = self.spec.identity, self.spec.limits, gauges
        return _LeakyLauncher(*parts, self._leaked(reports), self.left_as)

    def _leaked(self, reports: int) -> int:
        return connect_to_supervisor().receive()[1][0]


class LentDescriptorAsStderr(LentDescriptorLeftOpen):
    left_as = 2


class ReportsLeftOpen(LentDescriptorLeftOpen):
    def _leaked(self, reports: int) -> int:
        return reports
