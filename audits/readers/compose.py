"""Reads a service of a Compose project as a workload, with each thing at its file and line.

A key is either judged here or in a `compose_` module, or listed as harmless. Any other key or value
is an `Unknown`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tightbox.audits.readers.compose_build import built
from tightbox.audits.readers.compose_network import network
from tightbox.audits.readers.compose_privileges import privileges
from tightbox.audits.readers.compose_service import BLAST_RADIUS, EGRESS, STATE, Facts, Service
from tightbox.audits.readers.compose_storage import storage
from tightbox.audits.verdict import PROPERTIES
from tightbox.audits.workload import FOR_A_BUILD, Given, Grant, Text, Tree, Unknown, Workload
from tightbox.netpolicy.task import Limits, tier_of
from tightbox.sandboxes.compose.merge import pairs
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.compose.refusals import Refusals
from tightbox.sandboxes.compose.schema import unknown_keys
from tightbox.sandboxes.compose.services import limits_of

_JUDGED = """
    annotations build cap_add cgroup cgroup_parent command configs cpu_quota cpu_rt_runtime cpus
    cpuset credential_spec depends_on deploy develop device_cgroup_rules devices dns entrypoint
    env_file environment external_links extra_hosts gpus group_add healthcheck image ipc isolation
    logging mem_limit memswap_limit models network_mode networks oom_kill_disable oom_score_adj pid
    pids_limit ports post_start pre_start pre_stop privileged runtime secrets security_opt
    storage_opt sysctls ulimits use_api_socket userns_mode uts volumes volumes_from
"""
# No value of these gives a container more of the host.
_HARMLESS = """
    attach blkio_config cap_drop container_name cpu_count cpu_percent cpu_period cpu_rt_period
    cpu_shares dns_opt dns_search domainname expose hostname init label_file labels links
    mac_address mem_reservation mem_swappiness platform profiles pull_policy pull_refresh_after
    read_only restart scale shm_size stdin_open stop_grace_period stop_signal tmpfs tty user
    working_dir
"""
_UNDERSTOOD = frozenset((*_JUDGED.split(), *_HARMLESS.split()))
# An unset variable may stand for anything where the project runs. In these it grants nothing, or
# is judged by its name.
_ONLY_TEXT = """
    args command content depends_on dockerfile_inline entrypoint env_file environment healthcheck
    image tags target
"""
_MAY_BE_UNSET = frozenset((*_ONLY_TEXT.split(), *_HARMLESS.split()))
_JOINABLE = ("network_mode", "pid", "ipc")


def read_service(service: Service) -> Workload:
    """With the services that it can reach as its neighbours. No file that it mounts is read."""
    project = service.project
    workloads = {name: _read(Service(project, name)) for name in project.services}
    neighbours = tuple(workloads[name] for name in _reachable(service, workloads))
    own = workloads[service.name]
    doubts = [Unknown(PROPERTIES, project.doubt)] if project.doubt else []
    doubts += (each for other in neighbours for each in _by_way_of(other, service.name))
    return replace(own, neighbours=neighbours, unknowns=(*own.unknowns, *doubts))


def _read(service: Service) -> Workload:
    readers = storage, built, network, privileges, _texts, _unknowns
    readings = service, *_other_readings(service)
    facts = list(dict.fromkeys(f for each in readings for read in readers for f in read(each)))
    trees = [each for each in facts if isinstance(each, Tree)]
    return Workload(
        name=service.name,
        trees=tuple(each for each in trees if each.kind != "source"),
        unsearched=tuple(each for each in trees if each.kind == "source"),
        texts=tuple(each for each in facts if isinstance(each, Text)),
        grants=tuple(each for each in facts if isinstance(each, Grant)),
        listed=frozenset(Given),
        unknowns=tuple(each for each in facts if isinstance(each, Unknown)),
        files=service.project.files,
        tier=tier_of(service["runtime"].text()),
        image=service["image"].text() or None,
        is_built=bool(service["build"]),
        limits=_stated_limits(service),
    )


def _other_readings(service: Service) -> list[Service]:
    """Where the user may run other files, a fault in either counts."""
    if not (other := service.project.other):
        return []
    names = [service.name] if service.name in other.services else other.services
    return [Service(other, name) for name in names]


def _stated_limits(service: Service) -> dict[str, float]:
    """One that cannot be read is left out, and so meets no ceiling's demand."""
    unread = Refusals(service.project.files[0])
    limits = unread.read(service.settings, lambda each: limits_of(each, unread), Limits())
    stated = {"cpus": limits.cpus, "memory": limits.memory, "processes": limits.processes}
    return {name: value for name, value in stated.items() if value}


def _texts(service: Service) -> Facts:
    for holder in (service.settings, *service.hooks()):
        for name, value in pairs(holder["environment"]).entries().items():
            yield service.text("env", name, value)
        for words in (holder["command"], holder["entrypoint"], holder["healthcheck"]["test"]):
            yield from (service.text("service", words.key, word) for word in words.items())


def _unknowns(service: Service) -> Facts:
    project = service.project
    # Another service's keys count only if it is a neighbour.
    root = project.root.with_entry("services", {service.name: service.settings})
    others = (e for key, e in service.settings.entries().items() if key not in _UNDERSTOOD)
    for value in (*unknown_keys(root), *others):
        if not value.key.startswith("x-"):
            cause = f"{value.place}: this version of tightbox does not know what {value.key} does."
            yield Unknown(PROPERTIES, f"{cause} Remove it, or audit with a later version.")
    for name, place in service["depends_on"].entries().items():
        if project.root["services"][name]["provider"]:
            what = f"variables from the provider {name}, a program on the host"
            yield service.unknown(place, PROPERTIES, what, "Run it as a service")
    for key, value in _made_from_unset(service):
        what = f"a value of {key} made from {', '.join(value.unset)}, unset here"
        yield service.unknown(value, PROPERTIES, what, "Set it as a run does, or give a default")


def _made_from_unset(service: Service) -> Iterator[tuple[str, Value]]:
    """In its own keys, and in the networks, volumes, configs and secrets that it uses."""
    project, name = service.project, service.name
    used = {
        "networks": list(project.networks_of(name)),
        "volumes": [each["source"].text() for each in project.mounts_of(name)],
        **{
            key: [e["source"].text() for e in service[key].items()]
            for key in ("configs", "secrets")
        },
    }
    declared = [(key, project.root[key][each]) for key, names in used.items() for each in names]
    for key, value in (*service.settings.entries().items(), *declared):
        yield from ((key, each) for each in _unset_in(key, value))


def _unset_in(key: str, value: Value) -> Iterator[Value]:
    if key in _MAY_BE_UNSET or key.startswith("x-"):
        return
    if value.unset:
        yield value
    elif isinstance(value.data, dict):
        yield from (found for pair in value.data.items() for found in _unset_in(*pair))
    elif isinstance(value.data, list):
        yield from (found for each in value.data for found in _unset_in(key, each))


def _by_way_of(neighbour: Workload, name: str) -> Iterator[Unknown]:
    """What cannot be judged in a neighbour may be a way out, or a place to keep things."""
    for each in neighbour.unknowns:
        bears_on = [EGRESS] * (not {EGRESS, BLAST_RADIUS}.isdisjoint(each.bears_on))
        if bears_on := bears_on + [STATE] * (STATE in each.bears_on):
            yield Unknown(tuple(bears_on), f"{name} can reach {neighbour.name}. {each.cause}")


def _reachable(service: Service, workloads: dict[str, Workload]) -> list[str]:
    places = {name: _places(Service(service.project, name)) for name in workloads}
    shared = {
        name: [tree for tree in each.trees if tree.kind != FOR_A_BUILD]
        for name, each in workloads.items()
    }

    def meet(first: str, second: str) -> bool:
        binds = product(shared[first], shared[second])
        are_nested = (one.overlaps(other.source) for one, other in binds)
        return not places[first].isdisjoint(places[second]) or any(are_nested)

    reached = [service.name]
    for name in reached:
        reached += [each for each in workloads if each not in reached and meet(name, each)]
    return reached[1:]


def _places(service: Service) -> set[tuple[str, str]]:
    """Where it may meet another service."""
    project, name = service.project, service.name

    def named(section: str, key: str) -> tuple[str, str]:
        return section, project.root[section][key]["name"].text() or key

    volumes = (each["source"].text() for each in project.mounts_of(name))
    lenders = (each.split(":")[0] for each in service["volumes_from"].texts())
    return {
        *((key, project.owner(name, key)) for key in _JOINABLE),
        *(named("networks", each) for each in project.network_names(name)),
        *(named("volumes", each) for each in volumes if each),
        *(("volumes of", each) for each in (name, *lenders)),
    }
