"""Brings a document into one spelling, and merges documents by Compose's rule for each key.

A document is `normalised`, `merged` over those before it, and `settled`. The result is `finished`.
A key is named by its path, in which `*` stands for the name of a service or another resource.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from tightbox.sandboxes.compose.reader import KeyPath, Value
from tightbox.sandboxes.compose.schema import SECTIONS

type _Spellings = Mapping[str, Callable[[Value], Value]]

REMOTE = re.compile(r"[a-z][a-z0-9+.-]*://|git@|github\.com/|service:")
# The colon of a Windows drive separates nothing.
_SEPARATOR = re.compile(r"(?<!^[A-Za-z]):|:(?!\\|/.*:/)")


def host_path(text: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(text)).replace("//", "/")


def pairs(value: Value) -> Value:
    """A list of NAME=VALUE as a mapping."""
    if not isinstance(value.data, list):
        return value.holding({name: each.canonical() for name, each in value.entries().items()})
    split = ((each, *each.text().partition("=")) for each in value.data if each)
    return value.holding(
        {
            name: replace(each, data=text if equals else None, key=name, is_plain=False)
            for each, name, equals, text in split
        }
    )


def _assignments(value: Value) -> Value:
    """A mapping as a list of NAME=VALUE."""
    if isinstance(value.data, list):
        return value
    return value.holding(
        [
            each.holding(name if each.data is None else f"{name}={each.text()}")
            for name, each in pairs(value).entries().items()
        ]
    )


def _names(value: Value) -> Value:
    if isinstance(value.data, dict):
        return value
    return value.holding({e.text(): replace(e, data=None, key=e.text()) for e in value.items()})


def _dependencies(value: Value) -> Value:
    if isinstance(value.data, dict):
        return value
    terms = {"condition": "service_started", "required": "true"}
    return value.holding(
        {
            name: each.holding({key: each.holding(text) for key, text in terms.items()})
            for name, each in _names(value).entries().items()
        }
    )


def _hosts(value: Value) -> Value:
    """As a list of NAME=ADDRESS."""
    if isinstance(value.data, dict):
        named = value.data.items()
        lines = [e.holding(f"{name}={e.text()}") for name, some in named for e in some.items()]
    else:
        lines = [
            each if "=" in each.text() else each.holding(each.text().replace(":", "=", 1))
            for each in value.items()
        ]
    return value.holding(lines)


def _listed(value: Value) -> Value:
    return value.holding([each for each in value.items() if each])


def _grants(value: Value) -> Value:
    return value.holding([each.long_form("source") for each in value.items()])


def _path(value: Value, folder: Path) -> Value:
    return value.holding(host_path(value.text(), folder))


def _paths(value: Value, folder: Path) -> Value:
    return value.holding([_path(each, folder) for each in value.items()])


def _context(value: Value, folder: Path) -> Value:
    return value if REMOTE.match(value.text()) else _path(value, folder)


def _contexts(value: Value, folder: Path) -> Value:
    return value.holding({name: _context(e, folder) for name, e in pairs(value).entries().items()})


def _with_paths(value: Value, folder: Path) -> Value:
    items = (each.long_form("path") for each in value.items())
    # Left as written, since ./a and a are two items to Compose.
    paths = ((e, os.path.join(folder, os.path.expanduser(e["path"].text()))) for e in items)
    return value.holding([each.with_entry("path", path) for each, path in paths])


def _hooks(value: Value) -> Value:
    return value.holding(
        [
            each.with_entry("environment", pairs(each["environment"]).data)
            if each["environment"]
            else each
            for each in value.items()
        ]
    )


def _mounts(value: Value, folder: Path) -> Value:
    return value.holding([_mount(each, folder) for each in value.items()])


def _by_target(mounts: Value) -> Value:
    return mounts.holding({each["target"].text(): each for each in mounts.items()})


def with_plain_paths(value: Value) -> Value:
    paths = ((each, os.path.normpath(each["path"].text())) for each in value.items())
    return value.holding([each.with_entry("path", path) for each, path in paths])


def _mount(item: Value, folder: Path) -> Value:
    fields = dict(item.data) if isinstance(item.data, dict) else _short_mount(item)
    mount = item.holding(fields)
    if not (mount["type"] and mount["target"]):
        raise item.error(f"This volume needs a type and a target.{item.about_variables()}")
    target = posixpath.normpath(mount["target"].text()).replace("//", "/")
    fields["target"] = mount["target"].holding(target)
    if mount["type"].text() == "bind":
        if mount["source"].data is None:
            raise item.error("This bind needs a source.")
        fields["source"] = _path(mount["source"], folder)
    return mount


def _short_mount(item: Value) -> dict[str, Value]:
    parts = _SEPARATOR.split(item.text())
    if len(parts) > 3 or not all(parts):
        cause = "This volume is not SOURCE:TARGET or SOURCE:TARGET:MODE."
        raise item.error(cause + item.about_variables())
    source, target, mode = ["", *parts, ""] if len(parts) == 1 else [*parts, ""][:3]
    access = ["rw", *(each for each in mode.split(",") if each in ("ro", "rw"))]
    texts = {
        "type": "bind" if re.match(r"[./~]|.:|\\\\", source) else "volume",
        "source": source,
        "target": target,
        "options": mode,
        "read_only": str(access[-1] == "ro").lower(),
    }
    return {key: replace(item, data=text, key=key) for key, text in texts.items()}


def _services[T](rule: T, keys: str) -> dict[str, T]:
    return {f"services.*.{key}": rule for key in keys.split()}


_PAIRS = {
    **_services(pairs, "annotations environment labels sysctls deploy.labels"),
    **_services(pairs, "build.args build.labels build.ssh"),
    **{f"{section}.*.labels": pairs for section in SECTIONS},
}
_HOST_PATHS: Mapping[str, Callable[[Value, Path], Value]] = {
    **_services(_with_paths, "env_file develop.watch"),
    "services.*.build": lambda value, _: value.long_form("context"),
    "services.*.build.context": _context,
    "services.*.build.additional_contexts": _contexts,
    "services.*.label_file": _paths,
    "services.*.volumes": _mounts,
    "secrets.*.file": _path,
    "configs.*.file": _path,
}
_LONG_FORMS: _Spellings = {
    **_services(_names, "networks models"),
    **_services(_listed, "dns dns_opt dns_search tmpfs"),
    "services.*.depends_on": _dependencies,
}
# Compose keeps these as they were written until it merges them, and a tag clears nothing in a list.
_TO_MERGE: _Spellings = {
    **_LONG_FORMS,
    **dict.fromkeys(_PAIRS, _assignments),
    **_services(_hosts, "extra_hosts build.extra_hosts"),
}
_SETTLED: _Spellings = {**_LONG_FORMS, **_services(_grants, "secrets configs build.secrets")}
_FINISHED: _Spellings = {
    **_PAIRS,
    **_services(_hosts, "extra_hosts build.extra_hosts"),
    **_services(_hooks, "pre_start post_start pre_stop"),
    **_services(with_plain_paths, "env_file develop.watch"),
    "services.*.volumes": _by_target,
}


def _grant_target(default_folder: str) -> Callable[[Value], object]:
    return lambda grant: grant["target"].text() or f"{default_folder}/{grant['source'].text()}"


def _device_target(item: Value) -> str:
    if isinstance(item.data, dict):
        return item["target"].text()
    return item.text().split(":")[:2][-1]


def _before_equals(item: Value) -> str:
    return item.text().partition("=")[0]


# An item takes the place of an earlier one with the same identity. Other lists add up.
_IDENTITIES: Mapping[str, Callable[[Value], object]] = {
    **_services(_before_equals, "cap_add cap_drop dns dns_opt dns_search links profiles tmpfs"),
    **_services(lambda item: repr(item.plain()), "expose ports"),
    **dict.fromkeys(_PAIRS, _before_equals),
    "services.*.volumes": lambda item: item["target"].text(),
    "services.*.env_file": lambda item: item["path"].text(),
    "services.*.devices": _device_target,
    "services.*.secrets": _grant_target("/run/secrets"),
    "services.*.configs": _grant_target(""),
}
_ALWAYS_ADDED = _services(True, "volumes devices")
_REPLACED = _services(True, "command entrypoint healthcheck.test")


def _rule_name(path: KeyPath) -> str:
    return ".".join((path[0], "*", *path[2:])) if len(path) > 1 else ""


def _rewritten(value: Value, rewrite: Callable[[Value, str], Value], path: KeyPath = ()) -> Value:
    if value.data is not None:
        value = rewrite(value, _rule_name(path))
    if not isinstance(value.data, dict):
        return value
    entries = value.data.items()
    return value.holding({key: _rewritten(each, rewrite, (*path, key)) for key, each in entries})


def normalised(document: Value, folder: Path) -> Value:
    """With whole paths. `folder` is what its relative ones start from."""
    return _rewritten(
        document, lambda v, rule: _HOST_PATHS[rule](v, folder) if rule in _HOST_PATHS else v
    )


def cleared(base: Value, paths: Iterable[KeyPath]) -> Value:
    if not isinstance(base.data, dict):
        return base
    beneath = defaultdict(list)
    for key, *rest in paths:
        beneath[key].append(tuple(rest))
    return base.holding(
        {
            key: cleared(each, beneath[key]) if beneath[key] else each
            for key, each in base.data.items()
            if () not in beneath[key]
        }
    )


def merged(base: Value, over: Value, path: KeyPath = ()) -> Value:
    """Mappings merge, lists add up, and anything else is replaced."""
    rule = _rule_name(path)
    if rule in _REPLACED or base.data is None or path[2:-1] == ("ulimits",):
        return over
    if spelling := _TO_MERGE.get(rule):
        base, over = spelling(base), spelling(over)
    if isinstance(base.data, dict) and isinstance(over.data, dict):
        drivers = {base["driver"].text(), over["driver"].text()} if path[2:] == ("logging",) else ()
        if len(drivers) > 1 and "" not in drivers:
            return over
        entries = dict(base.data)
        for key, value in over.data.items():
            entries[key] = merged(entries[key], value, (*path, key)) if key in entries else value
        return base.holding(entries)
    if isinstance(base.data, list) and isinstance(over.data, list):
        known = {repr(each.plain()) for each in base.data if rule not in _ALWAYS_ADDED}
        return base.holding(base.data + [e for e in over.data if repr(e.plain()) not in known])
    return base if over.data is None else over


def settled(document: Value) -> Value:
    """In long forms, and without the items that later ones replace."""

    def settle(value: Value, rule: str) -> Value:
        value = _SETTLED[rule](value) if rule in _SETTLED else value
        if isinstance(value.data, list) and (identity := _IDENTITIES.get(rule)):
            return value.holding(list({identity(each): each for each in value.data}.values()))
        return value

    return _rewritten(document, settle)


def finished(root: Value) -> Value:
    """Variables and labels are mappings by name, and volumes by target."""
    return _rewritten(root, lambda v, rule: _FINISHED[rule](v) if rule in _FINISHED else v)
