"""Copies an image into the store from an OCI layout, or from an archive such as `docker save`'s."""

import io
import json
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from tightbox.netpolicy.images import LocalImage, Reference
from tightbox.sandboxes.images import manifests, store
from tightbox.sandboxes.images.image import ImageError, PackedLayer, StoredImage, digest_of
from tightbox.sandboxes.images.manifests import well_formed
from tightbox.sandboxes.images.store import MAX_DOCUMENT
from tightbox.sandboxes.spec import MIB
from tightbox.system.progress import showing

_INDEX, _SAVED = "index.json", "manifest.json"
_NAMES = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_NAMED_BY_DIGEST = re.compile(r"(?:blobs/sha256/|sha256:)?([0-9a-f]{64})(?:\.json)?")
_MAX_MEMBERS = 100_000


def import_image(image: LocalImage) -> tuple[StoredImage, str]:
    """Also gives the digest that its name stands for, which may be an index's."""
    with ExitStack() as held:
        if image.kind == "oci":
            files = _layout(image)
        else:
            held.enter_context(showing("reading the image's archive"))
            files = _Files(held.enter_context(_archive(image.path)))
        if image.kind == "docker-archive" and files.has(_SAVED):
            return (stored := _import_saved(files, image.name)), stored.digest
        if not files.has(_INDEX):
            raise ImageError(
                f"It has no {_SAVED if image.kind == 'docker-archive' else _INDEX}, so it holds no "
                "image. If it is a plain file system, name it in sandbox.rootfs."
            )
        with well_formed():
            listed = filter(manifests.is_image, json.loads(files.read(_INDEX))["manifests"])
            chosen = _choose([(_names_of(each), each) for each in listed], image.name)
            if not image.name and len({str(each.get("platform")) for each in chosen}) < len(chosen):
                raise ImageError("It holds several images with no names. Copy one out of it.")
            top = manifests.document(files, manifests.for_this_machine(chosen))
        return manifests.copy_image(files, top), digest_of(top)


def index_digest(layout: LocalImage) -> str:
    files = _layout(layout)
    return digest_of(files.read(_INDEX)) if files.has(_INDEX) else ""


def _layout(image: LocalImage) -> "_Files":
    if not os.path.isdir(image.path):
        raise ImageError("There is no such folder.")
    return _Files(partial(_open_beneath, Path(os.path.realpath(image.path))))


class _Files:
    """Those of a folder or an archive."""

    def __init__(self, open_file: Callable[[str], IO[bytes]]) -> None:
        self._open = open_file

    def has(self, name: str) -> bool:
        with suppress(FileNotFoundError), self._open(name):
            return True
        return False

    def chunks(self, name: str) -> Iterator[bytes]:
        try:
            with self._open(name) as file:
                yield from iter(partial(file.read, MIB), b"")
        except FileNotFoundError:
            raise ImageError(f"It lacks its file {name[:100]}.") from None

    def read(self, name: str) -> bytes:
        data = bytearray()
        for chunk in self.chunks(name):
            data += chunk
            if len(data) > MAX_DOCUMENT:
                raise manifests.too_large(name[:100])
        return bytes(data)

    def read_document(self, digest: str, *, is_manifest: bool) -> bytes:
        return self.read(_blob_name(digest))

    def fetch_layers(self, layers: Sequence[PackedLayer]) -> None:
        with showing("copying the image's layers") as progress:
            progress.total = sum(each.size for each in layers)
            for layer in layers:
                with store.draft_of(layer.digest, layer.size) as draft:
                    if draft:
                        draft.restart()
                        for chunk in self.chunks(_blob_name(layer.digest)):
                            draft.write(chunk)
                            progress.done += len(chunk)


def _blob_name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _names_of(descriptor: Any) -> list[str]:
    annotations = descriptor.get("annotations") or {}
    return [annotations[key] for key in _NAMES if key in annotations]


def _choose(images: list[tuple[list[str], Any]], wanted: str) -> list[Any]:
    """Those of the wanted name, which may differ in their platforms."""

    def is_wanted(name: str) -> bool:
        return wanted == name.rpartition(":")[2] or (Reference.parse(name) or name) == whole

    whole = Reference.parse(wanted)
    if not images:
        raise ImageError("It holds no image.")
    known = ", ".join(sorted({name for names, _ in images for name in names}))[:400]
    found = [each for each in images if wanted in each[0]]
    found = found or [each for each in images if not wanted or any(map(is_wanted, each[0]))]
    if not found:
        raise ImageError(f"It holds no image of that name. It has {known or 'only unnamed ones'}.")
    is_one = len({str(each.get("digest", each)) for _, each in found}) == 1
    if not is_one and len({tuple(names) for names, _ in found}) > 1:
        raise ImageError(f"It holds several images. Add a colon and one of these names: {known}.")
    return [each for _, each in found[: 1 if is_one else None]]


def _import_saved(files: _Files, wanted: str) -> StoredImage:
    """Every version of `docker save` lists its images so, whatever else it writes."""
    with well_formed():
        listed = [(each.get("RepoTags") or [], each) for each in json.loads(files.read(_SAVED))]
        configs = [(files.read(each["Config"]), each) for each in _choose(listed, wanted)]
        fitting = [each for each in configs if manifests.is_runnable(json.loads(each[0]))]
        if len(fitting) > 1:
            raise ImageError("It holds several images with no names. Save one alone.")
        config, saved = (fitting or configs)[0]
        store.check_digest(digest_of(config), _digest_in(saved["Config"]))
        names = list(map(str, saved["Layers"] or ()))
    # What is wrong with the configuration shows before any layer is copied.
    manifests.parsed_image(store.manifest_of(config, [(digest_of(b""), 0)] * len(names)), config)
    blobs = {name: store.add_blob(files.chunks(name), _digest_in(name)) for name in set(names)}
    manifest = store.manifest_of(config, [blobs[name] for name in names])
    for data in (config, manifest):
        store.add_blob([data])
    return StoredImage.parse(manifest, config)


def _digest_in(name: str) -> str | None:
    """A layer that its name does not vouch for is checked against the configuration later."""
    return f"sha256:{found[1]}" if (found := _NAMED_BY_DIGEST.fullmatch(name)) else None


def _open_regular(path: str | Path) -> io.BufferedReader:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ImageError(f"{path} is not a regular file.")
    return open(path, "rb")


def _open_beneath(folder: Path, name: str) -> IO[bytes]:
    if not (path := Path(os.path.realpath(folder / name))).is_relative_to(folder):
        raise ImageError(f"Its file {name} is a link that leads out of the folder.")
    return _open_regular(path)


class _SmallReads(io.BufferedReader):
    """tarfile reads a header whole, however large it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_DOCUMENT:
            raise EOFError
        return super().read(size)


@contextmanager
def _archive(path: str) -> Iterator[Callable[[str], IO[bytes]]]:
    """Gives a function that opens a member. A link can lead only to another member."""
    # A start from a layout does without these.
    import lzma
    import tarfile

    from tightbox.sandboxes.images.archive import MALFORMED

    def open_member(name: str) -> IO[bytes]:
        member = members.get(os.path.normpath(name))
        with suppress(KeyError, RecursionError):
            if member and (file := archive.extractfile(member)):
                return file
        raise FileNotFoundError(name)

    try:
        with _plain_copy(path) as plain, tarfile.open(fileobj=plain, mode="r:") as archive:
            members = {}
            for number, member in enumerate(archive):
                if number > _MAX_MEMBERS or member.issparse():
                    raise ImageError("It has too many files, or sparse ones, to be a saved image.")
                members[os.path.normpath(member.name)] = member
            yield open_member
    except (*MALFORMED, lzma.LZMAError) as error:
        raise ImageError("It is not a whole tar file. Save the image again.") from error


@contextmanager
def _plain_copy(path: str) -> Iterator[IO[bytes]]:
    """The file itself, unless it is compressed: members are read in any order."""
    import bz2
    import lzma

    from tightbox.sandboxes.images.archive import MAX_BYTES, decompressed

    with ExitStack() as held:
        file = held.enter_context(_open_regular(path))
        stream, descriptor = decompressed(file), file.fileno()
        if file.peek(6).startswith(b"\xfd7zXZ\0"):
            stream = held.enter_context(lzma.LZMAFile(file))
        elif re.match(rb"BZh\d1AY", file.peek(7)):
            stream = held.enter_context(bz2.BZ2File(file))
        if stream is not file:
            copy = held.enter_context(tempfile.TemporaryFile(dir=store.folder()))
            while chunk := stream.read(MIB):
                store.check_room(len(chunk))
                if copy.write(chunk) and copy.tell() > MAX_BYTES:
                    raise ImageError("It expands too far to be read. Decompress it first.")
            copy.flush()
            descriptor = copy.fileno()
        os.lseek(descriptor, 0, os.SEEK_SET)
        yield held.enter_context(_SmallReads(io.FileIO(descriptor, closefd=False)))
