"""A task as the rest of tightbox sees it: checked, and with its defaults filled in."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from tightbox.netpolicy.agents.profile import Profile
from tightbox.netpolicy.backends import BACKENDS, Capabilities
from tightbox.netpolicy.ceiling import Ceiling, Waiver
from tightbox.netpolicy.credentials import CredentialSpec
from tightbox.netpolicy.decision import OnDeny
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.images import LocalImage
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Response, Thresholds
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.sinks import Sink
from tightbox.netpolicy.site import Production, UpstreamProxy
from tightbox.system.layout import WORKSPACE

DEFAULT_TIME_LIMIT = 3600.0
RUNC, GVISOR = "runc", "runsc"
ENGINE_FIRST, LOCAL = "engine-first", "local"
DISK, MEMORY = "disk", "memory"


def tier_of(runtime: str | None) -> str:
    return "gvisor" if runtime == GVISOR else "shared-kernel"


@dataclass(frozen=True, slots=True)
class Mount:
    source: Path
    target: str
    writable: bool = False
    line: int = 0


@dataclass(frozen=True, slots=True)
class Volume:
    """A folder that a trial's containers share, and that is discarded with them."""

    name: str
    target: str
    writable: bool = True


@dataclass(frozen=True, slots=True)
class Recipe:
    """How a folder is built, if it is built as Docker would. A task file's `build` has none."""

    dockerfile: str = "Dockerfile"  # Relative to the folder.
    args: tuple[tuple[str, str], ...] = ()
    target: str | None = None
    is_offline: bool = False  # If not, its steps have setup's rules, or else any public host.
    task_folder: Path | None = None  # If the task's file is an operator's, which lies elsewhere.


@dataclass(frozen=True, slots=True)
class Limits:
    """What the task states, beside time. None leaves a limit at its default. Sizes are bytes."""

    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    processes: int | None = None
    output: int | None = None
    artifacts: int | None = None
    line: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Tool:
    """A program on the caller's PATH."""

    name: str
    line: int = 0


@dataclass(frozen=True, slots=True)
class Service:
    """A background command that starts before the agent."""

    run: str
    ready: str | None = None  # A shell command that succeeds once the service can be used.
    user: str | None = None
    timeout: float = 60.0  # Seconds in which it must be ready.
    line: int = 0


@dataclass(frozen=True, slots=True)
class SandboxConfig:
    backend: str = "native"
    workspace: Path | None = None
    user: str = "root"
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    time_limit: float = DEFAULT_TIME_LIMIT  # Seconds.
    limits: Limits = Limits()
    rootfs: Path | None = None  # A folder or a tar file.
    tools: tuple[Tool, ...] = ()
    services: tuple[Service, ...] = ()
    image: str | None = None
    build: Path | None = None  # A folder with a Dockerfile.
    runtime: str | None = None  # Set exactly if the backend is Docker.
    sudo: bool = False  # Whether set-id programs work.
    storage: str | None = None  # DISK or MEMORY. None leaves the choice to the backend.
    workdir: str | None = None
    insists_on_root: bool = False  # If not, an image's user replaces a `user` that is root.
    # A task file gives none of these.
    recipe: Recipe | None = None
    lookup: str | None = None  # Whether an image's name is the engine's: ENGINE_FIRST or LOCAL.
    volumes: tuple[Volume, ...] = ()
    tmpfs: tuple[tuple[str, str], ...] = ()  # Each target, and its options.
    host_inputs: tuple[str, ...] = ()  # The caller's variables, and files from outside its folder.

    @property
    def capabilities(self) -> Capabilities:
        return BACKENDS[self.backend]

    @property
    def tier(self) -> str:
        """What stands between the workload and the host's kernel."""
        return tier_of(self.runtime)

    @property
    def has_image(self) -> bool:
        return bool(self.image or self.build or self.capabilities.needs_image)

    @property
    def image_path(self) -> Path | None:
        """The layout or the archive that `image` names."""
        return Path(local.path) if (local := LocalImage.parse(self.image or "")) else None

    @property
    def borrows_system(self) -> bool:
        return not (self.rootfs or self.has_image)

    @property
    def known_workdir(self) -> str | None:
        """Where the workspace is. None if the image decides: ask the baseline then."""
        return self.workdir or (WORKSPACE if self.workspace or not self.has_image else None)

    @property
    def known_user(self) -> str | None:
        """None if the image decides."""
        is_open = self.has_image and self.user == "root" and not self.insists_on_root
        return None if is_open else self.user

    @property
    def home(self) -> str:
        """Unless an image or a rootfs gives the user another. A baseline's identity knows."""
        return "/root" if self.user == "root" else f"/home/{self.user}"


@dataclass(frozen=True, slots=True)
class Setup:
    """Shell commands that run once, under rules and limits of their own."""

    run: tuple[str, ...]
    allow: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    user: str | None = None
    time_limit: float = DEFAULT_TIME_LIMIT
    limits: Limits = Limits()
    line: int = 0
    open: bool = False


@dataclass(frozen=True, slots=True)
class Grader:
    run: str
    source: Path | None = None  # A folder, shown at /grader.
    score: str = "printed"  # Or "exit-code".
    time_limit: float = 600.0
    limits: Limits = Limits()
    line: int = 0
    sees: str = "workspace"  # Or "machine".

    @property
    def sees_machine(self) -> bool:
        return self.sees == "machine"


class Condition(StrEnum):
    """What a Compose service waits for in another."""

    STARTED = "service_started"
    HEALTHY = "service_healthy"
    COMPLETED = "service_completed_successfully"


@dataclass(frozen=True, slots=True)
class Healthcheck:
    """None leaves a field to the image. Times are seconds."""

    test: tuple[str, ...] | None = None  # As the engine has it: NONE, CMD or CMD-SHELL comes first.
    interval: float | None = None
    timeout: float | None = None
    retries: int | None = None
    start_period: float | None = None


@dataclass(frozen=True, slots=True)
class ComposeService:
    """A service of a Compose file. None leaves a field to the image."""

    name: str
    sandbox: SandboxConfig | None = None  # None for the primary service, which has the task's.
    host_names: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    working_dir: str | None = None
    user: str | None = None
    healthcheck: Healthcheck = Healthcheck()
    needs: tuple[tuple[str, Condition], ...] = ()
    ports: tuple[str, ...] = ()  # Such as 80/tcp.
    restart: str = "no"  # Or "on-failure", or "always".
    keeps_input_open: bool = False
    volume_folders: tuple[str, ...] = ()  # Made if the image lacks them.
    extra_hosts: tuple[tuple[str, str], ...] = ()  # Each name, and its address in /etc/hosts.
    is_cut_off: bool = False  # Compose would let it reach nothing but the other services.
    line: int = 0


@dataclass(frozen=True, slots=True)
class Task:
    path: Path
    name: str
    digest: str
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    policy: Policy = field(default_factory=Policy)
    extra_ca: str | None = None
    credentials: tuple[CredentialSpec, ...] = ()
    production: Production = field(default_factory=Production)
    upstream_proxy: UpstreamProxy | None = None
    setup: Setup | None = None
    artifacts: tuple[str, ...] = ()  # Patterns, relative to the workspace if its place is known.
    grader: Grader | None = None
    ceiling: Ceiling | None = None  # All that are in force. No part of the digest.
    responses: tuple[Response, ...] = ()
    patterns: Thresholds = field(default_factory=Thresholds)
    alarms: tuple[Sink, ...] = ()
    compose: tuple[ComposeService, ...] = ()  # In an order in which they can start.
    waivers: tuple[Waiver, ...] = ()  # Its own. Read `waivers_in_force`.
    left_out: tuple[Path, ...] = ()  # What a certificate keeps out of the fixture and the grader.
    agent: Profile | None = None

    @property
    def runs_setup(self) -> bool:
        """If not, any `setup` only gives a build its rules and limits."""
        return bool(self.setup and self.setup.run)

    @property
    def waivers_in_force(self) -> tuple[Waiver, ...]:
        return self.ceiling.waivers_for([self.path]) if self.ceiling else self.waivers

    @property
    def ignored_waivers(self) -> list[str]:
        """A sentence for each of its own, if a ceiling sets them aside."""
        if not self.ceiling:
            return []
        return [
            f"{self.path}:{each.line}: The task's waiver of {each.finding} is ignored under a "
            f"ceiling. Ask the owners of {self.ceiling.path} for one."
            for each in self.waivers
        ]

    @property
    def sinks(self) -> list[tuple[Sink, Path]]:
        """Its ceilings' and its own, each with the file that names it."""
        return [
            *(self.ceiling.sinks if self.ceiling else ()),
            *((each, self.path) for each in self.alarms),
        ]

    @property
    def mock_files(self) -> list[Path]:
        """The host's files behind its mocks and its recording, which are not for the agent."""
        files = [path for mock in self.policy.mocks for path in mock.host_files]
        return [*files, self.policy.replay.path] if self.policy.replay else files


def under_ceiling(task: Task, ceiling: Ceiling) -> Task:
    """The task with the ceiling's `production` added to its own. Nothing is compared here."""
    policy = task.policy.under(
        Policy(each.allow, each.deny, open=each.open) for each in ceiling.layers
    )
    return with_production(replace(task, policy=policy, ceiling=ceiling), ceiling.production)


def with_production(task: Task, more: Production) -> Task:
    production = task.production | more
    return replace(task, production=production, policy=task.policy.protecting(production))


def asking_about_hosts(task: Task) -> Task:
    """The task as `run --ask` has it."""
    policy = copy(task.policy)
    # A sandbox that looked offline would never make the request that a person is shown.
    policy.asks_unlisted, policy.on_deny = True, OnDeny.EXPLAIN
    return replace(task, policy=policy)


def why_no_hosts(name: str) -> str:
    """The message for a service that Compose cuts off, in a task whose rules allow hosts."""
    return (
        f"Compose gives {name} no way out, but the rules allow hosts, and hold for every service. "
        'Remove "network_mode: none" or "internal: true", or the rules.'
    )


def check_rules_fit(task: Task, policy: Policy) -> None:
    """Raise `TaskError` if `policy`, in place of the task's, would open a cut-off service."""
    cut_off = [each for each in task.compose if each.is_cut_off]
    if cut_off and (policy.allow or policy.open):
        raise TaskError(
            task.path, (Problem(each.line, why_no_hosts(each.name)) for each in cut_off)
        )


def part_of(task: Task, service: ComposeService) -> Task:
    """One service as a task of its own, under the same rules."""
    words = (*(service.entrypoint or ()), *(service.command or ()))
    # For the analysers, which search what a task's services run for secrets.
    own = Service(" ".join(words), " ".join(service.healthcheck.test or ()), line=service.line)
    sandbox = replace(service.sandbox or task.sandbox, services=(own,))
    part = replace(task, compose=(), sandbox=sandbox)
    return replace(part, credentials=(), artifacts=()) if service.sandbox else part


def readable_under(task: Task, ceiling: Ceiling) -> list[Path]:
    """Where it may copy from with no further grant: what it may mount anywhere, it may copy."""
    recipe = task.sandbox.recipe
    own = (task.path.parent, task.path.parent.resolve(), recipe.task_folder if recipe else None)
    return [*filter(None, own), *(each.source for each in ceiling.mounts if not each.target)]


def parts_of(task: Task) -> dict[str, Task]:
    """By service, the primary one first. Any other task is its own only part, with no name."""
    services = sorted(task.compose, key=lambda each: each.sandbox is not None)
    return {each.name: part_of(task, each) for each in services} or {"": task}
