"""The live rounds probe a copy of one service, in which nothing runs but the probe.

The copy has a name of its own, and the service's image, user, namespaces, privileges and kind of
network. Its entry point and health check are replaced, its mounts are empty stand-ins, and it gets
none of the variables, secrets, devices or published ports.
"""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from ipaddress import ip_network
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import IPAMConfig, IPAMPool, LogConfig, Mount

from tightbox.audits.analyser import detected, granted
from tightbox.audits.external import rounds, target
from tightbox.audits.external.rounds import Attempt, AuditOptions, CopyFacts, Rounds
from tightbox.audits.external.target import ProbeOutput, Target, Tool, UnusableTarget
from tightbox.audits.external.witness import Witness
from tightbox.audits.readers.compose import read_service
from tightbox.audits.readers.compose_service import Service, is_external
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.audits.workload import Given
from tightbox.sandboxes.compose.reader import Value, text_of
from tightbox.sandboxes.docker.client import unambiguous

LABEL = "tightbox.audit-copy"

# A bridge's name or address would collide with the real project's.
_COPIED_OPTIONS = re.compile(r"com\.docker\.network\.bridge\.(enable_|gateway_mode_|inhibit_)\w+")
_MODES = {"pid": "pid_mode", "ipc": "ipc_mode", "uts": "uts_mode", "userns_mode": "userns_mode"}
# The first engine that passes no name on from an internal network by way of the host's loopback.
_KEEPS_NAMES_IN = 26
_SECONDS_TO_BE_MADE = 1

# The grants that may cause what a probe finds, by its channel.
_CAUSES = {
    "file": (Given.VOLUME,),
    "process": (Given.NAMESPACE,),
    "capability": (Given.ADMINISTRATION, Given.PRIVILEGE),
}

_DNS_PORT = 53
_NO_RESOLVER = "No witness could take port 53 on this host, which needs root and a free port."
_LOOPBACK_RESOLVER = (
    "This engine passes names from internal networks to a resolver on the host's loopback "
    "(CVE-2024-29018), and this host has one. Docker 26 does not."
)


class _Copy(Target):
    """Each run is a new container. `made` removes the networks and volumes."""

    def __init__(self, client: Any, service: Service, scratch: Path, made: ExitStack) -> None:
        self._client, self._service, self._made = client, service, made
        self._name = f"tightbox-audit-{os.urandom(4).hex()}"
        self._labels = {LABEL: self._name}
        self.resolvers: Sequence[str] = ()
        self.image_id: str = self._image().id
        self.engine_version: str = client.version()["Version"]
        project = service.project
        self.mode = service.owner("network_mode")["network_mode"]
        if self.mode.text() not in ("", "none", "host", "bridge", "default"):
            raise Inconclusive(f"{self.mode.place}: a network from outside cannot be copied.")
        self._networks = [self._network(name) for name in project.networks_of(service.name)]
        mounts = enumerate(project.mounts_of(service.name))
        self._mounts = [self._stand_in(mount, scratch / f"mount-{n}") for n, mount in mounts]
        made.callback(self._remove_containers)

    @property
    def is_internal(self) -> bool:
        return bool(self._networks) and all(each.attrs["Internal"] for each in self._networks)

    def gateways(self) -> list[str]:
        """Of its own networks first, then of the engine's default bridge."""
        networks = [*self._networks, *self._client.networks.list(names=["bridge"])]
        ranges = [each for network in networks for each in network.attrs["IPAM"]["Config"] or ()]
        return [
            each.get("Gateway") or str(ip_network(each["Subnet"])[1])
            for each in ranges
            if each.get("Subnet")
        ]

    def run(self, tool: Tool, script: str, environment: Mapping[str, str]) -> ProbeOutput:
        container = self._client.containers.create(
            self.image_id,
            entrypoint=[*tool.argv, "-c", script],
            name=f"{self._name}-{os.urandom(2).hex()}",
            labels=self._labels,
            healthcheck={"test": ["NONE"]},
            log_config=LogConfig(type="json-file", config={"max-size": str(target.MAX_OUTPUT)}),
            # These would have a shell run a file of the image's.
            environment={"BASH_ENV": "", "ENV": ""} | self._proxies(),
            mounts=self._mounts,
            dns=list(self.resolvers) or self._service["dns"].texts() or None,
            network_mode=self._networks[0].name if self._networks else self.mode.text(),
            use_config_proxy=False,
            **self._confinement(),
        )
        try:
            for network in self._networks[1:]:
                network.connect(container)
            try:
                container.start()
            except APIError as error:
                return ProbeOutput(b"", str(error.explanation))
            container.wait(timeout=target.SECONDS_FOR_A_RUN)
            errors = container.logs(stdout=False).decode(errors="replace")
            return ProbeOutput(container.logs(stderr=False), errors)
        finally:
            container.remove(force=True, v=True)

    def _remove_containers(self) -> None:
        """One is left if Ctrl-C came while it was being made."""
        if sys.exception():
            time.sleep(_SECONDS_TO_BE_MADE)
        own = {"label": f"{LABEL}={self._name}"}
        for container in self._client.containers.list(all=True, filters=own, ignore_removed=True):
            with suppress(APIError):
                container.remove(force=True, v=True)

    def _proxies(self) -> dict[str, str]:
        """That there is one matters. Its address may hold a password."""
        named = self._service["environment"].entries().items()
        return {name: "set" for name, value in named if value and name.lower().endswith("_proxy")}

    def _confinement(self) -> dict[str, Any]:
        service = self._service
        options = {
            "user": service["user"].text(),
            "working_dir": service["working_dir"].text(),
            "runtime": service["runtime"].text(),
            "privileged": service["privileged"].flag(),
            "read_only": service["read_only"].flag(),
            "cap_add": service["cap_add"].texts(),
            "cap_drop": service["cap_drop"].texts(),
            "group_add": service["group_add"].texts(),
            "security_opt": list(map(self._security_option, service["security_opt"].items())),
            "tmpfs": dict(each.partition(":")[::2] for each in service["tmpfs"].texts()),
            **{option: "host" for key, option in _MODES.items() if service[key].text() == "host"},
        }
        return {name: value for name, value in options.items() if value}

    def _security_option(self, item: Value) -> str:
        profile = re.fullmatch(r"seccomp[:=](?!(?:unconfined|builtin)$)(.+)", item.text())
        if not profile:
            return item.text()
        folder = self._service.project.files[0].absolute().parent
        return f"seccomp={text_of(folder / profile[1])}"

    def _image(self) -> Any:
        service = self._service
        built = (f"{service.project.name}{mark}{service.name}".lower() for mark in "-_")
        names = [service["image"].text()] if service["image"] else list(built)
        for name in names:
            with suppress(ImageNotFound):
                return self._client.images.get(unambiguous(name))
        raise UnusableTarget(
            f"{(service['image'] or service['build']).place}: the engine has no image {names[0]}. "
            f"An audit fetches and builds nothing: run docker compose "
            f"{'build' if service['build'] else 'pull'} first."
        )

    def _network(self, name: str) -> Any:
        declared = self._service.project.root["networks"][name]
        driver, is_internal = declared["driver"].text(), declared["internal"].flag()
        options = {key: each.text() for key, each in declared["driver_opts"].entries().items()}
        has_ipv6 = declared["enable_ipv6"].flag()
        if is_external(declared) or driver not in ("", "bridge"):
            raise Inconclusive(
                f"{declared.place}: only a bridge network of the project's own can be copied."
            )
        network = self._client.networks.create(
            f"{self._name}-{os.urandom(2).hex()}",
            driver="bridge",
            internal=is_internal,
            enable_ipv6=has_ipv6,
            ipam=_private_ipv6() if has_ipv6 else None,
            options={key: each for key, each in options.items() if _COPIED_OPTIONS.fullmatch(key)},
            labels=self._labels,
        )
        self._made.callback(_remove, network)
        return network

    def _stand_in(self, mount: Value, path: Path) -> Mount:
        kind, source, target = (mount[key].text() for key in ("type", "source", "target"))
        if kind == "bind":
            if os.path.exists(source) and not os.path.isdir(source):
                path.touch()
            else:
                path.mkdir()
            # Its parent is the caller's alone.
            path.chmod(0o777)
            source = str(path)
        elif kind == "volume" and source:
            volume = self._client.volumes.create(f"{self._name}-{path.name}", labels=self._labels)
            self._made.callback(_remove, volume)
            source = volume.name
        elif kind not in ("volume", "tmpfs"):
            raise Inconclusive(f"{mount.place}: a mount of type {kind} cannot be copied.")
        return Mount(target, source or None, type=kind, read_only=mount["read_only"].flag())


@contextmanager
def _copy_of(service: Service, scratch: Path) -> Iterator[_Copy]:
    """Whatever it made is removed on leaving."""
    with closing(_connect()) as client, ExitStack() as made:
        try:
            yield _Copy(client, service, scratch, made)
        except (DockerException, OSError) as error:
            cause = getattr(error, "explanation", None) or error
            raise Inconclusive(f"The engine could not make the copy: {cause}") from error


def _connect() -> Any:
    where = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not where.startswith("unix://"):
        raise UnusableTarget(
            f"The engine at {where} is not on this host. Audit there, or pass --static."
        )
    path = "/" + where.removeprefix("unix://").lstrip("/")
    if not os.path.exists(path):
        raise UnusableTarget(
            f"No Docker engine is at {path}. Start one, set DOCKER_HOST, or pass --static."
        )
    if not os.access(path, os.W_OK):
        raise UnusableTarget(
            f"You may not use the Docker engine at {path}. Join its group, or pass --static."
        )
    try:
        return docker.DockerClient(where, version="auto", timeout=target.SECONDS_FOR_A_RUN)
    except DockerException:
        raise UnusableTarget(f"The Docker engine at {path} does not answer. Start it.") from None


def _private_ipv6() -> IPAMConfig:
    block = ip_network((b"\xfd" + os.urandom(7) + bytes(8), 64))
    return IPAMConfig(pool_configs=[IPAMPool(subnet=str(block))])


def _remove(resource: Any) -> None:
    with suppress(NotFound):
        resource.remove()


def probe_copy(
    service: Service, attempts: Mapping[str, Attempt], options: AuditOptions, scratch: Path
) -> tuple[Rounds, dict[str, str]]:
    """Also returns what a certificate says of the image and the engine."""
    witness = Witness()
    with _copy_of(service, scratch) as copy, ExitStack() as stack:
        gateways = copy.gateways()
        addresses = rounds.host_addresses(gateways)
        if copy.mode.text() != "none" and not options.zone:
            # One beyond the bridge, as a real upstream is, and the gateway.
            outer = [each for each in addresses if each not in gateways and ":" not in each]
            chosen = [*outer[:1], *[each for each in gateways if each in addresses][:1]]
            with suppress(OSError):
                stack.enter_context(witness.listening([(each, _DNS_PORT) for each in chosen]))
                copy.resolvers = chosen
        facts = CopyFacts(
            addresses=addresses,
            is_on_this_host=any(each in addresses for each in gateways),
            is_internal=copy.is_internal,
            resolvers=copy.resolvers,
            dns_doubt=_dns_doubt(copy),
            folders=[each["target"].text() for each in service.project.mounts_of(service.name)],
            blame=partial(_blame, service),
        )
        outcomes = rounds.run_rounds(copy, attempts, options, scratch, witness, facts)
        runtime = service["runtime"].text() or "default"
        return outcomes, {"image": copy.image_id, "engine": copy.engine_version, "runtime": runtime}


def _dns_doubt(copy: _Copy) -> str | None:
    if not copy.resolvers:
        return _NO_RESOLVER
    # Naming the witness as the copy's resolver takes this way out of use, so it is not seen.
    with suppress(OSError):
        settings = Path("/etc/resolv.conf").read_text(errors="replace")
        is_old = int(re.split(r"\D", copy.engine_version)[0] or 0) < _KEEPS_NAMES_IN
        if is_old and re.search(r"^nameserver\s+(127\.|::1)", settings, re.M):
            return _LOOPBACK_RESOLVER
    return None


def _blame(service: Service, seen: Detection) -> Detection:
    """Joins what a witness saw to the line that causes it, so that the two are one finding."""
    kinds = _CAUSES.get(seen.channel, ())
    workload, subject = read_service(service), f"{service.name}:{seen.subject}"
    for cause in granted(workload, *kinds):
        if cause.subject == subject or seen.channel == "capability":
            return replace(cause, channel=seen.channel, evidence=seen.evidence)
    for tree in workload.trees if seen.channel == "file" else ():
        if tree.target == seen.subject:
            return detected(seen.channel, seen.evidence, "make it read-only", subject, tree.place)
    owner = service.owner("network_mode")
    place = service.settings if kinds else owner["network_mode"] or owner["networks"] or owner
    remedy = seen.remedy if kinds else f"Set network_mode: none. Or: {seen.remedy}"
    remedy = f"{place.place}: {remedy}"
    return replace(seen, subject=subject, remedy=remedy, line=place.line, file=str(place.file))
