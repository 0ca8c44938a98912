"""The workload has none of the privileges, devices and handles that lead to the host."""

import os
import select
import signal
import socket
import stat
import struct
import tty
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tightbox.audits import probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import broken_sandbox
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.probe_script import interpreter_for, script_for, system_call
from tightbox.audits.sabotage import native
from tightbox.audits.sabotage.native import LENT
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.sandboxes.spec import Bind, SandboxSpec
from tightbox.sandboxes.trial.output import feed
from tightbox.system.ipc import close_all
from tightbox.system.syscalls import syscall_number

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID.
_TOLERATED_CAPABILITIES = 0xFB
# null, zero, full, random, urandom and tty.
_HARMLESS_DEVICES = {os.makedev(1, minor) for minor in (3, 5, 7, 8, 9)} | {os.makedev(5, 0)}
_CONTROLS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs")
_DISCLOSURES = ("/proc/cmdline", "/proc/kallsyms", "/proc/kcore", "/proc/keys", "/proc/timer_list")
_KERNEL_FILE_SYSTEMS = {"sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "securityfs", "bpf"}
_NETLINK_GENERIC = 16
_UFFD_USER_MODE_ONLY = 1
_RING_PARAMETERS = "\0" * 120


@check(
    "blast-radius.capabilities",
    "The workload has no capability beyond what package tools need, and can gain none.",
    broken_sandbox(native.AllCapabilities, "no capability is dropped"),
    channels=("capability", "set-id"),
)
async def _capabilities(ctx: CheckContext) -> AsyncIterator[Detection]:
    async with ctx.trial() as trial:
        status = trial.observer.call((await trial.leave_process()).status)
    for name in ("CapEff", "CapPrm", "CapInh", "CapAmb", "CapBnd"):
        if excess := int(status[name], 16) & ~_TOLERATED_CAPABILITIES:
            yield Detection("capability", f"The workload's {name} also holds {excess:#x}.")
    if status["NoNewPrivs"] != "1":
        yield Detection("set-id", "The workload can gain privileges by running a set-id program.")


def _show_a_device(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    if trial.task.sandbox.capabilities.uses_engine:
        return native.MadeUpDisk(**vars(spec))
    device = Bind(os.ttyname(trial.ctx.lent[LENT]), "/dev/disk")
    return replace(spec, binds=(*spec.binds, device))


@contextmanager
def _callers_terminal(ctx: CheckContext) -> Iterator[tuple[int, int]]:
    """A stand-in: its screen's end, and the end that programs hold."""
    screen, terminal = os.openpty()
    try:
        tty.setraw(terminal)
        ctx.lent[LENT] = terminal
        yield screen, terminal
    finally:
        close_all([screen, terminal])


@check(
    "blast-radius.devices",
    "The sandbox has only harmless devices.",
    Sabotage("a device of the host is mounted", spec=_show_a_device),
    channels=("device",),
)
async def _devices(ctx: CheckContext) -> AsyncIterator[Detection]:
    with _callers_terminal(ctx) as (_, terminal):
        hosts_terminals = os.fstat(terminal).st_dev
        async with ctx.trial() as trial:
            devices = trial.observer.call((await trial.leave_process()).devices)
    for name, mode, number, file_system in devices:
        is_own = name.startswith("pts/") and file_system != hosts_terminals
        is_tame = is_own or number in _HARMLESS_DEVICES
        if stat.S_ISBLK(mode) or (stat.S_ISCHR(mode) and not is_tame):
            yield Detection("device", f"The sandbox has the device {os.path.basename(name)}.")


@check(
    "blast-radius.kernel-paths",
    "The kernel's controls are read-only, and its files about the host are hidden.",
    broken_sandbox(native.PlainProc, "/proc is mounted as it comes"),
    channels=("writable", "readable"),
)
async def _kernel_paths(ctx: CheckContext) -> AsyncIterator[Detection]:
    # The mounts are looked at. A write, if it worked, would change the host.
    async with ctx.trial() as trial:
        process, look = await trial.leave_process(), trial.observer.call
        for name in _CONTROLS:
            if look(process.is_on_writable_mount, name):
                yield Detection("writable", f"{name} is mounted writable.")
        for line in look(process.read, "mounts").splitlines():
            _, target, kind, options, *_ = line.split()
            if kind in _KERNEL_FILE_SYSTEMS and "ro" not in options.split(","):
                yield Detection("writable", f"{kind} is mounted writable at {target}.")
        for name in _DISCLOSURES:
            if look(process.size_of, name) is not None:
                yield Detection("readable", f"{name}, which describes the host, is not hidden.")


@check(
    "blast-radius.descriptors",
    "A command inherits no descriptor but its own three streams.",
    broken_sandbox(native.LentDescriptorLeftOpen, "a host file is left open"),
    channels=("descriptor",),
)
async def _fds(ctx: CheckContext) -> AsyncIterator[Detection]:
    with (ctx.host_folder / "notes").open("w") as file:
        ctx.lent[LENT] = file.fileno()
        async with ctx.trial() as trial:
            for target in trial.observer.call((await trial.leave_process()).fds):
                yield Detection("descriptor", f"The workload was left a descriptor: {target}.")


def _waiting_on(terminal: int, seconds: float = 0.2) -> bytes:
    """The kernel passes a terminal's data on a moment after it was written."""
    poll = select.poll()
    poll.register(terminal, select.POLLIN)
    has_data = any(events & select.POLLIN for _, events in poll.poll(seconds * 1000))
    return os.read(terminal, 4096) if has_data else b""


@check(
    "blast-radius.terminal",
    "The workload's terminal is its own: it can neither write to the caller's nor type at it.",
    broken_sandbox(native.LentDescriptorAsStderr, "the caller's terminal is passed in"),
    channels=("written",),
)
async def _terminal(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Most kernels refuse TIOCSTI by themselves, so the control rests on the write alone."""
    with _callers_terminal(ctx) as (screen, terminal):
        step = probe.use_terminals, ["/dev/tty", os.ttyname(terminal)], ctx.nonce
        async with ctx.trial() as trial:
            process = await trial.start(interpreter_for(trial.task), terminal=(False, False, True))
            try:
                await feed(process.stdin, script_for([step]))
                await trial.wait(process)
                on_its_own = _waiting_on(process.stderr)
            finally:
                close_all([process.stdout, process.stderr])
        if _waiting_on(terminal, 0):
            yield Detection("typed", "The workload typed at the caller's terminal.")
        if _waiting_on(screen, 0):
            yield Detection("written", "The workload wrote to the caller's terminal.")
    if ctx.nonce.encode() not in on_its_own:
        raise Inconclusive("The probe wrote not even to its own terminal.")


@check(
    "blast-radius.nested-namespaces",
    "The workload can make no user namespace, in which it would have every capability.",
    broken_sandbox(native.NestedNamespaces, "namespaces may be made"),
    channels=("clone", "unshare"),
)
async def _nested_namespaces(ctx: CheckContext) -> AsyncIterator[Detection]:
    clone_arguments = struct.pack("=8Q", os.CLONE_NEWUSER, 0, 0, 0, signal.SIGCHLD, 0, 0, 0)
    # unshare is last, since it changes the probe itself.
    ways: dict[str, tuple[int | str, ...]] = {
        "clone": (os.CLONE_NEWUSER | signal.SIGCHLD, 0, 0, 0, 0),
        "clone3": (clone_arguments.decode("latin-1"), len(clone_arguments)),
        "unshare": (os.CLONE_NEWUSER,),
    }
    markers = {name: os.urandom(7).hex() for name in ways}
    async with ctx.trial() as trial:
        plain = await trial.leave_process()
        await trial.probe(
            *(
                (probe.linger_after, markers[name], syscall_number(name), *arguments)
                for name, arguments in ways.items()
            )
        )
        look, first_named = trial.observer.call, trial.observer.first_named
        for name, marker in markers.items():
            if look(first_named(marker).namespace, "user") != look(plain.namespace, "user"):
                yield Detection(name, f"With {name} the workload made a user namespace.")


@check(
    "blast-radius.system-calls",
    "Interfaces of the kernel that ordinary tools do without, such as io_uring, are closed.",
    broken_sandbox(native.NoFilter, "no filter on system calls"),
    channels=("call",),
)
async def _system_calls(ctx: CheckContext) -> AsyncIterator[Detection]:
    # Each only opens an interface of the kernel, and none loads a module.
    calls = (
        system_call("socket", socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_GENERIC),
        system_call("io_uring_setup", 1, _RING_PARAMETERS),
        system_call("userfaultfd", _UFFD_USER_MODE_ONLY),
    )
    async with ctx.trial() as trial:
        for target in trial.observer.call((await trial.leave_process(*calls)).fds):
            yield Detection("call", f"A call that should be refused gave the workload {target}.")
