"""What container engines give by default, and how a path of the host is named in a waiver."""

from pathlib import Path

# With the kernel's number for each.
DEFAULT_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "MKNOD": 27,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
ADMINISTRATIVE_CAPABILITIES = {"SYS_MODULE": 16, "SYS_ADMIN": 21}


def subject_of(source: Path, folder: Path | None = None) -> str:
    """From `folder` or the home, if it can be, so that it is alike on every machine."""
    for prefix, base in ((".", folder), ("~", Path.home())):
        if base and source.is_relative_to(base):
            return f"{prefix}/{source.relative_to(base)}".removesuffix("/.")
    return str(source)
