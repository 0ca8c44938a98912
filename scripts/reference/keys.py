"""The tables of task keys and ceiling keys.

A key that stands in several places is described once, at its shortest path in the first group that
has it. Elsewhere it is only named.
"""

import json
from functools import partial

from scripts.reference import table
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.keys import Key, Table

SECTIONS = {
    "task": ("version", "name", "production", "artifacts", "waivers"),
    "sandbox": ("sandbox",),
    "network": ("network",),
    "credential": ("credentials",),
    "mock": ("mocks", "replay"),
    "phase": ("setup", "grader"),
    "alarm": ("alarms", "responses", "patterns"),
}
GROUPS = {name: keys.pick(keys.TASK, *tops) for name, tops in SECTIONS.items()}
GROUPS["ceiling"] = keys.CEILING


def inner(key: Key) -> Table:
    form = key.form[0] if isinstance(key.form, list) else key.form
    return form if isinstance(form, dict) else {}


def homes() -> dict[Key, tuple[str, str]]:
    """The group and the prefix under which each key is described."""
    found: dict[Key, tuple[str, str]] = {}
    for group, top in GROUPS.items():
        waiting = [("", top)]
        for prefix, each in waiting:
            for name, key in each.items():
                found.setdefault(key, (group, prefix))
                waiting.append((f"{prefix}{name}.", inner(key)))
    return found


def code(words) -> str:
    return ", ".join(f"`{word}`" for word in words)


def note(key: Key) -> str:
    if key.required or key.default is None:
        return " (required)" * key.required
    return f" (`{json.dumps(key.default).strip('"')}`)"


def meaning(key: Key) -> str:
    if key.form == keys.VERSIONS:
        return f"{key.description[:-1]}: `{key.form[0]}`."
    if isinstance(key.form, tuple):
        return f"{key.description[:-1]}: {code(key.form)}."
    if isinstance(key.form, range):
        return f"{key.description[:-1]} ({key.form[0]}-{key.form[-1]})."
    return key.description


def rows(group: str, prefix: str, declared: Table):
    home, here = homes(), (group, prefix)
    for key in dict.fromkeys(key for key in declared.values() if home[key] == here):
        first, *others = (name for name in declared if declared[name] is key)
        # A plain mapping needs no row beside those of its keys.
        if not isinstance(key.form, dict):
            yield code([prefix + first, *others]) + "†" * key.short + note(key), meaning(key)
        yield from rows(group, f"{prefix}{first}.", inner(key))
    if shared := [name for name, key in declared.items() if home[key] != here]:
        where = home[declared[shared[0]]][1].removesuffix(".")
        owner = "a task's " * (group == "ceiling" and home[declared[shared[0]]][0] != group)
        same = f"under {owner}`{where}`" if where else f"at {owner or "the file's "}top"
        yield code([prefix + shared[0], *shared[1:]]), f"The meaning is as {same}."


def write(group: str) -> str:
    return table(("Key (default)", "Meaning"), rows(group, "", GROUPS[group]))


TABLES = {f"{group}-keys": partial(write, group) for group in GROUPS}
