"""A ceiling states the most that any task may have, and the risks that its owners accept."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from tightbox.netpolicy.artifacts import ArtifactPatterns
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
    tasks: tuple[Path, ...] = ()
    """Patterns of the files that it is for. A name would not do: a task's author chooses it."""

    def covers(self, files: Collection[Path]) -> bool:
        """Whether it is for the workload that these files define. A command prefix has none."""
        if not self.tasks:
            return True
        scope = ArtifactPatterns([str(each) for each in self.tasks])
        return bool(files) and all(scope.matches(str(each)) for each in files)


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
    lower: tuple["Ceiling", ...] = ()
    """The other ceilings in force, which can only tighten this one."""

    @property
    def layers(self) -> tuple["Ceiling", ...]:
        """Every ceiling in force, the highest first. A workload must satisfy each."""
        return (self, *self.lower)

    def own_waivers(self, files: Collection[Path]) -> tuple[Waiver, ...]:
        """This layer's, for the workload that these files define."""
        return tuple(each for each in self.waivers if each.covers(files))

    def waivers_for(self, files: Collection[Path]) -> tuple[Waiver, ...]:
        """Those that every layer grants, each until the first of them lapses."""
        agreed = self.own_waivers(files)
        for layer in self.lower:
            by_day = sorted(layer.own_waivers(files), key=lambda each: each.expires)
            last = {each.finding: each for each in by_day}
            agreed = tuple(
                min(each, last[each.finding], key=lambda each: each.expires)
                for each in agreed
                if each.finding in last
            )
        return agreed
