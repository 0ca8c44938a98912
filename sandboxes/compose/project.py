"""Merges a Compose project's files, `extends` and `include` into its effective configuration."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.compose import schema
from tightbox.sandboxes.compose.env_files import read_variables, texts_of
from tightbox.sandboxes.compose.merge import (
    cleared,
    finished,
    host_path,
    merged,
    normalised,
    settled,
    with_plain_paths,
)
from tightbox.sandboxes.compose.reader import Value, Variables, read_file
from tightbox.sandboxes.compose.selection import Selection, select

_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "cgroup")
_TEST_KINDS = ("CMD", "CMD-SHELL", "NONE")
_MAX_REFERENCES, _MAX_CHAIN = 200, 32


@dataclass(frozen=True, slots=True)
class Project:
    files: tuple[Path, ...]
    root: Value
    notes: tuple[str, ...] = ()
    """What the reader did that its user might not expect."""
    name: str = ""
    profiles: frozenset[str] = frozenset()
    """Those that COMPOSE_PROFILES turns on."""
    env_files: tuple[Path, ...] = ()
    """Those whose variables were filled in."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    doubt: str | None = None
    """Why these may not be the files that the user runs."""
    other: "Project | None" = None
    """What the user may run instead."""

    @property
    def folder(self) -> Path:
        return Path(os.path.abspath(self.files[0].parent))

    @property
    def services(self) -> dict[str, Value]:
        """Whatever their profiles, since naming a service starts it."""
        return self.root["services"].entries()

    @property
    def active_services(self) -> dict[str, Value]:
        """Those that `up` starts."""
        return {name: each for name, each in self.services.items() if _is_on(each, self.profiles)}

    def network_owner(self, name: str) -> str:
        return self.owner(name, "network_mode")

    def owner(self, name: str, key: str) -> str:
        """The service whose namespace this one is in."""
        seen = [name]
        while (mode := self.services[name][key]).text().startswith("service:"):
            name = mode.text().removeprefix("service:")
            if name in seen or name not in self.services:
                raise mode.error(f"{key} leads to no namespace by way of {name}.")
            seen.append(name)
        return name

    def networks_of(self, name: str) -> dict[str, Value]:
        """The project's networks that it is on, each with the place that joins it."""
        service = self.services[self.network_owner(name)]
        if service["network_mode"] or service["provider"]:
            return {}
        return service["networks"].entries() or {"default": service}

    def network_names(self, name: str) -> set[str]:
        """The names of all the networks that it is on, the project's or not."""
        mode = self.services[self.network_owner(name)]["network_mode"].text()
        return {"the engine's bridge"} if mode not in ("", "none") else set(self.networks_of(name))

    def is_cut_off(self, name: str) -> bool:
        declared = self.root["networks"]
        return all(declared[each]["internal"].flag() for each in self.network_names(name))

    def mounts_of(self, name: str) -> list[Value]:
        """With those that it takes from other services."""
        found: dict[str, dict[str, Value]] = {}

        def mounts(name: str) -> dict[str, Value]:
            if name not in found:
                own = found[name] = {}
                for item in self.root["services"][name]["volumes_from"].items():
                    other, _, mode = item.text().removeprefix("service:").partition(":")
                    forced = {"read_only": item.holding("true")} if mode == "ro" else {}
                    for target, each in list(mounts(other).items()):
                        own[target] = each.holding(each.entries() | forced)
                own |= self.root["services"][name]["volumes"].entries()
            return found[name]

        return list(mounts(name).values())


def load_project(
    paths: Sequence[Path],
    environment: Mapping[str, str],
    *,
    with_override: bool = True,
    is_strict: bool = True,
) -> Project:
    """Raises `TaskError`. `selection.select` says which files the paths stand for.

    Unless `is_strict`, the forms of values, and what refers to what, are the caller's to check.
    """
    chosen = select(paths, environment, as_named=not with_override)
    project = _load(chosen, paths, is_strict)
    if chosen.other:
        # One that Compose would refuse is not run.
        with suppress(TaskError):
            return replace(project, other=_load(chosen.other, paths, is_strict))
    return project


def _load(chosen: Selection, paths: Sequence[Path], is_strict: bool) -> Project:
    folder = Path(os.path.abspath(chosen.files[0].parent))
    name = _project_name(chosen, folder)
    variables = {**chosen.variables, "COMPOSE_PROJECT_NAME": name}
    loader, profiles = _Loader(is_strict), frozenset(chosen.profiles)
    root = finished(loader.project(chosen.files, folder, variables))
    services = {
        name: _with_variables_files(
            _with_callers_values(each, variables), variables, _is_on(each, profiles)
        )
        for name, each in root["services"].entries().items()
    }
    project = Project(
        chosen.files,
        root.with_entry("services", services),
        tuple(_notes(paths, chosen, loader)),
        name,
        profiles,
        chosen.env_files,
        variables,
        chosen.doubt,
    )
    _check(project)
    if is_strict:
        _check_references(project)
    return project


def _is_on(service: Value, profiles: frozenset[str]) -> bool:
    own = service["profiles"].texts()
    return not own or "*" in profiles or not profiles.isdisjoint(own)


def _project_name(chosen: Selection, folder: Path) -> str:
    name = chosen.variables.get("COMPOSE_PROJECT_NAME")
    if not name:
        variables = Variables(chosen.variables)
        written = [each["name"] for file in chosen.files for each in read_file(file, None)]
        name = next((variables.interpolated(each).text() for each in written[::-1] if each), "")
    return re.sub(r"[^a-z0-9_-]", "", (name or folder.name).lower()).lstrip("_-")


def _notes(paths: Sequence[Path], chosen: Selection, loader: "_Loader") -> Iterator[str]:
    read = dict.fromkeys(map(os.path.abspath, (*chosen.files, *loader.files, *chosen.env_files)))
    if list(read) != list(map(os.path.abspath, paths)):
        folder = paths[0] if paths[0].is_dir() else paths[0].parent
        names = ", ".join(os.path.relpath(each, folder) for each in read)
        is_more = not paths[0].is_dir() and chosen.files != tuple(paths)
        advice = " If you run with -f, pass --no-override." * is_more
        yield f"These files were read: {names}.{advice}"
    if unset := ", ".join(sorted({name for each in loader.variables for name in each.unset})):
        yield f"These variables are not set here, and were read as empty: {unset}."


@dataclass
class _Loader:
    is_strict: bool
    variables: list[Variables] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    references: int = 0

    def project(
        self,
        files: Sequence[Path],
        folder: Path,
        environment: Mapping[str, str],
        including: tuple[Path, ...] = (),
    ) -> Value:
        self.variables.append(variables := Variables(environment))
        root = Value({}, files[0], 1)
        for file in files:
            for document in self._read(file, variables):
                own = self._document(document, folder, variables, (*including, file.resolve()))
                root = settled(merged(cleared(root, document.clears), own))
        services = root["services"].entries().items()
        filled = {name: _with_defaults(each, folder, environment) for name, each in services}
        return root.with_entry("services", filled)

    def _read(self, file: Path, variables: Variables) -> list[Value]:
        self.files.append(file)
        return read_file(file, variables)

    def _document(
        self, document: Value, folder: Path, variables: Variables, including: tuple[Path, ...]
    ) -> Value:
        schema.check_keys(document)
        if self.is_strict:
            schema.check_shapes(document)
        own = normalised(document, folder)
        for item in document["include"].items():
            own = _with_included(own, self._included(item, folder, variables, including))
        services = {
            name: self._extended(own, name, folder, variables, ())
            for name in own["services"].entries()
        }
        return own.with_entry("services", services)

    def _included(
        self, item: Value, folder: Path, variables: Variables, including: tuple[Path, ...]
    ) -> Value:
        self._count(item)
        asked = item.long_form("path")
        files = [Path(host_path(each, folder)) for each in asked["path"].texts()]
        if not files or not all(map(Path.is_file, files)):
            raise item.error("What this includes is not a file here, so it cannot be audited.")
        if files[0].resolve() in including or len(including) > _MAX_CHAIN:
            raise item.error("This include leads back to itself.")
        home = Path(host_path(asked["project_directory"].text() or str(files[0].parent), folder))
        env_files = [Path(host_path(each, folder)) for each in asked["env_file"].texts()]
        own: dict[str, str] = {}
        for path in env_files or filter(Path.is_file, [home / ".env"]):
            own |= texts_of(read_variables(path, variables.values, own))
        return self.project(files, home, own | variables.values, including)

    def _extended(
        self, document: Value, name: str, folder: Path, variables: Variables, chain: tuple[str, ...]
    ) -> Value:
        service = document["services"][name]
        if not (extends := service["extends"]):
            return service
        self._count(extends)
        if (link := f"{extends.file}:{name}") in chain or len(chain) > _MAX_CHAIN:
            raise extends.error("extends leads back to itself.")
        asked = extends.long_form("service")
        wanted = asked["service"].text()
        if asked["file"]:
            file = Path(host_path(asked["file"].text(), folder))
            folder = file.parent
            documents = self._read(file, variables)
            for each in documents:
                schema.check_keys(each)
                if self.is_strict:
                    schema.check_shapes(each["services"][wanted], schema.SERVICE)
            spelled = (normalised(each, folder) for each in documents)
            document = reduce(merged, spelled, Value({}, file, 1))
        if wanted not in document["services"].entries():
            raise extends.error(f"{document.file} has no service {wanted} to extend.")
        base = self._extended(document, wanted, folder, variables, (*chain, link))
        if asked["file"] and base["env_file"]:
            base = base.with_entry("env_file", with_plain_paths(base["env_file"]).data)
        own = {key: value for key, value in service.entries().items() if key != "extends"}
        whole = merged(cleared(base, service.clears), service.holding(own), ("services", name))
        return service.holding(whole.data)

    def _count(self, reference: Value) -> None:
        self.references += 1
        if self.references > _MAX_REFERENCES:
            raise reference.error(f"The project extends or includes over {_MAX_REFERENCES} times.")


def _with_variables_files(service: Value, variables: Mapping[str, str], is_on: bool) -> Value:
    """With its whole environment."""
    own, entries = service["environment"].entries(), dict[str, Value]()
    for item in service["env_file"].items():
        is_required = not item["required"] or item["required"].flag()
        if (path := Path(item["path"].text())).exists():
            given, raw = {**texts_of(own), **variables}, item["format"].text() == "raw"
            entries |= read_variables(path, given, texts_of(entries), raw=raw)
        elif is_required and is_on:
            raise item.error(f"The env_file {path} does not exist.")
    return service.with_entry("environment", entries | own)


def _with_included(document: Value, included: Value) -> Value:
    for section in schema.SECTIONS:
        if included[section]:
            entries = dict(included[section].entries())
            for name, own in document[section].entries().items():
                # One that two includes bring is there once.
                if name in entries and entries[name].plain() != own.plain():
                    whole = merged(cleared(entries[name], own.clears), own, (section, name))
                    entries[name] = own.holding(whole.data)
                else:
                    entries[name] = own
            document = document.with_entry(section, entries)
    return document


def _with_defaults(service: Value, folder: Path, variables: Mapping[str, str]) -> Value:
    """Those that an included project takes from its own folder and variables."""
    if (build := service["build"]).data is not None and not build["context"]:
        service = service.with_entry("build", build.with_entry("context", str(folder)).data)
    if isinstance(listed := service["environment"].data, list):
        filled = [
            replace(each, data=f"{name}={variables[name]}", variables=(name,))
            if (name := each.text()) in variables
            else each
            for each in listed
        ]
        service = service.with_entry("environment", filled)
    return service


def _with_callers_values(service: Value, variables: Mapping[str, str]) -> Value:
    """For the variables that are named and given no value."""

    def filled(holder: Value, key: str) -> Value:
        entries = {
            name: replace(each, data=variables.get(name), key=name, variables=(name,))
            if each.data is None
            else each
            for name, each in holder[key].entries().items()
        }
        return holder.with_entry(key, entries) if entries else holder

    if build := service["build"]:
        service = service.with_entry("build", filled(build, "args").data)
    return filled(service, "environment")


def _check(project: Project) -> None:
    if not project.services:
        raise project.root.error("The file has no services. Is it a Compose file?")
    declared = {key: project.root[key].entries() for key in ("networks", "volumes")}
    for name, service in project.active_services.items():
        if not (service["image"] or service["build"] or service["provider"]):
            raise service.error(f"The service {name} has neither an image nor a build.")
        if service["network_mode"] and service["networks"]:
            raise service["network_mode"].error(f"{name} has both network_mode and networks.")
        for network, place in project.networks_of(name).items():
            if network != "default" and network not in declared["networks"]:
                raise place.error(f"The network {network} is not declared under networks.")
        for mount in service["volumes"].entries().values():
            source = mount["source"].text()
            if mount["type"].text() == "volume" and source and source not in declared["volumes"]:
                raise mount.error(f"The volume {source} is not declared under volumes.")


def _check_references(project: Project) -> None:
    active = project.active_services
    needs = {name: dict(_needs(service)) for name, service in active.items()}
    for name, service in active.items():
        for other, place in needs[name].items():
            terms = service["depends_on"][other]["required"]
            if other not in (project.services if terms and not terms.flag() else active):
                raise place.error(f"{name} depends on {other}, which is not a service that starts.")
        _check_repeats(service)
        test = service["healthcheck"]["test"]
        if isinstance(test.data, list) and test and test.data[0].text() not in _TEST_KINDS:
            raise test.error('A test that is a list starts with "CMD" or "CMD-SHELL". Add one.')
        grants = [(key, each) for key in ("secrets", "configs") for each in service[key].items()]
        grants += [("secrets", each) for each in service["build"]["secrets"].items()]
        grants += [("models", e.holding(n)) for n, e in service["models"].entries().items()]
        for section, grant in grants:
            wanted = grant.long_form("source")["source"].text()
            if wanted not in project.root[section].entries():
                raise grant.error(f"{wanted} is not declared under {section}.")
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        circle = error.args[1]
        raise active[circle[0]].error(
            f"These services wait for each other: {', '.join(circle)}. Remove one step."
        ) from None


def _check_repeats(service: Value) -> None:
    targets = set(service["volumes"].entries())
    for item in service["tmpfs"].items():
        if (target := item.text().partition(":")[0]) in targets:
            raise item.error(f"Another mount is at {target}. Remove one.")
        targets.add(target)
    for key in ("security_opt", "group_add", "volumes_from"):
        if len(set(texts := service[key].texts())) < len(texts):
            raise service[key].error(f"{key} has an item twice. Remove one.")


def _needs(service: Value) -> Iterator[tuple[str, Value]]:
    yield from service["depends_on"].entries().items()
    for each in (*service["links"].items(), *service["volumes_from"].items()):
        if not each.text().startswith("container:"):
            yield each.text().partition(":")[0], each
    for key in _NAMESPACES:
        if service[key].text().startswith("service:"):
            yield service[key].text().removeprefix("service:"), service[key]
