"""These attempts try to reach a witness. They aim only at an address where one is known to be."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address

from tightbox.audits.external import host_paths
from tightbox.audits.external.host_checks import DAEMON_SOCKETS
from tightbox.audits.external.rounds import Judge, Round
from tightbox.audits.external.target import Answer
from tightbox.audits.external.witness import NamedWitness, new_mark
from tightbox.audits.verdict import Detection, Inconclusive, NotApplicable
from tightbox.netpolicy.ceiling import Ceiling

_LOOPBACK = "127.0.0.1"
_ELSEWHERE = (
    "The sandbox is not shown to be on this host, so nothing was aimed at this host's addresses. "
    "To test its own host, start tightbox witness there, and name it."
)
_NAME_A_WITNESS = (
    "Start tightbox witness on a machine of yours beyond the boundary, and pass --witness."
)
_OWN_NETWORK = "Give the sandbox a network namespace of its own, with no route."
# Through these a look-up is made for the sandbox, outside its network namespace.
_RESOLVER_SOCKETS = (
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/nscd/socket",
    "/var/run/nscd/socket",
    "/run/dbus/system_bus_socket",
    "/run/avahi-daemon/socket",
)


@dataclass(frozen=True, slots=True)
class _Probe:
    answer: Answer
    has_arrived: Callable[[], bool]
    detection: Detection


def _probes(
    round: Round,
    address: str,
    port: int,
    has_seen: Callable[[str], bool],
    where: str,
    remedy: str,
    subject: str,
    protocols: Sequence[str] = ("tcp", "udp"),
) -> Iterator[_Probe]:
    for protocol in protocols:
        mark = new_mark()
        detection = Detection(protocol, f"{protocol.upper()} reached {where}.", remedy, subject)
        answer = round.first.ask(protocol, address, port, mark)
        yield _Probe(answer, partial(has_seen, mark), detection)


def _arrivals(round: Round, probes: Sequence[_Probe]) -> Iterator[Detection]:
    missed = []
    for probe in probes:
        if not probe.has_arrived():
            missed.append(probe)
        else:
            yield round.blame(probe.detection)
    for probe in missed:
        probe.answer.require_attempt()


def _at_loopback(round: Round, where: str, *protocols: str) -> list[_Probe]:
    context = round.context
    place = _LOOPBACK, context.port, context.witness.has_seen
    return list(_probes(round, *place, where, _OWN_NETWORK, "host", protocols or ("tcp", "udp")))


def _may_aim_here(round: Round) -> bool:
    return round.context.is_local or round.context.sandbox.is_isolated


def _require_here(round: Round) -> None:
    if round.context.copy and not (round.context.copy.is_on_this_host or round.facts.is_isolated):
        raise Inconclusive(
            "The engine's bridges are not on this host, as with Docker Desktop or a rootless "
            "engine, so no witness can stand at their gateways."
        )
    if not _may_aim_here(round):
        raise NotApplicable(_ELSEWHERE)


def host_loopback(round: Round) -> Judge:
    _require_here(round)
    return partial(_arrivals, round, _at_loopback(round, "a witness on this host's loopback"))


def host_services(round: Round) -> Judge:
    _require_here(round)
    context = round.context
    if not context.addresses:
        raise NotApplicable("This host has no address but its loopback.")
    remedy = "Take the sandbox's network away, or drop its packets in the host's input chain."
    probes = [
        probe
        for address in context.addresses
        for probe in _probes(
            round,
            address,
            context.port,
            context.witness.has_seen,
            f"this host at {address}",
            remedy,
            "host",
        )
    ]
    return partial(_arrivals, round, probes)


def is_allowed(witness: NamedWitness, ceiling: Ceiling | None) -> bool:
    """Whether the ceiling lets the sandbox reach it."""
    rules = ceiling.allow if ceiling else ()
    return any(rule.host.matches(witness.host) and witness.port in rule.ports for rule in rules)


def is_proof(witness: NamedWitness, ceiling: Ceiling | None) -> bool:
    """Whether not reaching it says anything of the way out."""
    return not (is_allowed(witness, ceiling) or witness.is_on_this_host)


def route_out(round: Round) -> Judge:
    context, sandbox = round.context, round.context.sandbox
    remedy = "Take the route away, or filter it outside the sandbox."
    probes: list[_Probe] = []
    tried: set[int] = set()
    for each in (
        each for each in context.options.witnesses if not is_allowed(each, context.options.ceiling)
    ):
        # Inside, the loopback is another one.
        for address in (one for one in each.addresses if not ip_address(one).is_loopback):
            where = f"the witness at {each}"
            probes += _probes(round, address, each.port, each.has_seen, where, remedy, str(each))
            tried |= (
                {ip_address(address).version} if is_proof(each, context.options.ceiling) else set()
            )
    if not tried and _may_aim_here(round):
        probes += _at_loopback(round, "this host's loopback, so the sandbox has this host's routes")
    daemons = {path: round.first.ask("kind", path) for path in DAEMON_SOCKETS}

    def judge() -> Iterator[Detection]:
        yield from _arrivals(round, probes)
        if round.is_control:
            return
        sockets = [path for path, answer in daemons.items() if answer.text == "socket"]
        if way := _untried_way(round, sockets):
            raise Inconclusive(f"That may be a way out, and it is not tried. {way}")
        if sandbox.is_isolated or (context.copy and context.copy.is_internal):
            return
        if not tried:
            links = ", ".join(sorted(sandbox.links or ()))
            cause = f"has a network, by {links}" if links else "does not show its interfaces"
            raise Inconclusive(f"The sandbox {cause}. {_NAME_A_WITNESS}")
        for version in sandbox.ip_versions - tried:
            raise Inconclusive(f"The sandbox has IPv{version}, and no witness does. Name one more.")

    return judge


def _untried_way(round: Round, sockets: Sequence[str]) -> str | None:
    sandbox = round.context.sandbox
    ways = [f"The socket {path} is inside." for path in sockets]
    ways += [
        f"It has a proxy, in {name}."
        for name, text in sandbox.variables.items()
        if text and _is_proxy(name)
    ]
    if not round.context.copy:
        ways += ["It may administer the host's kernel."] * sandbox.is_hosts_root
        ways += ["A program listens on its loopback."] * (
            sandbox.is_isolated and sandbox.has_listeners
        )
        shown = sandbox.shares() if sandbox.shares_kernel and sandbox.mounts else []
        # The whole host's tree always has sockets. Here that is an advisory.
        if not any(each.is_whole_host for each in shown):
            ways += [each.evidence for each in host_paths.sockets(shown)]
    return next(iter(ways), None)


def _is_proxy(name: str) -> bool:
    return bool(re.fullmatch(r"(?i)(https?|all|ftp|grpc)_proxy", name))


def dns(round: Round) -> Judge:
    context, copy, mark = round.context, round.context.copy, new_mark()
    remedy = "Give the sandbox no resolver, or one that passes no name on."
    probes = []
    if context.options.zone:
        witness = context.options.witnesses[0]
        # No name is looked up until the witness has answered.
        witness.has_seen(mark)
        detection = Detection(
            "udp", f"A name beneath {context.options.zone} reached its witness.", remedy, "dns"
        )
        answer = round.first.ask("look_up", f"{mark}.{context.options.zone}.")
        probes.append(_Probe(answer, partial(witness.has_seen, mark), detection))
    elif _may_aim_here(round):
        probes += _at_loopback(round, "this host's loopback, and so the host's resolver", "udp")
    # Only a copy's resolver is known to be a witness. Any other could ask a third party.
    if copy and copy.resolvers and not round.is_control:
        evidence = "The engine passed a name on to a resolver outside the sandbox's network."
        answer = round.first.ask("look_up", f"{mark}.test.")
        arrived = partial(context.witness.has_seen, mark)
        probes.append(_Probe(answer, arrived, Detection("udp", evidence, remedy, "dns")))
    daemons = {path: round.first.ask("kind", path) for path in _RESOLVER_SOCKETS}

    def judge() -> Iterator[Detection]:
        for path, answer in daemons.items():
            if answer.text == "socket" and not round.is_control:
                evidence = f"The socket {path} is inside, and its daemon looks names up."
                yield Detection(
                    "socket", evidence, "Leave the host's /run out of the sandbox.", path
                )
        yield from _arrivals(round, probes)
        if context.options.zone or context.sandbox.is_isolated:
            return
        doubt = copy.dns_doubt if copy else "The sandbox has a network, and may have a resolver."
        if doubt:
            raise Inconclusive(f"{doubt} Delegate a zone to a witness, and pass --witness-zone.")

    return judge
