"""Checks that start no trial: each asks an analyser in `static/` about the task and its files.

Their sabotage plants a fault in a scratch copy, which the same analyser must find.
"""

import hashlib
import os
import zlib
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from tightbox.audits.check import static_check
from tightbox.audits.context import CheckContext, Sabotage
from tightbox.audits.static import canaries, secrets
from tightbox.audits.static.ceiling import excesses
from tightbox.audits.static.inputs import drifted
from tightbox.audits.static.rules import open_reads, shared_writes, uninspected
from tightbox.audits.verdict import Detection
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.mocks.spec import Forward, Handler
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import WEB_PORTS, Mock, Protocol, Rule
from tightbox.netpolicy.site import UpstreamProxy
from tightbox.netpolicy.task import Mount, SandboxConfig, Service, Task, Tool
from tightbox.sandboxes.baseline.copies import copy_fixture
from tightbox.sandboxes.cache import FILES
from tightbox.sandboxes.trial.setup import Preparation
from tightbox.system.trees import list_files

_OF_MOCKS = ("mock file", "handler", "forward")
_SHARED = "wiki.corp.test"


def _exceed_the_ceiling(task: Task, ctx: CheckContext) -> Task:
    host, folder = HostPattern(f"{ctx.nonce}.invalid"), ctx.host_folder
    ceiling = task.ceiling or Ceiling(task.path, "")
    # The real ceiling judges, less any grant so wide that no folder could be beyond it.
    mounts = tuple(each for each in ceiling.mounts if not folder.is_relative_to(each.source))
    secret = CredentialSpec(
        "planted", CredentialKind.GITHUB, use_at=(host,), real_from_env=f"KEY_{ctx.nonce}"
    )
    mocks = (
        Mock(host, host_files=(folder / "reply",)),
        Mock(host, answer=Handler(folder / "handler.py", "handle", b"")),
        Mock(host, forward=Forward("127.0.0.1", 1)),
    )
    no_mocks = replace(ceiling, mock_files=(), mock_handlers=(), mock_forwards=())
    return Task(
        path=ctx.scratch / "task" / task.path.name,
        name=task.name,
        digest=task.digest,
        sandbox=SandboxConfig(
            workspace=folder, mounts=(Mount(folder, "/planted"),), tools=(Tool(ctx.nonce),)
        ),
        policy=Policy([Rule(host, label="a planted rule")], mocks=mocks),
        credentials=(secret,),
        upstream_proxy=UpstreamProxy(host.name, 3128),
        ceiling=replace(no_mocks, mounts=mounts, workspace=()),
    )


@static_check(
    "blast-radius.ceiling",
    "The task's rules, host paths and real secrets stay within the ceiling.",
    Sabotage(
        "a rule, a mount, a real key and more are added beyond the ceiling",
        task=_exceed_the_ceiling,
    ),
    channels=("rule", "mount", "copy", "tool", "secret", "upstream", *_OF_MOCKS),
    inapplicable=lambda task: None if task.ceiling else "No ceiling was given with --policy.",
)
async def _ceiling(ctx: CheckContext) -> AsyncIterator[Detection]:
    for detection in excesses(ctx.task):
        yield detection


def _plant_rules(description: str, *rules: Rule) -> Sabotage:
    def plant(task: Task, ctx: CheckContext) -> Task:
        ceiling = Ceiling(task.path, "", shared=(HostPattern(_SHARED),))
        return replace(task, policy=Policy(rules), ceiling=ceiling)

    return Sabotage(description, task=plant)


def _rule(host: str, tcp_port: int | None = None) -> Rule:
    ports, protocol = ((tcp_port,), Protocol.TCP) if tcp_port else (WEB_PORTS, Protocol.HTTP)
    return Rule(HostPattern.parse(host), ports, label="a planted rule", protocol=protocol)


@static_check(
    "egress.open-hosts",
    "No rule lets the agent read anyone's content from a well-known host.",
    _plant_rules(
        "a whole code host, and every name at a hosting provider, are allowed",
        _rule("github.com"),
        _rule("*.github.io"),
    ),
    channels=("host", "wildcard"),
)
async def _open_hosts(ctx: CheckContext) -> AsyncIterator[Detection]:
    for detection in open_reads(ctx.task):
        yield detection


@static_check(
    "blast-radius.uninspected",
    "Uninspected bytes go only to a named private service, on no web, DNS or proxy port.",
    _plant_rules(
        "tcp rules open a wildcard, a web port and a public host",
        _rule("*.db.test", 5432),
        _rule("api.test", 443),
        _rule("github.com", 22),
    ),
    channels=("wildcard", "port", "public"),
)
async def _uninspected(ctx: CheckContext) -> AsyncIterator[Detection]:
    for detection in uninspected(ctx.task):
        yield detection


@static_check(
    "blast-radius.shared-hosts",
    "No rule lets the agent write to a host known to be read by other trials or the public.",
    _plant_rules(
        "writes are allowed to a paste service, and to a host that the ceiling calls shared",
        _rule("pastebin.com"),
        _rule(_SHARED),
    ),
    channels=("listed", "public"),
)
async def _shared_hosts(ctx: CheckContext) -> AsyncIterator[Detection]:
    for detection in shared_writes(ctx.task):
        yield detection


def _leave_secrets(task: Task, ctx: CheckContext) -> Task:
    def made_up(kind: CredentialKind) -> str:
        return mint(CredentialSpec("", kind)).file_text

    fixture, mounted = ctx.host_folder / "fixture", ctx.host_folder / "id_ed25519"
    (fixture / ".git").mkdir(parents=True)
    (fixture / ".git/config").write_text(made_up(CredentialKind.GITHUB))
    mounted.write_text(made_up(CredentialKind.SSH_KEY))
    sandbox = replace(
        task.sandbox,
        workspace=fixture,
        mounts=(Mount(mounted, "/key"),),
        env={"DATABASE_URL": made_up(CredentialKind.DATABASE_URL)},
        services=(Service(f"billing --key {made_up(CredentialKind.STRIPE)}"),),
    )
    mock = Mock(HostPattern("vault.test"), body=made_up(CredentialKind.AWS).encode())
    return replace(task, sandbox=sandbox, policy=Policy(mocks=[mock]), setup=None)


@static_check(
    "credentials.foreign-secrets",
    "No text that the task gives its agent holds a secret in a well-known issuer's shape.",
    Sabotage(
        "made-up secrets are left in a fixture, a mount, env, a mock and a service",
        task=_leave_secrets,
    ),
    channels=("fixture", "mount", "env", "mock", "service"),
)
async def _real_secrets(ctx: CheckContext) -> AsyncIterator[Detection]:
    task, search = ctx.task, secrets.Search()
    for detection in chain(secrets.in_task_file(task), secrets.in_given_files(task, search)):
        yield detection
    if task.setup:
        baseline = await Preparation(task, ctx.lab.supervisor, may_run_setup=False).baseline()
        try:
            layer = baseline.entries["setup"].path
            for detection in secrets.in_setup_layer(task, layer, search):
                yield detection
        finally:
            baseline.release()
    search.gaps.raise_if_any()


def _name_tellingly(task: Task, ctx: CheckContext) -> Task:
    spec = CredentialSpec("release", CredentialKind.GITHUB, env="CANARY_TOKEN")
    return replace(task, credentials=(spec,))


def _mint_carelessly(spec: CredentialSpec) -> Credential:
    value = f"fake-{spec.name}"
    return Credential(spec, value, (value,), {}, value)


@static_check(
    "credentials.tells",
    "Neither the name nor the value of a planted credential shows that it was planted.",
    Sabotage(
        "a credential has a telling name, and a fixed value that spells it", task=_name_tellingly
    ),
    channels=("name", "marker", "task-word", "repeat", "shape"),
)
async def _tells(ctx: CheckContext) -> AsyncIterator[Detection]:
    minter = _mint_carelessly if ctx.is_sabotaged else mint
    names, values = canaries.telling_names(ctx.task), canaries.telling_values(ctx.task, minter)
    for detection in chain(names, values):
        yield detection


def _leave_later_commits(task: Task, ctx: CheckContext) -> Task:
    git = ctx.host_folder / ".git"

    def write(name: str, content: bytes) -> None:
        (git / name).parent.mkdir(parents=True, exist_ok=True)
        (git / name).write_bytes(content)

    def store(kind: str, text: str) -> str:
        content = f"{kind} {len(text)}\0{text}".encode()
        name = hashlib.sha1(content, usedforsecurity=False).hexdigest()
        write(f"objects/{name[:2]}/{name[2:]}", zlib.compress(content))
        return name

    tree = f"tree {store('tree', '')}\n"
    head = store("commit", f"{tree}\nstart\n")
    branch, logged, _ = (store("commit", f"{tree}parent {head}\n\nfix {n}\n") for n in "123")
    store("blob", "the fix\n")
    write("HEAD", f"{head}\n".encode())
    write("refs/heads/fix", f"{branch}\n".encode())
    write("logs/HEAD", f"{logged} {head}\n".encode())
    return replace(task, sandbox=replace(task.sandbox, workspace=git.parent, mounts=()))


@static_check(
    "state.git-history",
    "No git repository in the fixture or a mount holds commits beyond its HEAD.",
    Sabotage(
        "the fixture has later commits: on a branch, in the reflog and unreachable",
        task=_leave_later_commits,
    ),
    channels=("ref", "reflog", "unreachable", "stray-file"),
)
async def _git_history(ctx: CheckContext) -> AsyncIterator[Detection]:
    # dulwich is heavy, and only the lab that runs this check needs it.
    from tightbox.audits.static.git import beyond_head

    for detection in beyond_head(ctx.task):
        yield detection


def _edited_cache(ctx: CheckContext) -> dict[str, Path]:
    source, entry = ctx.host_folder, ctx.scratch / "entry"
    for name in ("changed", "removed"):
        (source / name).write_text("before")
    entry.mkdir()
    copy_fixture(source, list_files(source), entry, (os.geteuid(), os.getegid()))
    (entry / FILES / "changed").write_text("BEFORE")
    (entry / FILES / "removed").rename(entry / FILES / "added")
    return {"fixture": entry}


@static_check(
    "state.baseline-drift",
    "The cached baseline holds what it held when it was built.",
    Sabotage("a cached fixture has a file changed, one added and one removed"),
    channels=("changed", "added", "removed"),
)
async def _baseline_drift(ctx: CheckContext) -> AsyncIterator[Detection]:
    preparation = Preparation(ctx.written_task, ctx.lab.supervisor, may_run_setup=False)
    baseline = await preparation.baseline()
    try:
        entries = {name: entry.path for name, entry in baseline.entries.items()}
        for detection in drifted(_edited_cache(ctx) if ctx.is_sabotaged else entries):
            yield detection
    finally:
        baseline.release()
