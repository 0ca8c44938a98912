"""A ceiling states the most that any task may have, and the risks that its owners accept."""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.rules import Budget, Rule
from tightbox.netpolicy.site import Production, UpstreamProxy


@dataclass(frozen=True, slots=True)
class Waiver:
    """Accepts one finding as a known risk."""

    finding: str
    """A finding's whole id: its check, a colon, and its subject."""
    reason: str
    owner: str
    expires: date
    """The last day on which it applies, in UTC."""
    line: int = 0


@dataclass(frozen=True, slots=True)
class MountGrant:
    """Permits a task to mount a host path."""

    source: Path
    """This path, or anything beneath it."""
    target: str | None = None
    """This path inside, or one beneath it. None is anywhere."""
    writable: bool = False
    line: int = 0


@dataclass(frozen=True, slots=True)
class SecretGrant:
    """Permits a task to send a real credential to some hosts."""

    real_from_env: str
    use_at: tuple[HostPattern, ...]
    line: int = 0


@dataclass(frozen=True, slots=True)
class Ceiling:
    """An empty list allows nothing."""

    path: Path
    digest: str
    production: Production = field(default_factory=Production)
    shared: tuple[HostPattern, ...] = ()
    """Hosts whose content other trials or the public can read."""
    waivers: tuple[Waiver, ...] = ()
    allow: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    """What every task must keep out, during `setup` too."""
    budget: Budget | None = None
    setup_allow: tuple[Rule, ...] | None = None
    """None leaves `setup` under `allow`."""
    setup_deny: tuple[Rule, ...] = ()
    mounts: tuple[MountGrant, ...] = ()
    workspace: tuple[Path, ...] = ()
    """With the next two: where a task may take these from, beside its own folder."""
    rootfs: tuple[Path, ...] = ()
    grader_source: tuple[Path, ...] = ()
    tools: tuple[str, ...] = ()
    credentials: tuple[SecretGrant, ...] = ()
    extra_ca: str | None = None
    upstream_proxy: UpstreamProxy | None = None
    mock_files: tuple[Path, ...] = ()
    """Where replies and recordings may come from, beside the task's folder."""
    mock_handlers: tuple[Path, ...] = ()
    """Files, or folders of files, that may run on the host."""
    mock_forwards: tuple[str, ...] = ()
