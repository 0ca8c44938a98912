"""One service of a Compose project, which gives each fact about it a place and a subject."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tightbox.audits.workload import Access, Given, Grant, Place, Text, Tree, Unknown, portable_name
from tightbox.sandboxes.compose.merge import host_path
from tightbox.sandboxes.compose.project import Project
from tightbox.sandboxes.compose.reader import Value

type Fact = Tree | Text | Grant | Unknown
type Facts = Iterator[Fact]

EGRESS, STATE, CREDENTIALS, BLAST_RADIUS = "egress", "state", "credentials", "blast-radius"


@dataclass(frozen=True, slots=True)
class Service:
    project: Project
    name: str

    def __getitem__(self, key: str) -> Value:
        return self.settings[key]

    @property
    def settings(self) -> Value:
        return self.project.services[self.name]

    def owner(self, key: str) -> Value:
        """The settings of the service in whose namespace it is, by `key`."""
        return self.project.services[self.project.owner(self.name, key)]

    def hooks(self) -> list[Value]:
        watches = (each["exec"] for each in self["develop"]["watch"].items())
        own = (
            each for key in ("pre_start", "post_start", "pre_stop") for each in self[key].items()
        )
        return [*own, *filter(None, watches)]

    def grant(self, kind: Given, value: Value, subject: str, effect: str, remedy: str) -> Grant:
        return Grant(kind, effect, remedy, f"{self.name}:{subject}", place_of(value))

    def tree(self, kind: str, source: str, target: str, access: Access, value: Value) -> Tree:
        path = Path(host_path(source, self.project.folder))
        subject = f"{self.name}:{portable_name(path, self.project.folder)}"
        return Tree(kind, Path(os.path.realpath(path)), target, access, subject, place_of(value))

    def text(self, kind: str, name: str, value: Value) -> Text:
        # A variable with no value takes the caller's.
        taken = value.variables or (name,) * (kind == "env" and value.data is None)
        subject = f"{self.name}:{name}"
        return Text(kind, name, os.fsencode(value.text()), subject, place_of(value), taken)

    def unknown(self, value: Value, bears_on: Sequence[str], what: str, way_out: str) -> Unknown:
        cause = f"{value.place}: {self.name} has {what}, which tightbox cannot judge. {way_out}."
        return Unknown(tuple(bears_on), cause)

    def unknown_unless(
        self, value: Value, understood: str, bears_on: Sequence[str]
    ) -> Iterator[Unknown]:
        """`understood` is a pattern for a scalar's text, or for each key of a mapping."""
        if isinstance(value.data, dict):
            others = [(e, f"{key} under {value.key}") for key, e in value.data.items()]
            names = list(value.data)
        else:
            others, names = [(value, f"a value of {value.key}")], [value.text()]
        for name, (place, what) in zip(names, others, strict=True):
            if name and not re.fullmatch(understood, name):
                yield self.unknown(place, bears_on, what, "Remove it")


def place_of(value: Value) -> Place:
    return Place(value.file, value.line)


def is_external(resource: Value) -> bool:
    external = resource["external"]
    return isinstance(external.data, dict) or external.flag()


def is_shared_by_name(resource: Value) -> bool:
    """Every project that gives a network or volume this name has the same one."""
    return bool(resource["name"]) and "COMPOSE_PROJECT_NAME" not in resource["name"].variables
