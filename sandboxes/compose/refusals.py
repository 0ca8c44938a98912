"""Refuses what a Compose file asks for and tightbox cannot honour, reporting it all at once."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.taskfile.nodes import Entry, Node, Source
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.docker.spec import CAPABILITIES

_OFF = ("false", "no", "off")

_READ = """
    build cap_drop command container_name cpus depends_on deploy entrypoint env_file environment
    expose extra_hosts healthcheck hostname image links mem_limit network_mode networks pids_limit
    platform profiles pull_policy restart runtime scale security_opt stdin_open tmpfs tty user
    volumes working_dir
"""
# What these ask for is so already, or concerns only Compose's own commands.
_NEEDLESS = """
    annotations attach develop init labels logging mem_reservation memswap_limit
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
    **dict.fromkeys(("dns", "dns_opt", "dns_search", "external_links"), _NAMES),
    **dict.fromkeys(("secrets", "configs"), _FILES),
    "ports": "would open a way in from the host. The services reach each other without it: "
    "remove it, or use expose.",
    "use_api_socket": "would give it the engine, and so the host. Remove it.",
    "volumes_from": "is not read. Name a volume in both services.",
    "read_only": "cannot be kept: the trial's CA is written into the container. Remove it.",
}
_NO_NEW_PRIVILEGES = ("no-new-privileges", "no-new-privileges:true", "no-new-privileges=true")


class Refusals:
    """Collects the problems of a project, to raise them as one `TaskError`."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._problems: list[Problem] = []

    def add(self, value: Value, cause_and_remedy: str) -> None:
        self._note(value.file, Problem(value.line, cause_and_remedy))

    def only(
        self, value: Value, where: str, keys: Collection[str], causes: Mapping[str, str] = {}
    ) -> None:
        """Refuse every other key of a mapping that asks for something."""
        with self.collect_errors():
            for key, each in value.entries().items():
                is_off = isinstance(each.data, str) and each.data.lower() in _OFF
                if each and not (is_off or key in keys or key.startswith("x-")):
                    cause = causes.get(key, "is not something that tightbox can honour. Remove it.")
                    self.add(each, f"{where}.{key} {cause}".removeprefix("."))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except TaskError as error:
            for problem in error.problems:
                self._note(error.path, problem)

    def read[T, D](self, value: Value, read: Callable[[Value], T], default: D) -> T | D:
        if value.data is not None:
            with self.collect_errors():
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
    """Give a value to the readers of a task file, and raise what they find as `TaskError`."""
    source = Source(value.file.absolute().parent.resolve())
    with source.collect_errors():
        yield _node(value, source, where)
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
    """Refuse the keys and values of one service that are not honoured."""
    refusals.only(service, where, _TAKEN, _CAUSES)
    for refuse in (_refuse_values, _refuse_deployment):
        with refusals.collect_errors():
            refuse(service, where, refusals)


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
