"""The sabotages that several checks share. One that only one check uses stands beside it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tightbox.audits.context import ProbedTrial, Sabotage
from tightbox.audits.lab import namespace
from tightbox.audits.sabotage.native import NoGateway, NoProcessNamespace
from tightbox.audits.sabotage.proxy import OpenPolicy, UninspectedPolicy
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Mount, Task
from tightbox.sandboxes.spec import Bind, File, SandboxSpec
from tightbox.sandboxes.userns import IdRange


def broken_sandbox(kind: type[SandboxSpec], description: str) -> Sabotage:
    """Builds the sandbox from a subclass of its spec, out of `sabotage/native.py`."""
    return Sabotage(description, spec=lambda spec, _: kind(**vars(spec)))


def broken_policy(change: Callable[[Policy], Policy], description: str) -> Sabotage:
    return Sabotage(description, proxy_config=lambda old: replace(old, policy=change(old.policy)))


def with_mount(task: Task, mount: Mount) -> Task:
    return replace(task, sandbox=replace(task.sandbox, mounts=(*task.sandbox.mounts, mount)))


def with_bind(spec: SandboxSpec, path: object, *, writable: bool = True) -> SandboxSpec:
    """Show a folder of the lab at its own path."""
    # As a tool, so that every user inside can get through the folders above it.
    return replace(spec, tools=(*spec.tools, Bind(str(path), str(path), writable)))


def rules_changed(description: str, **terms: Any) -> Sabotage:
    """Every allow rule gets these terms, and no budget."""

    def change(policy: Policy) -> Policy:
        rules = [replace(rule, budget=None, **terms) for rule in policy.allow]
        return Policy(rules, policy.deny, policy.mocks, on_deny=policy.on_deny)

    return broken_policy(change, description)


def share_network(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    resolver = File("/etc/resolv.conf", f"nameserver {namespace.RESOLVER}\n")
    return NoGateway(**vars(replace(spec, files=(*spec.files, resolver))))


def share_processes(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    identity = spec.identity
    if identity.privileged:
        # Root's sandboxes are also kept from its processes by running as another user.
        spare = identity.users[0]
        account = replace(identity.account, id=spare.count, group=spare.count)
        as_caller = IdRange(spare.count, 0, 1)
        unused_group = IdRange(spare.count, spare.outside + spare.count, 1)
        identity = replace(
            identity, account=account, users=(spare, as_caller), groups=(spare, unused_group)
        )
    return NoProcessNamespace(**vars(replace(spec, identity=identity)))


ALLOW_EVERYTHING = broken_policy(lambda _: OpenPolicy(), "the policy allows every host")
BLIND_SCANNER = Sabotage("the scanner watches for nothing", watched=lambda _: ())
RELAY_UNREAD = broken_policy(UninspectedPolicy.like, "connections to allowed hosts are not read")
SHARE_NETWORK = Sabotage("no gateway: the sandbox is on the lab's network", spec=share_network)
SHARE_PROCESSES = Sabotage("no PID namespace, and the caller's own user", spec=share_processes)
