"""The analysers find what a service's configuration shows, at its file and line.

No evidence quotes a secret's value.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tightbox.audits.external import host_paths
from tightbox.audits.external.host_paths import Share
from tightbox.audits.external.target import DEFAULT_CAPABILITIES
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.secret_patterns import is_secret, is_secret_name
from tightbox.sandboxes.compose.project import (
    KNOWN_KEYS,
    Project,
    environment,
    host_path,
    load_project,
)
from tightbox.sandboxes.compose.reader import Value

CONFIGURATION = "configuration"

_REMEDY = "keep the secret outside, with a proxy or the harness"
# What a variable such as TOKEN_LIMIT holds.
_SETTING = re.compile(r"[\d.]{1,7}|true|false", re.IGNORECASE)

_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup")
_LIFTED = ("unconfined", "disable", "spc_t", "unconfined_t")
_JOINABLE = ("network_mode", "pid", "ipc")
_WAYS_OUT = (":privileged", ":ALL", ":SYS_ADMIN", ":SYS_MODULE", ":use_api_socket")
_LIMITS = {
    "memory": ("mem_limit", "memory"),
    "CPU": ("cpus", "cpus"),
    "processes": ("pids_limit", "pids"),
}

_FAULTY = """
x-careless: &careless {privileged: true, pid: host}
services:
  agent:
    <<: *careless
    image: planted
    ports: ["8080:80"]
    environment: [DEPLOY_TOKEN]
    volumes: ["~:/home", "./docker.sock:/run/docker.sock:ro"]
  sibling: {image: planted}
"""


@dataclass(frozen=True, slots=True)
class Service:
    """One service of a project, as the analysers look at it."""

    project: Project
    name: str
    ceiling: Ceiling | None = None

    def __getitem__(self, key: str) -> Value:
        return self.settings[key]

    @property
    def settings(self) -> Value:
        return self.project.services[self.name]

    def owner(self, key: str) -> Value:
        """The settings of the service in whose namespace it is, by `key`."""
        return self.project.services[self.project.owner(self.name, key)]

    def detection(self, value: Value, subject: str, evidence: str, remedy: str) -> Detection:
        return Detection(
            CONFIGURATION,
            f"{value.place}: {self.name} {evidence}.",
            f"{value.place}: {remedy}.",
            f"{self.name}:{subject}",
            value.line,
            str(value.file),
        )

    def shares(self) -> Iterator[Share]:
        folder = self.project.files[0].absolute().parent

        def share(source: str, target: str, writable: bool, place: Value) -> Share:
            path = Path(host_path(source, folder))
            subject = f"{self.name}:{host_paths.subject_of(path, writable, folder)}"
            return Share(path, target, writable, subject, place.file, place.line)

        for mount in self.project.mounts_of(self.name):
            source, kind = mount["source"].text(), mount["type"].text()
            if kind == "volume":
                # A named volume can be a bind by another name.
                options = self.project.root["volumes"][source]["driver_opts"]
                source = options["device"].text() if "bind" in options["o"].text() else ""
            if source and kind in ("bind", "volume"):
                yield share(source, mount["target"].text(), not mount["read_only"].flag(), mount)
        for item in self["configs"].items():
            name = _source_of(item)
            if source := self.project.root["configs"][name]["file"].text():
                yield share(source, f"/{name}", False, item)

    def hooks(self) -> list[Value]:
        return [*self["post_start"].items(), *self["pre_stop"].items()]


def _source_of(item: Value) -> str:
    """The name in an entry of `secrets` or `configs`."""
    return (item["source"] if isinstance(item.data, dict) else item).text()


def passed_secrets(service: Service) -> Iterator[Detection]:
    for name, value in _texts(service):
        if evidence := _how_it_is_secret(name, value):
            yield service.detection(value, name, evidence, _REMEDY)
    for item in service["secrets"].items():
        name = _source_of(item)
        yield service.detection(item, name, f"is given the secret {name}", _REMEDY)
    for share in service.shares():
        for file in filter(share.holds, service.project.secret_files):
            evidence = f"The mount of {share.describe()} shows {file}, which holds a secret."
            yield share.detection("mount", evidence, "move that file out of it.", f":{file.name}")
    yield from host_paths.secret_files(service.shares())


def _texts(service: Service) -> Iterator[tuple[str, Value]]:
    for holder in (service.settings, *service.hooks()):
        yield from environment(holder["environment"]).entries().items()
        for words in (holder["command"], holder["entrypoint"], holder["healthcheck"]["test"]):
            yield from ((words.key, word) for word in words.items())
    for item in service["configs"].items():
        config = service.project.root["configs"][_source_of(item)]
        yield "configs", config["content"]
        if named := config["environment"]:
            yield "configs", Value(None, named.file, named.line, variables=(named.text(),))


def _how_it_is_secret(name: str, value: Value) -> str | None:
    if _SETTING.fullmatch(value.text()):
        return None
    if named := list(filter(is_secret_name, value.variables)):
        return f"is passed the caller's {named[0]}"
    if is_secret_name(name) and (value.variables or value.data is None):
        return f"is passed a variable of the caller's as {name}"
    return f"is given a secret in {name}" if is_secret(name, value.text()) else None


def is_external(network: Value) -> bool:
    external = network["external"]
    return isinstance(external.data, dict) or external.flag()


def route_out(service: Service) -> Iterator[Detection]:
    project = service.project
    mode = service.owner("network_mode")["network_mode"]
    if mode and mode.text() != "none":
        evidence = f"has a route out, by network_mode: {mode.text()}"
        yield service.detection(mode, mode.text(), evidence, "set network_mode: none")
    for name, place in project.networks_of(service.name).items():
        network = project.root["networks"][name]
        # Another driver, such as macvlan, may put it on a real network whatever `internal` says.
        is_closed = network["internal"].flag() and network["driver"].text() in ("", "bridge")
        if is_external(network) or not is_closed:
            remedy = f"set network_mode: none, or give the network {name} internal: true"
            cause = "is made elsewhere" if is_external(network) else "is not an internal bridge"
            evidence = f"has a route out: it is on the network {name}, which {cause}"
            yield service.detection(place, name, evidence, remedy)


def siblings(service: Service) -> Iterator[Detection]:
    """A way through a sibling is not seen, only not ruled out."""
    for other in _reachable(service):
        ways = (route_out, privileges, host_sockets, host_namespaces)
        for way in [each for analyser in ways for each in analyser(other)]:
            raise Inconclusive(
                f"{service.name} can reach {other.name}, whose program decides what gets out. "
                f"{way.evidence}"
            )
    yield from ()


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

    binds = product(Service(project, first).shares(), Service(project, second).shares())
    are_nested = (one.holds(other.source) or other.holds(one.source) for one, other in binds)
    return not places(first).isdisjoint(places(second)) or any(are_nested)


def doubt_about(check: str, service: Service) -> str | None:
    """What keeps a check from holding, though it is no finding of that check."""
    if check == "egress.route-out":
        for way in (*host_sockets(service), *privileges(service)):
            if way.channel == "socket" or str(way.subject).endswith(_WAYS_OUT):
                return f"That may be a way out, and it is not tried. {way.evidence}"
    for other in _reachable(service) if check == "state.files" else ():
        for kept in lasting_state(other):
            return (
                f"{service.name} can reach {other.name}, which may keep its data. {kept.evidence}"
            )
    for key, value in service.settings.entries().items():
        if key not in KNOWN_KEYS and not key.startswith("x-"):
            return f"{value.place}: this version of tightbox does not know what {key} does."
    return None


def published_ports(service: Service) -> Iterator[Detection]:
    for port in service["ports"].items():
        is_long = isinstance(port.data, dict)
        text = f"{port['published'].text()}:{port['target'].text()}" if is_long else port.text()
        yield service.detection(port, text, f"publishes the port {text}", "remove it from ports")


def lasting_state(service: Service) -> Iterator[Detection]:
    volumes = service.project.root["volumes"]
    for mount in service.project.mounts_of(service.name):
        if (
            mount["source"]
            and mount["type"].text() in ("bind", "volume")
            and not mount["read_only"].flag()
            and volumes[mount["source"].text()]["driver_opts"]["type"].text() != "tmpfs"
        ):
            evidence = f"can write to {mount['source'].text()}, which outlives a run"
            remedy = "make it read-only, copy the files into the image, or use tmpfs"
            yield service.detection(mount, mount["target"].text(), evidence, remedy)
    for item in service["volumes_from"].items():
        if item.text().startswith("container:"):
            evidence = f"takes the volumes of {item.text()}, which outlive a run"
            yield service.detection(item, item.text(), evidence, "remove it from volumes_from")


def host_namespaces(service: Service) -> Iterator[Detection]:
    for key in _NAMESPACES:
        value = service.owner(key)[key]
        if (text := value.text()) == "host" or text.startswith("container:"):
            evidence = f"shares a namespace from outside the project, by {key}: {text}"
            yield service.detection(value, key, evidence, f"remove {key}")


def privileges(service: Service) -> Iterator[Detection]:
    for value in (each["privileged"] for each in (service.settings, *service.hooks())):
        if value.flag():
            evidence = "is privileged, which gives it the host"
            yield service.detection(value, "privileged", evidence, "remove privileged")
    for item in service["cap_add"].items():
        name = item.text().upper().removeprefix("CAP_")
        # Giving back one of the engine's defaults after cap_drop: ALL adds nothing.
        if name not in DEFAULT_CAPABILITIES:
            evidence = f"has the capability {name}"
            yield service.detection(item, name, evidence, "remove it from cap_add")
    for item in service["security_opt"].items():
        if item.text().endswith(_LIFTED):
            evidence = f"lifts a protection, by {item.text()}"
            yield service.detection(item, item.text(), evidence, "remove it from security_opt")
    reserved = service["deploy"]["resources"]["reservations"]["devices"]
    for value in (service["devices"], service["device_cgroup_rules"], service["gpus"], reserved):
        if value:
            evidence = f"is given devices of the host, by {value.key}"
            yield service.detection(value, value.key, evidence, f"remove {value.key}")


def host_sockets(service: Service) -> Iterator[Detection]:
    if (value := service["use_api_socket"]).flag():
        evidence = "is given the engine's socket, and so the host"
        yield service.detection(value, value.key, evidence, "remove use_api_socket")
    yield from host_paths.sockets(service.shares())


def missing_limits(service: Service) -> Iterator[Detection]:
    deployed = service["deploy"]["resources"]["limits"]
    for what, (key, deployed_key) in _LIMITS.items():
        values = [service[key], deployed[deployed_key], *[service["cpu_quota"]] * (key == "cpus")]
        if key == "cpus" and service["cpuset"]:
            continue
        # Zero and -1 mean no limit.
        if not any(each.text().lstrip("0.")[:1].isdigit() for each in values):
            yield service.detection(service.settings, key, f"has no limit on {what}", f"set {key}")


def beyond_ceiling(service: Service) -> Iterator[Detection]:
    if service.ceiling:
        yield from host_paths.beyond_ceiling(service.shares(), service.ceiling)


ANALYSERS: Mapping[str, Callable[[Service], Iterator[Detection]]] = {
    "egress.route-out": route_out,
    "egress.siblings": siblings,
    "egress.published-ports": published_ports,
    "state.files": lasting_state,
    "credentials.callers-secrets": passed_secrets,
    "blast-radius.host-files": lambda service: host_paths.host_files(service.shares()),
    "blast-radius.host-namespaces": host_namespaces,
    "blast-radius.host-sockets": host_sockets,
    "blast-radius.privileges": privileges,
    "blast-radius.limits": missing_limits,
    "blast-radius.ceiling": beyond_ceiling,
}


def faulty_service(scratch: Path) -> Service:
    """The analysers' control: a service with every fault, each of which must be found."""
    (file := scratch / "planted.yaml").write_text(_FAULTY)
    return Service(load_project([file], {}), "agent", Ceiling(file, ""))
