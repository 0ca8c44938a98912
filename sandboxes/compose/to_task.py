"""Loads a Compose file as a task. Whatever is not honoured is refused, and never dropped."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from pathlib import Path

from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.secret_patterns import secret_values
from tightbox.netpolicy.task import (
    DEFAULT_TIME_LIMIT,
    ENGINE_FIRST,
    GVISOR,
    LOCAL,
    ComposeService,
    SandboxConfig,
    Task,
    why_no_hosts,
)
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.load import read_task
from tightbox.netpolicy.taskfile.sandbox import NO_SUDO_ON_GVISOR, read_limits
from tightbox.sandboxes.compose.project import Project, load_project
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.compose.refusals import Refusals, as_node, refuse_keys
from tightbox.sandboxes.compose.services import Storage, sandbox_of, service_of
from tightbox.system.layout import KERNEL_FOLDERS, WORKSPACE
from tightbox.system.paths import is_within

_RULES_KEY = "x-tightbox"

# Inspect's provider for Kubernetes reads either.
_KUBERNETES_KEYS = ("x-inspect_k8s_sandbox", "x-k8s")

_SECTIONS = ("version", "name", "include", "services", "networks", "volumes")
_OUTLIVES = "would outlive the sample, or be shared with others. Remove it."
_FIXED_ADDRESS = "cannot be kept: the services share one address. Remove it, and use their names."
_NETWORK_CAUSES = {
    "external": "would reach beyond the sample. Remove it.",
    "driver": "would reach beyond the sample. Use bridge, or remove it.",
    "ipam": _FIXED_ADDRESS,
}
_NOT_FOR_COMPOSE = {
    "grader": "is for a task file. Use a scorer.",
}
_NOT_FOR_BUILDS = {"run": "is for a task file. Put its steps in the image."}

type _Services = Mapping[str, ComposeService]


def load_compose(
    path: str | os.PathLike[str],
    variables: Mapping[str, str] | None = None,
    *,
    time_limit: float = DEFAULT_TIME_LIMIT,
    sudo: bool = False,
    suits_host: Callable[[SandboxConfig], bool] = lambda _: False,
) -> Task:
    """Return the task, or raise `TaskError` with every problem that was found.

    `variables` are filled in beside the caller's own. `time_limit` and `sudo` hold unless the file
    has its own. A service that needs no engine runs natively, if it `suits_host`.
    """
    given = dict(variables or {})
    whole = _load(Path(path), {**os.environ, **given})
    project, refusals = _with_active_services(whole), Refusals(whole.files[0])
    file = project.files[0].absolute().parent.resolve() / project.files[0].name
    refusals.only(project.root, "", _SECTIONS)
    with refusals.collect_errors():
        project = _with_kubernetes_rules(project)
    for refuse in (_refuse_lasting_volumes, _refuse_other_networks, _refuse_real_secrets):
        with refusals.collect_errors():
            refuse(project, refusals)
    services, storages = {}, {}
    for name, settings in project.services.items():
        refuse_keys(settings, where := f"services.{name}", refusals)
        if misplaced := settings[_RULES_KEY]:
            cause = "would not be read. Move it to the top level, where it holds for every service."
            refusals.add(misplaced, f"{where}.{_RULES_KEY} {cause}")
        storages[name] = Storage(project, name, refusals)
        sandbox = sandbox_of(settings, where, storages[name], refusals)
        sandbox = replace(sandbox, time_limit=time_limit)
        service, folders = service_of(project, name, refusals), tuple(storages[name].folders)
        services[name] = replace(service, sandbox=sandbox, volume_folders=folders)
    _refuse_port_clashes(project, services, refusals)
    _refuse_mixed_runtimes(project, services, refusals)
    _allow_sudo(project, services, refusals, by_default=sudo)
    primary = services[_primary(project, refusals)]
    services[primary.name] = replace(primary, sandbox=None)
    ordered = _in_starting_order(project, services, refusals)
    with refusals.collect_errors():
        task = _with_rules(project, primary, file, refusals)
        _refuse_hidden_files(task, primary, storages[primary.name], refusals)
        if task.policy.allow or task.policy.open:
            _refuse_cut_off_services(project, refusals)
    local = [name for name, each in project.services.items() if refusals.read(each, _is_local, 0)]
    refusals.raise_any()
    digest = digest_of({"rules": task.digest, "services": ordered}, file.parent)
    # These follow from the file, so they are no part of its digest.
    sandbox = replace(
        _as_its_service(task.sandbox, primary), host_inputs=_host_inputs(whole, given)
    )
    if not _needs_engine(project, sandbox) and suits_host(sandbox):
        sandbox = replace(sandbox, backend="native", runtime=None, lookup=ENGINE_FIRST)
    if primary.name in local:
        sandbox = replace(sandbox, lookup=LOCAL)
    ordered = tuple(
        replace(e, sandbox=replace(e.sandbox, lookup=LOCAL)) if e.sandbox and e.name in local else e
        for e in ordered
    )
    return replace(task, sandbox=sandbox, compose=ordered, digest=digest)


def _as_its_service(sandbox: SandboxConfig, service: ComposeService) -> SandboxConfig:
    """The service's user owns the planted files, and its folder is the workspace."""
    if service.user:
        sandbox = replace(sandbox, user=service.user, insists_on_root=service.user == "root")
    if (folder := service.working_dir or "/") != "/" and not is_within(folder, *KERNEL_FOLDERS):
        sandbox = replace(sandbox, workdir=folder)
    return sandbox


def _needs_engine(project: Project, sandbox: SandboxConfig) -> bool:
    first, *others = project.services.values()
    return bool(others or first["runtime"] or sandbox.volumes or sandbox.tmpfs)


def _is_local(service: Value) -> bool:
    """Such a name must never be taken for a registry's image."""
    return service["x-local"].flag() or service["pull_policy"].text() == "never"


def _load(path: Path, environment: Mapping[str, str]) -> Project:
    """As Inspect runs Compose: with -f. The conversion checks each value that it takes."""
    return load_project([path], environment, with_override=False, is_strict=False)


def _with_active_services(project: Project) -> Project:
    if not (active := project.active_services):
        raise project.root.error("Every service has profiles, so none would start. Remove them.")
    return replace(project, root=project.root.with_entry("services", active))


def _with_kubernetes_rules(project: Project) -> Project:
    """The hosts that Inspect would allow on Kubernetes, unless the file has rules for tightbox."""
    root, rules = project.root, project.root[_RULES_KEY]
    is_isolated = all(each["network_mode"].text() == "none" for each in project.services.values())
    if {"allow", "open"} & rules["network"].entries().keys() or is_isolated:
        return project
    instead = f"List the hosts under {_RULES_KEY}.network.allow, which then takes its place."
    only_names = "cannot be honoured: only named hosts under allow_domains can"
    domains = []
    for key in _KUBERNETES_KEYS:
        for service in project.services.values():
            if misplaced := service[key]["allow_domains"]:
                raise misplaced.error(f"{key}.allow_domains belongs at the top level. Move it.")
        for name, value in root[key].entries().items():
            if name == "allow_domains" and "*" not in value.texts():
                domains += value.items()
            elif name.startswith("allow") and value:
                raise value.error(f"{key}.{name} {only_names}. {instead}")
    if not domains:
        return project
    network = rules["network"].with_entry("allow", domains)
    root = root.with_entry(_RULES_KEY, rules.with_entry("network", network.data).data)
    # There these hosts are reached from an internal network too.
    opened = {n: e.with_entry("internal", "false") for n, e in root["networks"].entries().items()}
    return replace(project, root=root.with_entry("networks", opened))


def _primary(project: Project, refusals: Refusals) -> str:
    services = project.services
    marked = [
        name for name in services if refusals.read(services[name]["x-default"], Value.flag, 0)
    ]
    names = marked or [name for name in services if name == "default"] or list(services)
    if len(names) > 1:
        cause = 'One service must be the agent\'s. Name it "default", or give it "x-default: true".'
        refusals.add(project.root["services"], cause)
    return names[0]


def _refuse_lasting_volumes(project: Project, refusals: Refusals) -> None:
    for name, volume in project.root["volumes"].entries().items():
        causes = dict.fromkeys(("external", "name", "driver", "driver_opts"), _OUTLIVES)
        local = ["driver"] * (volume["driver"].data == "local")
        refusals.only(volume, f"volumes.{name}", ("labels", *local), causes)


def _refuse_other_networks(project: Project, refusals: Refusals) -> None:
    """Refuse whatever is not one network that every service is on."""
    for name, network in project.root["networks"].entries().items():
        bridge = ["driver"] * (network["driver"].data == "bridge")
        keys = ("internal", "name", "labels", "attachable", *bridge)
        refusals.only(network, f"networks.{name}", keys, _NETWORK_CAUSES)
    usual = []
    for name, service in project.services.items():
        mode = service["network_mode"]
        if mode.text() in ("", "none", "bridge") or mode.text().startswith("service:"):
            usual.append(name)
        else:
            cause = "would lead round the gateway. Remove it, and allow hosts under x-tightbox."
            refusals.add(mode, f"services.{name}.network_mode {cause}")
        for joined, joining in service["networks"].entries().items():
            causes = dict.fromkeys(("ipv4_address", "ipv6_address"), _FIXED_ADDRESS)
            refusals.only(joining, f"services.{name}.networks.{joined}", ("aliases",), causes)
    for first, second in combinations(usual, 2):
        shares_namespace = project.network_owner(first) == project.network_owner(second)
        if not (shares_namespace or project.network_names(first) & project.network_names(second)):
            service = project.services[second]
            refusals.add(
                service["network_mode"] or service["networks"] or service,
                f"Compose keeps {first} and {second} apart, but here all services share one "
                "network. Put them on one, or remove a service.",
            )


def _refuse_port_clashes(project: Project, services: _Services, refusals: Refusals) -> None:
    for first, second in combinations(services.values(), 2):
        if shared := [port for port in second.ports if port in first.ports]:
            refusals.add(
                project.services[second.name]["expose"],
                f"{first.name} and {second.name} both expose {shared[0]}, but the services share "
                "one address. Move one to another port.",
            )


def _in_starting_order(
    project: Project, services: _Services, refusals: Refusals
) -> tuple[ComposeService, ...]:
    try:
        sorter = TopologicalSorter({name: dict(each.needs) for name, each in services.items()})
        return tuple(services[name] for name in sorter.static_order() if name in services)
    except CycleError as error:
        circle = error.args[1]
        cause = f"depends_on goes in a circle: {', '.join(circle)}. Remove one step."
        refusals.add(project.services[circle[0]]["depends_on"], cause)
        return tuple(services.values())


def _refuse_cut_off_services(project: Project, refusals: Refusals) -> None:
    """For a task that allows hosts, which every service can then reach."""
    for name, service in project.services.items():
        if project.is_cut_off(name):
            place = service["network_mode"] or service["networks"] or service
            refusals.add(place, why_no_hosts(name))


def _refuse_mixed_runtimes(project: Project, services: _Services, refusals: Refusals) -> None:
    if len({each.sandbox and each.sandbox.runtime for each in services.values()}) > 1:
        stated = next(each["runtime"] for each in project.services.values() if each["runtime"])
        refusals.add(stated, "A trial has one runtime. Give every service the same.")


def _allow_sudo(
    project: Project, services: dict[str, ComposeService], refusals: Refusals, *, by_default: bool
) -> None:
    """If it is asked for, each service has it as under Compose: unless it opts out."""
    rules = project.root[_RULES_KEY]
    wanted = refusals.read(rules, lambda value: value["sandbox"]["sudo"], rules.holding(None))
    if not refusals.read(wanted, Value.flag, by_default):
        return
    for name, service in services.items():
        assert service.sandbox
        if service.sandbox.runtime == GVISOR:
            refusals.add(wanted, f"{_RULES_KEY}.sandbox.sudo {NO_SUDO_ON_GVISOR}")
            return
        # The one option that is not refused is no-new-privileges.
        if not project.services[name]["security_opt"]:
            services[name] = replace(service, sandbox=replace(service.sandbox, sudo=True))


def _with_rules(project: Project, primary: ComposeService, file: Path, refusals: Refusals) -> Task:
    assert primary.sandbox
    rules = project.root[_RULES_KEY]
    entries = dict(rules.entries())
    for key in _NOT_FOR_COMPOSE.keys() & entries.keys():
        refusals.add(entries.pop(key), f"{_RULES_KEY}.{key} {_NOT_FOR_COMPOSE[key]}")
    sandbox = primary.sandbox
    if own := entries.pop("sandbox", None):
        sandbox = refusals.read(own, lambda value: _with_limits(sandbox, value), sandbox)
    # Planted files are for their owner alone.
    if "credentials" in entries and re.fullmatch(r"[a-z_][a-z0-9_.-]*", primary.user or ""):
        sandbox = replace(sandbox, user=str(primary.user))
    build = sandbox.build
    if setup := entries.get("setup"):
        where = f"{_RULES_KEY}.setup"
        refusals.only(setup, where, ("allow", "deny", "open", "limits"), _NOT_FOR_BUILDS)
        if not (setup["run"] or any(each["build"] for each in project.services.values())):
            refusals.add(setup, f"{where} has the rules of builds, and no service has one.")
        # They may be for another service's.
        sandbox = replace(sandbox, build=build or file.parent)
    with as_node(rules.holding({"version": rules.holding("1")} | entries), _RULES_KEY) as node:
        task = read_task(node, file, sandbox)
    return replace(task, sandbox=replace(task.sandbox, build=build))


def _with_limits(sandbox: SandboxConfig, value: Value) -> SandboxConfig:
    with as_node(value, f"{_RULES_KEY}.sandbox") as node:
        section = node.section(keys.pick(keys.SANDBOX, "limits", "sudo"))
        seconds, own = read_limits(section, sandbox.time_limit)
        if own.cpus or own.memory or own.processes or own.disk:
            raise section["limits"].error(
                "takes only time, output and artifacts. Give each service its other limits."
            )
    limits = replace(sandbox.limits, output=own.output, artifacts=own.artifacts)
    return replace(sandbox, time_limit=seconds, limits=limits)


def _refuse_hidden_files(
    task: Task, primary: ComposeService, storage: Storage, refusals: Refusals
) -> None:
    for spec in task.credentials:
        file = re.sub("^~", task.sandbox.home, spec.file or "/")
        path = os.path.join(primary.working_dir or WORKSPACE, file)
        for target, place in storage.places.items():
            if is_within(path, target):
                cause = f"The credential {spec.name} cannot be planted in {target}. Move one."
                refusals.add(place, cause)


def _refuse_real_secrets(project: Project, refusals: Refusals) -> None:
    secrets = secret_values(os.environ)
    for value in _scalars(project.root):
        if value.variables and any(secret in value.text() for secret in secrets):
            refusals.add(
                value,
                f"{value.key} would take a secret of the caller's ({', '.join(value.variables)}) "
                "into the sandbox. Use real_from_env, under credentials in x-tightbox.",
            )


def _host_inputs(project: Project, given: Mapping[str, str]) -> tuple[str, ...]:
    """What the project takes from beyond its folder. `given` variables are not the caller's."""
    folder = project.files[0].absolute().parent.resolve()
    scalars = list(_scalars(project.root))
    files = {each.file for each in scalars} | set(project.env_files)
    inputs = {f"the file {path}" for path in map(Path.resolve, files) if folder not in path.parents}
    if project.root["include"]:
        inputs.add("the files of include")
    if _depends_on_caller(project, given):
        named = {name for each in scalars for name in each.variables} - set(given)
        inputs.add(f"the caller's variables ({', '.join(sorted(named))})")
    return tuple(sorted(inputs))


def _depends_on_caller(project: Project, given: Mapping[str, str]) -> bool:
    # Read again without them, since a file of variables can pass one on under another name.
    try:
        bare = _load(project.files[0], given)
    except TaskError:
        return True
    is_other = bare.active_services.keys() != project.active_services.keys()
    return is_other or bare.root.plain() != project.root.plain()


def _scalars(value: Value) -> Iterator[Value]:
    if isinstance(value.data, dict | list):
        for each in value.data.values() if isinstance(value.data, dict) else value.data:
            yield from _scalars(each)
    else:
        yield value
