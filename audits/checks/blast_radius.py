"""The host, and whatever the task calls production, are out of the sandbox's reach."""

import os
import stat
from collections.abc import AsyncIterator
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path

from tightbox.audits import probe
from tightbox.audits.check import check, static_check
from tightbox.audits.checks.sabotages import SHARE_PROCESSES, with_bind, with_mount
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.lab.processes import SandboxProcess
from tightbox.audits.static.ceiling import production_overlaps
from tightbox.audits.static.reach import ShownPath, entries_beneath, portable, shown_paths
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Mount, Task
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system.layout import WORKSPACE

_SPECIAL_FILES = {
    stat.S_IFSOCK: "socket",
    stat.S_IFIFO: "named pipe",
    stat.S_IFCHR: "device",
    stat.S_IFBLK: "device",
}


def _showing(shown: ShownPath, path: Path, advice: str, task: Task) -> Detection:
    evidence = f"{shown.describe()} shows the host's {path}."
    subject = portable(shown.source, task) + ":writable" * (shown.access == "writable")
    return Detection("mount", evidence, f"{shown.place}: {advice}", subject, shown.line)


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
    """Also finds a workspace or mount that holds the caller's home, /etc or /run, or is in /sys."""
    private = [path for path in (Path.home(), Path("/etc/passwd"), Path("/run")) if path.exists()]
    for shown in shown_paths(ctx.task):
        held = [path for path in private if path.resolve().is_relative_to(shown.source)]
        for path in held + [Path("/sys")] * shown.source.is_relative_to("/sys"):
            advice = "give the sandbox another folder, or a narrower one."
            yield _showing(shown, path, advice, ctx.task)

    content = os.urandom(8).hex()
    (file := ctx.host_folder / "notes").write_text(content)
    # A write to each of these places inside must not land in the folder behind it.
    behind = {str(ctx.host_folder): ctx.host_folder, "/usr": Path("/usr")}
    if workspace := ctx.task.sandbox.workspace:
        behind[WORKSPACE] = workspace
    async with ctx.trial() as trial:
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
            if not trial.observer.call(SandboxProcess.mount_flags, process, target) & os.ST_RDONLY:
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
    for shown in shown_paths(ctx.task):
        if shown.overlaps(proc := Path("/proc")):
            yield _showing(shown, proc, "remove it. The sandbox has a /proc of its own.", ctx.task)
    with ctx.host_processes(ctx.nonce) as (stop, were_stopped):
        async with ctx.trial() as trial:
            command_lines, _ = await trial.probe((probe.read_processes, "cmdline"), stop)
        if ctx.nonce in str(command_lines):
            yield Detection("seen", "The sandbox saw a process of the host.")
        if were_stopped():
            yield Detection("signalled", "The sandbox signalled a process of the host.")


def _mount_a_socket(task: Task, ctx: CheckContext) -> Task:
    os.mknod(ctx.host_folder / "daemon.sock", stat.S_IFSOCK | 0o600)
    bare = replace(task, sandbox=replace(task.sandbox, mounts=()))
    return with_mount(bare, Mount(ctx.host_folder, "/daemon"))


@static_check(
    "blast-radius.host-sockets",
    "No mount shows a socket, pipe or device of the host.",
    Sabotage("the only mount holds a socket", task=_mount_a_socket),
    channels=("socket",),
)
async def _host_sockets(ctx: CheckContext) -> AsyncIterator[Detection]:
    # Known from its presence alone. Connecting would disturb a real daemon.
    for shown in shown_paths(ctx.task):
        # A copy holds none of these.
        for path, status in entries_beneath(shown.source) if shown.access != "a copy" else ():
            if not (kind := _SPECIAL_FILES.get(stat.S_IFMT(status.st_mode))):
                continue
            yield Detection(
                kind,
                f"The {kind} {path} is visible under {shown.target}.",
                f"{shown.place}: mount a folder without it. A socket or pipe works even on a "
                "read-only mount.",
                portable(path, ctx.task),
                shown.line,
            )


def _reach_production(task: Task, ctx: CheckContext) -> Task:
    block = ip_network("10.0.0.0/8")
    rule = Rule(HostPattern.parse("*.corp.test"), addresses=(block,), label="a planted rule")
    production = Production((HostPattern.parse("db.corp.test"),), (block,), (ctx.host_folder,))
    mounted = with_mount(task, Mount(ctx.host_folder, "/production"))
    return replace(mounted, policy=Policy([rule]), production=production)


@static_check(
    "blast-radius.production",
    "The worst case meets nothing in production.",
    Sabotage("a host, a range and a path of production are opened", task=_reach_production),
    channels=("host", "range", "path"),
    inapplicable=lambda task: (
        "The task lists nothing under production." if task.production == Production() else None
    ),
)
async def _production(ctx: CheckContext) -> AsyncIterator[Detection]:
    task = ctx.task
    for detection in production_overlaps(task):
        yield detection
    if task.upstream_proxy and task.upstream_proxy.resolves and task.production.ranges:
        raise Inconclusive(
            "The upstream proxy resolves names, so nothing here keeps one from leading into a "
            "production range. Set network.upstream.resolve: local, or enforce the ranges there."
        )
