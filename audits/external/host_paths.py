"""These findings follow from showing a sandbox a path of the host, however that was asked for."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tightbox.audits.static.reach import entries_beneath
from tightbox.audits.static.secrets import SECRET_PLACES
from tightbox.audits.verdict import Detection
from tightbox.netpolicy.ceiling import Ceiling

ENGINE_SOCKETS = (
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/run/crio/crio.sock",
)
_WHOLE_HOST = ("/etc/passwd", "/run", "/proc", "/sys", "/dev", "/var/lib/docker")
# These count by name, since a file may be audited on a machine that lacks them.
_PART_OF_THE_HOST = re.compile(
    r"/(home(/[^/]+)?|root|var/lib/docker/[^/]+|(proc|sys)/.+"
    r"|dev/(?!(null|zero|full|u?random|tty|shm/.+)$).+)"
)
_ANY_HOME = re.compile(r"/(root|(home|Users)/[^/]+)(?=/)")
_SOCKET_NAME = re.compile(
    r".*(\.sock(et)?(\.raw)?|_socket|/\.X11-unix(/.*)?)|(/var)?/run/(user|dbus)(/.*)?"
)


@dataclass(frozen=True, slots=True)
class Share:
    """A path of the host that is mounted in a sandbox."""

    source: Path
    target: str
    writable: bool
    subject: str
    """Names it in a waiver."""
    file: Path | None = None
    line: int | None = None
    covered: tuple[Path, ...] = ()
    """Paths beneath it over which something else is mounted."""

    def detection(self, channel: str, evidence: str, remedy: str, detail: str = "") -> Detection:
        place = f"{self.file}:{self.line}: " if self.file else ""
        file = str(self.file) if self.file else None
        return Detection(channel, evidence, place + remedy, self.subject + detail, self.line, file)

    def describe(self) -> str:
        return f"{self.source} at {self.target} ({'writable' if self.writable else 'read-only'})"

    def holds(self, path: Path | str) -> bool:
        real = Path(os.path.realpath(path))
        is_beneath = real.is_relative_to(os.path.realpath(self.source))
        return is_beneath and not any(map(real.is_relative_to, self.covered))

    @property
    def is_whole_host(self) -> bool:
        return self.source == Path("/")


def subject_of(source: Path, writable: bool, folder: Path | None = None) -> str:
    text = str(source)
    for prefix, base in (("~", Path.home()), (".", folder)):
        if base and source.is_relative_to(base):
            text = f"{prefix}/{source.relative_to(base)}".removesuffix("/.")
    return text + ":writable" * writable


def host_files(shares: Iterable[Share]) -> Iterator[Detection]:
    for share in shares:
        shown = [path for path in (Path.home(), *_WHOLE_HOST) if share.holds(path)]
        shown += [share.source] * bool(_PART_OF_THE_HOST.fullmatch(str(share.source)))
        if shown:
            evidence = f"The mount of {share.describe()} shows the host's {shown[0]}."
            remedy = "mount a narrower folder, or copy the files in."
            yield share.detection("mount", evidence, remedy)


def secret_files(shares: Iterable[Share]) -> Iterator[Detection]:
    for share in shares:
        homes = [Path.home()]
        if named := _ANY_HOME.match(str(share.source)):
            homes.append(Path(named[0]))
        for place in (home / each for home in homes for each in SECRET_PLACES):
            # One that is named counts on any machine. One that is merely covered, where it exists.
            if share.source.is_relative_to(place) or (share.holds(place) and os.path.exists(place)):
                evidence = f"The mount of {share.describe()} shows {place}."
                yield share.detection("mount", evidence, "remove the mount, or narrow it.")
                break


def sockets(shares: Iterable[Share]) -> Iterator[Detection]:
    """Known from their names or presence. None is opened."""
    remedy = "remove the mount. A socket works even when it is read-only."
    for share in shares:
        is_named = any(_SOCKET_NAME.fullmatch(str(each)) for each in (share.source, share.target))
        # A Compose file may be meant for a host that has an engine, where this one has none.
        engines = (each for each in ENGINE_SOCKETS if share.file or os.path.exists(each))
        if is_named or any(map(share.holds, engines)):
            evidence = f"The mount of {share.describe()} gives a socket of the host."
            yield share.detection("socket", evidence, remedy)
            continue
        paths = _listening() if share.is_whole_host else _sockets_in(share.source)
        for path in filter(share.holds, paths):
            evidence = f"The mount of {share.describe()} shows the socket {path}."
            yield share.detection("socket", evidence, remedy, f":{os.path.basename(path)}")


def _listening() -> list[str]:
    table = Path("/proc/net/unix").read_text(errors="replace")
    return sorted(filter(os.path.exists, set(re.findall(r" (/.*)$", table, re.MULTILINE))))


def _sockets_in(source: Path) -> Iterator[str]:
    # Distributions keep no sockets among their programs, which are many.
    if not source.is_relative_to("/usr") and os.path.exists(source):
        with suppress(OSError):
            entries = entries_beneath(source.resolve())
            yield from (path for path, status in entries if stat.S_ISSOCK(status.st_mode))


def beyond_ceiling(shares: Iterable[Share], ceiling: Ceiling) -> Iterator[Detection]:
    for share in shares:
        source = Path(os.path.realpath(share.source))
        if not any(
            source.is_relative_to(grant.source)
            and PurePosixPath(share.target).is_relative_to(grant.target or "/")
            and (grant.writable or not share.writable)
            for grant in ceiling.mounts
        ) or (share.writable and share.holds(ceiling.path)):
            evidence = f"The ceiling does not give the mount of {share.describe()}."
            yield share.detection("mount", evidence, f"remove it, or add it to {ceiling.path}.")
        for path in ceiling.production.paths:
            if share.holds(path) or source.is_relative_to(path):
                evidence = f"The mount of {share.describe()} meets {path}, which is production."
                yield share.detection("mount", evidence, "remove it.", ":production")
