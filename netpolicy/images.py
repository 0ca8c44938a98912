"""Reads the name of an image as an engine would, and matches it against a ceiling's pattern."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

_DEFAULT_REGISTRY = "docker.io"
# Its older name, under which Docker still keeps its login, and the host that serves it.
_DEFAULT_INDEX, _DEFAULT_SERVER = f"index.{_DEFAULT_REGISTRY}", f"registry-1.{_DEFAULT_REGISTRY}"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"((?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-f:]+\])(?::[0-9]{{1,5}})?)/({_PART}(?:/{_PART})*)"
    r"(?::(\w[\w.-]{0,127})|@(sha256:[0-9a-f]{64}))",
    re.ASCII,
)
_IMAGE_ID = re.compile(r"(?:sha256:)?([0-9a-f]{64})")
_LOCAL = re.compile(r"(oci|oci-archive|docker-archive):([^:]*):?(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Reference:
    """An image in a registry. It has either a tag or a digest."""

    registry: str
    repository: str
    tag: str = ""
    digest: str = ""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        parts, version = _split(text)
        found = _REFERENCE.fullmatch("/".join(parts) + (version or ":latest"))
        # A ceiling takes an id for fixed content, so it must never name a repository.
        if not found or _IMAGE_ID.fullmatch(text):
            return None
        return cls(found[1].lower(), found[2], found[3] or "", found[4] or "")

    @property
    def authority(self) -> str:
        return _DEFAULT_SERVER if self.registry == _DEFAULT_REGISTRY else self.registry

    @property
    def login_key(self) -> str:
        """By which a credential helper knows the registry."""
        is_default = self.registry == _DEFAULT_REGISTRY
        return f"https://{_DEFAULT_INDEX}/v1/" if is_default else self.registry

    def at(self, digest: str) -> Self:
        return replace(self, tag="", digest=digest)

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.repository}{version}"


def registry_of(login_key: str) -> str:
    """A key of Docker's settings is a host or a URL."""
    host = re.sub(r"^https?://([^/]*).*", r"\1", login_key.lower()).removesuffix("/")
    return _DEFAULT_REGISTRY if host in (_DEFAULT_INDEX, _DEFAULT_SERVER) else host


@dataclass(frozen=True, slots=True)
class LocalImage:
    """An image in the host's files, written `KIND:PATH[:NAME]` as for skopeo and podman."""

    kind: str
    path: str
    name: str = ""
    """Which one, if the folder or the archive holds several."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (found := _LOCAL.fullmatch(text)):
            return None
        return cls(found[1], found[2].replace("%3A", ":").replace("%25", "%"), found[3])

    def seen_from(self, folder: Path) -> Self:
        """With a relative path, if it lies in that folder."""
        if not Path(self.path).is_relative_to(folder):
            return self
        return replace(self, path=f"./{Path(self.path).relative_to(folder)}")

    def __str__(self) -> str:
        # The folder that a task lies in may have a colon in its name.
        path = re.sub("%(?=3A|25)", "%25", self.path).replace(":", "%3A")
        return ":".join([self.kind, path, self.name]).removesuffix(":")


@dataclass(frozen=True, slots=True)
class ImagePattern:
    """`*` stays within one part of the name. One part may be `**`, for any number of them."""

    text: str

    def matches(self, image: str) -> bool:
        if LocalImage.parse(image):
            # Its path says nothing of its content, and may be made to look like any name.
            return self.text == "**"
        if digest := _IMAGE_ID.fullmatch(self.text):
            return image.rpartition("@")[2].removeprefix("sha256:") == digest[1]
        if image.startswith("sha256:") or _IMAGE_ID.fullmatch(image):
            # It has no name, and its content is fixed.
            return self.text in ("**", "**@sha256:*")
        wanted, wanted_version = _split(self.text)
        parts, version = _split(image)
        if not wanted_version:
            wanted_version = "*" if wanted[-1].endswith("*") else ":latest"
        return _fits(parts, wanted) and fnmatchcase(version or ":latest", wanted_version)

    def __str__(self) -> str:
        return self.text


def _split(reference: str) -> tuple[list[str], str]:
    """The registry and the path, and then `:tag` or `@digest`. Beside a digest a tag is ignored."""
    name, at, digest = reference.partition("@")
    *parts, last = name.split("/")
    last, colon, tag = last.partition(":")
    first = parts[0] if parts else None
    if first == _DEFAULT_INDEX:
        parts[0] = _DEFAULT_REGISTRY
    elif (first or last) != "**" and not (first and re.search(r"[.:]|^localhost$", first)):
        parts.insert(0, _DEFAULT_REGISTRY)
    if parts == [_DEFAULT_REGISTRY] and last != "**":
        parts.append("library")
    return [*parts, last], at + digest or colon + tag


def _fits(parts: list[str], wanted: list[str]) -> bool:
    if "**" not in wanted:
        return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
    before, after = wanted[: wanted.index("**")], wanted[wanted.index("**") + 1 :]
    return (
        len(parts) >= len(before) + max(len(after), 1)
        and _fits(parts[: len(before)], before)
        and _fits(parts[len(parts) - len(after) :], after)
    )
