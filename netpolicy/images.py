"""Matches the name of an image against a ceiling's pattern, as an engine would read that name."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

_DEFAULT_REGISTRY = "docker.io"
_IMAGE_ID = re.compile(r"(?:sha256:)?([0-9a-f]{64})")


@dataclass(frozen=True, slots=True)
class ImagePattern:
    """`*` stays within one part of the name. One part may be `**`, for any number of them."""

    text: str

    def matches(self, image: str) -> bool:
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
    if first == "index.docker.io":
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
