"""Reads `network.synthetic_range`, whose addresses must mean nothing else to the task."""

from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network

from tightbox.netpolicy.addresses import holds_metadata
from tightbox.netpolicy.errors import Problem
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.taskfile import scalars
from tightbox.netpolicy.taskfile.nodes import Node
from tightbox.system.layout import GATEWAY, NAME_POOL

_ADVICE = "Write one like 28.0.0.0/16."
_LARGEST, _SMALLEST = 8, 24
_UNUSABLE = {
    IPv4Network("0.0.0.0/8"): "addresses that mean this machine",
    IPv4Network("127.0.0.0/8"): "loopback",
    IPv4Network("169.254.0.0/16"): "link-local addresses",
    IPv4Network("224.0.0.0/3"): "multicast and reserved addresses",
    IPv4Network((GATEWAY, 30), strict=False): "the sandbox's own address and its gateway's",
}


def read_synthetic_range(node: Node) -> IPv4Network:
    block = scalars.read_range(node)
    if not isinstance(block, IPv4Network):
        raise node.bad_value(f"but a sandbox has only IPv4. {_ADVICE}")
    if not _LARGEST <= block.prefixlen <= _SMALLEST:
        raise node.bad_value(f"but it must be from a /{_LARGEST} to a /{_SMALLEST}. {_ADVICE}")
    for other, what in _UNUSABLE.items():
        if block.overlaps(other):
            raise node.bad_value(f"which overlaps {what} ({other}). {_ADVICE}")
    if holds_metadata(block):
        raise node.bad_value(f"which holds a cloud metadata address. {_ADVICE}")
    return block


def conflicts_with_range(policy: Policy, more_rules: Iterable[Rule] = ()) -> Iterator[Problem]:
    """A connection to such an address would be taken for one to whichever name was given it."""
    block = policy.synthetic_range
    cause = f"network.synthetic_range ({block}), whose addresses stand for names. Choose another."
    entries: list[Rule | Mock] = [*policy.allow, *policy.deny, *policy.mocks, *more_rules]
    for entry in entries:
        # Under the default range a deny rule only says what holds anyway.
        if policy.is_synthetic(entry.host.name) and not (
            block == NAME_POOL and entry in policy.deny
        ):
            yield Problem(entry.line, f"{entry.label} names {entry.host}, which lies in {cause}")
    if block == NAME_POOL:
        return
    for other in policy.production_ranges:
        if other.version == 4 and block.overlaps(other):
            yield Problem(None, f"production lists {other}, which overlaps {cause}")
    if policy.replay and (host := next(filter(policy.is_synthetic, policy.replay.hosts), None)):
        yield Problem(policy.replay.line, f"The recording holds {host}, which lies in {cause}")
