"""Describes the site where trials run. Both a task and a ceiling may state these."""

from dataclasses import dataclass
from pathlib import Path

from tightbox.netpolicy.addresses import Network
from tightbox.netpolicy.names import HostPattern


@dataclass(frozen=True, slots=True)
class Production:
    """What must be out of the sandbox's reach."""

    hosts: tuple[HostPattern, ...] = ()
    ranges: tuple[Network, ...] = ()
    paths: tuple[Path, ...] = ()

    def __or__(self, other: "Production") -> "Production":
        return Production(
            tuple(dict.fromkeys((*self.hosts, *other.hosts))),
            tuple(dict.fromkeys((*self.ranges, *other.ranges))),
            tuple(dict.fromkeys((*self.paths, *other.paths))),
        )


@dataclass(frozen=True, slots=True)
class UpstreamProxy:
    host: str
    port: int
    auth_from_env: str | None = None  # A variable of the caller that holds user:password.
    resolves: bool = False  # If so it is given names, and the address guard is its job.
