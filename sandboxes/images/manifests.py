"""Follows an index to this machine's image, and copies that into the store from any source."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from tightbox.sandboxes.images.image import (
    ImageError,
    PackedLayer,
    StoredImage,
    checked_digest,
    digest_of,
)
from tightbox.sandboxes.images.store import (
    MAX_DOCUMENT,
    add_blob,
    check_digest,
    check_room,
    drafted,
    has_blob,
    read_blob,
)
from tightbox.sandboxes.spec import size_text

_MAX_NESTING = 4
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "loongarch64": "loong64"}
# Every processor of its architecture runs these.
_BASE_VARIANTS = (None, "", "v1", "v8")


class Source(Protocol):
    def read_document(self, digest: str, *, is_manifest: bool) -> bytes:
        """Of at most `MAX_DOCUMENT` bytes, and not yet checked."""

    def fetch_layers(self, layers: Sequence[PackedLayer]) -> None:
        """Into the store."""


def copy_image(source: Source, top: bytes) -> StoredImage:
    """`top` is a manifest or an index."""
    with well_formed():
        manifest = _manifest_under(source, top)
        if (described := json.loads(manifest)).get("schemaVersion") == 1:
            raise ImageError("It has a manifest of schema 1, which is retired. Push it again.")
        config = document(source, described["config"], is_manifest=False)
    image = parsed_image(manifest, config)
    if missing := {each.digest: each for each in image.layers if not has_blob(each.digest)}:
        check_room(sum(each.size - drafted(each.digest) for each in missing.values()))
        source.fetch_layers(list(missing.values()))
    for data in (config, manifest):
        if read_blob(digest_of(data)) is None:
            add_blob([data])
    return image


def parsed_image(manifest: bytes, config: bytes) -> StoredImage:
    image = StoredImage.parse(manifest, config)
    if any(each.size < 0 for each in image.layers):
        raise ImageError("Its manifest gives a layer a negative size.")
    if not is_runnable(image.config):
        raise _wrong_platform([image.config])
    return image


def document(source: Source, descriptor: Mapping[str, Any], *, is_manifest: bool = True) -> bytes:
    digest = checked_digest(descriptor["digest"])
    if not 0 <= descriptor["size"] <= MAX_DOCUMENT:
        raise too_large(digest)
    data = source.read_document(digest, is_manifest=is_manifest)
    check_digest(digest_of(data), digest)
    if len(data) != descriptor["size"]:
        raise ImageError(f"{digest} has {len(data)} bytes, and not {descriptor['size']} as stated.")
    return data


def too_large(name: str) -> ImageError:
    return ImageError(f"Its document {name} has over {size_text(MAX_DOCUMENT)}.")


@contextmanager
def well_formed() -> Iterator[None]:
    """Around code that takes the shape of a hostile document for granted."""
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ImageError("Its index or manifest does not describe a container image.") from error


def _manifest_under(source: Source, data: bytes) -> bytes:
    for _ in range(_MAX_NESTING):
        if "manifests" not in (index := json.loads(data)):
            return data
        data = document(source, for_this_machine(index["manifests"]))
    raise ImageError(f"Its indexes are nested over {_MAX_NESTING} deep.")


def for_this_machine(descriptors: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Of an index's entries. One that states its platform is preferred to one that does not."""

    def rank(descriptor: Mapping[str, Any]) -> tuple[bool, bool]:
        platform = descriptor.get("platform") or {}
        return not platform, platform.get("variant") not in _BASE_VARIANTS

    if not (images := [each for each in descriptors if is_image(each)]):
        raise ImageError("Its index lists no image.")
    if fitting := [each for each in images if is_runnable(each.get("platform") or {})]:
        return min(fitting, key=rank)
    raise _wrong_platform([each["platform"] for each in images])


def is_image(descriptor: Mapping[str, Any]) -> bool:
    """An index also lists attestations and signatures."""
    return (
        "vnd.docker.reference.type" not in (descriptor.get("annotations") or {})
        and (descriptor.get("platform") or {}).get("os") != "unknown"
        and "image." in descriptor.get("artifactType", "image.")
    )


def is_runnable(platform: Mapping[str, Any]) -> bool:
    return _platform(platform) == _platform({})


def _platform(stated: Mapping[str, Any]) -> str:
    architecture = str(stated.get("architecture") or os.uname().machine)
    return f"{stated.get('os') or 'linux'}/{_ARCHITECTURES.get(architecture, architecture)}"


def _wrong_platform(offered: Sequence[Mapping[str, Any]]) -> ImageError:
    names = ", ".join(sorted(set(map(_platform, offered))))
    return ImageError(
        f"It is made for {names[:200]}, and this machine is {_platform({})}. Build it for that."
    )
