"""Remembers in the cache which layers a step made. The layers themselves are in the store."""

import json
import shutil
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import astuple
from pathlib import Path

from tightbox.sandboxes.cache import Entry, cached, cached_async, discard, find
from tightbox.sandboxes.dockerfile.tar import END
from tightbox.sandboxes.images.image import PackedLayer
from tightbox.sandboxes.images.store import has_blob

STEPS = "build-steps"
_NOTES = "build-notes"
_LAYERS, _EVIDENCE, _NOTE = "layers.json", "evidence.json", "note"

type Layers = tuple[PackedLayer, ...]


def layers_of(digest: str, size: int) -> Layers:
    """For a plain tar file in the store. One that changes nothing is no layer."""
    return (PackedLayer(digest, size, digest),) if size > len(END) else ()


def write_layers(entry: Path, layers: Sequence[PackedLayer]) -> None:
    (entry / _LAYERS).write_text(json.dumps(list(map(astuple, layers))))


def add_evidence(entry: Path, folder: Path) -> None:
    """The folder of a trial that ran the step."""
    (entry / _EVIDENCE).write_text(json.dumps([*_evidence_in(entry), str(folder)]))


def evidence_of(key: str) -> list[str]:
    if not (entry := find(STEPS, key)):
        return []
    try:
        return _evidence_in(entry.path)
    finally:
        entry.release()


def _evidence_in(entry: Path) -> list[str]:
    return json.loads(file.read_bytes()) if (file := entry / _EVIDENCE).exists() else []


def recall(key: str) -> Layers | None:
    """None if it is unknown, or the store has lost a part."""
    return _read(entry) if (entry := find(STEPS, key)) else None


def recall_or_make(key: str, make: Callable[[], Layers]) -> Layers:
    """Under a lock, so that builds which run side by side make it once."""
    while (found := _read(cached(STEPS, key, lambda entry: write_layers(entry, make())))) is None:
        pass
    return found


async def make_async(key: str, fill: Callable[[Path], Awaitable[None]]) -> None:
    """The same. `fill` calls `write_layers`."""

    async def remove(folders: list[Path]) -> None:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    (await cached_async(STEPS, key, fill, remove)).release()


def replace_layers(key: str, layers: Layers) -> None:
    _replace(STEPS, key, lambda entry: write_layers(entry, layers))


def note(key: str, make: Callable[[], str] | None = None) -> str:
    """A short text. Without `make`, one that is unknown is empty."""
    entry = cached(_NOTES, key, _writing(make)) if make else find(_NOTES, key)
    if entry is None:
        return ""
    try:
        return (entry.path / _NOTE).read_text()
    finally:
        entry.release()


def replace_note(key: str, text: str) -> None:
    _replace(_NOTES, key, _writing(lambda: text))


def _writing(make: Callable[[], str]) -> Callable[[Path], None]:
    def fill(entry: Path) -> None:
        (entry / _NOTE).write_text(make())

    return fill


def _replace(kind: str, key: str, fill: Callable[[Path], None]) -> None:
    # Nobody holds a record for longer than it takes to read.
    while entry := find(kind, key):
        entry.release()
        discard(entry.path)
    cached(kind, key, fill).release()


def _read(entry: Entry) -> Layers | None:
    try:
        listed = json.loads((entry.path / _LAYERS).read_bytes())
    finally:
        entry.release()
    layers = tuple(PackedLayer(*each) for each in listed)
    if all(has_blob(each.digest) for each in layers):
        return layers
    discard(entry.path)
    return None
