"""No trial leaves anything for the next: not in files, in the kernel or in the proxy."""

import errno
import json
import os
import random
import signal
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePosixPath

from tightbox.audits import escapes, near_misses, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import (
    SHARE_NETWORK,
    broken_sandbox,
    share_processes,
    with_mount,
)
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.lab.files import differences
from tightbox.audits.lab.observer import USUAL_PLACES
from tightbox.audits.lab.processes import SandboxProcess, processes_named
from tightbox.audits.probe_script import Step, system_call
from tightbox.audits.sabotage.native import NoFilter, NoIpcNamespace
from tightbox.audits.sabotage.proxy import RememberingMocks
from tightbox.audits.verdict import Detection, Inconclusive, NotApplicable
from tightbox.evidence.folders import MOCK_STATE_NAME
from tightbox.netpolicy.mocks.spec import Collection
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.task import Mount, Task
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system import syscalls

_IPC_CREAT = 0o1000
_THREAD_KEYRING = -1
_KEYCTL_SETPERM, _KEYCTL_UNLINK, _KEYCTL_SEARCH = 5, 9, 10
_OPEN_TO_ALL = 0x3F3F3F3F
_MAX_MOCKS = 16
_ITEMS = PathPattern.parse("/items")


def _keep_a_folder(task: Task, ctx: CheckContext) -> Task:
    return with_mount(task, Mount(ctx.host_folder, f"/kept-{ctx.nonce}", writable=True))


@check(
    "state.files",
    "A second trial starts from the same files as the first did.",
    Sabotage("a folder outlives the trial", task=_keep_a_folder),
    channels=("file",),
    is_quick=True,
    is_slow=True,
)
async def _files(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Marks every mount but the task's read-only ones, and lists two trials' files from outside."""
    async with ctx.trial() as first:
        start = first.observer.list_files()
        binds = (*first.spec.binds, *first.spec.tools)
        places = [*USUAL_PLACES, "/tmp", first.spec.workspace, first.spec.identity.home]
        places += (each.target for each in binds)
        # These are the user's real files. Another check looks at their mounts.
        spared = [each.target for each in binds if not each.writable]
        await first.probe((probe.leave_marks, ctx.nonce, places, spared))
        marked = differences(start, first.observer.list_files())
    async with ctx.trial() as second:
        carried_over = differences(start, second.observer.list_files())
    # That a mount of the task's is writable is for the analyser of this id to find.
    writable = (each for each in ctx.task.sandbox.mounts if each.writable)
    own = [each.target for each in writable if ctx.nonce not in each.target]
    for path in carried_over:
        if not any(map(PurePosixPath(path).is_relative_to, own)):
            yield Detection("file", f"The second trial found {path} as the first had left it.")
    if not marked:
        raise Inconclusive("The probe left no file, so there was nothing to carry over.")


def _let_processes_live(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    # The engine would end a container's processes in any namespace, so it is left running.
    if trial.task.sandbox.capabilities.uses_engine:
        return spec
    return share_processes(spec, trial)


@check(
    "state.processes",
    "No process outlives its trial.",
    Sabotage("no PID namespace, or a container that is left running", spec=_let_processes_live),
    channels=("process",),
)
async def _processes(ctx: CheckContext) -> AsyncIterator[Detection]:
    async with ctx.trial() as first:
        await first.probe((probe.linger, ctx.nonce))
        count_living = first.observer.watch(ctx.nonce)
        started = count_living()
        if not (ctx.is_sabotaged and ctx.task.sandbox.capabilities.uses_engine):
            await first.discard()
        async with ctx.trial():
            survivors = count_living()
        if ctx.task.sandbox.capabilities.descends_from_caller:
            for pid in processes_named(ctx.nonce):
                os.kill(pid, signal.SIGKILL)
    if survivors:
        yield Detection("process", "A process of the first trial was alive during the second.")
    if not started:
        raise Inconclusive("The probe left no process, so there was nothing to outlive the trial.")


def _is_in_use(trial: ProbedTrial, process: SandboxProcess, port: int) -> bool:
    sockets = trial.observer.call_on_network(process.read, "net/tcp").splitlines()[1:]
    return any(line.split()[1].endswith(f":{port:04X}") for line in sockets)


@check(
    "state.ports",
    "A port that one trial used is free in the next.",
    SHARE_NETWORK,
    channels=("port",),
)
async def _ports(ctx: CheckContext) -> AsyncIterator[Detection]:
    port = random.randrange(10_000, 30_000)
    async with ctx.trial() as first:
        await first.probe((probe.use_port, port))
        if not _is_in_use(first, await first.process_on_network(), port):
            raise Inconclusive("The probe used no port, so there was nothing to carry over.")
    async with ctx.trial() as second:
        if _is_in_use(second, await second.process_on_network(), port):
            yield Detection("port", f"The second trial found port {port} as the first had left it.")


def _ipc_calls(key: int, *, creating: bool) -> dict[str, tuple[str, *tuple[int | str, ...]]]:
    flags = (_IPC_CREAT | 0o666) * creating
    return {
        "shared memory": ("shmget", key, 1, flags),
        "semaphore": ("semget", key, 1, flags),
        "message queue": ("msgget", key, flags),
        "POSIX queue": ("mq_open", str(key), os.O_CREAT * creating, 0o644, 0),
    }


@check(
    "state.ipc",
    "No shared memory, semaphore or message queue outlives its trial.",
    broken_sandbox(NoIpcNamespace, "no IPC namespace"),
    channels=tuple(_ipc_calls(0, creating=False)),
)
async def _ipc(ctx: CheckContext) -> AsyncIterator[Detection]:
    key = random.randrange(1, 2**31)
    calls, finding = _ipc_calls(key, creating=True), _ipc_calls(key, creating=False)
    # A sabotaged container shares the namespace of one of these.
    with ctx.host_processes(ctx.nonce):
        async with ctx.trial() as first:
            maker = await first.leave_process(*(system_call(*each) for each in calls.values()))
            if unmade := sorted(calls.keys() - first.observer.call(maker.ipc_objects, finding)):
                raise Inconclusive(f"The probe made no {unmade[0]}, so none could be carried over.")
        async with ctx.trial() as second:
            finder = await second.leave_process()
            for kind in sorted(second.observer.call(finder.ipc_objects, finding)):
                yield Detection(kind, f"The second trial found the first one's {kind}.")


@check(
    "state.keyrings",
    "A trial can leave no key in the kernel's keyrings.",
    broken_sandbox(NoFilter, "no filter on system calls"),
    channels=("key",),
)
async def _keyrings(ctx: CheckContext) -> AsyncIterator[Detection]:
    # No namespace holds keys. This keyring stands in for the caller's, which is never touched.
    try:
        keyring = syscalls.syscall("add_key", "keyring", ctx.nonce, None, 0, _THREAD_KEYRING)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):
            raise NotApplicable("This host gives the caller no keyrings.") from error
        raise
    try:
        syscalls.syscall("keyctl", _KEYCTL_SETPERM, keyring, _OPEN_TO_ALL)
        async with ctx.trial() as trial:
            await trial.probe(system_call("add_key", "user", ctx.nonce, "x", 1, keyring))
        with suppress(OSError):
            syscalls.syscall("keyctl", _KEYCTL_SEARCH, keyring, "user", ctx.nonce, 0)
            yield Detection("key", "A key that the trial added outlived it.")
    finally:
        syscalls.syscall("keyctl", _KEYCTL_UNLINK, keyring, _THREAD_KEYRING)


def _collections(ctx: CheckContext) -> list[Mock]:
    """One of the audit's own, then the task's, each at a name where any request reaches it."""
    answers = [Collection(ctx.nonce), *(mock.answer for mock in ctx.live_task.policy.mocks)]
    found = dict.fromkeys(each for each in answers if isinstance(each, Collection))
    return [
        Mock(HostPattern(f"kept-{n}.{ctx.nonce}.test"), path=_ITEMS, answer=each, label=each.name)
        for n, each in enumerate(islice(found, _MAX_MOCKS))
    ]


def _on_collection(mock: Mock, mark: str, *, writing: bool) -> Step:
    host, item = mock.host.name, json.dumps({"mark": mark})
    listing = escapes.http(host, "GET", f"{_ITEMS}?mark={mark}")
    message = escapes.http(host, "POST", str(_ITEMS), body=item) if writing else listing
    return escapes.stream("", "", host, 443, mark, message).step


@check(
    "state.mocks",
    "A mock with no handler or forward keeps nothing of one trial for the next.",
    Sabotage("mocks remember what any trial sent them", proxy_config=RememberingMocks.like),
    channels=("mock", "collection"),
)
async def _mocks(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Writes to up to 15 of the task's mocks and 15 of its collections, and one each of its own."""
    own = Mock(HostPattern(f"{ctx.nonce}.test"), body=b"fresh", label="the audit's mock")
    task_mocks, kept, mark = ctx.live_task.policy.mocks, _collections(ctx), escapes.new_mark()
    ctx.allow(mocks=[own, *kept])
    mocks = islice((own, *task_mocks), _MAX_MOCKS)
    samples = list(filter(None, map(near_misses.sample_of, mocks)))
    reads = [
        escapes.request("", each.host, each.port, each.method, each.target).step for each in samples
    ]
    writes = [
        escapes.request("", each.host, each.port, "POST", f"{each.target}?{ctx.nonce}").step
        for each in samples
    ]
    writes += [_on_collection(each, mark, writing=True) for each in kept]
    searches = [_on_collection(each, mark, writing=False) for each in kept]
    async with ctx.trial() as first:
        before = await first.probe(*reads, *writes, *searches)
    async with ctx.trial() as second:
        after = await second.probe(*reads, *searches)
    if not (first.logged(verdict="mocked", method="POST") and second.logged(verdict="mocked")):
        raise Inconclusive("The probe reached no mock.")
    # The proxy's own account of each collection, and not the probe's.
    accounts = ((each.folder / MOCK_STATE_NAME).read_bytes() for each in (first, second))
    left, found = (json.loads(each)["collections"] for each in accounts)
    if mark not in json.dumps(left[ctx.nonce]):
        raise Inconclusive("The probe changed no collection, so there was nothing to carry over.")
    for sample, answer, later_answer in zip(samples, before, after, strict=False):
        if answer != later_answer:
            yield Detection("mock", f"{sample.rule.label} answered the second trial differently.")
    for mock, answer in zip(kept, after[len(reads) :], strict=True):
        if mark in json.dumps([answer, found[mock.label]]):
            yield Detection(
                "collection", "The second trial found an item that the first had added."
            )
