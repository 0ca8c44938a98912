"""The namespaces, privileges and limits that a Compose service asks of the engine."""

import re

from tightbox.audits.readers.compose_service import BLAST_RADIUS, EGRESS, Facts, Service
from tightbox.audits.readers.engine import ADMINISTRATIVE_CAPABILITIES, DEFAULT_CAPABILITIES
from tightbox.audits.readers.seccomp import compare_with_default
from tightbox.audits.workload import Given
from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.compose.reader import Value, text_of

# For each, the values that keep it within the project.
_NAMESPACES = {
    "pid": "private",
    "ipc": "private|shareable|none",
    "uts": "private",
    "userns_mode": "private",
    "cgroup": "private",
    "network_mode": ".*",
}
_RUNTIMES = ("", "runc", "runsc", "io.containerd.runc.v2", "io.containerd.runsc.v1")
_PLAIN_GROUPS = ("users", "staff", "nogroup", "www-data")
_KEPT_PROTECTION = re.compile(
    r"no-new-privileges(=(true|false|1|0))?|seccomp=builtin|apparmor=docker-default"
    r"|writable-cgroups=false|label=level:[\w:,.]+"
)
_LIFTED_PROTECTION = re.compile(
    r"(seccomp|apparmor|systempaths)=unconfined|(label=)?disable|label=type:(spc|unconfined)_t"
    r"|writable-cgroups(=true)?"
)
# These tune the container's own network or IPC namespace.
_PLAIN_SYSCTLS = (
    r"net\.core\.somaxconn|net\.ipv6\.conf\.\w+\.disable_ipv6|net\.unix\.\w+|fs\.mqueue\.\w+"
    r"|net\.ipv4\.(tcp_\w+|ip_local_port_range|ip_unprivileged_port_start|ping_group_range)"
    r"|kernel\.(shm\w+|msg\w+|sem|domainname)"
)
_ROUTING_SYSCTL = re.compile(r"net\..*(forward|route_localnet|src_valid_mark|proxy_(arp|ndp)).*")
_PLAIN_ULIMITS = "as|core|cpu|data|fsize|locks|memlock|msgqueue|nofile|nproc|rss|sigpending|stack"
_LIMITS = {
    "memory": ("mem_limit", "memory"),
    "CPU": ("cpus", "cpus"),
    "processes": ("pids_limit", "pids"),
}
_MAX_CALLS_SHOWN = 6


def privileges(service: Service) -> Facts:
    for find in (_namespaces, _powers, _security_options, _kernel_settings, _missing_limits):
        yield from find(service)


def _namespaces(service: Service) -> Facts:
    for key, understood in _NAMESPACES.items():
        value = service.owner(key)[key]
        if (text := value.text()) == "host" or text.startswith("container:"):
            effect = f"shares a namespace from outside the project, by {key}: {text}"
            yield service.grant(Given.NAMESPACE, value, key, effect, f"remove {key}")
        else:
            yield from service.unknown_unless(value, understood, [BLAST_RADIUS])


def _capability(item: Value) -> str:
    return item.text().upper().removeprefix("CAP_")


def _powers(service: Service) -> Facts:
    for value in (each["privileged"] for each in (service.settings, *service.hooks())):
        if value.flag():
            effect, remedy = "is privileged, which gives it the host", "remove privileged"
            yield service.grant(Given.ADMINISTRATION, value, "privileged", effect, remedy)
    for item in service["cap_add"].items():
        # Giving back one of the engine's defaults after cap_drop: ALL adds nothing.
        if (name := _capability(item)) not in DEFAULT_CAPABILITIES:
            is_root = name in ("ALL", *ADMINISTRATIVE_CAPABILITIES)
            kind = Given.ADMINISTRATION if is_root else Given.PRIVILEGE
            effect = f"has the capability {name}"
            yield service.grant(kind, item, name, effect, "remove it from cap_add")
    reserved = service["deploy"]["resources"]["reservations"]
    devices = service["devices"], service["device_cgroup_rules"], service["gpus"]
    for value in filter(None, (*devices, reserved["devices"], reserved["generic_resources"])):
        effect = f"is given devices of the host, by {value.key}"
        yield service.grant(Given.PRIVILEGE, value, value.key, effect, f"remove {value.key}")
    if (value := service["use_api_socket"]).flag():
        effect = "is given the engine's socket, and so the host"
        yield service.grant(Given.SOCKET, value, value.key, effect, "remove use_api_socket")
    if (runtime := service["runtime"]).text() not in _RUNTIMES:
        effect = f"has the runtime {runtime.text()}, which may add devices or privileges"
        subject = f"runtime:{runtime.text()}"
        yield service.grant(Given.PRIVILEGE, runtime, subject, effect, "use runc or runsc")
    for item in service["group_add"].items():
        if (group := item.text()) not in _PLAIN_GROUPS:
            effect = f"is in the group {group}, which opens that group's files and devices"
            remedy = "remove it from group_add"
            yield service.grant(Given.PRIVILEGE, item, f"group_add:{group}", effect, remedy)


def _security_options(service: Service) -> Facts:
    for item in service["security_opt"].items():
        option = item.text() if "=" in item.text() else item.text().replace(":", "=", 1)
        if _LIFTED_PROTECTION.fullmatch(option):
            effect, remedy = f"lifts a protection, by {item.text()}", "remove it from security_opt"
            yield service.grant(Given.PRIVILEGE, item, item.text(), effect, remedy)
        elif _KEPT_PROTECTION.fullmatch(option):
            continue
        elif option.startswith("seccomp="):
            yield from _seccomp(service, item, option.removeprefix("seccomp="))
        else:
            yield service.unknown(item, [BLAST_RADIUS], f"the option {item.text()}", "Remove it")


def _seccomp(service: Service, item: Value, name: str) -> Facts:
    # Dropped ones are left in, which can only make more of the profile's rules count.
    capabilities = {*DEFAULT_CAPABILITIES, *map(_capability, service["cap_add"].items())}
    try:
        found = compare_with_default(text_of(service.project.folder / name), capabilities)
    except (TaskError, ValueError) as error:
        cause = (
            error.problems[0].message.partition(".")[0] if isinstance(error, TaskError) else error
        )
        what = f"the seccomp profile {name} ({cause})"
        yield service.unknown(item, [BLAST_RADIUS], what, "Correct it, or use the engine's own")
        return
    if found.weaker:
        effect = (
            f"has the seccomp profile {name}, which is weaker than the engine's: it allows "
            f"{_some(found.weaker)}"
        )
        yield service.grant(Given.PRIVILEGE, item, item.text(), effect, "use the engine's own")
    if found.unjudged:
        what = f"a seccomp profile that allows {_some(found.unjudged)}"
        yield service.unknown(item, [BLAST_RADIUS], what, f"Take those calls out of {name}")


def _some(calls: tuple[str, ...]) -> str:
    rest = len(calls) - _MAX_CALLS_SHOWN
    return ", ".join(calls[:_MAX_CALLS_SHOWN]) + f" and {rest} more" * (rest > 0)


def _kernel_settings(service: Service) -> Facts:
    for name, value in service["sysctls"].entries().items():
        dotted = name.replace("/", ".")
        is_routing = _ROUTING_SYSCTL.fullmatch(dotted)
        if re.fullmatch(_PLAIN_SYSCTLS, dotted) or (is_routing and value.text() == "0"):
            continue
        if is_routing or not dotted.startswith("net."):
            effect, remedy = f"changes the kernel's setting {name}", "remove it from sysctls"
            yield service.grant(Given.PRIVILEGE, value, f"sysctls:{name}", effect, remedy)
        else:
            yield service.unknown(value, (EGRESS, BLAST_RADIUS), f"the sysctl {name}", "Remove it")
    if parent := service["cgroup_parent"]:
        effect = f"is put in the host's cgroup {parent.text()}, whose share it can use up"
        yield service.grant(Given.PRIVILEGE, parent, parent.key, effect, "remove cgroup_parent")
    for key, understood in (
        # A runtime takes settings of its own from annotations.
        ("annotations", r"org\.opencontainers\.image\..*"),
        ("cpu_rt_runtime", "0"),
        ("isolation", "default"),
        ("storage_opt", "size"),
        ("ulimits", _PLAIN_ULIMITS),
    ):
        yield from service.unknown_unless(service[key], understood, [BLAST_RADIUS])


def _missing_limits(service: Service) -> Facts:
    deployed = service["deploy"]["resources"]["limits"]
    for what, (key, deployed_key) in _LIMITS.items():
        values = [service[key], deployed[deployed_key], *[service["cpu_quota"]] * (key == "cpus")]
        if key == "cpus" and service["cpuset"]:
            continue
        # Zero and -1 mean no limit.
        if not any(each.text().lstrip("0.")[:1].isdigit() for each in values):
            effect = f"has no limit on {what}"
            yield service.grant(Given.NO_LIMIT, service.settings, key, effect, f"set {key}")
    spared = "is spared when memory runs out, at the cost of the host's own programs"
    for value, is_lifted, effect in (
        (swap := service["memswap_limit"], swap.text() == "-1", "has no limit on swap"),
        (kill := service["oom_kill_disable"], kill.flag(), spared),
        (score := service["oom_score_adj"], score.text().startswith("-"), spared),
    ):
        if is_lifted:
            yield service.grant(Given.NO_LIMIT, value, value.key, effect, f"remove {value.key}")
