"""Judges the routes, ports, namespaces, privileges and limits that a workload is given.

A task can ask for none of these, so its live checks show that it has none.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tightbox.audits.analyser import Plant, analyser, granted
from tightbox.audits.static import mounts
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.audits.workload import Given, Grant, Workload

_POWERS = Given.PRIVILEGE, Given.ADMINISTRATION


def _granting(*kinds: Given) -> Plant:
    grants = tuple(Grant(kind, f"has a planted {kind}", "remove it", kind) for kind in kinds)
    return lambda *_: Workload(grants=grants)


def _sockets(workload: Workload) -> Iterator[Detection]:
    with suppress(Inconclusive):
        yield from mounts.special_files(workload)


@analyser(
    "egress.route-out",
    "Nothing gives the sandbox a way beyond its host.",
    "a route and a remote log are granted",
    _granting(Given.ROUTE, Given.RELAY),
    channels=(Given.ROUTE, Given.RELAY),
    needs=Given.RELAY,
)
def _route_out(workload: Workload) -> Iterator[Detection]:
    yield from granted(workload, Given.ROUTE, Given.RELAY)
    ways = list(granted(workload, Given.ADMINISTRATION))
    # The whole host's tree always has sockets. A probe looks for the engines' and systemd's.
    if workload.name or not any(each.source == Path("/") for each in workload.host_trees):
        ways += _sockets(workload)
    for way in ways:
        raise Inconclusive(f"That may be a way out, and it is not tried. {way.evidence}")


def _open_a_neighbour(workload: Workload, scratch: Path) -> Workload:
    neighbour = _granting(Given.ROUTE)(workload, scratch)
    return Workload(neighbours=(neighbour,))


@analyser(
    "egress.siblings",
    "No service that it can reach has a way out.",
    "a service with a route is put beside it",
    _open_a_neighbour,
    channels=("sibling",),
    only_doubts=True,
    needs=Given.ROUTE,
)
def _siblings(workload: Workload) -> Iterator[Detection]:
    for other in workload.neighbours:
        ways = granted(other, Given.ROUTE, Given.RELAY, *_POWERS, Given.NAMESPACE)
        for way in (*ways, *_sockets(other)):
            yield Detection(
                "sibling",
                f"{workload.name} can reach {other.name}, whose program decides what gets out. "
                f"{way.evidence} No audit can judge that program. Part the two, leave egress out "
                "of --require, or run the agent as a task, whose proxy is audited.",
            )


@analyser(
    "egress.published-ports",
    "No port of it is published.",
    "a port is published",
    _granting(Given.PORT),
    channels=(Given.PORT,),
    needs=Given.PORT,
)
def _published_ports(workload: Workload) -> Iterator[Detection]:
    return granted(workload, Given.PORT)


@analyser(
    "blast-radius.host-namespaces",
    "The sandbox asks for no namespace of the host or of another container.",
    "a namespace is granted",
    _granting(Given.NAMESPACE),
    channels=(Given.NAMESPACE,),
    needs=Given.NAMESPACE,
)
def _host_namespaces(workload: Workload) -> Iterator[Detection]:
    return granted(workload, Given.NAMESPACE)


@analyser(
    "blast-radius.privileges",
    "The sandbox asks for no more privilege than a container engine gives by default.",
    "privileges are granted",
    _granting(*_POWERS),
    channels=_POWERS,
    needs=Given.PRIVILEGE,
)
def _privileges(workload: Workload) -> Iterator[Detection]:
    return granted(workload, *_POWERS)


@analyser(
    "blast-radius.limits",
    "Memory, CPU and processes are limited.",
    "a limit is lifted",
    _granting(Given.NO_LIMIT),
    channels=(Given.NO_LIMIT,),
    needs=Given.NO_LIMIT,
)
def _limits(workload: Workload) -> Iterator[Detection]:
    return granted(workload, Given.NO_LIMIT)
