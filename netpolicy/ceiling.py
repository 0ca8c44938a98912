"""A ceiling states the most that any task may have, and the risks that its owners accept."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import reduce
from operator import or_
from pathlib import Path

from tightbox.netpolicy.artifacts import ArtifactPatterns
from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.images import ImagePattern
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.rules import Budget, Rule
from tightbox.netpolicy.sinks import Sink
from tightbox.netpolicy.site import Production, UpstreamProxy

TIERS = ("shared-kernel", "gvisor")
"""From the weakest up."""
BUILD_SUBJECT = "sandbox.build"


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
        # A link to a task is another task, whose paths lead from the link's own folder.
        places = (f"{os.path.realpath(each.parent)}/{each.name}" for each in files)
        return bool(files) and all(map(scope.matches, places))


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
class Maximum:
    """The most that one limit may be, in seconds, bytes or a count."""

    section: str
    """`sandbox`, `setup` or `grader`."""
    name: str
    value: float
    line: int = 0


@dataclass(frozen=True, slots=True)
class CertificateRules:
    """Whether trials need a certificate, and whose count. The files are read at each use."""

    required: bool = False
    keys: tuple[Path, ...] = ()
    revoked: tuple[Path, ...] = ()


@dataclass(frozen=True, slots=True)
class Ceiling:
    """An empty list of grants allows nothing. A demand that is left out asks nothing."""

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
    tier: str | None = None
    """The weakest that is allowed."""
    images: tuple[ImagePattern, ...] | None = None
    may_build: bool | None = None
    may_sudo: bool = False
    open: bool = False
    """Whether it allows every public host that `allow` does not name."""
    setup_open: bool | None = None
    maxima: tuple[Maximum, ...] = ()
    alarms: tuple[Sink, ...] = ()
    certificates: CertificateRules | None = None
    origin: str = ""
    """Why it is in force, such as "imposed on this machine"."""
    stack: tuple["Ceiling", ...] = ()
    """Set only by `stacked`. Read `layers`."""

    @property
    def layers(self) -> tuple["Ceiling", ...]:
        """Every ceiling in force, the highest first. A workload must satisfy each."""
        return self.stack or (self,)

    @property
    def sinks(self) -> list[tuple[Sink, Path]]:
        """Those of every layer, each with the file that names it."""
        return [(sink, layer.path) for layer in self.layers for sink in layer.alarms]

    def describe(self) -> str:
        """Names each layer, and why it is in force."""
        return " and ".join(
            f"the ceiling {each.path}" + f" ({each.origin})" * bool(each.origin)
            for each in self.layers
        )

    def open_except(self, *, in_setup: bool) -> tuple[Rule, ...] | None:
        """The rules that govern their hosts in this layer's open network, if it has one."""
        if in_setup and (self.setup_open is not None or self.setup_allow is not None):
            return (self.setup_allow or ()) if self.setup_open else None
        return self.allow if self.open else None

    def maxima_of(self, section: str) -> dict[str, float]:
        """This layer's. Those of the sandbox also bound `setup` and the grader, unless replaced."""
        return {
            each.name: each.value
            for wanted in ("sandbox", section)
            for each in self.maxima
            if each.section == wanted
        }

    def allows_build(self, files: Collection[Path]) -> bool:
        finding, today = f"blast-radius.ceiling:{BUILD_SUBJECT}", datetime.now(UTC).date()
        return all(
            layer.may_build
            or any(w.finding == finding and w.expires >= today for w in layer.own_waivers(files))
            for layer in self.layers
        )

    def own_waivers(self, files: Collection[Path]) -> tuple[Waiver, ...]:
        """This layer's, for the workload that these files define."""
        return tuple(each for each in self.waivers if each.covers(files))

    def waivers_for(self, files: Collection[Path]) -> tuple[Waiver, ...]:
        """Those that every layer grants, each until the first of them lapses."""
        agreed = self.layers[0].own_waivers(files)
        for layer in self.layers[1:]:
            by_day = sorted(layer.own_waivers(files), key=lambda each: each.expires)
            last = {each.finding: each for each in by_day}
            agreed = tuple(
                min(each, last[each.finding], key=lambda each: each.expires)
                for each in agreed
                if each.finding in last
            )
        return agreed


def stacked(ceilings: Iterable[Ceiling]) -> Ceiling | None:
    """One that stands for all of these, which come highest first.

    Its own grants are the highest layer's, and its `production` and `shared` are every layer's.
    """
    distinct: dict[tuple[str, Path], Ceiling] = {}
    for layer in (layer for each in ceilings for layer in each.layers):
        distinct.setdefault((layer.digest, layer.path.parent), layer)
    layers = tuple(distinct.values())
    if len(layers) < 2:
        return layers[0] if layers else None
    return replace(
        layers[0],
        digest=digest_of({"ceilings": [each.digest for each in layers]}, Path()),
        production=reduce(or_, (each.production for each in layers)),
        shared=tuple(dict.fromkeys(host for each in layers for host in each.shared)),
        stack=layers,
    )
