"""What an eval chooses beside its task: in a config object, or in the environment.

From an eval's config to a task, and to the places where a sample's commands run.

The network rules that a sample's metadata chooses.

The image of an eval's sandbox, made once for the pre-flight and every sample.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile
from pydantic import BaseModel, field_validator

from tightbox.api.async_sandbox import AsyncSandbox
from tightbox.audits.preflight import required_properties
from tightbox.audits.static import rules
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.static.exposure import MAX_SEARCHED, SECRET_PLACES, secret_variables
from tightbox.audits.verdict import Finding, findings_of
from tightbox.evidence.folders import state_folder
from tightbox.inspect.environment import Place
from tightbox.netpolicy.addresses import Network
from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.netpolicy.names import join_authority
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import changed_policy, covers, pieces, widens
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.task import Recipe, Task
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.compose.reader import has_services
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import FILE, LISTING, read_listing
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.gather import gather_baseline
from tightbox.system.layout import WORKSPACE
from tightbox.system.trees import list_files

_PATHS = ("policy", "certificate", "key", "evidence")

CONFIG_FILES = (
    "tightbox.yaml",
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
)

# An eval that brings no task file has Inspect's own time limits, and expects no other.
_IMPLIED_LIMITS = {"time": "168h"}

_logger = logging.getLogger(__name__)

METADATA_KEY = "tightbox"

_PLACE = Path(f'metadata["{METADATA_KEY}"]')
_SHAPE = 'Write {"allow": [...]}, {"deny": [...]} or both.'
_CHECKS_OF_RULES = {
    "egress.open-hosts": rules.open_reads,
    "blast-radius.uninspected": rules.uninspected,
    "blast-radius.shared-hosts": rules.shared_writes,
}


class TightboxConfig(BaseModel, frozen=True, extra="forbid"):
    """Paths are made absolute at once, so that `inspect eval-retry` works from any folder."""

    version: Literal[1] = 1
    """Never None: Inspect would read a config that its log left empty as a plain dict."""
    task: str | Path | None = None
    """A task file, a Dockerfile or a Compose file. None is a sandbox with no network."""
    policy: str | Path | None = None
    certificate: str | Path | None = None
    key: str | Path | None = None
    require: str | tuple[str, ...] | None = None
    evidence: str | Path | None = None

    @field_validator("task", *_PATHS)
    @classmethod
    def _absolute(cls, path: str | Path | None) -> str | None:
        if path == "":
            raise ValueError("The path is empty. Leave it out, or name one.")
        return None if path is None else str(Path(path).expanduser().absolute())

    @field_validator("require")
    @classmethod
    def _properties(cls, names: str | tuple[str, ...] | None) -> str | None:
        return None if names is None else ",".join(required_properties(names))


@dataclass(frozen=True, slots=True)
class Settings:
    source: Path | BaseModel | None
    """What describes the sandbox. A model is another provider's, such as a `ComposeConfig`."""
    policy: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    evidence: Path | None = None
    require: str | None = None


def settings_of(config: BaseModel | str | None) -> Settings:
    """The environment wins, so that a task's author cannot lift the ceiling of whoever runs it."""
    if config is None or isinstance(config, str):
        config = TightboxConfig(task=config)
    own = config if isinstance(config, TightboxConfig) else TightboxConfig()
    variables = {name: os.environ.get(f"TIGHTBOX_{name.upper()}") for name in (*_PATHS, "require")}
    chosen = TightboxConfig.model_validate(
        own.model_dump() | {name: value for name, value in variables.items() if value}
    )
    if chosen.key and not chosen.certificate:
        raise ValueError("A key is for checking a certificate. Give one too.")
    return Settings(
        source=_path(own.task) if own is config else config,
        policy=_path(chosen.policy),
        certificate=_path(chosen.certificate),
        key=_path(chosen.key),
        evidence=_path(chosen.evidence),
        require=None if chosen.require is None else str(chosen.require),
    )


def _path(text: str | Path | None) -> Path | None:
    return None if text is None else Path(text)


def image_of(task: Task, given_up: Future[None] | None = None) -> tuple[str, dict[str, Any]]:
    """Its digest and its settings. Blocks. A build is broken off once `given_up` is done."""
    # Imported here so that native evals start without the engine's client.
    from tightbox.sandboxes.docker.images import image_for

    spec = task.sandbox
    found = image_for(task, list(hidden_from_agent(task, None).values()), given_up)
    baseline = gather_baseline(replace(task, sandbox=replace(spec, image=found["Id"], build=None)))
    try:
        if spec.build and spec.recipe:
            _refuse_copied_secrets(task, spec.build, baseline.entries["system"].path / LISTING)
    finally:
        baseline.release()
    return found["Id"], found.get("Config") or {}


def _refuse_copied_secrets(task: Task, folder: Path, listing: Path) -> None:
    """The pre-flight gets only the image, whose files it does not search.

    Nor can it be given the folder: Inspect's `.env` lies there, whether or not it is copied.
    """
    if not (secret := dict(_secret_files(folder, secret_variables(os.environ, task)))):
        return
    copies = [
        f"{path} in the image is a copy of {secret[item.content]}."
        for path, item in read_listing(listing).items()
        if item.kind == FILE and item.content in secret
    ]
    if copies:
        heading = f"The image built from {folder} has a secret of yours, so no sample was run:"
        remedy = "List the file in .dockerignore, and plant a credential in its place."
        raise SandboxError("\n  ".join([heading, *copies, remedy]))


def _secret_files(folder: Path, variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The digest of each, and what it is."""
    places = [os.path.realpath(Path.home() / each) for each in SECRET_PLACES]
    for name, status in list_files(folder):
        if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_SEARCHED):
            continue
        # What the caller cannot read was not sent to the engine.
        with suppress(OSError):
            content = (path := folder / name).read_bytes()
            held = [each for each, value in variables.items() if os.fsencode(value) in content]
            if held or any(f"{path}/".startswith(f"{place}/") for place in places):
                what = f"{path}, which holds your {', '.join(held)}" if held else str(path)
                yield hashlib.sha256(content).hexdigest(), what


class Layout(Protocol):
    """What each sample gets. One trial holds all of its places."""

    @property
    def task(self) -> Task: ...

    def settled(self, given_up: Future[None] | None = None) -> Layout:
        """With its images built, for the pre-flight and every sample to use. It may block."""

    async def places(self, box: AsyncSandbox, stack: AsyncExitStack) -> dict[str, Place]:
        """By name, the default first. `stack` is unwound just before `box` is closed."""


def layout_of(settings: Settings) -> Layout:
    """For all but Compose files. It reads files, and starts nothing."""
    source = settings.source
    if source is None:
        return Single(implied_task("inspect", {}, settings))
    if not isinstance(source, Path):
        raise SandboxError(
            f"A {type(source).__name__} is no config for tightbox. Give a path or a TightboxConfig."
        )
    if is_dockerfile(str(source)):
        return FromDockerfile.of(source, settings)
    return Single(load_under(source, settings.policy))


def implied_task(name: str, sandbox: dict[str, Any], settings: Settings) -> Task:
    """A task with no network. It is kept as a file, which `tightbox audit` and `run` can take."""
    text = json.dumps(
        {"version": 1, "name": name, "sandbox": {"limits": _IMPLIED_LIMITS} | sandbox}, indent=2
    )
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    path = state_folder() / "inspect" / digest / "task.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Another eval may be reading it.
    draft = path.with_suffix(f".{os.urandom(4).hex()}")
    draft.write_text(text + "\n")
    draft.replace(path)
    return load_under(path, settings.policy)


@dataclass(frozen=True, slots=True)
class Single:
    task: Task
    folder: str = WORKSPACE
    user: str | None = None

    def settled(self, given_up: Future[None] | None = None) -> Layout:
        spec = self.task.sandbox
        if not spec.capabilities.runs_image or spec.workspace:
            return self
        # A task that goes beyond its ceiling has nothing made for it. The pre-flight says why.
        if self.task.ceiling and unwaived_findings(self.task):
            return self
        return replace(self, folder=image_of(self.task, given_up)[1].get("WorkingDir") or WORKSPACE)

    async def places(self, box: AsyncSandbox, stack: AsyncExitStack) -> dict[str, Place]:
        return {"default": Place(box, self.folder, self.user)}


@dataclass(frozen=True, slots=True)
class FromDockerfile:
    task: Task
    settings: Settings

    @classmethod
    def of(cls, path: Path, settings: Settings) -> FromDockerfile:
        if not path.is_file():
            raise SandboxError(f"{path} does not exist.")
        # No task file can say this, so the one that is kept has a stand-in for the image.
        task = implied_task("dockerfile", {"backend": "docker", "image": "unbuilt"}, settings)
        spec = replace(
            task.sandbox, image=None, build=path.parent.resolve(), recipe=Recipe(path.name)
        )
        return cls(replace(task, path=path, sandbox=spec), settings)

    def settled(self, given_up: Future[None] | None = None) -> Layout:
        # The image is named by its digest from here on. Inspect often writes its logs into the
        # folder, which would otherwise be built again for each sample.
        image, config = image_of(self.task, given_up)
        if config.get("Entrypoint"):
            _logger.warning("tightbox does not run the ENTRYPOINT of %s.", self.settings.source)
        task = implied_task("dockerfile", {"backend": "docker", "image": image}, self.settings)
        return Single(task, config.get("WorkingDir") or "/", config.get("User") or None)

    async def places(self, box: AsyncSandbox, stack: AsyncExitStack) -> dict[str, Place]:
        raise SandboxError("The Dockerfile has not been built.")


def is_compose(settings: Settings) -> bool:
    if not isinstance(path := settings.source, Path):
        return isinstance(path, ComposeConfig)
    return is_compose_yaml(str(path)) or (path.is_file() and has_services(path))


def chosen_policy(
    task: Task, metadata: Mapping[str, object], *, is_certified: bool
) -> Policy | None:
    """None if the sample chose nothing. Its `allow` replaces the task's, and its `deny` adds."""
    if (chosen := metadata.get(METADATA_KEY)) is None:
        return None
    if not isinstance(chosen, Mapping):
        raise _refusal(f"It is a {type(chosen).__name__}. {_SHAPE}")
    if unknown := [key for key in chosen if key not in ("allow", "deny")]:
        raise _refusal(*(f'"{key}" is not a known key. {_SHAPE}' for key in unknown))
    try:
        read = changed_policy(task.policy, chosen.get("allow"), chosen.get("deny") or [])
    except TaskError as error:
        raise TaskError(_PLACE, error.problems) from None
    allow = read.allow if "allow" in chosen else task.policy.allow
    policy = task.policy.with_rules(allow, (*task.policy.deny, *read.deny))
    if causes := _excesses(task, policy, is_certified):
        raise _refusal(*causes)
    return policy


def _excesses(task: Task, policy: Policy, is_certified: bool) -> list[str]:
    new_addresses = set(policy.direct_endpoints()) - set(task.policy.direct_endpoints())
    causes = [
        f"{join_authority(*each)} is an address that the task does not name. Use a host's name."
        for each in sorted(new_addresses)
    ]
    causes += [
        f"{rule.host} would reach {block}, addresses that the task does not open to this rule."
        for rule in policy.allow
        for block in rule.addresses
        if not all(_is_opened(task, piece, block) for piece in pieces(rule))
    ]
    # What the task itself exceeds is the pre-flight's to report.
    own = {each.id for each in _findings(task)}
    found = _findings(replace(task, policy=policy, setup=None))
    causes += [f"{each.evidence} Finding: {each.id}" for each in found if each.id not in own]
    if is_certified and widens(policy, task.policy):
        causes.append("These rules may let out more than the certified ones. Narrow them.")
    return causes


def _is_opened(task: Task, piece: Rule, block: Network) -> bool:
    """A dataset can point a name of its own at the host, so a range goes with its rule."""
    return any(
        block.network_address in wide and block.broadcast_address in wide
        for rule in task.policy.allow
        if covers(rule, piece)
        for wide in rule.addresses
    )


def _findings(task: Task) -> list[Finding]:
    """Of those checks of the pre-flight that read the rules, which need no sandbox."""
    waivers = task.ceiling.waivers if task.ceiling else ()
    found = unwaived_findings(task)
    for check, analyser in _CHECKS_OF_RULES.items():
        found += [each for each in findings_of(check, analyser(task), waivers) if not each.waiver]
    return found


def _refusal(*causes: str) -> TaskError:
    return TaskError(_PLACE, [Problem(None, cause) for cause in causes])
