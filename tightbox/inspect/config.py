"""An eval makes its choices, beside its task, in a config object or in the environment."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from inspect_ai.util import ComposeConfig, is_compose_yaml
from pydantic import BaseModel, field_validator

from tightbox.audits.preflight import required_properties
from tightbox.evidence.keys import paths_of
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Setup
from tightbox.netpolicy.taskfile.imposed import VARIABLE
from tightbox.netpolicy.taskfile.network import changed_policy
from tightbox.sandboxes.compose.reader import has_services

_PATHS = ("policy", "certificate", "evidence")
CONFIG_FILES = (
    "tightbox.yaml",
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
)


class BuildRules(BaseModel, frozen=True, extra="forbid"):
    """What a build's steps may reach, as in a task's `setup`. Each rule is in its short form."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    open: bool = False

    def as_setup(self) -> Setup:
        try:
            rules = changed_policy(Policy(), list(self.allow), list(self.deny))
        except TaskError as error:
            raise TaskError(Path("TightboxConfig.setup"), error.problems) from None
        return Setup((), rules.allow, rules.deny, open=self.open)


class TightboxConfig(BaseModel, frozen=True, extra="forbid"):
    """The config of the `tightbox` sandbox.

    Paths are made absolute at once, so that `inspect eval-retry` works from any folder.
    """

    version: Literal[1] = 1
    """Never None: Inspect would read a config that its log left empty as a plain dict."""
    task: str | Path | None = None
    """A task file, a Dockerfile or a Compose file. None is a sandbox with no network."""
    policy: str | Path | None = None
    certificate: str | Path | None = None
    key: str | Path | tuple[str | Path, ...] | None = None
    require: str | tuple[str, ...] | None = None
    evidence: str | Path | None = None
    sudo: bool | None = None
    """As `sandbox.sudo`, for whatever is not a task file."""
    setup: BuildRules | None = None
    """For a Dockerfile's or a Compose file's builds, which otherwise reach any public host."""

    @field_validator("task", *_PATHS)
    @classmethod
    def _absolute(cls, path: str | Path | None) -> str | None:
        if path == "":
            raise ValueError("The path is empty. Leave it out, or name one.")
        return None if path is None else str(Path(path).expanduser().absolute())

    @field_validator("key")
    @classmethod
    def _each_absolute(cls, key: str | Path | tuple[str | Path, ...] | None) -> object:
        return tuple(map(cls._absolute, key)) if isinstance(key, tuple) else cls._absolute(key)

    @field_validator("require")
    @classmethod
    def _properties(cls, names: str | tuple[str, ...] | None) -> str | None:
        return None if names is None else ",".join(required_properties(names))


@dataclass(frozen=True, slots=True)
class Settings:
    """What the config and the environment choose together."""

    source: Path | BaseModel | None
    """What describes the sandbox. A model is another provider's, such as a `ComposeConfig`."""
    policy: Path | None = None
    certificate: Path | None = None
    key: tuple[Path, ...] | None = None
    evidence: Path | None = None
    require: str | None = None
    sudo: bool = False
    setup: Setup | None = None


def settings_of(config: BaseModel | str | None) -> Settings:
    """The environment wins, so that a task's author cannot lift the terms of whoever runs it."""
    if config is None or isinstance(config, str):
        config = TightboxConfig(task=config)
    own = config if isinstance(config, TightboxConfig) else TightboxConfig()
    if ceiling := os.environ.get(VARIABLE, "").strip():
        # It is imposed above the config's, and read again after Inspect has changed folder.
        os.environ[VARIABLE] = str(Path(ceiling).expanduser().absolute())
    names = ("certificate", "key", "evidence", "require", "sudo")
    variables = {name: os.environ.get(f"TIGHTBOX_{name.upper()}") for name in names}
    chosen = TightboxConfig.model_validate(
        own.model_dump() | {name: value for name, value in variables.items() if value}
    )
    if chosen.key and not chosen.certificate:
        raise ValueError("A key is for checking a certificate. Give one too.")
    return Settings(
        source=_path(own.task) if own is config else config,
        policy=_path(chosen.policy),
        certificate=_path(chosen.certificate),
        key=None if chosen.key is None else tuple(paths_of(chosen.key)),
        evidence=_path(chosen.evidence),
        require=None if chosen.require is None else str(chosen.require),
        sudo=bool(chosen.sudo),
        setup=chosen.setup.as_setup() if chosen.setup else None,
    )


def _path(text: str | Path | None) -> Path | None:
    return None if text is None else Path(text)


def is_compose(settings: Settings) -> bool:
    if not isinstance(path := settings.source, Path):
        return isinstance(path, ComposeConfig)
    return is_compose_yaml(str(path)) or (path.is_file() and has_services(path))
