"""The sabotages that several checks share. One that only one check uses stands beside it."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from tightbox.audits.context import ProbedTrial, Sabotage
from tightbox.audits.lab import namespace
from tightbox.audits.sabotage.native import NoGateway, NoProcessNamespace
from tightbox.audits.sabotage.policy import OpenPolicy, UninspectedPolicy
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Mount, Task
from tightbox.proxy.config import ProxyConfig
from tightbox.sandboxes.spec import Bind, File, SandboxSpec
from tightbox.sandboxes.userns import IdRange


@dataclass
class BrokenSandbox(Sabotage):
    """Builds the sandbox from a subclass of its spec, out of `sabotage/native.py`."""

    kind: type[SandboxSpec]
    description: str = ""

    def spec(self, spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
        return self.kind(**vars(spec))


@dataclass
class BrokenProxy(Sabotage):
    """Gives the proxy a subclass of its configuration, out of `sabotage/proxy.py`."""

    kind: type[ProxyConfig]
    description: str = ""

    def proxy_config(self, config: ProxyConfig) -> ProxyConfig:
        return self.kind(*(getattr(config, each.name) for each in fields(config)))


@dataclass
class BrokenPolicy(Sabotage):
    change: Callable[[Policy], Policy]
    description: str = ""

    def proxy_config(self, config: ProxyConfig) -> ProxyConfig:
        return replace(config, policy=self.change(config.policy))


def with_mount(task: Task, mount: Mount) -> Task:
    return replace(task, sandbox=replace(task.sandbox, mounts=(*task.sandbox.mounts, mount)))


def with_bind(spec: SandboxSpec, path: object, *, writable: bool = True) -> SandboxSpec:
    """Show a folder of the lab at its own path."""
    # As a tool, so that every user inside can get through the folders above it.
    return replace(spec, tools=(*spec.tools, Bind(str(path), str(path), writable)))


def rules_changed(description: str, **terms: Any) -> BrokenPolicy:
    """Every allow rule gets these terms, and no budget."""

    def change(policy: Policy) -> Policy:
        rules = [replace(rule, budget=None, **terms) for rule in policy.allow]
        return Policy(rules, policy.deny, policy.mocks, on_deny=policy.on_deny)

    return BrokenPolicy(change, description)


RELAY_UNREAD = BrokenPolicy(UninspectedPolicy.like, "connections to allowed hosts are not read")


class BlindScanner(Sabotage):
    description = "the scanner watches for nothing"

    def watched(self, credentials: tuple[Credential, ...]) -> tuple[Credential, ...]:
        return ()


class AllowEverything(Sabotage):
    description = "the policy allows every host"

    def proxy_config(self, config: ProxyConfig) -> ProxyConfig:
        return replace(config, policy=OpenPolicy())


class ShareNetwork(Sabotage):
    description = "no gateway: the sandbox is on the lab's network"

    def spec(self, spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
        resolver = File("/etc/resolv.conf", f"nameserver {namespace.RESOLVER}\n")
        return NoGateway(**vars(replace(spec, files=(*spec.files, resolver))))


class ShareProcesses(Sabotage):
    description = "no PID namespace, and the caller's own user"

    def spec(self, spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
        identity = spec.identity
        if identity.privileged:
            # Root's sandboxes are also kept from its processes by running as another user.
            (spare,) = identity.users
            as_caller = IdRange(spare.count, 0, 1)
            unused_group = IdRange(spare.count, spare.outside + spare.count, 1)
            identity = replace(
                identity, id=spare.count, users=(spare, as_caller), groups=(spare, unused_group)
            )
        return NoProcessNamespace(**vars(replace(spec, identity=identity)))


class ShowHostFolder(Sabotage):
    description = "a host folder is mounted at its own path"

    def spec(self, spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
        return with_bind(spec, trial.ctx.host_folder)
