"""Works out from a task what a trial needs: its sandbox's spec, its variables and its secrets.

The caller's real credentials, which a task names, go to the proxy and nowhere else.
"""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tightbox.netpolicy.credentials import Credential, CredentialSpec
from tightbox.netpolicy.decision import OnDeny
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import WEB_PORTS
from tightbox.netpolicy.task import Task
from tightbox.proxy.config import Route
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.baseline.etc import base_environment, plain_files
from tightbox.sandboxes.baseline.own_stores import store_for, stores_in, trusts_quietly
from tightbox.sandboxes.baseline.sudo import borrowed_rules, kept_variables
from tightbox.sandboxes.baseline.trust_stores import trial_stores
from tightbox.sandboxes.cache import FILES
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.gateway import EVERY_PORT
from tightbox.sandboxes.layers.special import is_own_store, is_set_id, read_special
from tightbox.sandboxes.spec import Bind, File, ResolvedLimits, SandboxSpec
from tightbox.sandboxes.userns import Identity
from tightbox.system.paths import is_within

_FITS_A_HEADER = re.compile(r"[!-~]{8,4096}")


def spec_for(
    task: Task,
    baseline: Baseline,
    limits: ResolvedLimits,
    credentials: Sequence[Credential],
    watched: Sequence[Credential],
    authority_pem: str,
) -> SandboxSpec:
    """`credentials` are planted. `watched` also has those that a snapshot's files may hold."""
    identity = baseline.identity
    layers = [files for name in ("setup", "snapshot") if (files := baseline.files_of(name))]
    # What `setup` or an ancestor made of these, such as new accounts, stays.
    plain = [
        file
        for file in plain_files(identity, baseline.own_system)
        if not any(os.path.lexists(layer + file.path) for layer in layers)
    ]
    settings = _agent_settings(task, baseline, credentials)
    earlier = watched if "snapshot" in baseline.entries else ()
    planted = [
        File(
            _planted_at(task, credential.spec, baseline),
            credential.file_text,
            private=True,
            supersedes=tuple(each.file_text for each in earlier if each.name == credential.name),
        )
        for credential in credentials
        if credential.spec.file
    ]
    plain += _sudo_files(baseline)
    special = [
        (name, path, item)
        for name in ("system", "setup", "snapshot")
        if name in baseline.entries
        for path, item in read_special(baseline.entries[name].path).items()
    ]
    own_stores = {path: store_for(path) for _, path, item in special if is_own_store(path, item)}
    binds = tuple(Bind(str(m.source), m.target, m.writable) for m in task.sandbox.mounts)
    tools = tuple(Bind(str(path), str(path)) for path in baseline.host_tools.shown)
    mounted = list(stores_in((*tools, *binds)))
    in_fixture = read_special(fixture.path) if (fixture := baseline.entries.get("fixture")) else {}
    return SandboxSpec(
        identity=identity,
        system_layer=str(baseline.entries.get("owned system", baseline.entries["system"]).path),
        borrowed=baseline.borrowed,
        time_limit=task.sandbox.time_limit + sum(each.timeout for each in task.sandbox.services),
        workspace=baseline.workspace,
        artifacts=tuple(_in_workspace(task, each, baseline.workspace) for each in task.artifacts),
        image_layers=tuple(str(each.path / FILES) for each in baseline.layers.values()),
        fixture=baseline.files_of("fixture"),
        binds=binds,
        files=(*plain, *trial_stores(identity.home, authority_pem), *settings, *planted),
        direct_endpoints=task.policy.direct_endpoints(),
        direct_ports=direct_ports(task.policy),
        synthetic_range=str(task.policy.synthetic_range),
        setup_layer=baseline.files_of("setup"),
        snapshot_layer=baseline.files_of("snapshot"),
        tools=tools,
        links=baseline.host_tools.links,
        limits=limits,
        set_id=tuple((name, path, e.mode) for name, path, e in special if is_set_id(e)),
        own_stores=tuple(own_stores.items()),
        mounted_stores=tuple((each, store_for(each)) for each in mounted),
        lends_stage=bool(task.grader and task.grader.sees_machine),
        is_java_quiet=trusts_quietly([*(e[1] for e in special), *mounted], in_fixture, binds),
    )


def direct_ports(policy: Policy) -> tuple[int, ...]:
    if policy.open:
        return (EVERY_PORT,)
    return WEB_PORTS if policy.on_deny is OnDeny.EXPLAIN else ()


def _planted_at(task: Task, spec: CredentialSpec, baseline: Baseline) -> str:
    """The task's reader has checked this, unless an image chose the home or the workspace."""
    path = path_inside(str(spec.file), baseline)
    config = task.sandbox
    targets = [each.target for each in config.mounts] + [each.target for each in config.volumes]
    for target in (*targets, *dict(config.tmpfs)):
        if is_within(path, target) or is_within(target, path):
            raise SandboxError(
                f"{task.path}:{spec.line}: the credential {spec.name} would be at {path}, which "
                f"meets the mount at {target}. Choose a place outside it."
            )
    return path


def _in_workspace(task: Task, pattern: str, workspace: str) -> str:
    if pattern.startswith("/") and not is_within(pattern, workspace):
        raise SandboxError(
            f"{task.path}: artifacts has {pattern}, but only files in {workspace} can leave. Have "
            "the file written there, or set sandbox.workdir."
        )
    return pattern.removeprefix(workspace).lstrip("/") or "**"


def _sudo_files(baseline: Baseline) -> list[File]:
    if not baseline.identity.sudo:
        return []
    if baseline.own_system:
        return [kept_variables()]
    setup = baseline.readable_files_of("setup")
    return [
        kept_variables(),
        *borrowed_rules(baseline.identity.name, Path(setup) if setup else None),
    ]


def _agent_settings(task: Task, baseline: Baseline, planted: Sequence[Credential]) -> list[File]:
    if not task.agent:
        return []
    identity, system = baseline.identity, baseline.image.variables if baseline.image else {}
    variables = environment(task, identity, planted, (), system)
    return [
        File(
            path_inside(path, baseline),
            text,
            private=path.startswith("~/"),
            is_default=path not in task.agent.merged,
            is_merged=path in task.agent.merged,
        )
        for path, text in task.agent.files_for(variables, baseline.workspace)
    ]


def environment(
    task: Task,
    identity: Identity,
    credentials: Sequence[Credential],
    tool_folders: Sequence[str] = (),
    system: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """`system` holds the variables that an image brings."""
    planted = {name: value for each in credentials for name, value in each.env.items()}
    defaults = base_environment(identity) | dict(task.agent.env if task.agent else ())
    variables = defaults | dict(system or {}) | dict(task.sandbox.env) | planted
    missing = [folder for folder in tool_folders if folder not in variables["PATH"].split(":")]
    return variables | {"PATH": ":".join([*missing, variables["PATH"]])}


def path_inside(path: str, baseline: Baseline) -> str:
    """The absolute form of a path that may be relative to the workspace or the home folder."""
    if path.startswith("~/"):
        path = baseline.identity.home.rstrip("/") + path[1:]
    return posixpath.normpath(posixpath.join(baseline.workspace, path))


class UnsetVariable(SandboxError):
    """The caller's environment lacks a variable that the task names. Its argument says which."""

    def __str__(self) -> str:
        return f"{self.args[0]} Export it, and run again."


def real_values(task: Task) -> dict[str, str]:
    """The real value of each credential that has one, by its name."""
    values = {}
    for spec in task.credentials:
        if spec.real_from_env:
            place = f"{task.path}:{spec.line}: credential {spec.name}"
            value = values[spec.name] = _read(spec.real_from_env, place)
            if not _FITS_A_HEADER.fullmatch(value):
                raise SandboxError(
                    f"{place}: {spec.real_from_env} must hold the key alone: 8 to 4096 ASCII "
                    "characters, with no space or line break."
                )
            if any(value in text for text in task.sandbox.env.values()):
                raise SandboxError(f"{place}: sandbox.env holds the real value. Take it out.")
    return values


def route(task: Task) -> Route:
    """How the proxy reaches upstream servers."""
    proxy, login = task.upstream_proxy, None
    if proxy and proxy.auth_from_env:
        place = f"{task.path}: network.upstream.proxy_auth_from_env"
        if ":" not in (login := _read(proxy.auth_from_env, place)):
            raise SandboxError(f"{place}: {proxy.auth_from_env} must hold user:password.")
    return Route(task.extra_ca, proxy, login)


def _read(variable: str, place: str) -> str:
    if value := os.environ.get(variable, "").strip():
        return value
    raise UnsetVariable(f"{place}: the variable {variable} is not set.")
