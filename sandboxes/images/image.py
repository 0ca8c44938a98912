"""An image is a manifest, a configuration and layers, each named by its digest."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

from tightbox.sandboxes.errors import SandboxError

# Docker stops at about 125.
MAX_LAYERS = 200

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class ImageError(SandboxError):
    """An image could not be found, fetched, built or unpacked."""


class DamagedBlob(ImageError):
    """The store no longer has it, so a second attempt fetches or builds it again."""


class Repairs:
    """Around each attempt of a loop. It suppresses the first report of each damaged blob."""

    def __init__(self) -> None:
        self.seen: set[str] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if is_new := isinstance(error, DamagedBlob) and str(error) not in self.seen:
            self.seen.add(str(error))
        return is_new


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def checked_digest(digest: Any) -> str:
    """Digests become file names, and come from hostile documents."""
    if not (isinstance(digest, str) and _DIGEST.fullmatch(digest)):
        raise ImageError(f"{str(digest)[:80]!r} is not a SHA-256 digest.")
    return digest


@dataclass(frozen=True, slots=True)
class PackedLayer:
    """A tar file in the store, which may be compressed."""

    digest: str
    size: int
    diff_id: str
    """The digest of the plain tar file."""


@dataclass(frozen=True, slots=True)
class Settings:
    """What an image asks of those who run it."""

    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    workdir: str = ""
    volumes: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Mapping[str, Any] | None) -> Self:
        """From the `config` object of an image's configuration, or an engine's `Config`."""
        config = config or {}
        return cls(
            dict(each.partition("=")[::2] for each in config.get("Env") or ()),
            (config.get("User") or "").strip(),
            (config.get("WorkingDir") or "").rstrip("/"),
            tuple(sorted(f"/{each.strip('/')}" for each in config.get("Volumes") or ())),
        )


@dataclass(frozen=True, slots=True)
class StoredImage:
    digest: str
    """Of its manifest."""
    id: str
    """Of its configuration, which no recompression of the layers changes."""
    config: Mapping[str, Any]
    layers: tuple[PackedLayer, ...]
    """The lowest first."""
    settings: Settings

    @classmethod
    def parse(cls, manifest: bytes, config: bytes) -> Self:
        try:
            blobs, described = json.loads(manifest)["layers"] or (), json.loads(config)
            diff_ids = described["rootfs"].get("diff_ids") or ()
            layers = tuple(
                PackedLayer(
                    checked_digest(blob["digest"]), int(blob["size"]), checked_digest(plain)
                )
                for blob, plain in zip(blobs, diff_ids, strict=True)
            )
            settings = Settings.of(described.get("config"))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ImageError(
                "Its manifest and configuration do not describe a container image."
            ) from error
        if "\0" in "".join((settings.user, settings.workdir, *chain(*settings.env.items()))):
            raise ImageError("Its ENV, USER or WORKDIR holds a zero byte.")
        if len(layers) > MAX_LAYERS:
            raise ImageError(f"It has {len(layers)} layers, and at most {MAX_LAYERS} can be run.")
        return cls(digest_of(manifest), digest_of(config), described, layers, settings)
