"""Converts Compose services into a task's, and refuses those that could not share a network."""

import os
import platform
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from pathlib import Path

from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.task import (
    GVISOR,
    RUNC,
    ComposeService,
    Condition,
    Healthcheck,
    Limits,
    Recipe,
    SandboxConfig,
    why_no_hosts,
)
from tightbox.netpolicy.taskfile.sandbox import read_image
from tightbox.sandboxes.compose import units
from tightbox.sandboxes.compose.project import Project, environment, host_path
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.compose.refusals import Refusals, as_node
from tightbox.sandboxes.compose.volumes import Storage

_FIXED_ADDRESS = "cannot be kept: the services share one address. Remove it, and use their names."
_NETWORK_CAUSES = {
    "external": "would reach beyond the sample. Remove it.",
    "driver": "would reach beyond the sample. Use bridge, or remove it.",
    "ipam": _FIXED_ADDRESS,
}

_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_PORTS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(/(?:tcp|udp))?")
_RESTARTS = {
    **dict.fromkeys(("no", "false"), "no"),
    **dict.fromkeys(("always", "unless-stopped"), "always"),
    "on-failure": "on-failure",
}
_HEALTH_KEYS = ("test", "interval", "timeout", "retries", "start_period", "start_interval")

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def service_of(project: Project, name: str, refusals: Refusals) -> ComposeService:
    """What a service runs, waits for and is called. `sandbox_of` gives the rest."""
    service, read = project.services[name], refusals.read
    names = read(service, lambda _: list(_names(project, name)), [])
    ports = (read(each, _ports, ()) for each in service["expose"].items())
    return ComposeService(
        name,
        host_names=tuple(filter(None, (read(each, _host_name, None) for each in names))),
        entrypoint=read(service["entrypoint"], _words, None),
        command=read(service["command"], _words, None),
        working_dir=read(service["working_dir"], _folder, None),
        user=read(service["user"], _user, None),
        healthcheck=read(service["healthcheck"], lambda v: _health(v, refusals), Healthcheck()),
        needs=read(service, lambda _: tuple(dict(_needs(project, name, refusals)).items()), ()),
        ports=tuple(port for each in ports for port in each),
        restart=read(service["restart"], _restart, "no"),
        keeps_input_open=any(read(service[key], Value.flag, None) for key in ("stdin_open", "tty")),
        is_cut_off=read(service, lambda _: _is_cut_off(project, name), False),
        line=service.line,
    )


def _names(project: Project, name: str) -> Iterator[Value]:
    service = project.services[name]
    yield service.holding(name)
    yield from (*service["hostname"].items(), *service["container_name"].items())
    for joining in service["networks"].entries().values():
        yield from joining["aliases"].items()
    for link in (each for other in project.services.values() for each in other["links"].items()):
        linked, _, alias = link.text().partition(":")
        if linked == name and alias:
            yield link.holding(alias)


def _host_name(value: Value) -> str:
    if not _HOST_NAME.fullmatch(name := value.text()):
        raise value.error(f"{quoted(name)} cannot be a host's name. Use letters, digits and -.")
    return name


def _words(value: Value) -> tuple[str, ...]:
    try:
        words = value.texts() if isinstance(value.data, list) else shlex.split(value.text())
    except ValueError:
        raise value.error(f"{value.key} has a quote that never closes. Close it.") from None
    if any("\0" in word for word in words):
        raise value.error(f"{value.key} has a zero byte, which no command can hold. Remove it.")
    return () if words == [""] else tuple(words)


def _folder(value: Value) -> str | None:
    if value and not re.fullmatch(r"/[^\0]*", value.text()):
        raise value.error('working_dir is not an absolute path. Start it with "/".')
    return posixpath.normpath(value.text()) if value else None


def _user(value: Value) -> str | None:
    if value and not re.fullmatch(r"[\w.-]+(:[\w.-]+)?", value.text()):
        raise value.error(f'user is {quoted(value.text())}. Write one like agent or "1000:1000".')
    return value.text() or None


def _restart(value: Value) -> str:
    if not (policy := _RESTARTS.get(value.text().lower() or "no")):
        raise value.error(
            f"restart is {quoted(value.text())}. Write no, always, unless-stopped or on-failure."
        )
    return policy


def _ports(value: Value) -> tuple[str, ...]:
    if not (found := _PORTS.fullmatch(value.text().strip())):
        raise value.error(f"expose has {quoted(value.text())}. Write a port like 80 or 53/udp.")
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
    return tuple(f"{number}{found[3] or '/tcp'}" for number in numbers)


def _health(value: Value, refusals: Refusals) -> Healthcheck:
    refusals.only(value, "healthcheck", (*_HEALTH_KEYS, "disable"))
    if value["disable"].flag():
        return Healthcheck(("NONE",))
    return Healthcheck(
        refusals.read(value["test"], _test, None),
        refusals.read(value["interval"], units.seconds_of, None),
        refusals.read(value["timeout"], units.seconds_of, None),
        refusals.read(value["retries"], units.count_of, None),
        refusals.read(value["start_period"], units.seconds_of, None),
    )


def _test(value: Value) -> tuple[str, ...]:
    test = _words(value) if isinstance(value.data, list) else ("CMD-SHELL", value.text())
    if test[:1] != ("NONE",) and not (len(test) > 1 and test[0] in ("CMD", "CMD-SHELL")):
        raise value.error('A test that is a list starts with "CMD" or "CMD-SHELL". Add one.')
    return test


def _needs(project: Project, name: str, refusals: Refusals) -> Iterator[tuple[str, Condition]]:
    service = project.services[name]
    wanted, links = service["depends_on"], service["links"].items()
    terms = {each.text().partition(":")[0]: each.holding({}) for each in links}
    if isinstance(wanted.data, dict):
        terms |= wanted.data
    else:
        terms |= {each.text(): each.holding({}) for each in wanted.items()}
    for other, each in terms.items():
        where = f"services.{name}.depends_on.{other}"
        refusals.only(each, where, ("condition", "required", "restart"))
        condition = each["condition"].text() or Condition.STARTED
        if condition not in Condition:
            refusals.add(each, f"{where} has no such condition. Use: {', '.join(Condition)}.")
        elif other in project.services:
            yield other, Condition(condition)
        elif not each["required"] or each["required"].flag():
            refusals.add(
                each, f"{name} depends on {other}, which is not a service. Check the name."
            )


def sandbox_of(service: Value, where: str, storage: Storage, refusals: Refusals) -> SandboxConfig:
    """A service's container: its image, variables, mounts and limits."""

    def image(value: Value) -> str:
        with as_node(value, f"{where}.image") as node:
            return read_image(node)

    def runtime(value: Value) -> str:
        with as_node(value, f"{where}.runtime") as node:
            return node.choice([RUNC, GVISOR])

    refusals.read(service["platform"], _check_platform, None)
    build, recipe = refusals.read(
        service["build"], lambda value: _build(value, where, refusals), (None, None)
    )
    return SandboxConfig(
        backend="docker",
        env=refusals.read(service["environment"], _variables, {}),
        mounts=tuple(storage.mounts),
        limits=refusals.read(service, lambda _: _limits(service, refusals), Limits()),
        image=None if service["build"] else refusals.read(service["image"], image, None),
        build=build,
        runtime=refusals.read(service["runtime"], runtime, RUNC),
        recipe=recipe,
        volumes=tuple(storage.volumes),
        tmpfs=tuple(storage.tmpfs.items()),
    )


def _variables(value: Value) -> dict[str, str]:
    given = {name: each for name, each in value.entries().items() if each.data is not None}
    for name, each in given.items():
        if not re.fullmatch(r"[^=\0]+", name) or "\0" in each.text():
            raise each.error("This variable has no name, or holds a zero byte. Remove it.")
    return {name: each.text() for name, each in given.items()}


def _limits(service: Value, refusals: Refusals) -> Limits:
    def limit[T](key: str, deployed: str, read: Callable[[Value], T]) -> T | None:
        own, other = service[key], service["deploy"]["resources"]["limits"][deployed]
        first, second = (refusals.read(each, read, None) for each in (own, other))
        if first and second and first != second:
            refusals.add(other, f"{deployed} differs from {key} on line {own.line}. Keep one.")
        return first or second

    return Limits(
        cpus=limit("cpus", "cpus", units.cpus_of),
        memory=limit("mem_limit", "memory", units.memory_of),
        processes=limit("pids_limit", "pids", units.processes_of),
        line=service.line,
    )


def _build(value: Value, where: str, refusals: Refusals) -> tuple[Path, Recipe]:
    build = value if isinstance(value.data, dict) else value.holding({"context": value})
    refusals.only(build, f"{where}.build", ("context", "dockerfile", "args", "target", "network"))
    if (network := build["network"].text()) not in ("", "default", "none"):
        refusals.add(build["network"], f"{where}.build.network can be default or none. Remove it.")
    folder = Path(host_path(build["context"].text(), value.file.absolute().parent)).resolve()
    file = Path(os.path.realpath(folder / (build["dockerfile"].text() or "Dockerfile")))
    if not (file.is_file() and file.is_relative_to(folder)):
        raise value.error(
            f"{where}.build needs {file}, which is not a file in the folder {folder}. Check "
            "context and dockerfile."
        )
    args = environment(build["args"])
    for name, each in args.entries().items():
        if each.data is None:
            raise each.error(f'{where}.build.args has no value for {name}. Write "${{{name}}}".')
    pairs = tuple(sorted(_variables(args).items()))
    name, target = str(file.relative_to(folder)), build["target"].text() or None
    return folder, Recipe(name, pairs, target, is_offline=network == "none")


def _check_platform(value: Value) -> None:
    own = platform.machine()
    system, _, architecture = value.text().partition("/")
    names = ("", own, _ARCHITECTURES.get(own))
    if system != "linux" or architecture.partition("/")[0] not in names:
        raise value.error(f"platform is {value.text()}, and this host is linux/{own}. Remove it.")


def refuse_other_networks(project: Project, refusals: Refusals) -> None:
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
        if not (shares_namespace or _networks(project, first) & _networks(project, second)):
            service = project.services[second]
            refusals.add(
                service["network_mode"] or service["networks"] or service,
                f"Compose keeps {first} and {second} apart, but here all services share one "
                "network. Put them on one, or remove a service.",
            )


def refuse_cut_off_services(project: Project, refusals: Refusals) -> None:
    """For a task that allows hosts, which every service can then reach."""
    for name, service in project.services.items():
        if _is_cut_off(project, name):
            refusals.add(
                service["network_mode"] or service["networks"] or service, why_no_hosts(name)
            )


def _is_cut_off(project: Project, name: str) -> bool:
    declared = project.root["networks"]
    return all(declared[each]["internal"].flag() for each in _networks(project, name))


def _networks(project: Project, name: str) -> set[str]:
    mode = project.services[project.network_owner(name)]["network_mode"].text()
    return {"the engine's bridge"} if mode not in ("", "none") else set(project.networks_of(name))


def refuse_port_clashes(
    project: Project, services: Sequence[ComposeService], refusals: Refusals
) -> None:
    for first, second in combinations(services, 2):
        if shared := [port for port in second.ports if port in first.ports]:
            refusals.add(
                project.services[second.name]["expose"],
                f"{first.name} and {second.name} both expose {shared[0]}, but the services share "
                "one address. Move one to another port.",
            )


def in_starting_order(
    project: Project, services: Sequence[ComposeService], refusals: Refusals
) -> tuple[ComposeService, ...]:
    by_name = {each.name: each for each in services}
    try:
        sorter = TopologicalSorter({each.name: dict(each.needs) for each in services})
        return tuple(by_name[name] for name in sorter.static_order() if name in by_name)
    except CycleError as error:
        circle = error.args[1]
        cause = f"depends_on goes in a circle: {', '.join(circle)}. Remove one step."
        refusals.add(project.services[circle[0]]["depends_on"], cause)
        return tuple(services)
