"""The ways in and out that a Compose service is given: networks, ports, names, logs and models."""

import re
from contextlib import suppress
from ipaddress import ip_address

from tightbox.audits.readers.compose_service import (
    EGRESS,
    STATE,
    Facts,
    Service,
    is_external,
    is_shared_by_name,
)
from tightbox.audits.workload import Given
from tightbox.sandboxes.compose.reader import Value

_PREFIX = r"com\.docker\.network\."
_GATEWAY_MODE = re.compile(rf"{_PREFIX}bridge\.gateway_mode_ipv[46]")
_BRIDGE_OPTIONS = (
    rf"{_PREFIX}(driver\.mtu|container_iface_prefix|bridge\."
    r"(enable_icc|enable_ip_masquerade|inhibit_ipv4|host_binding_ipv4|gateway_mode_ipv[46]))"
)
_LOCAL_LOGS = "json-file|local|none"
_LOCAL_LOG_OPTIONS = "max-(size|file|buffer-size)|compress|mode|tag|(labels|env)(-regex)?"
_REMOTE_LOGS = ("awslogs", "fluentd", "gcplogs", "gelf", "logentries", "splunk", "syslog")


def network(service: Service) -> Facts:
    project, owner = service.project, service.owner("network_mode")
    mode = owner["network_mode"]
    if mode and mode.text() != "none":
        effect = f"has a route out, by network_mode: {mode.text()}"
        yield service.grant(Given.ROUTE, mode, mode.text(), effect, "set network_mode: none")
    for name, place in project.networks_of(service.name).items():
        yield from _joined(service, name, place)
        joining = owner["networks"][name]
        yield from service.unknown_unless(joining["driver_opts"], "", [EGRESS])
    if mode.text() != "none":
        yield from _names(service, owner)
    # Ports that are published for its namespace's owner lead to it as well.
    for port in owner["ports"].items() + service["ports"].items() * (owner != service.settings):
        is_long = isinstance(port.data, dict)
        text = f"{port['published'].text()}:{port['target'].text()}" if is_long else port.text()
        effect = f"publishes the port {text}"
        yield service.grant(Given.PORT, port, text, effect, "remove it from ports")
    for item in service["external_links"].items():
        what = "a link to a container outside the project"
        yield service.unknown(item, (EGRESS, STATE), what, "Remove it")
    yield from _logs(service, service["logging"])
    for name, value in service["models"].entries().items():
        effect = f"is given the model runner, for {name}, which is outside and can fetch models"
        yield service.grant(Given.RELAY, value, f"models:{name}", effect, "remove it from models")


def _joined(service: Service, name: str, place: Value) -> Facts:
    declared = service.project.root["networks"][name]
    # Another driver, such as macvlan, may put it on a real network whatever `internal` says.
    is_closed = declared["internal"].flag() and declared["driver"].text() in ("", "bridge")
    if is_external(declared) or not is_closed:
        remedy = f"set network_mode: none, or give the network {name} internal: true"
        joined = service.project.networks_of(service.name)
        if any(service.project.root["networks"][each]["internal"].flag() for each in joined):
            remedy += ". If it is the proxy of another service, name that one with --service"
        cause = "is made elsewhere" if is_external(declared) else "is not an internal bridge"
        effect = f"has a route out: it is on the network {name}, which {cause}"
        yield service.grant(Given.ROUTE, place, name, effect, remedy)
    if is_external(declared) or is_shared_by_name(declared):
        what = f"the network {name}, which other projects and runs can join"
        way_out = "Declare one with no name or external"
        yield service.unknown(declared["name"] or declared, (EGRESS, STATE), what, way_out)
    yield from service.unknown_unless(declared["driver_opts"], _BRIDGE_OPTIONS, [EGRESS])
    for key, value in declared["driver_opts"].entries().items():
        if _GATEWAY_MODE.fullmatch(key) and value.text() not in ("nat", "isolated"):
            effect = f"is on the network {name}, whose gateway mode lets other machines in"
            yield service.grant(Given.PORT, value, name, effect, f"remove {key}")
    yield from service.unknown_unless(declared["ipam"]["driver"], "default", [EGRESS])
    yield from service.unknown_unless(declared["ipam"]["options"], "", [EGRESS])


def _names(service: Service, owner: Value) -> Facts:
    for item in owner["extra_hosts"].items():
        name, _, address = item.text().partition("=")
        if "host-gateway" in address.split(","):
            effect, remedy = f"is given {name} as a name for the host", "remove it from extra_hosts"
            yield service.grant(Given.ROUTE, item, f"extra_hosts:{name}", effect, remedy)
    for item in owner["dns"].items():
        if not _is_own_address(service, item.text()):
            effect = f"has the names that it looks up sent to {item.text()}"
            yield service.grant(Given.RELAY, item, f"dns:{item.text()}", effect, "remove dns")


def _is_own_address(service: Service, text: str) -> bool:
    """Its own, or the fixed one of another service, which is judged as a neighbour."""
    with suppress(ValueError):
        if ip_address(text).is_loopback or ip_address(text).is_unspecified:
            return True
    return any(
        text in (joining["ipv4_address"].text(), joining["ipv6_address"].text())
        for other in service.project.services.values()
        for name, joining in other["networks"].entries().items()
        if name in service.project.networks_of(service.name)
    )


def _logs(service: Service, logging: Value) -> Facts:
    if (driver := logging["driver"].text()) in _REMOTE_LOGS:
        effect = f"has what it prints sent on, by the logging driver {driver}"
        remedy = "use the driver local or json-file"
        yield service.grant(Given.RELAY, logging["driver"], f"logging:{driver}", effect, remedy)
    else:
        yield from service.unknown_unless(logging["driver"], _LOCAL_LOGS, [EGRESS])
        yield from service.unknown_unless(logging["options"], _LOCAL_LOG_OPTIONS, [EGRESS])
