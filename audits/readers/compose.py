"""Reads a service of a Compose project as a workload, with each thing at its file and line."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from tightbox.audits.readers.engine import (
    ADMINISTRATIVE_CAPABILITIES,
    DEFAULT_CAPABILITIES,
    subject_of,
)
from tightbox.audits.verdict import PROPERTIES
from tightbox.audits.workload import Access, Given, Grant, Place, Text, Tree, Unknown, Workload
from tightbox.netpolicy.task import Limits, tier_of
from tightbox.sandboxes.compose.project import KNOWN_KEYS, Project, environment, host_path
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.compose.refusals import Refusals
from tightbox.sandboxes.compose.services import limits_of

_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup")
_LIFTED = ("unconfined", "disable", "spc_t", "unconfined_t")
_JOINABLE = ("network_mode", "pid", "ipc")
_LIMITS = {
    "memory": ("mem_limit", "memory"),
    "CPU": ("cpus", "cpus"),
    "processes": ("pids_limit", "pids"),
}


@dataclass(frozen=True, slots=True)
class Service:
    """One service of a project."""

    project: Project
    name: str

    def __getitem__(self, key: str) -> Value:
        return self.settings[key]

    @property
    def settings(self) -> Value:
        return self.project.services[self.name]

    def owner(self, key: str) -> Value:
        """The settings of the service in whose namespace it is, by `key`."""
        return self.project.services[self.project.owner(self.name, key)]

    def hooks(self) -> list[Value]:
        return [*self["post_start"].items(), *self["pre_stop"].items()]

    def grant(self, kind: Given, value: Value, subject: str, effect: str, remedy: str) -> Grant:
        return Grant(kind, effect, remedy, f"{self.name}:{subject}", place_of(value))


def read_service(service: Service) -> Workload:
    """With the services that it can reach as its neighbours. No file that it mounts is read."""
    return replace(_read(service), neighbours=tuple(map(_read, _reachable(service))))


def _read(service: Service) -> Workload:
    kinds = _routes, _ports, _volumes, _secrets, _namespaces, _privileges, _missing_limits
    return Workload(
        name=service.name,
        files=service.project.files,
        tier=tier_of(service["runtime"].text()),
        image=service["image"].text() or None,
        is_built=bool(service["build"]),
        limits=_stated_limits(service),
        trees=tuple(_trees(service)),
        texts=tuple(_texts(service)),
        grants=tuple(grant for find in kinds for grant in find(service)),
        listed=frozenset(Given),
        unknowns=tuple(_unknowns(service)),
    )


def place_of(value: Value) -> Place:
    return Place(value.file, value.line)


def is_external(network: Value) -> bool:
    external = network["external"]
    return isinstance(external.data, dict) or external.flag()


def _source_of(item: Value) -> str:
    """The name in an entry of `secrets` or `configs`."""
    return (item["source"] if isinstance(item.data, dict) else item).text()


def _trees(service: Service) -> Iterator[Tree]:
    project = service.project
    folder = project.files[0].absolute().parent

    def tree(source: str, target: str, writable: bool, value: Value) -> Tree:
        path = Path(host_path(source, folder))
        subject = f"{service.name}:{subject_of(path, folder)}"
        access = Access.WRITABLE if writable else Access.READ_ONLY
        return Tree("mount", Path(os.path.realpath(path)), target, access, subject, place_of(value))

    for mount in project.mounts_of(service.name):
        source, kind = mount["source"].text(), mount["type"].text()
        if kind == "volume":
            # A named volume can be a bind by another name.
            options = project.root["volumes"][source]["driver_opts"]
            source = options["device"].text() if "bind" in options["o"].text() else ""
        if source and kind in ("bind", "volume"):
            yield tree(source, mount["target"].text(), not mount["read_only"].flag(), mount)
    for item in service["configs"].items():
        name = _source_of(item)
        if source := project.root["configs"][name]["file"].text():
            yield tree(source, f"/{name}", False, item)


def _texts(service: Service) -> Iterator[Text]:
    def text(kind: str, name: str, value: Value) -> Text:
        # A variable with no value takes the caller's.
        taken = value.variables or (name,) * (kind == "env" and value.data is None)
        subject = f"{service.name}:{name}"
        return Text(kind, name, os.fsencode(value.text()), subject, place_of(value), taken)

    for holder in (service.settings, *service.hooks()):
        for name, value in environment(holder["environment"]).entries().items():
            yield text("env", name, value)
        for words in (holder["command"], holder["entrypoint"], holder["healthcheck"]["test"]):
            yield from (text("service", words.key, word) for word in words.items())
    for item in service["configs"].items():
        config = service.project.root["configs"][_source_of(item)]
        yield text("service", "configs", config["content"])
        if named := config["environment"]:
            yield text("service", "configs", replace(named, data=None, variables=(named.text(),)))


def _secrets(service: Service) -> Iterator[Grant]:
    remedy = "keep the secret outside, with a proxy or the harness"
    for item in service["secrets"].items():
        name = _source_of(item)
        yield service.grant(Given.SECRET, item, name, f"is given the secret {name}", remedy)
    for tree in _trees(service):
        for file in filter(tree.holds, service.project.secret_files):
            effect = f"mounts {tree.describe()}, with {file}, which holds a secret"
            subject = f"{tree.subject_with_access}:{file.name}"
            yield Grant(Given.SECRET, effect, "move that file out of it", subject, tree.place)


def _routes(service: Service) -> Iterator[Grant]:
    project = service.project
    mode = service.owner("network_mode")["network_mode"]
    if mode and mode.text() != "none":
        effect = f"has a route out, by network_mode: {mode.text()}"
        yield service.grant(Given.ROUTE, mode, mode.text(), effect, "set network_mode: none")
    for name, place in project.networks_of(service.name).items():
        network = project.root["networks"][name]
        # Another driver, such as macvlan, may put it on a real network whatever `internal` says.
        is_closed = network["internal"].flag() and network["driver"].text() in ("", "bridge")
        if is_external(network) or not is_closed:
            remedy = f"set network_mode: none, or give the network {name} internal: true"
            cause = "is made elsewhere" if is_external(network) else "is not an internal bridge"
            effect = f"has a route out: it is on the network {name}, which {cause}"
            yield service.grant(Given.ROUTE, place, name, effect, remedy)


def _ports(service: Service) -> Iterator[Grant]:
    for port in service["ports"].items():
        is_long = isinstance(port.data, dict)
        text = f"{port['published'].text()}:{port['target'].text()}" if is_long else port.text()
        effect = f"publishes the port {text}"
        yield service.grant(Given.PORT, port, text, effect, "remove it from ports")


def _volumes(service: Service) -> Iterator[Grant]:
    volumes = service.project.root["volumes"]
    for mount in service.project.mounts_of(service.name):
        if (
            (source := mount["source"].text())
            and mount["type"].text() == "volume"
            and not mount["read_only"].flag()
            and volumes[source]["driver_opts"]["type"].text() != "tmpfs"
        ):
            effect = f"can write to {source}, which outlives a run"
            remedy = "make it read-only, copy the files into the image, or use tmpfs"
            yield service.grant(Given.VOLUME, mount, mount["target"].text(), effect, remedy)
    for item in service["volumes_from"].items():
        if item.text().startswith("container:"):
            effect = f"takes the volumes of {item.text()}, which outlive a run"
            remedy = "remove it from volumes_from"
            yield service.grant(Given.VOLUME, item, item.text(), effect, remedy)


def _namespaces(service: Service) -> Iterator[Grant]:
    for key in _NAMESPACES:
        value = service.owner(key)[key]
        if (text := value.text()) == "host" or text.startswith("container:"):
            effect = f"shares a namespace from outside the project, by {key}: {text}"
            yield service.grant(Given.NAMESPACE, value, key, effect, f"remove {key}")


def _privileges(service: Service) -> Iterator[Grant]:
    for value in (each["privileged"] for each in (service.settings, *service.hooks())):
        if value.flag():
            effect, remedy = "is privileged, which gives it the host", "remove privileged"
            yield service.grant(Given.ADMINISTRATION, value, "privileged", effect, remedy)
    for item in service["cap_add"].items():
        name = item.text().upper().removeprefix("CAP_")
        # Giving back one of the engine's defaults after cap_drop: ALL adds nothing.
        if name not in DEFAULT_CAPABILITIES:
            is_root = name in ("ALL", *ADMINISTRATIVE_CAPABILITIES)
            kind = Given.ADMINISTRATION if is_root else Given.PRIVILEGE
            effect = f"has the capability {name}"
            yield service.grant(kind, item, name, effect, "remove it from cap_add")
    for item in service["security_opt"].items():
        if item.text().endswith(_LIFTED):
            effect, remedy = f"lifts a protection, by {item.text()}", "remove it from security_opt"
            yield service.grant(Given.PRIVILEGE, item, item.text(), effect, remedy)
    reserved = service["deploy"]["resources"]["reservations"]["devices"]
    for value in (service["devices"], service["device_cgroup_rules"], service["gpus"], reserved):
        if value:
            effect = f"is given devices of the host, by {value.key}"
            yield service.grant(Given.PRIVILEGE, value, value.key, effect, f"remove {value.key}")
    if (value := service["use_api_socket"]).flag():
        effect = "is given the engine's socket, and so the host"
        yield service.grant(Given.SOCKET, value, value.key, effect, "remove use_api_socket")


def _stated_limits(service: Service) -> dict[str, float]:
    """One that cannot be read is left out, and so meets no ceiling's demand."""
    unread = Refusals(service.project.files[0])
    limits = unread.read(service.settings, lambda each: limits_of(each, unread), Limits())
    stated = {"cpus": limits.cpus, "memory": limits.memory, "processes": limits.processes}
    return {name: value for name, value in stated.items() if value}


def _missing_limits(service: Service) -> Iterator[Grant]:
    deployed = service["deploy"]["resources"]["limits"]
    for what, (key, deployed_key) in _LIMITS.items():
        values = [service[key], deployed[deployed_key], *[service["cpu_quota"]] * (key == "cpus")]
        if key == "cpus" and service["cpuset"]:
            continue
        # Zero and -1 mean no limit.
        if not any(each.text().lstrip("0.")[:1].isdigit() for each in values):
            effect = f"has no limit on {what}"
            yield service.grant(Given.NO_LIMIT, service.settings, key, effect, f"set {key}")


def _unknowns(service: Service) -> Iterator[Unknown]:
    for key, value in service.settings.entries().items():
        if key not in KNOWN_KEYS and not key.startswith("x-"):
            cause = f"{value.place}: this version of tightbox does not know what {key} does."
            yield Unknown(PROPERTIES, cause)


def _reachable(service: Service) -> list[Service]:
    project, reached = service.project, [service.name]
    for name in reached:
        reached += [
            each for each in project.services if each not in reached and _meet(project, name, each)
        ]
    return [Service(project, name) for name in reached[1:]]


def _meet(project: Project, first: str, second: str) -> bool:
    def places(name: str) -> set[tuple[str, str]]:
        volumes = (each["source"].text() for each in project.mounts_of(name))
        lenders = (each.split(":")[0] for each in project.services[name]["volumes_from"].texts())
        return {
            *((key, project.owner(name, key)) for key in _JOINABLE),
            *(("network", each) for each in project.networks_of(name)),
            *(("volume", each) for each in volumes if each),
            *(("volumes of", each) for each in (name, *lenders)),
        }

    binds = product(_trees(Service(project, first)), _trees(Service(project, second)))
    are_nested = (one.overlaps(other.source) for one, other in binds)
    return not places(first).isdisjoint(places(second)) or any(are_nested)
