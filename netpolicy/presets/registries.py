"""What the registry presets have in common.

A registry may live under any path prefix, so each reads a path from its end.

A Debian archive's indices and packages, in the usual layout or a flat one.

Cargo's sparse index, and the usual forms of its download template.

An npm registry's package documents and tarballs.

The simple repository API (PEP 503, 658 and 691), its files, and the JSON API.

Git's smart HTTP protocol, versions 0 to 2, in the fetching direction.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from tightbox.netpolicy.decision import Package
from tightbox.netpolicy.paths import Reading

VERSION_START = re.compile(r"v?[0-9]+(?:$|[.!+_~-]|a|b|c|rc|dev|post)")

_APT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9+.-]*")
_INDEX = re.compile(
    r"(?:InRelease|Release(?:\.gpg)?|Packages|Sources"
    # A flat archive's translations are named by their language alone.
    r"|(?:Translation|Contents|Components|Commands|icons)-[\w@.-]+|en(?:_[A-Z]{2})?)"
    r"(?:\.(?:gz|bz2|xz|lzma|lz4|zst))?",
    re.ASCII,
)
_APT_FILE = re.compile(
    r"([\w+.~:%-]+?)\.(?:[ud]?deb|dsc|diff\.gz|(?:orig[\w-]*\.|debian\.)?tar\.\w+(?:\.asc)?)",
    re.ASCII,
)

_CARGO_NAME = re.compile(r"\w[\w-]*", re.ASCII)
_CARGO_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+[\w.+-]*", re.ASCII)
_CRATE_FILE = re.compile(
    rf"({_CARGO_NAME.pattern})-({_CARGO_VERSION.pattern})\.(?:crate|tar\.gz)", re.ASCII
)

_NPM_NAME = re.compile(r"(?:@[\w.~-]+/[\w.~-]+|[A-Za-z0-9][\w.~-]*)", re.ASCII)
_NPM_VERSION = re.compile(r"v?[0-9]+\.[0-9]+\.[0-9]+[\w.+-]*", re.ASCII)
_AUDITS = (("advisories", "bulk"), ("audits", "quick"), ("audits",))

_PYTHON_NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?")
_ARCHIVE = re.compile(r"\.(whl|egg|zip|tgz|tbz|txz|tar(?:\.(?:gz|bz2|xz|zst))?)(?![a-z0-9])")
_PYTHON_FILE = re.compile(rf"([\w.!+-]+?){_ARCHIVE.pattern}(?:\.metadata)?", re.ASCII)
_INDEX_ROOTS = ("simple", "+simple")
_PAGE_FILES = ("index.html", "index.json", "json")

REPOSITORY = re.compile(r"[\w~][\w.~+-]*(?:/(?!\.+(?:/|$))[\w.~+-]+)*", re.ASCII)
UPLOAD_PACK = "git-upload-pack"


@dataclass(frozen=True, slots=True)
class Resource:
    """Something that a registry serves."""

    package: Package | None = None
    is_file: bool = False  # Stores sign a file's URL, so only a file may have any query.


@dataclass(frozen=True, slots=True)
class Registry:
    name_pattern: re.Pattern[str]
    normalise: Callable[[str], str]
    # Narrow, since it allows: None for a path that no client asks for.
    resource_at: Callable[[Reading], Resource | None]
    # Wide, since it denies: every package that a loosened path might lead to.
    names_in: Callable[[Reading], Iterable[str]]


def names_before_a_version(stem: str) -> Iterator[str]:
    """Names and versions may both hold dashes, so `a-1-2` is `a` or `a-1`."""
    for dash in re.finditer("-", stem):
        if VERSION_START.match(stem, dash.end()):
            yield stem[: dash.start()]


def _apt_resource_at(path: Reading) -> Resource | None:
    if _INDEX.fullmatch(path[-1]):
        return Resource()
    if file := _APT_FILE.fullmatch(path[-1]):
        name, _, rest = file[1].partition("_")
        # Without a version, a tarball is no source package.
        if rest or path[-1].endswith("deb"):
            version = rest.partition("_")[0].replace("%3a", ":")
            return Resource(Package(name.lower(), version or None), is_file=True)
    match path:
        case (*_, "by-hash", _, digest) if re.fullmatch(r"[0-9a-f]{32,128}", digest):
            return Resource()
        case (*_, folder, patch) if patch and folder.endswith(".diff"):
            return Resource() if _INDEX.fullmatch(folder.removesuffix(".diff")) else None
    return Resource() if "dists" in path[:-2] and path[-1] else None


def _apt_names_in(path: Reading) -> Iterator[str]:
    for segment in path:
        if "_" in segment:
            yield segment.partition("_")[0]
        elif segment.endswith(".deb"):
            yield segment.removesuffix(".deb")
            yield from names_before_a_version(segment)


APT_MIRROR = Registry(_APT_NAME, str.lower, _apt_resource_at, _apt_names_in)


def _cargo_normalise(name: str) -> str:
    return name.lower().replace("_", "-")


def _index_path(name: str) -> Reading:
    if len(name) < 3:
        return str(len(name)), name
    return ("3", name[0], name) if len(name) == 3 else (name[:2], name[2:4], name)


def _cargo_resource_at(path: Reading) -> Resource | None:
    if path[-1] == "config.json":
        return Resource()
    if file := _CRATE_FILE.fullmatch(path[-1]):
        return Resource(Package(file[1], file[2]), is_file=True)
    match path:
        case (*_, name, version, "download") | (*_, name, version) if _CARGO_VERSION.fullmatch(
            version
        ):
            package = Package(name, version.removesuffix(".crate"))
            return Resource(package, is_file=True) if _CARGO_NAME.fullmatch(name) else None
    entry = _index_path(path[-1])
    is_entry = _CARGO_NAME.fullmatch(path[-1]) and path[-len(entry) :] == entry
    return Resource(Package(path[-1])) if is_entry else None


def _cargo_names_in(path: Reading) -> Iterator[str]:
    yield from path[-1:]
    for parent, segment in pairwise(("", *path)):
        if _CARGO_VERSION.match(segment):
            yield parent
        if parent == "crates":
            yield segment
        if ".crate" in segment or ".tar.gz" in segment:
            yield from (
                name
                for name in names_before_a_version(segment)
                if _CARGO_VERSION.match(segment, len(name) + 1)
            )


CARGO_REGISTRY = Registry(_CARGO_NAME, _cargo_normalise, _cargo_resource_at, _cargo_names_in)


def is_audit(path: Reading) -> bool:
    """`npm install` posts its dependency tree here unasked, and carries on if it cannot."""
    endings = (("-", "npm", "v1", "security", *audit) for audit in _AUDITS)
    return any(path[-len(ending) :] == ending for ending in endings)


def _units(path: Reading) -> Reading:
    """The segments, with `@scope/name` as one whether or not its slash was encoded."""
    units: list[str] = []
    for part in "/".join(path).split("/"):
        if units and units[-1].startswith("@") and "/" not in units[-1]:
            units[-1] += f"/{part}"
        else:
            units.append(part)
    return tuple(units)


def _npm_resource_at(path: Reading) -> Resource | None:
    match units := _units(path):
        case (*_, "-", "ping") | (*_, "-", "npm", "v1", "keys"):
            return Resource()
        case (*_, "-", "package", name, "dist-tags"):
            return _resource(name)
        case (*_, name, "-", file) if file.endswith(".tgz"):
            stem = file.removesuffix(".tgz").rpartition("/")[2]
            version = stem.removeprefix(f"{name.rpartition('/')[2]}-")
            return _resource(
                name, version if _NPM_VERSION.fullmatch(version) else None, is_file=True
            )
        case _ if "-" in units:
            return None  # Accounts, tokens and search live under /-/.
        case (*_, "download", name, version, _) if _NPM_VERSION.fullmatch(version):
            return _resource(name, version, is_file=True)
        case (*_, name, version) if _NPM_VERSION.fullmatch(version):
            return _resource(name, version)
        case (*_, name, "latest") | (*_, name):
            return _resource(name)
    return None


def _resource(name: str, version: str | None = None, *, is_file: bool = False) -> Resource | None:
    return Resource(Package(name, version), is_file) if _NPM_NAME.fullmatch(name) else None


def _npm_names_in(path: Reading) -> Iterator[str]:
    units = tuple(re.sub(r"(?<=.)@.*", "", unit) for unit in _units(path))
    # The last unit may be a tag, which looks like any name.
    yield from units[-2:]
    yield from (unit for unit in units if unit.startswith("@"))
    for unit, following in pairwise(units):
        if following == "-" or _NPM_VERSION.fullmatch(following):
            yield unit
    if units[-1].endswith(".tgz"):
        # A scoped package's tarball is named without the scope.
        owner = units[-3] if len(units) > 2 and "/" not in units[-1] else ""
        scope = owner[: owner.find("/") + 1]
        yield from names_before_a_version(scope + units[-1])


NPM_REGISTRY = Registry(_NPM_NAME, str.lower, _npm_resource_at, _npm_names_in)


def _python_normalise(name: str) -> str:
    # PEP 503 folds only dashes, underscores and dots. Some servers fold all other marks too.
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def _python_resource_at(path: Reading) -> Resource | None:
    if file := _PYTHON_FILE.fullmatch(path[-1]):
        return Resource(_package_in(file[1], file[2]), is_file=True)
    match path:
        case ("",) | (*_, "simple" | "+simple", "" | "index.html"):
            return Resource()
        case (*_, "pypi", name, "json"):
            return _page(name)
        case (*_, "pypi", name, version, "json"):
            return _page(name, version)
        case (*_, name, "" | "index.html") | (*_, "simple" | "+simple", name):
            return _page(name)
    return None


def _page(name: str, version: str | None = None) -> Resource | None:
    return (
        Resource(Package(_python_normalise(name), version))
        if _PYTHON_NAME.fullmatch(name)
        else None
    )


def _package_in(stem: str, extension: str) -> Package:
    if extension in ("whl", "egg"):
        name, _, rest = stem.partition("-")
        return Package(_python_normalise(name), rest.partition("-")[0] or None)
    name = max(names_before_a_version(stem), key=len, default=stem)
    return Package(_python_normalise(name), stem[len(name) + 1 :] or None)


def _python_names_in(path: Reading) -> Iterator[str]:
    yield from path[-1:]
    if path and path[-1] in _PAGE_FILES:
        yield from path[-2:-1]
    for parent, segment in pairwise(path):
        if parent in (*_INDEX_ROOTS, "pypi", "project"):
            yield segment
    for segment in path:
        for archive in _ARCHIVE.finditer(segment):
            stem = segment[: archive.start()]
            yield stem
            if archive[1] == "whl":
                yield stem.partition("-")[0]
        if _ARCHIVE.search(segment):
            yield from names_before_a_version(segment)


PYTHON_INDEX = Registry(_PYTHON_NAME, _python_normalise, _python_resource_at, _python_names_in)


def repository_fetched(method: str, path: Reading, query: str) -> str | None:
    """The repository that a request reads, without `.git`. None if it is no fetch."""
    # The query is matched whole: with a second `service`, servers differ on which one counts.
    if (method, path[-2:], query) == ("GET", ("info", "refs"), f"service={UPLOAD_PACK}"):
        repository = path[:-2]
    elif (method, path[-1], query) == ("POST", UPLOAD_PACK, ""):
        repository = path[:-1]
    else:
        return None
    if any("/" in segment for segment in repository):
        return None
    return "/".join(repository).removesuffix(".git") or None
