"""Reads the paths of package registries and Git hosts: what is fetched, and of which package.

A registry may live under any path prefix, so each reads a path from its end.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from tightbox.netpolicy.decision import Package
from tightbox.netpolicy.paths import Reading

REPOSITORY = re.compile(r"[\w~][\w.~+-]*(?:/(?!\.+(?:/|$))[\w.~+-]+)*", re.ASCII)

_UPLOAD_PACK = "git-upload-pack"
_VERSION_START = re.compile(r"v?[0-9]+(?:$|[.!+_~-]|a|b|c|rc|dev|post)")
_NPM_AUDITS = (("advisories", "bulk"), ("audits", "quick"), ("audits",))


@dataclass(frozen=True, slots=True)
class Resource:
    """Something that a registry serves."""

    package: Package | None = None
    is_file: bool = False  # Stores sign a file's URL, so only a file may have any query.


class Registry(ABC):
    """The layout of one kind of registry."""

    name_pattern: re.Pattern[str]

    def normalise(self, name: str) -> str:
        """One spelling for all that the registry takes for the same package."""
        return name.lower()

    @abstractmethod
    def resource_at(self, path: Reading) -> Resource | None:
        """Narrow, since it allows: None for a path that no client asks for."""

    @abstractmethod
    def names_in(self, path: Reading) -> Iterator[str]:
        """Wide, since it denies: every package that a loosened path might lead to."""


class AptMirror(Registry):
    """A Debian archive's indices and packages, in the usual layout or a flat one."""

    name_pattern = re.compile(r"[A-Za-z0-9][A-Za-z0-9+.-]*")
    _INDEX = re.compile(
        r"(?:InRelease|Release(?:\.gpg)?|Packages|Sources"
        # A flat archive's translations are named by their language alone.
        r"|(?:Translation|Contents|Components|Commands|icons)-[\w@.-]+|en(?:_[A-Z]{2})?)"
        r"(?:\.(?:gz|bz2|xz|lzma|lz4|zst))?",
        re.ASCII,
    )
    _FILE = re.compile(
        r"([\w+.~:%-]+?)\.(?:[ud]?deb|dsc|diff\.gz|(?:orig[\w-]*\.|debian\.)?tar\.\w+(?:\.asc)?)",
        re.ASCII,
    )

    def resource_at(self, path: Reading) -> Resource | None:
        if self._INDEX.fullmatch(path[-1]):
            return Resource()
        if file := self._FILE.fullmatch(path[-1]):
            name, _, rest = file[1].partition("_")
            # Without a version, a tarball is no source package.
            if rest or path[-1].endswith("deb"):
                version = rest.partition("_")[0].replace("%3a", ":")
                return Resource(Package(name.lower(), version or None), is_file=True)
        match path:
            case (*_, "by-hash", _, digest) if re.fullmatch(r"[0-9a-f]{32,128}", digest):
                return Resource()
            case (*_, folder, patch) if patch and folder.endswith(".diff"):
                return Resource() if self._INDEX.fullmatch(folder.removesuffix(".diff")) else None
        return Resource() if "dists" in path[:-2] and path[-1] else None

    def names_in(self, path: Reading) -> Iterator[str]:
        for segment in path:
            if "_" in segment:
                yield segment.partition("_")[0]
            elif segment.endswith(".deb"):
                yield segment.removesuffix(".deb")
                yield from _names_before_a_version(segment)


class CargoRegistry(Registry):
    """Cargo's sparse index, and the usual forms of its download template."""

    name_pattern = re.compile(r"\w[\w-]*", re.ASCII)
    _VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+[\w.+-]*", re.ASCII)
    _FILE = re.compile(
        rf"({name_pattern.pattern})-({_VERSION.pattern})\.(?:crate|tar\.gz)", re.ASCII
    )

    def normalise(self, name: str) -> str:
        return name.lower().replace("_", "-")

    def resource_at(self, path: Reading) -> Resource | None:
        if path[-1] == "config.json":
            return Resource()
        if file := self._FILE.fullmatch(path[-1]):
            return Resource(Package(file[1], file[2]), is_file=True)
        match path:
            case (*_, name, v, "download") | (*_, name, v) if self._VERSION.fullmatch(v):
                resource = Resource(Package(name, v.removesuffix(".crate")), is_file=True)
                return resource if self.name_pattern.fullmatch(name) else None
        entry = self._index_path(path[-1])
        is_entry = self.name_pattern.fullmatch(path[-1]) and path[-len(entry) :] == entry
        return Resource(Package(path[-1])) if is_entry else None

    def names_in(self, path: Reading) -> Iterator[str]:
        yield from path[-1:]
        for parent, segment in pairwise(("", *path)):
            if self._VERSION.match(segment):
                yield parent
            if parent == "crates":
                yield segment
            if ".crate" in segment or ".tar.gz" in segment:
                for name in _names_before_a_version(segment):
                    if self._VERSION.match(segment, len(name) + 1):
                        yield name

    def _index_path(self, name: str) -> Reading:
        if len(name) < 3:
            return str(len(name)), name
        return ("3", name[0], name) if len(name) == 3 else (name[:2], name[2:4], name)


class NpmRegistry(Registry):
    """An npm registry's package documents and tarballs."""

    name_pattern = re.compile(r"(?:@[\w.~-]+/[\w.~-]+|[A-Za-z0-9][\w.~-]*)", re.ASCII)
    _VERSION = re.compile(r"v?[0-9]+\.[0-9]+\.[0-9]+[\w.+-]*", re.ASCII)

    def resource_at(self, path: Reading) -> Resource | None:
        match units := self._units(path):
            case (*_, "-", "ping") | (*_, "-", "npm", "v1", "keys"):
                return Resource()
            case (*_, "-", "package", name, "dist-tags"):
                return self._resource(name)
            case (*_, name, "-", file) if file.endswith(".tgz"):
                stem = file.removesuffix(".tgz").rpartition("/")[2]
                version = stem.removeprefix(f"{name.rpartition('/')[2]}-")
                known = version if self._VERSION.fullmatch(version) else None
                return self._resource(name, known, is_file=True)
            case _ if "-" in units:
                return None  # Accounts, tokens and search live under /-/.
            case (*_, "download", name, version, _) if self._VERSION.fullmatch(version):
                return self._resource(name, version, is_file=True)
            case (*_, name, version) if self._VERSION.fullmatch(version):
                return self._resource(name, version)
            case (*_, name, "latest") | (*_, name):
                return self._resource(name)
        return None

    def names_in(self, path: Reading) -> Iterator[str]:
        units = tuple(re.sub(r"(?<=.)@.*", "", unit) for unit in self._units(path))
        # The last unit may be a tag, which looks like any name.
        yield from units[-2:]
        yield from (unit for unit in units if unit.startswith("@"))
        for unit, following in pairwise(units):
            if following == "-" or self._VERSION.fullmatch(following):
                yield unit
        if units[-1].endswith(".tgz"):
            # A scoped package's tarball is named without the scope.
            owner = units[-3] if len(units) > 2 and "/" not in units[-1] else ""
            scope = owner[: owner.find("/") + 1]
            yield from _names_before_a_version(scope + units[-1])

    def _units(self, path: Reading) -> Reading:
        """The segments, with `@scope/name` as one whether or not its slash was encoded."""
        units: list[str] = []
        for part in "/".join(path).split("/"):
            if units and units[-1].startswith("@") and "/" not in units[-1]:
                units[-1] += f"/{part}"
            else:
                units.append(part)
        return tuple(units)

    def _resource(
        self, name: str, version: str | None = None, *, is_file: bool = False
    ) -> Resource | None:
        resource = Resource(Package(name, version), is_file)
        return resource if self.name_pattern.fullmatch(name) else None


class PythonIndex(Registry):
    """The simple repository API (PEP 503, 658 and 691), its files, and the JSON API."""

    name_pattern = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?")
    _ARCHIVE = re.compile(r"\.(whl|egg|zip|tgz|tbz|txz|tar(?:\.(?:gz|bz2|xz|zst))?)(?![a-z0-9])")
    _FILE = re.compile(rf"([\w.!+-]+?){_ARCHIVE.pattern}(?:\.metadata)?", re.ASCII)
    _INDEX_ROOTS = ("simple", "+simple")
    _PAGE_FILES = ("index.html", "index.json", "json")

    def normalise(self, name: str) -> str:
        # PEP 503 folds only dashes, underscores and dots. Some servers fold all other marks too.
        return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")

    def resource_at(self, path: Reading) -> Resource | None:
        if file := self._FILE.fullmatch(path[-1]):
            return Resource(self._package_in(file[1], file[2]), is_file=True)
        match path:
            case ("",) | (*_, "simple" | "+simple", "" | "index.html"):
                return Resource()
            case (*_, "pypi", name, "json"):
                return self._page(name)
            case (*_, "pypi", name, version, "json"):
                return self._page(name, version)
            case (*_, name, "" | "index.html") | (*_, "simple" | "+simple", name):
                return self._page(name)
        return None

    def names_in(self, path: Reading) -> Iterator[str]:
        yield from path[-1:]
        if path and path[-1] in self._PAGE_FILES:
            yield from path[-2:-1]
        for parent, segment in pairwise(path):
            if parent in (*self._INDEX_ROOTS, "pypi", "project"):
                yield segment
        for segment in path:
            for archive in self._ARCHIVE.finditer(segment):
                stem = segment[: archive.start()]
                yield stem
                if archive[1] == "whl":
                    yield stem.partition("-")[0]
            if self._ARCHIVE.search(segment):
                yield from _names_before_a_version(segment)

    def _page(self, name: str, version: str | None = None) -> Resource | None:
        page = Resource(Package(self.normalise(name), version))
        return page if self.name_pattern.fullmatch(name) else None

    def _package_in(self, stem: str, extension: str) -> Package:
        if extension in ("whl", "egg"):
            name, _, rest = stem.partition("-")
            return Package(self.normalise(name), rest.partition("-")[0] or None)
        name = max(_names_before_a_version(stem), key=len, default=stem)
        return Package(self.normalise(name), stem[len(name) + 1 :] or None)


def is_npm_audit(path: Reading) -> bool:
    """`npm install` posts its dependency tree here unasked, and carries on if it cannot."""
    endings = (("-", "npm", "v1", "security", *audit) for audit in _NPM_AUDITS)
    return any(path[-len(ending) :] == ending for ending in endings)


def repository_fetched(method: str, path: Reading, query: str) -> str | None:
    """The repository, without `.git`, if this is a fetch in Git's smart HTTP, version 0 to 2."""
    # The query is matched whole: with a second `service`, servers differ on which one counts.
    if (method, path[-2:], query) == ("GET", ("info", "refs"), f"service={_UPLOAD_PACK}"):
        repository = path[:-2]
    elif (method, path[-1], query) == ("POST", _UPLOAD_PACK, ""):
        repository = path[:-1]
    else:
        return None
    if any("/" in segment for segment in repository):
        return None
    return "/".join(repository).removesuffix(".git") or None


def _names_before_a_version(stem: str) -> Iterator[str]:
    """Names and versions may both hold dashes, so `a-1-2` is `a` or `a-1`."""
    for dash in re.finditer("-", stem):
        if _VERSION_START.match(stem, dash.end()):
            yield stem[: dash.start()]
