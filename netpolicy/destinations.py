"""Where a trial's connections may lead at all, whatever they carry.

The broker judges by this, and not by `Policy`, so that it need trust little code. It allows all
that the policy could allow for some request, and nothing else.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tightbox.netpolicy.addresses import Network, destination_of, is_off_limits, is_public
from tightbox.netpolicy.names import (
    BadName,
    HostPattern,
    is_address,
    is_public_name,
    normalise_host,
    parent_domains,
)

ANY_PORT = 0


@dataclass(frozen=True, slots=True)
class Destinations:
    """With no arguments, there are none."""

    allowed: Mapping[tuple[HostPattern, int], frozenset[Network]] = field(default_factory=dict)
    """By host and port, the non-public ranges that the name may lead into."""
    denied: frozenset[tuple[HostPattern, int]] = frozenset()
    forwards: frozenset[tuple[str, int]] = frozenset()
    """The local servers of mocks."""
    production_hosts: frozenset[HostPattern] = frozenset()
    closed_ranges: tuple[Network, ...] = ()
    asks_unlisted: bool = False
    open_except: frozenset[HostPattern] | None = None
    """Of an open network, the hosts that rules or mocks name, which keep to those."""

    def allows_host(self, host: str, port: int, *, is_approved: bool = False) -> bool:
        """`is_approved` if a person has allowed this host and port."""
        try:
            if normalise_host(host) != host:
                return False
        except BadName:
            return False
        patterns = _patterns_for(host)
        if any((each, at) in self.denied for each in patterns for at in (port, ANY_PORT)):
            return False
        if not self.production_hosts.isdisjoint(patterns):
            return False
        is_listed = any((each, port) in self.allowed for each in patterns) or self.opens(host)
        return is_listed or (is_approved and self.asks_unlisted and not is_address(host))

    def opens(self, host: str) -> bool:
        """Whether the network is open, and that is all that allows this host."""
        named = self.open_except
        return named is not None and is_public_host(host) and named.isdisjoint(_patterns_for(host))

    def allows_address(self, host: str, port: int, address: str) -> bool:
        """For an address that an allowed host resolved to."""
        if self._is_closed(address):
            return False
        destination = destination_of(address)
        if (HostPattern(str(destination)), port) in self.denied and self.opens(host):
            return False
        opened = (self.allowed.get((each, port), ()) for each in _patterns_for(host))
        return is_public(destination) or any(destination in b for each in opened for b in each)

    def allows_forward(self, address: str, port: int) -> bool:
        return (address, port) in self.forwards and not self._is_closed(address)

    def _is_closed(self, address: str) -> bool:
        destination = destination_of(address)
        return (
            is_off_limits(destination)
            or (HostPattern(str(destination)), ANY_PORT) in self.denied
            or any(destination in block for block in self.closed_ranges)
        )


def is_public_host(host: str) -> bool:
    return is_public(host) if is_address(host) else is_public_name(host)


def _patterns_for(host: str) -> list[HostPattern]:
    return [HostPattern(host), *(HostPattern(each, True) for each in parent_domains(host))]
