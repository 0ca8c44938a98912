"""Host names. Rules and requests pass through the same normaliser, so spellings cannot differ."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv6Address
from typing import Any, Self

import idna

MAX_NAME_LENGTH = 253
MAX_LABEL_LENGTH = 63
# Mapping can shorten a name, so the bound on the work is looser than the bound on the result.
_MAX_INPUT_LENGTH = 1024

_STRAY_CHARACTER = re.compile(r"[^a-z0-9_.-]")
# Resolvers read a name that ends in such a label as an IPv4 address: 0x7f.1, 2130706433.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PORT = re.compile(r"[0-9]{1,5}")
# Domains that mean something only inside one network: reserved ones (RFC 6761, 6762, 7686, 9476),
# those that companies and clusters use by habit, and clouds' names for their metadata services.
PRIVATE_DOMAINS = (
    *("localhost", "localdomain", "local", "internal", "arpa", "invalid", "onion", "alt"),
    *("intranet", "private", "corp", "home", "lan", "svc", "consul"),
    *("metadata.goog", "metadata.tencentyun.com", "metadata.cloud.ibm.com"),
)


class BadName(ValueError):
    """Not a host. The message is a clause that says why, and never repeats the text."""


def normalise_host(text: str) -> str:
    """Return the one spelling of a host: lower-case A-labels, or a canonical IP address."""
    if len(text) > _MAX_INPUT_LENGTH:
        raise BadName(f"it is longer than {MAX_NAME_LENGTH} characters")
    if text.startswith("[") and text.endswith("]"):
        return _normalise_ipv6(text[1:-1])
    if ":" in text:
        return _normalise_ipv6(text)

    name = text.lower() if text.isascii() else _map_unicode(text)
    labels = [_to_ascii(label) for label in name.removesuffix(".").split(".")]
    name = ".".join(labels)
    if not name:
        raise BadName("it is empty")
    if stray := _STRAY_CHARACTER.search(name):
        raise BadName(f"it contains {stray[0]!r}")
    if "" in labels:
        raise BadName("it has a dot with no label before it")
    if len(name) > MAX_NAME_LENGTH:
        raise BadName(f"it is longer than {MAX_NAME_LENGTH} characters")
    if max(map(len, labels)) > MAX_LABEL_LENGTH:
        raise BadName(f"it has a label longer than {MAX_LABEL_LENGTH} characters")
    if _NUMBER.fullmatch(labels[-1]):
        try:
            return str(IPv4Address(name))
        except ValueError:
            raise BadName("it ends in a number but is not a plain IPv4 address") from None
    return name


def split_authority(text: str) -> tuple[str, int | None]:
    """Split `host[:port]` into a normalised host and its port, if it has one."""
    if "@" in text:
        raise BadName("it contains a user name")
    host, colon, port = text.rpartition(":")
    bare_ipv6 = ":" in host and not host.endswith("]")
    if not colon or bare_ipv6:
        return normalise_host(text), None
    host = normalise_host(host)
    if port and not (_PORT.fullmatch(port) and 1 <= int(port) <= 65535):
        raise BadName("its port is not a number from 1 to 65535")
    return host, int(port) if port else None


def join_authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_address(host: str) -> bool:
    """Whether a normalised host is an IP address. No normalised name ends in a number."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def is_public_name(name: str) -> bool:
    """Whether a normalised name could be one of the internet's. Its addresses may still not be."""
    return "." in name and {name, *parent_domains(name)}.isdisjoint(PRIVATE_DOMAINS)


def parent_domains(host: str) -> Iterator[str]:
    """Yield `b.test` and then `test` for `a.b.test`: the domains whose wildcard covers it."""
    if not is_address(host):
        while host := host.partition(".")[2]:
            yield host


@dataclass(frozen=True, slots=True)
class HostPattern:
    """One host, or with `wildcard` every name beneath it but never the name itself."""

    name: str
    wildcard: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        wildcard = text.startswith("*.")
        name = normalise_host(text.removeprefix("*."))
        if wildcard and is_address(name):
            raise BadName("an address cannot have a wildcard")
        return cls(name, wildcard)

    def matches(self, host: str) -> bool:
        return host.endswith(f".{self.name}") if self.wildcard else host == self.name

    def overlaps(self, other: Self) -> bool:
        """Whether some host matches both patterns."""
        if self.name == other.name:
            return self.wildcard == other.wildcard
        return self.matches(other.name) or other.matches(self.name)

    def __str__(self) -> str:
        return f"*.{self.name}" if self.wildcard else self.name


def is_icann_suffix(name: str) -> bool:
    """Whether anyone can register a domain beneath it, as beneath `com` or `co.uk`."""
    with suppress(UnicodeError):
        # The list is in Unicode, and encoding all of it would take most of a tenth of a second.
        name = ".".join(
            label[4:].encode().decode("punycode") if label.startswith("xn--") else label
            for label in name.split(".")
        )
    return bool(_public_suffixes().is_public(name))


@cache
def _public_suffixes() -> Any:
    from publicsuffixlist import PublicSuffixList  # Slow to load, and only wildcards need it.

    # Privately run suffixes, such as a CDN's, and unregistered ones, such as .internal, are
    # things that people do mean to allow.
    return PublicSuffixList(only_icann=True, accept_unknown=False, accept_encoded_idn=False)


def _normalise_ipv6(text: str) -> str:
    try:
        address = IPv6Address(text)
    except ValueError:
        raise BadName("it is neither a name nor an IPv6 address") from None
    if address.scope_id:
        raise BadName("it names a network interface")
    return str(address.ipv4_mapped or address)


def _map_unicode(text: str) -> str:
    try:
        return idna.uts46_remap(text, std3_rules=False)
    except ValueError:
        raise BadName("it contains a character that no host name may have") from None


def _to_ascii(label: str) -> str:
    if label.isascii() and not label.startswith("xn--"):
        return label
    try:
        encoded = idna.alabel(idna.ulabel(label)).decode("ascii")
    except ValueError:
        raise BadName("it is not a valid internationalised name") from None
    # Punycode has redundant spellings, which would be one name here and another in DNS.
    if label.isascii() and encoded != label:
        raise BadName("it is not a valid internationalised name")
    return encoded
