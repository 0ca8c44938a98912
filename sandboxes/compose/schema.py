"""Which keys of a service are taken, and why the others are not.

Gathering everything in a Compose file that cannot be honoured, to report it all at once.

Numbers, sizes and lengths of time, as Compose spells them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tightbox.netpolicy.errors import Problem, TaskError, quoted
from tightbox.netpolicy.taskfile.nodes import ConfigError, Entry, Node, Source
from tightbox.netpolicy.taskfile.sandbox import MAX_CPUS, MAX_PROCESSES, MAX_SIZE, MIB, MIN_CPUS
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.docker.spec import CAPABILITIES

_OFF = ("false", "no", "off")

_READ = """
    build cap_drop command container_name cpus depends_on deploy entrypoint env_file environment
    expose healthcheck hostname image links mem_limit network_mode networks pids_limit platform
    profiles restart runtime scale security_opt stdin_open tmpfs tty user volumes working_dir
"""
# What these ask for is so already, or concerns only Compose's own commands.
_NEEDLESS = """
    annotations attach develop init labels logging mem_reservation memswap_limit pull_policy
    shm_size stop_grace_period stop_signal
"""
_PRIVATE_BY_DEFAULT = ("cgroup", "ipc")
_TAKEN = (*_READ.split(), *_NEEDLESS.split(), *_PRIVATE_BY_DEFAULT)

_LIFTS = "would weaken the container's confinement. Remove it."
_SHARES = "would share a namespace, and each service has its own. Remove it."
_DEVICES = "would pass in a device of the host's. Remove it."
_NAMES = "would change where names lead, which the gateway decides. Use an alias or a mock."
_FILES = "is not read. Mount the file read-only under volumes."
_CAUSES = {
    **dict.fromkeys(("privileged", "cap_add", "userns_mode", "sysctls", "cgroup_parent"), _LIFTS),
    **dict.fromkeys(("pid", "uts"), _SHARES),
    **dict.fromkeys(("devices", "device_cgroup_rules", "gpus"), _DEVICES),
    **dict.fromkeys(("dns", "dns_opt", "dns_search", "extra_hosts", "external_links"), _NAMES),
    **dict.fromkeys(("secrets", "configs"), _FILES),
    "ports": "would open a way in from the host. The services reach each other without it: "
    "remove it, or use expose.",
    "use_api_socket": "would give it the engine, and so the host. Remove it.",
    "volumes_from": "is not read. Name a volume in both services.",
    "read_only": "cannot be kept: the trial's CA is written into the container. Remove it.",
}
_NO_NEW_PRIVILEGES = ("no-new-privileges", "no-new-privileges:true", "no-new-privileges=true")

_NUMBER = r"([0-9]{1,16}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})"
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TIME = re.compile(f"{_NUMBER}({'|'.join(_SECONDS_IN)})")
_LEAST_MEMORY = 16 * MIB


class Refusals:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._problems: list[Problem] = []

    def add(self, value: Value, cause_and_remedy: str) -> None:
        self._note(value.file, Problem(value.line, cause_and_remedy))

    def only(
        self, value: Value, where: str, keys: Collection[str], causes: Mapping[str, str] = {}
    ) -> None:
        """Refuse every other key of a mapping that asks for something."""
        with self.noting():
            for key, each in value.entries().items():
                is_off = isinstance(each.data, str) and each.data.lower() in _OFF
                if each and not (is_off or key in keys or key.startswith("x-")):
                    cause = causes.get(key, "is not something that tightbox can honour. Remove it.")
                    self.add(each, f"{where}.{key} {cause}".removeprefix("."))

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except TaskError as error:
            for problem in error.problems:
                self._note(error.path, problem)

    def read[T, D](self, value: Value, read: Callable[[Value], T], default: D) -> T | D:
        if value.data is not None:
            with self.noting():
                return read(value)
        return default

    def raise_any(self) -> None:
        if self._problems:
            raise TaskError(self._file, self._problems)

    def _note(self, file: Path, problem: Problem) -> None:
        if file != self._file:
            problem = Problem(None, f"in {file}:{problem.line or 1}: {problem.message}")
        self._problems.append(problem)


@contextmanager
def as_node(value: Value, where: str) -> Iterator[Node]:
    """For the readers of a task file. Raises `TaskError` with what they find."""
    source = Source(value.file.absolute().parent.resolve())
    try:
        yield _node(value, source, where)
    except ConfigError as mistake:
        source.problems.append(mistake.problem)
    if source.problems:
        raise TaskError(value.file, source.problems)


def _node(value: Value, source: Source, where: str = "") -> Node:
    match value.data:
        case dict() as pairs:
            entries = [Entry(key, each.line, _node(each, source)) for key, each in pairs.items()]
            return Node(source, value.line, entries, is_mapping=True, where=where)
        case list() as items:
            return Node(source, value.line, [_node(each, source) for each in items], where=where)
        case text:
            is_plain = text is None or value.is_plain
            return Node(source, value.line, text or "", is_plain=is_plain, where=where)


def refuse_keys(service: Value, where: str, refusals: Refusals) -> None:
    refusals.only(service, where, _TAKEN, _CAUSES)
    with refusals.noting():
        _refuse_values(service, where, refusals)
    with refusals.noting():
        _refuse_deployment(service, where, refusals)


def _refuse_values(service: Value, where: str, refusals: Refusals) -> None:
    for key in _PRIVATE_BY_DEFAULT:
        if service[key].text() not in ("", "private"):
            refusals.add(service[key], f"{where}.{key} {_SHARES}")
    for option in service["security_opt"].items():
        if option.text() not in _NO_NEW_PRIVILEGES:
            refusals.add(option, f"{where}.security_opt would replace tightbox's own. Remove it.")
    for dropped in service["cap_drop"].items():
        if dropped.text().upper().removeprefix("CAP_") in ("ALL", *CAPABILITIES):
            refusals.add(
                dropped,
                f"{where}.cap_drop cannot be kept: root has {', '.join(CAPABILITIES)} and no "
                "more. Remove it. Any other user has none.",
            )


def _refuse_deployment(service: Value, where: str, refusals: Refusals) -> None:
    deploy, resources = service["deploy"], service["deploy"]["resources"]
    refusals.only(deploy, f"{where}.deploy", ("resources", "replicas", "labels"))
    place = f"{where}.deploy.resources"
    refusals.only(resources, place, ("limits", "reservations"))
    refusals.only(resources["limits"], f"{place}.limits", ("cpus", "memory", "pids"))
    causes = {"devices": _DEVICES}
    refusals.only(resources["reservations"], f"{place}.reservations", ("cpus", "memory"), causes)
    for count in (service["scale"], deploy["replicas"]):
        if count.text() not in ("", "1"):
            refusals.add(count, f"{where} can have only one container. Remove {count.key}.")


def bytes_of(value: Value) -> int:
    """Every unit is a power of 1024."""
    if not (size := re.fullmatch(rf"{_NUMBER} ?(?:([kmgt])i?)?b?", value.text().strip().lower())):
        raise _bad(value, "a size like 512m or 2gb")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def memory_of(value: Value) -> int | None:
    if (size := bytes_of(value)) and not _LEAST_MEMORY <= size <= MAX_SIZE:
        raise _bad(value, "a size from 16m to 1024t")
    return size or None


def cpus_of(value: Value) -> float | None:
    cpus = float(text) if re.fullmatch(_NUMBER, text := value.text().strip()) else -1
    if cpus and not float(MIN_CPUS) <= cpus <= MAX_CPUS:
        raise _bad(value, f"a number from {MIN_CPUS} to {MAX_CPUS}")
    return cpus or None


def processes_of(value: Value) -> int | None:
    if (count := count_of(value)) and not 2 <= count <= MAX_PROCESSES:
        raise _bad(value, f"a number from 2 to {MAX_PROCESSES}")
    return count or None


def count_of(value: Value) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := value.text().strip()):
        raise _bad(value, "a whole number above 0")
    return int(text)


def seconds_of(value: Value) -> float:
    text = value.text().strip()
    if text != "0" and (not text or _TIME.sub("", text)):
        raise _bad(value, "a length of time like 5s or 1m30s")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in _TIME.findall(text))


def _bad(value: Value, wanted: str) -> Exception:
    return value.error(f"{value.key} is {quoted(value.text())}. Write {wanted}.")
