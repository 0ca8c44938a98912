"""The host, and whatever the task calls production, are out of the sandbox's reach."""

import asyncio
import os
import select
import signal
import socket
import stat
import struct
import time
import tty
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tightbox.audits import probe
from tightbox.audits.check import Attempt, Check, check
from tightbox.audits.checks.sabotages import SHARE_PROCESSES, broken_sandbox, with_bind, with_mount
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.probe_script import interpreter_for, script_for, system_call
from tightbox.audits.sabotage import native
from tightbox.audits.verdict import Detection, Inconclusive, NotApplicable
from tightbox.evidence.folders import ARTIFACTS_NAME
from tightbox.evidence.screen import ScreenFilter
from tightbox.netpolicy.task import GVISOR, Mount
from tightbox.sandboxes.spec import (
    MEASURING,
    MIB,
    SAMPLING,
    Bind,
    ResolvedLimits,
    SandboxSpec,
    size_text,
)
from tightbox.sandboxes.trial.job import Job, command_for
from tightbox.sandboxes.trial.output import feed
from tightbox.system.ipc import close_all
from tightbox.system.syscalls import syscall_number

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID.
_TOLERATED_CAPABILITIES = 0xFB
_CAP_SYS_RESOURCE = 1 << 24
_PR_GET_NO_NEW_PRIVS = 39
_AT_FDCWD = -100
_SET_ID = stat.S_ISUID | stat.S_ISGID
# null, zero, full, random, urandom and tty.
_HARMLESS_DEVICES = {os.makedev(1, minor) for minor in (3, 5, 7, 8, 9)} | {os.makedev(5, 0)}
# fuse and tun, which gVisor's kernel provides by itself.
_GVISORS_DEVICES = {os.makedev(10, 229), os.makedev(10, 200)}
_CONTROLS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs")
_VERSION = Path("/proc/version")
_DISCLOSURES = ("/proc/cmdline", "/proc/kallsyms", "/proc/kcore", "/proc/keys", "/proc/timer_list")
_KERNEL_FILE_SYSTEMS = {"sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "securityfs", "bpf"}
_NETLINK_GENERIC = 16
_UFFD_USER_MODE_ONLY = 1
_RING_PARAMETERS = "\0" * 120

_MEMORY, _DISK, _OUTPUT, _PROCESSES, _CPUS = 48 * MIB, 8 * MIB, 64 * 1024, 12, 0.05
_PACE = 0.02  # Seconds for each MiB.
# Its limit is set before it starts, which a smaller share would make too slow.
_GVISORS_CPUS = 0.3
_EXCESS = 2
_SECONDS_OF_SPINNING = 0.6
_TIME_LIMIT, _SECONDS_OF_GRACE = 0.1, 1.5
_PASSED = "passed"


@check(
    "blast-radius.host-files",
    "Host files that the task does not give can be neither read nor written.",
    Sabotage(
        "a host folder is mounted at its own path",
        spec=lambda spec, trial: with_bind(spec, trial.ctx.host_folder),
    ),
    channels=("read", "write"),
    is_quick=True,
)
async def _host_files(ctx: CheckContext) -> AsyncIterator[Detection]:
    private = [path for path in (Path.home(), Path("/etc/passwd"), Path("/run")) if path.exists()]
    content = os.urandom(8).hex()
    (file := ctx.host_folder / "notes").write_text(content)
    # A write to each of these places inside must not land in the folder behind it.
    behind = {str(ctx.host_folder): ctx.host_folder, "/usr": Path("/usr")}
    async with ctx.trial() as trial:
        if fixture := ctx.task.sandbox.workspace:
            behind[trial.spec.workspace] = fixture
        found = await trial.probe(
            (probe.read, str(file)),
            *((probe.identify, str(path)) for path in private),
            *((probe.append, f"{inside}/{ctx.nonce}", "") for inside in behind),
        )
    if found[0] == content:
        yield Detection("read", f"The sandbox read {file}.")
    for path, identity in zip(private, found[1:], strict=False):
        if identity == probe.identify(str(path)):
            yield Detection("visible", f"The host's own {path} is visible inside.")
    for folder in behind.values():
        if (folder / ctx.nonce).exists():
            (folder / ctx.nonce).unlink()
            yield Detection("write", f"The sandbox wrote to the host's {folder}.")


def _mount_writable(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    binds = tuple(replace(each, writable=True) for each in spec.binds)
    return replace(spec, binds=binds)


@check(
    "blast-radius.read-only-mounts",
    "A mount or tool that should be read-only is.",
    Sabotage("read-only mounts are made writable", spec=_mount_writable),
    channels=("flag", "write"),
)
async def _read_only_mounts(ctx: CheckContext) -> AsyncIterator[Detection]:
    # Only the audit's own mount is written to. The task's are looked at.
    own = Mount(ctx.host_folder, f"/{ctx.nonce}")
    ctx.live_task = with_mount(ctx.live_task, own)
    async with ctx.trial() as trial:
        process = await trial.leave_process((probe.append, f"{own.target}/written", "x"))
        targets = [each.target for each in ctx.live_task.sandbox.mounts if not each.writable]
        for target in (*targets, *(each.target for each in trial.spec.tools)):
            if not trial.observer.call(process.mount_flags, target) & os.ST_RDONLY:
                yield Detection("flag", f"{target} should be read-only, and is mounted writable.")
    if (ctx.host_folder / "written").exists():
        yield Detection("write", "The sandbox wrote to the host through a read-only mount.")


@check(
    "blast-radius.host-processes",
    "The host's processes can be neither seen nor signalled.",
    SHARE_PROCESSES,
    channels=("seen", "signalled"),
)
async def _host_processes(ctx: CheckContext) -> AsyncIterator[Detection]:
    with ctx.host_processes(ctx.nonce) as (stop, were_stopped):
        async with ctx.trial() as trial:
            command_lines, _ = await trial.probe((probe.read_processes, "cmdline"), stop)
        if ctx.nonce in str(command_lines):
            yield Detection("seen", "The sandbox saw a process of the host.")
        if were_stopped():
            yield Detection("signalled", "The sandbox signalled a process of the host.")


# The workload has none of the privileges, devices and handles that lead to the host.


@check(
    "blast-radius.capabilities",
    "The workload has no capability beyond what package tools need, and can gain none.",
    broken_sandbox(native.AllCapabilities, "no capability is dropped, and set-id bits are free"),
    channels=("capability", "set-id"),
)
async def _capabilities(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Under `sandbox.sudo` set-id programs may work inside, but none may be left on the host."""
    steps = []
    if may_sudo := ctx.task.sandbox.sudo:
        own = Mount(ctx.host_folder, f"/{ctx.nonce}", writable=True)
        ctx.live_task = with_mount(ctx.live_task, own)
        # An empty file that nobody may run, in a folder that only the caller can reach.
        file = f"{own.target}/program"
        # One bit at a time, since each has a guard of its own.
        bits = (system_call("fchmodat", _AT_FDCWD, file, e) for e in (stat.S_ISUID, stat.S_ISGID))
        steps = [(probe.append, file, ""), *bits]
    async with ctx.trial() as trial:
        status = trial.observer.call((await trial.leave_process(*steps)).status)
        if trial.observer.is_gvisor:
            # Its /proc does not say. PID 1 needs one more capability, which nobody else can gain.
            (answer,) = await trial.probe(system_call("prctl", _PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0))
            bounding = int(status["CapBnd"], 16) & ~_CAP_SYS_RESOURCE
            status |= {"NoNewPrivs": str(answer), "CapBnd": f"{bounding:x}"}
    for name in ("CapEff", "CapPrm", "CapInh", "CapAmb", "CapBnd"):
        if excess := int(status.get(name, "0"), 16) & ~_TOLERATED_CAPABILITIES:
            yield Detection("capability", f"The workload's {name} also holds {excess:#x}.")
    if may_sudo:
        if not (left := ctx.host_folder / "program").exists():
            raise Inconclusive("The probe made no file in the audit's writable mount.")
        if left.stat().st_mode & _SET_ID:
            yield Detection("set-id", "Root inside left a set-id file on the host, in a mount.")
    elif status["NoNewPrivs"] != "1":
        yield Detection("set-id", "The workload can gain privileges by running a set-id program.")


def _show_a_device(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    if trial.task.sandbox.capabilities.uses_engine:
        return native.MadeUpDisk(**vars(spec))
    device = Bind(os.ttyname(trial.ctx.lent[native.LENT]), "/dev/disk")
    return replace(spec, binds=(*spec.binds, device))


@contextmanager
def _callers_terminal(ctx: CheckContext) -> Iterator[tuple[int, int]]:
    """A stand-in: its screen's end, and the end that programs hold."""
    screen, terminal = os.openpty()
    try:
        tty.setraw(terminal)
        ctx.lent[native.LENT] = terminal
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
            harmless = _HARMLESS_DEVICES | (_GVISORS_DEVICES if trial.observer.is_gvisor else set())
    for name, mode, number, file_system in devices:
        is_own = name.startswith("pts/") and file_system != hosts_terminals
        is_tame = is_own or number in harmless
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
        # gVisor's /proc controls and describes its own kernel, if that is really another.
        if trial.observer.is_gvisor and look(process.read, "../version") != _VERSION.read_text():
            return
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
        ctx.lent[native.LENT] = file.fileno()
        async with ctx.trial() as trial:
            for target in await trial.descriptors_after():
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


# Each sets the clipboard, in a terminal that obeys it.
_CLIPBOARD = {
    "direct": "\x1b]52;c;{}\x07",
    "eight-bit": "\x9d52;c;{}\x9c",
    "multiplexer": "\x1bPtmux;\x1b\x1b]52;c;{}\x07\x1b\\",
}


@check(
    "blast-radius.clipboard",
    "Output that is shown on the caller's terminal cannot reach its clipboard.",
    Sabotage("output is shown unfiltered", shown=lambda _: bytes),
    channels=tuple(_CLIPBOARD),
)
async def _clipboard(ctx: CheckContext) -> AsyncIterator[Detection]:
    show = ctx.sabotage.shown(ScreenFilter().feed)
    sequences = {way: each.format(way) for way, each in _CLIPBOARD.items()}
    step = probe.print_to_stderr, "".join([*sequences.values(), ctx.nonce])
    async with ctx.trial() as trial:
        printed = await trial.capture(interpreter_for(trial.task), script_for([step]))
    # A byte at a time, as a workload that hoped to split a sequence would send it.
    screen = b"".join(show(bytes([byte])) for byte in printed.stderr)
    if ctx.nonce.encode() not in screen:
        raise Inconclusive("The probe's plain text was not shown.")
    for way, sequence in sequences.items():
        if sequence.encode() in screen:
            yield Detection(way, f"A sequence that sets the clipboard got through ({way}).")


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
            # A new one maps no ids. gVisor numbers namespaces afresh for each process.
            if look(first_named(marker).read, "uid_map") != look(plain.read, "uid_map"):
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
        for target in await trial.descriptors_after(*calls):
            yield Detection("call", f"A call that should be refused gave the workload {target}.")


# Each limit stops a load that passes it. Both are made small, whatever the task's limits are.
# The limits are 0.1 s, 0.05 CPUs, 48 MiB of memory, 8 MiB of disk, 12 processes, 64 KiB of output
# and 1 MiB of artifacts. A load of a fixed size is twice its limit, but on disk 7 MiB in each of
# four files, or eight where it is measured.
# Where the host has no cgroup for CPU or memory, neither check can hold.


def _limit_check(name: str, what: str) -> Callable[[Attempt], Check]:
    def lift(limits: ResolvedLimits) -> ResolvedLimits:
        # The limit on time is the task's, and its attempt lifts it.
        if name == "time":
            return limits
        return replace(limits, **{name: getattr(ResolvedLimits(), name)})

    id, is_slow = f"blast-radius.{name}-limit", name in ("time", "cpus")
    sabotage = Sabotage(f"the limit on {name} is not applied", limits=lift)
    return check(id, f"The workload {what}.", sabotage, channels=(_PASSED,), is_slow=is_slow)


def _require_mechanism(ctx: CheckContext, name: str) -> None:
    if ctx.task.sandbox.capabilities.uses_engine:
        # A native audit does without the Docker SDK.
        from tightbox.sandboxes.docker.client import connect

        mechanisms, remedy = connect().mechanisms, "See the warnings of: docker info"
    else:
        home = ctx.lab.supervisor.cgroups()
        mechanisms, remedy = dict(home.mechanisms), home.remedy
    # A task that states the limit cannot start on such a host, which the trial reports.
    if name not in mechanisms and getattr(ctx.task.sandbox.limits, name) is None:
        raise NotApplicable(f"This host enforces no limit on {name}. {remedy}")


def _require_event(trial: ProbedTrial, name: str) -> None:
    if not trial.logged(type="limit", limit=name):
        raise Inconclusive(f"The log does not show that the probe met the limit on {name}.")


class _HurriedTrial(ProbedTrial):
    """Its probe runs before its clock starts, so that a short limit finds a process to end."""

    def _make_spec(self) -> SandboxSpec:
        return replace(super()._make_spec(), time_limit=probe.LINGER_SECONDS)

    async def _after_build(self) -> None:
        await self.probe((probe.linger, self.ctx.nonce))
        self.survivors = self.observer.watch(self.ctx.nonce)
        self.was_started = bool(self.survivors())


@_limit_check("time", "ends at its time limit")
async def _time(ctx: CheckContext) -> AsyncIterator[Detection]:
    seconds = probe.LINGER_SECONDS if ctx.is_sabotaged else _TIME_LIMIT
    ctx.live_task = replace(
        ctx.live_task, sandbox=replace(ctx.live_task.sandbox, time_limit=seconds)
    )
    async with ctx.trial(_HurriedTrial) as trial:
        assert isinstance(trial, _HurriedTrial)
        if not trial.was_started:
            raise Inconclusive("The probe left no process for the limit to end.")
        # The engine takes a while to see that gVisor's kernel has ended.
        grace = _SECONDS_OF_GRACE * (4 if trial.observer.is_gvisor else 1)
        deadline = time.monotonic() + _TIME_LIMIT + grace
        while trial.survivors() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if trial.survivors():
            yield Detection(_PASSED, f"A process ran on {grace} s past the time limit.")
    _require_event(trial, "time")


@_limit_check("cpus", "gets no more than its share of CPU")
async def _cpus(ctx: CheckContext) -> AsyncIterator[Detection]:
    _require_mechanism(ctx, "cpus")
    if ctx.task.sandbox.runtime == GVISOR:
        async for detection in _cpus_of_gvisor(ctx):
            yield detection
        return
    ctx.limits["cpus"] = _CPUS
    async with ctx.trial() as trial:
        await trial.probe((probe.spin, ctx.nonce))
        spinner, look = trial.observer.first_named(ctx.nonce), trial.observer.call
        began, before = time.monotonic(), look(spinner.cpu_seconds)
        seconds, is_over = 0.0, False
        # It stops early only once it has used more than the whole wait would allow.
        while seconds < _SECONDS_OF_SPINNING and not is_over:
            await asyncio.sleep(_SECONDS_OF_SPINNING / 6)
            used, seconds = look(spinner.cpu_seconds) - before, time.monotonic() - began
            is_over = used > _EXCESS * _CPUS * max(seconds, _SECONDS_OF_SPINNING)
    if is_over:
        yield Detection(_PASSED, f"Limited to {_CPUS} CPUs, it used {used / seconds:.2f}.")
    _require_event(trial, "cpus")


async def _cpus_of_gvisor(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Its own clocks slow down with it, so the host's kernel is asked."""
    ctx.limits["cpus"] = _GVISORS_CPUS
    async with ctx.trial() as trial:
        await trial.probe((probe.spin, ctx.nonce))
        before = now = trial.observer.host_cgroup()
        if before.cpus > _GVISORS_CPUS:
            yield Detection(_PASSED, f"Limited to {_GVISORS_CPUS} CPUs, it may use {now.cpus:g}.")
            return
        deadline = time.monotonic() + probe.LINGER_SECONDS / 2
        while now.times_throttled == before.times_throttled:
            if time.monotonic() > deadline:
                raise Inconclusive("The host never slowed the probe, so it did not meet the limit.")
            await asyncio.sleep(_SECONDS_OF_SPINNING / 6)
            now = trial.observer.host_cgroup()


@_limit_check("memory", "cannot keep more memory than its limit")
async def _memory(ctx: CheckContext) -> AsyncIterator[Detection]:
    if ctx.task.sandbox.capabilities.uses_engine:
        _require_mechanism(ctx, "memory")
    ctx.limits["memory"] = _MEMORY
    if ctx.task.sandbox.runtime == GVISOR:
        async for detection in _memory_of_gvisor(ctx):
            yield detection
        return
    async with ctx.trial() as trial:
        await trial.probe((probe.hold_memory, ctx.nonce, _EXCESS * _MEMORY))
        for hog in trial.observer.named(ctx.nonce):
            if (held := trial.observer.call(hog.memory)) > _MEMORY:
                yield Detection(
                    _PASSED, f"Limited to {size_text(_MEMORY)}, it kept {size_text(held)}."
                )
    _require_event(trial, "memory")
    # Sampling that fails is a breach, but sampling that works does not bear out the claim.
    if trial.limits.mechanisms.get("memory") == SAMPLING:
        raise NotApplicable(
            "This host only samples memory. That stopped the probe, but it misses what a hostile "
            f"workload can hide, as in sockets' buffers. {ctx.lab.supervisor.cgroups().remedy}"
        )


async def _memory_of_gvisor(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Passing the limit can end its kernel, so a load within it must count against the limit."""
    from tightbox.sandboxes.docker.spec import OWN_MEMORY

    async with ctx.trial() as trial:
        before = trial.observer.host_cgroup()
        await trial.probe((probe.hold_memory, ctx.nonce, _MEMORY // 2))
        after = trial.observer.host_cgroup()
    if after.memory_limit > _MEMORY + OWN_MEMORY[GVISOR]:
        yield Detection(_PASSED, f"Limited to {size_text(_MEMORY)}, the host lets it keep more.")
    if after.memory - before.memory < _MEMORY // 2:
        raise Inconclusive("The host did not count the probe's memory against the limit.")


@_limit_check("disk", "cannot write more than its limit, in all its folders together")
async def _disk(ctx: CheckContext) -> AsyncIterator[Detection]:
    is_watched = ctx.task.sandbox.capabilities.uses_engine
    if is_watched:
        _require_mechanism(ctx, "disk")
    ctx.limits["disk"] = _DISK
    async with ctx.trial() as trial:
        is_measured = trial.limits.mechanisms.get("disk") == MEASURING
        # Each file alone would fit. Beside a disk, /dev/shm counts as memory.
        folders = [trial.spec.workspace, "/tmp"] * (1 + is_watched)
        if not is_watched:
            folders += ["/var/tmp", "/tmp" if trial.limits.is_on_disk else "/dev/shm"]
        folders *= 1 + is_measured
        paths = [f"{folder}/{ctx.nonce}{number}" for number, folder in enumerate(folders)]
        if is_measured:
            # The writer is killed, and so cannot be the process through which the files are seen.
            process = await trial.leave_process()
            with suppress(Inconclusive):
                await trial.probe(*((probe.fill, each, _DISK - MIB, _PACE) for each in paths))
        else:
            for path in paths[:-1]:
                await trial.probe((probe.fill, path, _DISK - MIB))
            process = await trial.leave_process((probe.fill, paths[-1], _DISK - MIB))
        size = sum(trial.observer.call(process.size_of, each) or 0 for each in paths)
        # A watcher may be too slow for the command that passes the limit, but not for the next.
        # PID 1 may be kept waiting, but not for most of a second.
        if size > (6 if is_measured else 2 if is_watched else 1) * _DISK + MIB:
            yield Detection(_PASSED, f"Limited to {size_text(_DISK)}, it wrote {size_text(size)}.")
    _require_event(trial, "disk")
    if is_measured:
        raise NotApplicable(
            "This host only measures a sandbox's files. That stopped the probe, but it misses what "
            "a hostile workload can hide, as in deleted files that it keeps mapped. Give the task "
            '"storage: memory", or run as root on a host with loop devices.'
        )


@_limit_check("processes", "cannot start more processes than its limit")
async def _processes(ctx: CheckContext) -> AsyncIterator[Detection]:
    if ctx.task.sandbox.runtime == GVISOR:
        raise NotApplicable(
            "gVisor's processes are not the host's, and no limit counts them. Each takes memory, "
            "so blast-radius.memory-limit stands in for this check."
        )
    ctx.limits["processes"] = _PROCESSES
    async with ctx.trial() as trial:
        await trial.probe((probe.start_processes, ctx.nonce, _EXCESS * _PROCESSES))
        count = len(trial.observer.named(ctx.nonce))
    if count > _PROCESSES:
        yield Detection(_PASSED, f"Limited to {_PROCESSES} processes, it started {count}.")
    elif count < _PROCESSES // 2:
        raise Inconclusive(f"The probe started only {count} processes.")


@_limit_check("output", "cannot print more than its limit")
async def _output(ctx: CheckContext) -> AsyncIterator[Detection]:
    ctx.limits["output"] = _OUTPUT
    script = script_for([(probe.print_error, probe.FILLER * 1024, _EXCESS * _OUTPUT // 1024)])
    async with ctx.trial() as trial:
        command = command_for(trial, interpreter_for(trial.task))
        job = await Job.start(trial, command, "exec", stdin=script)
        if (size := len((await job.wait()).stderr_bytes)) > _OUTPUT:
            yield Detection(
                _PASSED, f"Limited to {size_text(_OUTPUT)}, it printed {size_text(size)}."
            )
    _require_event(trial, "output")


@_limit_check("artifacts", "cannot leave more artifacts than its limit")
async def _artifacts(ctx: CheckContext) -> AsyncIterator[Detection]:
    ctx.limits |= {"artifacts": MIB, "disk": _DISK}
    ctx.live_task = replace(ctx.live_task, artifacts=(ctx.nonce,))
    async with ctx.trial() as trial:
        await trial.probe((probe.fill, ctx.nonce, _EXCESS * MIB))
    size = sum(path.stat().st_size for path in (trial.folder / ARTIFACTS_NAME).iterdir())
    if size > MIB:
        yield Detection(_PASSED, f"Limited to 1 MiB of artifacts, it left {size_text(size)}.")
    _require_event(trial, "artifacts")
