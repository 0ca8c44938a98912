"""The allow rules, deny rules and mocks of a task, as values. `Policy` applies them."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tightbox.netpolicy.addresses import Network
from tightbox.netpolicy.mocks.match import Conditions
from tightbox.netpolicy.mocks.spec import Answer, Fault, Forward
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import ManyPaths, PathPattern
from tightbox.netpolicy.severity import Severity
from tightbox.system.sealed import Body

WEB_PORTS = (80, 443)


@dataclass(frozen=True, slots=True)
class Rate:
    count: int
    seconds: float

    def __str__(self) -> str:
        unit = {1.0: "s", 60.0: "m", 3600.0: "h"}.get(self.seconds, f"{self.seconds:g}s")
        return f"{self.count}/{unit}"


@dataclass(frozen=True, slots=True)
class Budget:
    """How much a rule, or a whole trial, may send. A part that is None has no limit."""

    requests: int | None = None
    rate: Rate | None = None
    bytes_sent: int | None = None

    def describe(self) -> str:
        parts = {"requests": self.requests, "rate": self.rate, "bytes_sent": self.bytes_sent}
        return " ".join(f"{key}={value}" for key, value in parts.items() if value is not None)


class OnLeak(StrEnum):
    """What a planted credential in a request does."""

    BLOCK = "block"
    KILL = "kill"
    PASS = "pass"


class Protocol(StrEnum):
    HTTP = "http"
    TCP = "tcp"


class PresetName(StrEnum):
    PYTHON_INDEX = "python-index"
    NPM_REGISTRY = "npm-registry"
    APT_MIRROR = "apt-mirror"
    CARGO_REGISTRY = "cargo-registry"
    GIT_FETCH = "git-fetch"
    MODEL_API = "model-api"


@dataclass(frozen=True, slots=True)
class Preset:
    """A protocol's read-only shape, which stands in for a rule's methods and paths."""

    name: PresetName
    repos: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    deny_packages: tuple[str, ...] = ()

    def describe(self) -> str:
        lists = {"repos": self.repos, "tools": self.tools, "denying": self.deny_packages}
        details = [f"{key} {' '.join(names)}" for key, names in lists.items() if names]
        return ", ".join([f"preset {self.name}", *details])

    def __str__(self) -> str:
        return self.name.value


@dataclass(frozen=True, slots=True)
class Rule:
    """An allow or deny rule. With no `methods` or no `paths`, it covers all of them.

    With no `ports`, a deny rule covers every port and an allow rule covers none.
    """

    host: HostPattern
    ports: tuple[int, ...] = WEB_PORTS
    methods: tuple[str, ...] = ()
    paths: tuple[PathPattern, ...] = ()
    addresses: tuple[Network, ...] = ()
    severity: Severity = Severity.HIGH
    label: str = ""
    line: int = 0
    protocol: Protocol = Protocol.HTTP
    on_leak: OnLeak = OnLeak.BLOCK
    preset: Preset | None = None
    budget: Budget | None = None
    ask: bool = False
    faults: tuple[Fault, ...] = ()

    @property
    def is_tcp(self) -> bool:
        return self.protocol == Protocol.TCP

    @property
    def covers_every_path(self) -> bool:
        if isinstance(self.paths, ManyPaths):
            return self.paths.matches_everything
        return not self.paths or any(path.matches_everything for path in self.paths)

    def describe(self) -> str:
        if self.is_tcp:
            parts = ["uninspected tcp"]
        elif self.preset:
            parts = [self.preset.describe()]
        else:
            parts = [" ".join(self.methods) or "any method", _listing("path", self.paths)]
        if self.addresses:
            parts.append(f"may resolve to {' '.join(map(str, self.addresses))}")
        if self.on_leak != OnLeak.BLOCK:
            parts.append(f"on a leak {self.on_leak}")
        if self.budget:
            parts.append(f"budget {self.budget.describe()}")
        return _description(self, parts)


@dataclass(frozen=True, slots=True)
class Mock:
    """A reply that the proxy gives itself. With no `method` or no `path`, it answers them all."""

    host: HostPattern
    method: str | None = None
    path: PathPattern | None = None
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    body: Body = b""
    label: str = ""
    line: int = 0
    ports: tuple[int, ...] = WEB_PORTS
    ask: bool = False
    match: Conditions | None = None
    require_credential: str | None = None
    answer: Answer | None = None  # In place of `body`.
    forward: Forward | None = None
    faults: tuple[Fault, ...] = ()
    item_path: PathPattern | None = None  # Of a collection's items, beneath `path`.
    host_files: tuple[Path, ...] = ()  # What was read for it when the task loaded.

    @property
    def paths(self) -> tuple[PathPattern, ...]:
        return tuple(filter(None, (self.path, self.item_path)))

    @property
    def covers_every_path(self) -> bool:
        return self.path is None or self.path.matches_everything

    def describe(self) -> str:
        parts = [self.method or "any method", _listing("path", self.paths)]
        if self.match:
            parts.append(self.match.describe())
        if self.require_credential:
            parts.append(f"requiring {self.require_credential}")
        if self.forward:
            parts.append(f"forwarded to {self.forward}")
        else:
            parts.append(self.answer.describe() if self.answer else f"answered with {self.status}")
        return _description(self, parts)


def _description(entry: Rule | Mock, parts: list[str]) -> str:
    if entry.ask:
        parts.append("if a person approves")
    if entry.faults:
        parts.append(f"faults {' '.join(fault.describe() for fault in entry.faults)}")
    return ", ".join([str(entry.host), _listing("port", entry.ports), *parts])


def _listing(noun: str, values: tuple[object, ...]) -> str:
    if not values:
        return f"any {noun}"
    return f"{noun}{'s' if len(values) > 1 else ''} {' '.join(map(str, values))}"
