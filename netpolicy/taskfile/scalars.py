"""Reads the values that several sections share, such as durations, hosts, files and commands."""

import os
import re
import stat
from decimal import Decimal
from ipaddress import ip_interface
from pathlib import Path

from tightbox.netpolicy.addresses import Network, can_be_named_in_a_rule
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.names import (
    BadName,
    HostPattern,
    is_address,
    is_icann_suffix,
    split_authority,
)
from tightbox.netpolicy.pem import Certificate, read_certificates
from tightbox.netpolicy.rules import Budget, Rate
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.nodes import Node, Section
from tightbox.netpolicy.urls import SCHEME_PORTS, split_url

_MAX_DURATION_DAYS = 365
_MAX_BUNDLE_BYTES = 4 * 1024 * 1024

_DURATION_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) *([a-z]+) *")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *([A-Za-z]*)")
_RATE = re.compile(r"([0-9]{1,9}) *(?:r|req|requests?)? *(?:/|per ) *([0-9a-z][0-9a-z. ]*)")

# A command is one argument of the shell, and the kernel takes none of 128 KiB or more.
_MAX_COMMAND_BYTES = 100_000

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_USER_NAME = re.compile(r"[a-z_][a-z0-9_.-]{0,31}")
_SECONDS_IN = {
    unit: seconds
    for seconds, units in {
        0.001: ("ms",),
        1: ("s", "sec", "secs", "second", "seconds"),
        60: ("m", "min", "mins", "minute", "minutes"),
        3600: ("h", "hr", "hrs", "hour", "hours"),
        86400: ("d", "day", "days"),
    }.items()
    for unit in units
}
_BYTES_IN = {
    **dict.fromkeys(("", "b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}{end}": 1024**n for n, prefix in enumerate("kmgt", 1) for end in ("ib", "i")},
}


def check_version(section: Section) -> None:
    """Report a missing version and go on, but stop at another: its keys may mean anything."""
    if "version" not in section:
        with section.node.source.collect_errors():
            raise section.node.error('has no version. Start it with "version: 1".')
    elif section["version"].word() not in keys.VERSIONS:
        raise section["version"].bad_value('which this tightbox cannot read. Write "version: 1".')


def read_duration(node: Node) -> float:
    """In seconds, which is also the unit of a bare number."""
    text = node.word().lower()
    seconds = _seconds_in(f"{text}s" if re.fullmatch(r"[0-9.]+", text) else text)
    if seconds is None:
        raise node.bad_value("which is not a length of time. Write one like 90s, 10m or 1h30m.")
    if not 0 < seconds <= _MAX_DURATION_DAYS * _SECONDS_IN["d"]:
        raise node.bad_value(
            f"which is out of range. Write a time above 0 and up to {_MAX_DURATION_DAYS}d."
        )
    return seconds


def read_size(node: Node) -> int:
    """In bytes, which is also the unit of a bare number."""
    size = _SIZE.fullmatch(node.word())
    number, unit = size.groups() if size else ("", "?")
    prefix = unit[:1].upper()
    if re.fullmatch(r"[kmgtKMGT]|[KMGT]i?b", unit):
        doubt = "bits or bytes" if unit.endswith("b") else "powers of 1000 or of 1024"
        raise node.bad_value(
            f"which could count {doubt}. Write {number}{prefix}B or {number}{prefix}iB."
        )
    if unit.lower() not in _BYTES_IN:
        raise node.bad_value("which is not a size. Write one like 500KB or 5MiB.")
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", number):
        raise node.bad_value(
            "where the dot could mark thousands or a fraction. Write a whole number."
        )
    total = Decimal(number) * _BYTES_IN[unit.lower()]
    if total < 1 or (_BYTES_IN[unit.lower()] == 1 and total % 1):
        raise node.bad_value("which is out of range. Write a whole number of bytes above 0.")
    return int(total)


def read_budget(node: Node) -> Budget:
    if node.is_null or not node.value:
        raise node.error('is empty. Give it "requests", "rate" or "bytes_sent", or remove it.')
    section = node.section(keys.BUDGET)
    return Budget(
        requests=section.integer("requests") or None,
        rate=section.read("rate", _read_rate, None),
        bytes_sent=section.read("bytes_sent", read_size, None),
    )


def _read_rate(node: Node) -> Rate:
    if rate := _RATE.fullmatch(node.word().lower()):
        count, period = int(rate[1]), rate[2]
        seconds = _seconds_in(period if period[0].isdigit() else f"1{period}")
        if count and seconds:
            return Rate(count, seconds)
    raise node.bad_value("which is not a rate above 0. Write one like 10/s, 100/m or 5/30s.")


def _seconds_in(text: str) -> float | None:
    parts = _DURATION_PART.findall(text)
    if _DURATION_PART.sub("", text) or any(unit not in _SECONDS_IN for _, unit in parts):
        return None
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def read_host(node: Node, *, grants_access: bool) -> tuple[HostPattern, int | None]:
    """Read `host`, `host:port` or a URL with no path, and return the port if it names one.

    A host that grants access is held to more: where a spelling leaves doubt, it takes the narrow
    meaning or is refused. Any other takes the wide meaning.
    """
    scheme, authority, rest = split_url(node.word())
    if scheme and scheme not in SCHEME_PORTS:
        raise node.error(
            f"is a {scheme}:// URL, and only HTTP is policed. Write just a host; "
            'to pass it uninspected, add its port and "protocol: tcp".'
        )
    if "@" in authority:
        # The value is not repeated, since it may hold a password.
        bare = quoted(authority.rpartition("@")[2])
        raise node.error(f"has a user name before the host. Write {bare}.")
    pattern, port = _parse_authority(node, authority)
    if rest not in ("", "/"):
        raise node.error(_advice_on_path(pattern, authority, rest))
    if not grants_access:
        return pattern, port

    if pattern.wildcard and is_icann_suffix(pattern.name):
        raise node.bad_value(
            f'which covers domains that anyone can register. Write "*.example.{pattern.name}".'
        )
    if is_address(pattern.name) and not can_be_named_in_a_rule(pattern.name):
        raise node.bad_value(
            "a loopback, link-local, multicast or cloud metadata address. To reach a service on "
            "this machine, allow a name for it and list its range under addresses."
        )
    return pattern, port or SCHEME_PORTS.get(scheme)


def read_place_of_use(node: Node) -> HostPattern:
    """A host that may be sent a credential."""
    host, port = read_host(node, grants_access=True)
    if port and not re.fullmatch(r"(?i)https://[^:]*", node.word()):
        raise node.bad_value(f'but only the rules can limit ports. Write just "{host}".')
    return host


def read_range(node: Node) -> Network:
    try:
        interface = ip_interface(node.word())
    except ValueError:
        raise node.bad_value(
            "which is not an address or a range. Write one like 10.2.0.0/16."
        ) from None
    if int(interface.ip) != int(interface.network.network_address):
        raise node.bad_value(
            f"which could be one address or its range. Write {interface.ip} or {interface.network}."
        )
    return interface.network


def _parse_authority(node: Node, authority: str) -> tuple[HostPattern, int | None]:
    wildcard = authority.startswith("*.")
    name = authority.removeprefix("*.")
    if re.fullmatch(r"[*.]+(:.*)?", authority):
        raise node.bad_value(
            'and no rule can cover every host. Name each one, or write "*.example.com".'
        )
    if re.search(r"[\s,;]", name):
        raise node.bad_value('which is not one host. Give each host its own "- " line.')
    if name.startswith("-"):
        raise node.bad_value(f'which starts with a dash. Write "- {name[1:]}", with a space.')
    if "*" in name or name.startswith("."):
        domain = name.rpartition("*")[2].lstrip(".")
        example = domain if "." in domain else "example.com"
        raise node.bad_value(
            f'but a wildcard must be the whole first label. Write "*.{example}" for the names '
            f'beneath a domain, and "{example}" for the domain itself.'
        )
    try:
        host, port = split_authority(name)
        return HostPattern.parse(f"*.{host}" if wildcard else host), port
    except BadName as error:
        raise node.bad_value(
            f'which is not a host: {error}. Write one like "api.example.com" or "192.0.2.7:8443".'
        ) from None


def _advice_on_path(pattern: HostPattern, authority: str, rest: str) -> str:
    if is_address(pattern.name) and re.fullmatch(r"/[0-9]+", rest):
        return (
            "is a range, and a rule names one host. "
            f"Name the host, and write addresses: [{pattern}{rest}] beside it."
        )
    path = re.split(r"[?#]", rest)[0].rstrip("/*")
    return (
        f"is a URL with a path. Write {quoted(authority)} for the whole host, or "
        f"{{host: {quoted(authority)}, paths: [{quoted(path + '/**')}]}} for that part of it."
    )


def read_folder(node: Node) -> Path:
    path = node.host_path()
    if not stat.S_ISDIR(mode_of(path, node)):
        raise node.error(f"names {path}, which is not a folder. Name the folder that holds it.")
    return path


def mode_of(path: Path, node: Node) -> int:
    """The `st_mode` of the path that `node` names, which must exist."""
    try:
        return os.stat(path).st_mode
    except OSError as error:
        raise node.error(
            f"names {path}: {error.strerror}. Paths are relative to the task file."
        ) from None


def read_authorities(node: Node) -> str:
    """Return the certificates as clean PEM. Anything else in the file, such as a key, is left."""
    path = node.host_path()
    try:
        if not path.is_file():
            raise node.error(f"names {path}, which is not a file. Name a PEM file.")
        with path.open("rb") as file:
            data = file.read(_MAX_BUNDLE_BYTES + 1)
    except OSError as error:
        raise node.error(f"names {path}: {error.strerror}. Name a file you can read.") from None
    if len(data) > _MAX_BUNDLE_BYTES:
        raise node.error(f"names a file of over {_MAX_BUNDLE_BYTES >> 20} MiB. Make it smaller.")

    # PEM is ASCII, so dropping the zero bytes undoes UTF-16. A file with no block may be DER.
    text = data.replace(b"\0", b"").decode(errors="replace")
    try:
        certificates = read_certificates(text) or [Certificate(data)]
        for certificate in certificates:
            certificate.parse()
    except ValueError:
        raise node.error(
            f"names {path}, which holds no valid certificate. "
            'Name a file with a "BEGIN CERTIFICATE" block.'
        ) from None
    return "".join(certificate.pem for certificate in certificates)


def read_command(node: Node) -> str:
    if not (node.is_mapping or isinstance(node.value, str)):
        raise node.error(
            "is a list, which could be several commands or the words of one. "
            'Write one shell command, like "a --flag" or "a && b".'
        )
    command = "" if node.is_null else node.text().strip()
    if not command:
        raise node.error("is blank. Give it a shell command, or remove it.")
    if "\0" in command:
        raise node.error("has a zero byte, which no command can hold. Remove it.")
    if command.startswith("-"):
        raise node.bad_value(
            'which is an option, not a command. Write each command whole, like "a --flag".'
        )
    if len(command.encode()) > _MAX_COMMAND_BYTES:
        raise node.error(f"is over {_MAX_COMMAND_BYTES:,} bytes long. Move it into a script.")
    return command


def read_user(node: Node) -> str:
    user = node.word().lower()
    if not _USER_NAME.fullmatch(user):
        raise node.bad_value('which is not a user name. Write one like "agent".')
    return user


def check_variable_name(name: str, node: Node) -> str:
    if not _VARIABLE_NAME.fullmatch(name):
        raise node.error(
            f"names the variable {quoted(name)}, which is not valid. "
            "Use letters, digits and underscores, and do not start with a digit."
        )
    return name


def read_caller_variable(node: Node) -> str:
    """The name of a variable that holds a secret. A bad one may be the secret: never repeat it."""
    if not _VARIABLE_NAME.fullmatch(node.word()):
        raise node.error(
            "is not the name of a variable. Write just a name, like MY_SECRET, with no $ and "
            "not its value."
        )
    return node.word()
