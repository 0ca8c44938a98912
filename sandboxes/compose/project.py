"""Merges a Compose project's files, `extends` and `include` into its effective configuration.

Each service is first brought into a single spelling, so that files can be merged and read alike.
"""

import difflib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.secret_patterns import is_secret
from tightbox.sandboxes.compose import reader
from tightbox.sandboxes.compose.reader import OVERRIDE, RESET, Value, Variables, merged

KNOWN_KEYS = frozenset(
    """
    annotations attach blkio_config build cap_add cap_drop cgroup cgroup_parent command configs
    container_name cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime
    cpu_shares cpus cpuset credential_spec depends_on deploy develop device_cgroup_rules devices dns
    dns_opt dns_search domainname entrypoint env_file environment expose extends external_links
    extra_hosts gpus group_add healthcheck hostname image init ipc isolation label_file labels links
    logging mac_address mem_limit mem_reservation mem_swappiness memswap_limit network_mode networks
    oom_kill_disable oom_score_adj pid pids_limit platform ports post_start pre_stop privileged
    profiles pull_policy read_only restart runtime scale secrets security_opt shm_size stdin_open
    stop_grace_period stop_signal storage_opt sysctls tmpfs tty ulimits use_api_socket user
    userns_mode uts volumes volumes_from working_dir
    """.split()  # noqa: SIM905
)
_LISTS = ("cap_add", "cap_drop", "dns", "ports", "security_opt", "tmpfs", "volumes_from")

_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_OVERRIDE_NAMES = tuple(
    f"{stem}.override.{ending}"
    for stem in ("compose", "docker-compose")
    for ending in ("yml", "yaml")
)
_SECTIONS = ("services", "networks", "volumes", "secrets", "configs", "models")
_OTHER_KEYS = ("version", "name", "include")
_MAX_REFERENCES, _MAX_CHAIN = 200, 32


@dataclass(frozen=True, slots=True)
class Project:
    files: tuple[Path, ...]
    root: Value
    notes: tuple[str, ...] = ()
    """What the reader did that its user might not expect."""
    secret_files: tuple[Path, ...] = ()
    """The files of variables that were read, and hold a secret."""

    @property
    def name(self) -> str:
        chosen = self.root["name"].text() or self.files[0].resolve().parent.name
        return re.sub(r"[^a-z0-9_-]", "", chosen.lower())

    @property
    def services(self) -> dict[str, Value]:
        return self.root["services"].entries()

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

    def mounts_of(self, name: str, passed: tuple[str, ...] = ()) -> list[Value]:
        """With those that it takes from other services."""
        service, mounts = self.services[name], {}
        for item in service["volumes_from"].items():
            other, _, mode = item.text().removeprefix("service:").partition(":")
            if other in self.services and other not in passed:
                forced = {"read_only": item.holding("true")} if mode == "ro" else {}
                for each in self.mounts_of(other, (*passed, name)):
                    mounts[each["target"].text()] = each.holding(each.entries() | forced)
        return list((mounts | service["volumes"].entries()).values())


def load_project(
    paths: Sequence[Path], environment: Mapping[str, str], *, with_override: bool = True
) -> Project:
    """Raises `TaskError`. A folder stands for the Compose file in it."""
    files, notes = [_compose_file(path) for path in paths], []
    if with_override and len(files) == 1 and (more := _override_files(files[0], environment)):
        files += more
        names = ", ".join(each.name for each in more)
        notes.append(f"{names} was read too. If you run with -f, pass --no-override.")
    loader = _Loader()
    root = loader.project(files, files[0].absolute().parent, [], environment)
    if unset := ", ".join(sorted({name for each in loader.variables for name in each.unset})):
        notes.append(f"These variables are not set here, and were read as empty: {unset}.")
    project = Project(tuple(files), root, tuple(notes), tuple(loader.secret_files))
    _check(project)
    return project


def _compose_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if found := next((path / name for name in _USUAL_NAMES if (path / name).exists()), None):
        return found
    raise TaskError(path, [Problem(None, "The folder has no compose.yaml. Name the file.")])


def _override_files(file: Path, environment: Mapping[str, str]) -> list[Path]:
    """What Compose reads with it, when it is given no -f."""
    if file.name not in _USUAL_NAMES:
        return []
    listed, settings = environment.get("COMPOSE_FILE"), file.with_name(".env")
    if not listed and settings.is_file():
        found = Variables(environment).file(settings).get("COMPOSE_FILE")
        listed = found.text() if found else None
    chosen = [file.parent / each for each in (listed or "").split(":")]
    if chosen[0].resolve() == file.resolve():
        return chosen[1:]
    return list(filter(Path.exists, map(file.with_name, _OVERRIDE_NAMES)))[:1]


@dataclass
class _Loader:
    variables: list[Variables] = field(default_factory=list)
    secret_files: list[Path] = field(default_factory=list)
    references: int = 0

    def project(
        self,
        files: Sequence[Path],
        folder: Path,
        env_files: Sequence[Path],
        environment: Mapping[str, str],
    ) -> Value:
        default = [folder / ".env"] if (folder / ".env").is_file() else []
        variables = Variables({"COMPOSE_PROJECT_NAME": folder.name, **environment})
        for path in env_files or default:
            read = self._read_variables(path, variables, raw=False).items()
            own = {name: each.text() for name, each in read if each.data is not None}
            variables.values = variables.values | own | dict(environment)
        self.variables.append(variables)
        documents = [
            self._document(document, folder, variables)
            for file in files
            for document in reader.read_file(file, variables)
        ]
        root = reader.without_resets(reduce(merged, documents, Value({}, files[0], 1)))
        services = root["services"].entries().items()
        filled = {name: self._with_variables_files(each, variables) for name, each in services}
        return root.with_entry("services", filled)

    def _document(self, document: Value, folder: Path, variables: Variables) -> Value:
        for key, value in document.entries().items():
            if key not in (*_SECTIONS, *_OTHER_KEYS) and not key.startswith("x-"):
                raise value.error(f"{key} is not a key of a Compose file. Is it under services?")
        services = {
            name: self._service(document, name, folder, variables, ())
            for name in document["services"].entries()
        }
        own = document.with_entry("services", services)
        own = reduce(merged, _with_whole_paths(own, folder), own)
        included = [self._included(each, folder, variables) for each in document["include"].items()]
        return reduce(merged, [*included, own])

    def _included(self, item: Value, folder: Path, variables: Variables) -> Value:
        self._count(item)
        asked = item.long_form("path")
        files = [Path(host_path(each, folder)) for each in asked["path"].texts()]
        if not files or not all(map(Path.is_file, files)):
            raise item.error("What this includes is not a file here, so it cannot be audited.")
        home = Path(host_path(asked["project_directory"].text() or str(files[0].parent), folder))
        env_files = [Path(host_path(each, home)) for each in asked["env_file"].texts()]
        try:
            other = self.project(files, home, env_files, variables.values)
        except RecursionError:
            raise item.error("This include leads back to itself.") from None
        return other.holding({key: other[key] for key in _SECTIONS})

    def _service(
        self, document: Value, name: str, folder: Path, variables: Variables, chain: tuple[str, ...]
    ) -> Value:
        service = _normalised(document["services"][name], folder)
        if not (extends := service["extends"]):
            return service
        self._count(extends)
        if extends.place in chain or len(chain) > _MAX_CHAIN:
            raise extends.error("extends leads back to itself.")
        asked = extends.long_form("service")
        if asked["file"]:
            file = Path(host_path(asked["file"].text(), folder))
            document = reduce(merged, reader.read_file(file, variables), Value({}, file, 1))
            folder = file.parent
        if (wanted := asked["service"].text()) not in document["services"].entries():
            raise extends.error(f"{document.file} has no service {wanted} to extend.")
        base = self._service(document, wanted, folder, variables, (*chain, extends.place))
        own = {key: value for key, value in service.entries().items() if key != "extends"}
        return service.holding(merged(base, service.holding(own)).data)

    def _count(self, reference: Value) -> None:
        self.references += 1
        if self.references > _MAX_REFERENCES:
            raise reference.error(f"The project extends or includes over {_MAX_REFERENCES} times.")

    def _read_variables(self, path: Path, variables: Variables, *, raw: bool) -> dict[str, Value]:
        read = variables.file(path, raw=raw)
        if any(is_secret(name, each.text()) for name, each in read.items()):
            self.secret_files.append(path)
        return read

    def _with_variables_files(self, service: Value, variables: Variables) -> Value:
        """Its whole environment. A name with no value takes the caller's."""
        entries: dict[str, Value] = {}
        for item in service["env_file"].items():
            is_required = not item["required"] or item["required"].flag()
            if (path := Path(item["path"].text())).is_file():
                entries |= self._read_variables(path, variables, raw=item["format"].text() == "raw")
            elif is_required and not service["profiles"]:
                raise item.error(f"The env_file {path} does not exist.")
        entries |= service["environment"].entries()
        for name, value in entries.items():
            if value.data is None:
                text = variables.values.get(name)
                entries[name] = Value(text, value.file, value.line, name, variables=(name,))
        return service.with_entry("environment", entries)


def _with_whole_paths(document: Value, folder: Path) -> Iterator[Value]:
    """Changes to merge into it. An included file's paths start from its own folder."""
    for name, config in document["configs"].entries().items():
        if path := config["file"]:
            whole = config.holding({"file": path.holding(host_path(path.text(), folder))})
            yield document.holding({"configs": config.holding({name: whole})})


def _check(project: Project) -> None:
    if not project.services:
        raise project.root.error("The file has no services. Is it a Compose file?")
    declared = {key: project.root[key].entries() for key in ("networks", "volumes")}
    for name, service in project.services.items():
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


def _normalised(service: Value, folder: Path) -> Value:
    """`folder` is what its relative paths start from."""
    entries = dict(service.entries())
    for key, value in entries.items():
        if key not in KNOWN_KEYS and not key.startswith("x-"):
            # Any other may be newer than this list. The audit then says that it cannot judge.
            if close := difflib.get_close_matches(key, KNOWN_KEYS, n=1, cutoff=0.8):
                raise value.error(f'{key} is not a key of a service. Did you mean "{close[0]}"?')
        elif value.tag == RESET or value.data is None:
            continue
        elif key == "environment":
            entries[key] = environment(value)
        elif key in ("command", "entrypoint"):
            entries[key] = replace(value, tag=OVERRIDE)
        elif key == "healthcheck" and value["test"]:
            test = replace(value["test"], tag=OVERRIDE)
            entries[key] = value.holding(value.entries() | {"test": test})
        elif key in ("sysctls", "networks") and isinstance(value.data, list):
            entries[key] = value.holding(dict(map(_assignment, value.data)))
        elif key == "volumes":
            mounts = (_mount(each, folder) for each in value.items())
            entries[key] = value.holding({each["target"].text(): each for each in mounts})
        elif key == "env_file":
            entries[key] = value.holding([_variables_file(each, folder) for each in value.items()])
        elif key in _LISTS:
            entries[key] = value.holding(value.items())
    return service.holding(entries)


def environment(value: Value) -> Value:
    """Variables as a mapping. A later file's bare name takes the place of an earlier value."""
    pairs = (
        map(_assignment, value.data) if isinstance(value.data, list) else value.entries().items()
    )
    return value.holding({name: replace(each, tag=each.tag or OVERRIDE) for name, each in pairs})


def host_path(text: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(text))


def _assignment(item: Value) -> tuple[str, Value]:
    name, equals, text = item.text().partition("=")
    return name, replace(item, data=text if equals else None, key=name)


def _variables_file(item: Value, folder: Path) -> Value:
    entry = item.long_form("path")
    return entry.with_entry("path", host_path(entry["path"].text(), folder))


def _mount(item: Value, folder: Path) -> Value:
    if isinstance(item.data, dict):
        fields = dict(item.data)
    else:
        # The colon of a Windows drive separates nothing.
        parts = re.split(r"(?<!^[A-Za-z]):|:(?!\\|/.*:/)", item.text())
        if len(parts) > 3 or not all(parts):
            raise item.error("This volume is not SOURCE:TARGET or SOURCE:TARGET:MODE.")
        source, target, mode = ["", *parts, ""] if len(parts) == 1 else [*parts, ""][:3]
        texts = {
            "type": "bind" if re.match(r"[./~]|.:", source) else "volume",
            "source": source,
            "target": target,
            "options": mode,
            "read_only": str("ro" in mode.split(",")).lower(),
        }
        fields = {key: item.holding(text) for key, text in texts.items()}
    mount = item.holding(fields)
    if not (mount["type"] and mount["target"]):
        raise item.error("This volume needs a type and a target.")
    fields["target"] = mount["target"].holding(posixpath.normpath(mount["target"].text()))
    if mount["type"].text() == "bind":
        fields["source"] = mount["source"].holding(host_path(mount["source"].text(), folder))
    # A later file's mount takes the place of an earlier one at the same target.
    return replace(mount, tag=OVERRIDE)
