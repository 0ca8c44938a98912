"""Records what a certificate binds, and says in sentences how the present differs from that."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tightbox.audits.certificates.bindings import (
    FIXTURE,
    SETUP_RESULT,
    Bindings,
    Trees,
    read_bindings,
    read_settings,
)
from tightbox.audits.certificates.certificate import Certificate
from tightbox.audits.certificates.digests import Tree, digest_of_tree, grouped, summarise
from tightbox.audits.certificates.settings import Setting, Settings
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.supervisor import Supervisor

_MAX_FILES_NAMED = 10

type Record = Mapping[str, Any]


def record_of(now: Bindings, redact: Callable[[str], str], *, family: bool) -> dict[str, Any]:
    """The bindings in the form that a certificate stores."""

    def settings(found: Settings) -> dict[str, Any]:
        return {
            key: [{"hmac": each.digest, "text": each.text and redact(each.text)} for each in values]
            for key, values in found.items()
        }

    return {
        "task": settings(now.task),
        "ceiling": None if now.ceiling is None else settings(now.ceiling),
        "host": now.host,
        "files": {name: summarise(tree) for name, tree in now.files.items()},
        "baseline": {
            name: summarise(tree) for name, tree in _shared_part(now.baseline, family).items()
        },
    }


def _shared_part(baseline: Trees, family: bool) -> Trees:
    """What `setup` makes of a fixture is that member's own too."""
    own = (FIXTURE, SETUP_RESULT) if family else ()
    return {name: tree for name, tree in baseline.items() if name not in own}


def settings_drift(
    record: Record, task: Task, settings: Settings, ceiling: Settings | None
) -> Iterator[str]:
    recorded = record["task"]
    if (record["ceiling"] is None) != (ceiling is None):
        yield (
            "It was certified under a ceiling, and none is given. Pass the same --policy."
            if ceiling is None
            else "It was certified with no ceiling, and one is given. Audit it with that --policy."
        )
        # A task's `production` includes its ceiling's, so it would seem to have changed too.
        recorded, settings = _without_production(recorded), _without_production(settings)
    elif ceiling is not None and task.ceiling:
        yield from _of_settings(record["ceiling"], ceiling, task.ceiling.path, "the ceiling's ")
    yield from _of_settings(recorded, settings, task.path, "")


def host_drift(record: Record, now: Bindings) -> Iterator[str]:
    for name in dict.fromkeys([*record["host"], *now.host]):
        if (before := record["host"].get(name)) != (after := now.host.get(name)):
            yield f"The {name} changed from {before} to {after}."
    yield from trees_drift(record["files"], now.files)


def trees_drift(recorded: Mapping[str, Tree], now: Trees) -> Iterator[str]:
    for name in dict.fromkeys([*recorded, *now]):
        if name not in now:
            yield f"The {name} is gone."
        elif name not in recorded:
            yield f"The {name} is new."
        elif recorded[name]["sha256"] != digest_of_tree(now[name]):
            yield f"The {name} changed{_changed_files(recorded[name], now[name])}."


def _without_production[T](settings: Mapping[str, T]) -> dict[str, T]:
    return {key: value for key, value in settings.items() if not key.startswith("production.")}


def _changed_files(before: Tree, entries: Mapping[str, str]) -> str:
    old, new = before["files"], grouped(entries, before["depth"])
    changes = [
        f"{name} was {'added' if name not in old else 'changed' if name in new else 'removed'}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name) and name != "."
    ]
    if hidden := changes[_MAX_FILES_NAMED:]:
        changes[_MAX_FILES_NAMED:] = [f"and {len(hidden)} more"]
    return f": {', '.join(changes)}" if changes else ""


def _of_settings(record: Record, now: Settings, path: Path, owner: str) -> Iterator[str]:
    for key in dict.fromkeys([*record, *now]):
        before = [Setting(each["hmac"], each["text"]) for each in record.get(key, ())]
        after = now.get(key, [])
        for number, old, new in _edits(before, after):
            place = f"{path}:{new.line}" if new and new.line else str(path)
            is_entry = max(len(before), len(after)) > 1 or (new and new.line and key != "replay")
            yield f"{place}: {owner}{key}{f'[{number}]' if is_entry else ''} {_edit(old, new)}."


def _edits(
    before: Sequence[Setting], after: Sequence[Setting]
) -> Iterator[tuple[int, Setting | None, Setting | None]]:
    olds, news = ([each.digest for each in side] for side in (before, after))
    matcher = SequenceMatcher(None, olds, news, autojunk=False)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        pairs = zip_longest(before[old_start:old_end], after[new_start:new_end])
        for offset, (old, new) in enumerate(pairs if kind != "equal" else ()):
            yield (new_start if new else old_start) + offset, old, new


def _edit(old: Setting | None, new: Setting | None) -> str:
    if old and new and old.text != new.text:
        return f'was changed from "{old.text}" to "{new.text}"'
    verb = "changed" if old and new else "added" if new else "removed"
    text = (new or old or Setting("")).text
    return f"was {verb}: {text}" if text else f"was {verb}"


@dataclass(frozen=True, slots=True)
class Fit:
    drift: list[str]
    """Each reason why the certificate does not fit."""
    baseline: Trees = field(default_factory=dict, repr=False)
    """As it was read. If it lacks the result of `setup`, that is still to be compared."""


def fit(
    certificate: Certificate,
    task: Task,
    required: Collection[str],
    supervisor: Supervisor | None = None,
) -> Fit:
    """Whether a certificate fits a task, asked in the order that is safe."""
    if "foreign" in certificate.predicate:
        return Fit(["It certifies a Compose service or a command, and not a task."])
    if task.compose:
        return Fit(["No certificate covers the services of a Compose file. Run without one."])
    record, salt = certificate.predicate["bindings"], certificate.predicate["salt"]
    found = [
        *certificate.shortfalls(required),
        *settings_drift(record, task, *read_settings(task, salt)),
    ]
    # The folders of a task that has drifted are not read: it may name any.
    if found:
        return Fit(found)
    now = read_bindings(task, salt, supervisor)
    is_built = SETUP_RESULT in now.baseline
    found += host_drift(record, now)
    found += baseline_drift(certificate, now.baseline, is_built=is_built)
    return Fit(found, now.baseline)


def baseline_drift(certificate: Certificate, now: Trees, *, is_built: bool = True) -> list[str]:
    recorded = certificate.predicate["bindings"]["baseline"]
    recorded = {name: tree for name, tree in recorded.items() if is_built or name != SETUP_RESULT}
    return list(trees_drift(recorded, _shared_part(now, certificate.is_family)))
