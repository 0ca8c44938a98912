"""The keys of the Compose specification, and the shape of each one's value, as of Compose 5.5.

A shape is a pattern for a scalar, a set of the words allowed, a list of one shape, a mapping of
shapes in which `*` is any name, or a tuple of alternatives.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tightbox.netpolicy.errors import quoted
from tightbox.sandboxes.compose.reader import Value


@dataclass(frozen=True, slots=True)
class _Scalar:
    wanted: str
    pattern: str = "(?s:.*)"


type _Shape = _Scalar | set[str] | list[_Shape] | Mapping[str, _Shape] | tuple[_Shape, ...]

_TEXT = _Scalar("text in quotes")
_ANY = _Scalar("a single value")
_FLAG = _Scalar("true or false", "(?i:true|false|yes|no|on|off|y|n)")
_NUMBER = _Scalar("a number", r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SIZE = _Scalar("a size like 512m", r"(?i:-1|(\d+\.?\d*|\.\d+) ?([kmgtp](i?b)?|b)?)")
_DURATION = _Scalar("a time like 1m30s", r"0|[-+]?((\d++\.?\d*+|\.\d++)([nuµm]?s|[mhdw]))++")
_PORT = r"(?:[0-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_RANGE_OF_PORTS = rf"{_PORT}(?:-{_PORT})?"
_PUBLISHED = _Scalar(
    'a port like "8080:80"',
    rf"(?i:((.*:)?({_RANGE_OF_PORTS})?:)?{_RANGE_OF_PORTS}(/(tcp|udp|sctp)?)?)",
)
_HOST = _Scalar("NAME=ADDRESS", ".+[=:].*")
_DEVICE = _Scalar("SOURCE:TARGET:PERMISSIONS", "[^:]*(:[^:]*){0,2}")
_PULL_POLICY = _Scalar(
    "a policy like missing",
    r"always|never|build|if_not_present|missing|refresh|daily|weekly|every_(\d++[wdhms])++",
)
_TEXTS: _Shape = [_TEXT]
_ONE_OR_MORE: _Shape = (_TEXT, _TEXTS)
_OPTIONS: _Shape = {"*": _ANY}
_PAIRS: _Shape = (_OPTIONS, _TEXTS)


def _each(shape: _Shape, keys: str) -> dict[str, _Shape]:
    return dict.fromkeys(keys.split(), shape)


_HOSTS: _Shape = ({"*": _ONE_OR_MORE}, [_HOST])
_ULIMITS: _Shape = {"*": (_NUMBER, _each(_NUMBER, "soft hard"))}
_GRANTS: _Shape = [(_TEXT, {**_each(_TEXT, "source target uid gid"), "mode": _ANY})]
_HOOK = {
    **_each(_TEXT, "user working_dir"),
    "command": _ONE_OR_MORE,
    "privileged": _FLAG,
    "environment": _PAIRS,
}
_DEVICE_REQUESTS: _Shape = [
    {**_each(_TEXTS, "capabilities device_ids"), "count": _ANY, "driver": _TEXT, "options": _PAIRS}
]
_ROLLOUT = _each(_ANY, "parallelism delay failure_action monitor max_failure_ratio order")
_BUILD = {
    **_each(_TEXT, "context dockerfile dockerfile_inline network target isolation"),
    **_each(_TEXTS, "entitlements cache_from cache_to tags platforms"),
    **_each(_PAIRS, "args ssh labels additional_contexts"),
    **_each(_FLAG, "no_cache pull privileged"),
    **_each(_ANY, "provenance sbom shm_size"),
    "no_cache_filter": _ONE_OR_MORE,
    "extra_hosts": _HOSTS,
    "secrets": _GRANTS,
    "ulimits": _ULIMITS,
}
_DEPLOY: _Shape = {
    **_each(_TEXT, "mode endpoint_mode"),
    **_each(_ROLLOUT, "rollback_config update_config"),
    "replicas": _NUMBER,
    "labels": _PAIRS,
    "resources": {
        "limits": {**_each(_NUMBER, "cpus pids"), "memory": _SIZE},
        "reservations": {
            "cpus": _NUMBER,
            "memory": _SIZE,
            "generic_resources": [{"discrete_resource_spec": _each(_ANY, "kind value")}],
            "devices": _DEVICE_REQUESTS,
        },
    },
    "restart_policy": _each(_ANY, "condition delay max_attempts window"),
    "placement": {
        "constraints": _TEXTS,
        "preferences": [{"spread": _TEXT}],
        "max_replicas_per_node": _NUMBER,
    },
}
_MOUNT: _Shape = {
    **_each(_TEXT, "source target consistency"),
    "type": {"bind", "volume", "tmpfs", "cluster", "npipe", "image"},
    "read_only": _FLAG,
    "bind": {
        "propagation": _TEXT,
        "create_host_path": _FLAG,
        "recursive": {"enabled", "disabled", "writable", "readonly"},
        "selinux": {"z", "Z"},
    },
    "volume": {"labels": _PAIRS, "nocopy": _FLAG, "subpath": _TEXT},
    "tmpfs": _each(_ANY, "size mode"),
    "image": {"subpath": _TEXT},
    # The short form's third part, which `merge` keeps under this name.
    "options": _TEXT,
}
_JOINING: _Shape = {
    **_each(_TEXT, "interface_name ipv4_address ipv6_address mac_address"),
    **_each(_TEXTS, "aliases link_local_ips"),
    **_each(_NUMBER, "priority gw_priority"),
    "driver_opts": _OPTIONS,
}
_DEPENDENCY: _Shape = {
    **_each(_FLAG, "restart required"),
    "condition": {"service_started", "service_healthy", "service_completed_successfully"},
}
_WATCH: _Shape = {
    **_each(_TEXT, "path target"),
    **_each(_ONE_OR_MORE, "ignore include"),
    "action": {"rebuild", "sync", "restart", "sync+restart", "sync+exec"},
    "exec": _HOOK,
    "initial_sync": _FLAG,
}
_RATES = "device_read_bps device_read_iops device_write_bps device_write_iops"
SERVICE: Mapping[str, _Shape] = {
    **_each(_TEXT, "cgroup_parent container_name cpuset domainname hostname image ipc isolation"),
    **_each(_TEXT, "mac_address network_mode pid platform pull_refresh_after restart"),
    **_each(_TEXT, "runtime stop_signal user userns_mode uts working_dir"),
    **_each(_TEXTS, "cap_add cap_drop device_cgroup_rules dns_opt external_links links profiles"),
    **_each(_TEXTS, "security_opt volumes_from"),
    **_each(_FLAG, "attach init oom_kill_disable privileged read_only stdin_open tty"),
    **_each(_NUMBER, "cpu_count cpu_percent cpu_period cpu_quota cpu_shares cpus oom_score_adj"),
    **_each(_NUMBER, "pids_limit scale"),
    **_each(_SIZE, "mem_limit mem_reservation mem_swappiness memswap_limit shm_size"),
    **_each(_ANY, "cpu_rt_period cpu_rt_runtime"),
    **_each([_ANY], "expose group_add"),
    **_each(_ONE_OR_MORE, "command dns dns_search entrypoint label_file tmpfs"),
    **_each(_PAIRS, "annotations environment labels sysctls"),
    **_each(_GRANTS, "configs secrets"),
    **_each([_HOOK], "post_start pre_stop"),
    "blkio_config": {
        **_each([_each(_ANY, "path rate")], _RATES),
        "weight": _NUMBER,
        "weight_device": [_each(_ANY, "path weight")],
    },
    "build": (_TEXT, _BUILD),
    "cgroup": {"host", "private"},
    "credential_spec": _each(_TEXT, "config file registry"),
    "depends_on": (_TEXTS, {"*": _DEPENDENCY}),
    "deploy": _DEPLOY,
    "develop": {"watch": [_WATCH]},
    "devices": [(_DEVICE, _each(_TEXT, "source target permissions"))],
    "env_file": (_TEXT, [(_TEXT, {"path": _TEXT, "format": {"raw"}, "required": _FLAG})]),
    "extends": (_TEXT, _each(_TEXT, "service file")),
    "extra_hosts": _HOSTS,
    "gpus": ({"all"}, _DEVICE_REQUESTS),
    "healthcheck": {
        **_each(_DURATION, "interval timeout start_period start_interval"),
        "test": _ONE_OR_MORE,
        "disable": _FLAG,
        "retries": _NUMBER,
    },
    "logging": {"driver": _TEXT, "options": _OPTIONS},
    "models": (_TEXTS, {"*": _each(_TEXT, "endpoint_var model_var")}),
    "networks": (_TEXTS, {"*": _JOINING}),
    "ports": [
        (_PUBLISHED, _each(_ANY, "name mode host_ip target published protocol app_protocol"))
    ],
    "pre_start": [{**_HOOK, "image": _TEXT, "per_replica": _FLAG}],
    "provider": {"type": _TEXT, "options": {"*": (_ANY, [_ANY])}},
    "pull_policy": _PULL_POLICY,
    "stop_grace_period": _DURATION,
    "storage_opt": _OPTIONS,
    "ulimits": _ULIMITS,
    "use_api_socket": _FLAG,
    "volumes": [(_TEXT, _MOUNT)],
}
_RESOURCE: Mapping[str, _Shape] = {
    "name": _TEXT,
    "external": (_FLAG, {"name": _TEXT}),
    "labels": _PAIRS,
}
_DRIVEN: Mapping[str, _Shape] = {**_RESOURCE, "driver": _TEXT, "driver_opts": _OPTIONS}
_RANGE = {**_each(_TEXT, "subnet ip_range gateway"), "aux_addresses": _OPTIONS}
SECTIONS: Mapping[str, _Shape] = {
    "services": SERVICE,
    "networks": {
        **_DRIVEN,
        **_each(_FLAG, "internal enable_ipv4 enable_ipv6 attachable"),
        "ipam": {"driver": _TEXT, "config": [_RANGE], "options": _OPTIONS},
    },
    "volumes": _DRIVEN,
    "secrets": {**_DRIVEN, **_each(_TEXT, "environment file template_driver")},
    "configs": {**_RESOURCE, **_each(_TEXT, "content environment file template_driver")},
    "models": {**_each(_TEXT, "name model"), "context_size": _NUMBER, "runtime_flags": _TEXTS},
}
_FILE: Mapping[str, _Shape] = {
    **{section: {"*": shape} for section, shape in SECTIONS.items()},
    "version": _ANY,
    "name": _TEXT,
    "include": [(_TEXT, {**_each(_ONE_OR_MORE, "path env_file"), "project_directory": _TEXT})],
}


def unknown_keys(document: Value) -> Iterator[Value]:
    """The values of keys that may be newer than these tables. Compose 5.5 refuses them."""
    return _walk(document, _FILE, is_strict=False)


def check_keys(document: Value) -> None:
    """Refuse a key that is most likely a mistake, and not a new one."""
    for key, value in document.entries().items():
        if key not in _FILE and not key.startswith("x-"):
            is_service = isinstance(value.data, dict) and SERVICE.keys() & value.data.keys()
            if is_service or key in SERVICE or _close(key, _FILE):
                raise value.error(f"{key} is not a key of a Compose file. Is it under services?")
    for service in document["services"].entries().values():
        for key, value in service.entries().items():
            if key not in SERVICE and not key.startswith("x-") and (close := _close(key, SERVICE)):
                raise value.error(f'{key} is not a key of a service. Did you mean "{close[0]}"?')


def _close(key: str, known: Mapping[str, _Shape]) -> list[str]:
    return difflib.get_close_matches(key, known, n=1, cutoff=0.8)


def check_shapes(value: Value, shape: _Shape = _FILE) -> None:
    """Raise `TaskError` at the first value that Compose would refuse for its form."""
    list(_walk(value, shape, is_strict=True))


def _walk(value: Value, shape: _Shape, *, is_strict: bool) -> Iterator[Value]:
    choices = shape if isinstance(shape, tuple) else (shape,)
    match value.data, next((each for each in choices if _fits(value, each)), None):
        case None, _:
            pass
        case list() as items, list() as inner:
            for item in items:
                yield from _walk(item, inner[0], is_strict=is_strict)
        case dict() as entries, Mapping() as known:
            for key, each in entries.items():
                if (own := known.get(key) or known.get("*")) is not None:
                    yield from _walk(each, own, is_strict=is_strict)
                elif not key.startswith("x-"):
                    yield each
        case _, None if is_strict:
            # A secret may be in a variable, or in text that was meant as a list.
            is_word = not any(isinstance(each, list | Mapping) for each in choices)
            is_shown = is_word and isinstance(value.data, str) and not value.variables
            found = f"cannot be {quoted(value.text())}" if is_shown else "has the wrong form"
            wanted = " or ".join(map(_described, choices))
            raise value.error(f"{value.key} {found}. Write {wanted}.{value.about_variables()}")
        case dict() as entries, None if list in map(type, choices):
            # A list that was made a mapping by its items' targets.
            yield from _walk(value.holding(list(entries.values())), shape, is_strict=False)


def _fits(value: Value, shape: _Shape) -> bool:
    if isinstance(value.data, str):
        if isinstance(shape, _Scalar):
            is_text = shape is not _TEXT or not value.is_typed
            return is_text and bool(re.fullmatch(shape.pattern, value.canonical().text()))
        return isinstance(shape, set) and value.data in shape
    return isinstance(shape, list if isinstance(value.data, list) else Mapping)


def _described(shape: _Shape) -> str:
    if isinstance(shape, set):
        return " or ".join(sorted(shape))
    if isinstance(shape, _Scalar):
        return shape.wanted
    return "a list" if isinstance(shape, list) else '"key: value" pairs'
