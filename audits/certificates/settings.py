"""Digests a task's or a ceiling's settings one by one, spelt alike in every checkout.

Every part of the stored form is walked, so that a new key cannot be left unbound by oversight. Free
text may hold a secret: it is shown only for the keys named here, and its digest is salted.
"""

import hmac
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

from tightbox.netpolicy.ceiling import Ceiling, MountGrant, SecretGrant, Waiver
from tightbox.netpolicy.credentials import CredentialSpec
from tightbox.netpolicy.digest import wire_form
from tightbox.netpolicy.images import LocalImage
from tightbox.netpolicy.names import HostPattern, join_authority
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Budget, Mock, Rule
from tightbox.netpolicy.site import Production, UpstreamProxy
from tightbox.netpolicy.task import Grader, Limits, Mount, SandboxConfig, Setup, Task, Tool
from tightbox.system.sealed import Span

_SECTIONS = (Task, Ceiling, SandboxConfig, Setup, Grader, Limits, Production)
# These say where things are, or what they are called. The content of the folders is bound instead.
_UNBOUND = ("path", "name", "digest", "ceiling", "sandbox.workspace", "left_out")
_SHOWN_TEXT = (
    *("backend", "user", "score", "artifacts", "tools", "image", "runtime"),
    *("workdir", "storage", "sees"),
)
_AS_WRITTEN = {
    "policy": "network",
    "network.mocks": "mocks",
    "network.replay": "replay",
    "extra_ca": "network.upstream.extra_ca",
    "upstream_proxy": "network.upstream.proxy",
    "sandbox.time_limit": "sandbox.limits.time",
    "setup.time_limit": "setup.limits.time",
    "grader.time_limit": "grader.limits.time",
}
_AS_WRITTEN_IN_A_CEILING = _AS_WRITTEN | {
    **{key: f"network.{key}" for key in ("allow", "deny", "open", "budget")},
    **{key: f"sandbox.{key}" for key in ("workspace", "rootfs", "tools")},
    "setup_open": "setup.open",
    "may_sudo": "sandbox.sudo",
    "mock_files": "mocks.files",
    "mock_handlers": "mocks.handlers",
    "mock_forwards": "mocks.forward",
    **{key: key.replace("_", ".") for key in ("setup_allow", "setup_deny", "grader_source")},
}


@dataclass(frozen=True, slots=True)
class Setting:
    """One value: its salted digest, its text if that may be shown, and its line."""

    digest: str
    text: str | None = None
    line: int = 0


type Settings = dict[str, list[Setting]]
"""By key: a list's entries, or the one value."""


def settings_of(whole: Task | Ceiling, salt: str) -> Settings:
    return dict(_Reader(whole, salt).walk("", whole))


class _Reader:
    def __init__(self, whole: Task | Ceiling, salt: str) -> None:
        self._salt = salt.encode()
        self._whole = whole
        self._names = _AS_WRITTEN if isinstance(whole, Task) else _AS_WRITTEN_IN_A_CEILING
        self._folder = folder = whole.path.parent
        roots = (each for each in (folder, *folder.parents) if os.path.lexists(each / ".git"))
        self._checkout = next(roots, folder)

    def walk(self, key: str, value: Any) -> Iterator[tuple[str, list[Setting]]]:
        is_derived = key == "network.production_ranges" and value == self._whole.production.ranges
        if key == "sandbox.workdir" and isinstance(self._whole, Task):
            primary = (each for each in self._whole.compose if each.sandbox is None)
            is_derived = any(each.working_dir == value for each in primary)
        if key in _UNBOUND or value is None or is_derived:
            return
        key = self._names.get(key, key)
        if isinstance(value, (*_SECTIONS, Policy, Mapping)):
            for name, part in _parts(value).items():
                yield from self.walk(f"{key}.{name}".removeprefix("."), part)
        elif not isinstance(value, tuple):
            yield key, [self._setting(key, value)]
        elif value:
            yield key, [self._setting(key, each) for each in value]
        elif key == "setup.allow" and isinstance(self._whole, Ceiling):
            # Narrower than leaving the key out.
            yield key, [Setting("", "nothing")]

    def _setting(self, key: str, value: object) -> Setting:
        if key == "sandbox.image" and (local := LocalImage.parse(str(value))):
            value = str(replace(local, path=self._spelt(Path(local.path))))
        content = json.dumps([key, value], default=self._plain, sort_keys=True)
        digest = hmac.new(self._salt, content.encode(), "sha256").hexdigest()
        return Setting(digest, self._text(key, value), getattr(value, "line", 0))

    def _plain(self, value: object) -> object:
        if is_dataclass(value):
            return _parts(value)
        if isinstance(value, Span):
            return self._plain(value[:])
        if isinstance(value, Path):
            return self._spelt(value)
        return value.hex() if isinstance(value, bytes) else str(value)

    def _spelt(self, path: Path) -> str:
        if path.is_relative_to(self._checkout):
            return os.path.join(".", os.path.relpath(path, self._folder)).replace("./..", "..", 1)
        home = Path.home().resolve()
        return f"~/{path.relative_to(home)}" if path.is_relative_to(home) else str(path)

    def _text(self, key: str, value: object) -> str | None:
        match value:
            case Rule() | Mock() | Budget():
                return value.describe()
            case Mount() | MountGrant():
                access = "writable" if value.writable else "read-only"
                return f"{self._spelt(value.source)} at {value.target or 'any path'}, {access}"
            case CredentialSpec():
                return f"{value.name} ({value.kind})"
            case SecretGrant():
                return f"{value.real_from_env} at {' '.join(map(str, value.use_at))}"
            case Waiver():
                return f"{value.finding}, until {value.expires}"
            case UpstreamProxy():
                return join_authority(value.host, value.port)
            case Tool():
                return value.name
            case Path():
                return self._spelt(value)
            case float():
                return f"{value:g}"
            case Enum() | int() | HostPattern():
                return str(value)
        is_shown = key.rpartition(".")[2] in _SHOWN_TEXT and not key.startswith("sandbox.env.")
        return str(value) if is_shown or key == "production.ranges" else None


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    # A label says where a rule stands in its list.
    return {name: part for name, part in wire_form(value).items() if name != "label"}
