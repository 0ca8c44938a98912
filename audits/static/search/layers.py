"""Searches an image in the store, a layer at a time, so that images on one base share the work.

The files come from the packed layers, which needs no engine and no right to any file.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from tightbox.audits.static.search.archives import part_of
from tightbox.audits.static.search.notes import Entry, Index, Note
from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.images.files import contents_of, tree_of
from tightbox.sandboxes.images.image import PackedLayer
from tightbox.sandboxes.images.tree import Node
from tightbox.sandboxes.layers.layer import FILE, ZEROS

_IN_A_STORE = re.compile(r"(.*/objects)/(?:[0-9a-f]{2}|pack)/[^/]+", re.DOTALL)

type Remember = Callable[[object, Callable[[], list[Note]]], Index]
"""Gives the notes that are kept for some inputs, or else makes them."""


def notes_of_layers(
    layers: Sequence[PackedLayer],
    choose: Callable[[Mapping[str, int]], Iterator[str]],
    read: Callable[[list[Entry]], list[Note]],
    remember: Remember,
) -> Iterator[Note]:
    """Only on the files that no later layer removes or replaces.

    `choose` is given the size of each file of a layer or a repository, and names those to read.
    """

    def search(files: Mapping[str, Node]) -> list[Note]:
        chosen = choose({path: node.item.size for path, node in files.items()})
        return _read_files(layers, {path: files[path] for path in chosen}, read)

    def search_layer(number: int) -> list[Note]:
        lower = tree_of(layers[:number])
        files = _files(tree_of(layers[: number + 1]).changes_from(lower))
        return search({path: files[path] for path in files if not _IN_A_STORE.fullmatch(path)})

    # A layer's paths may pass the links of those below it.
    contents = [each.diff_id for each in layers]
    indexes = [remember(contents[: n + 1], partial(search_layer, n)) for n in range(len(layers))]
    shown = _files(tree_of(layers).walk())
    for number, index in enumerate(indexes):
        for note in index:
            if not note.file or (note.file in shown and shown[note.file].layer == number):
                yield note
    # A repository's objects mean something only together, and several layers may have added some.
    stores: defaultdict[str, dict[str, Node]] = defaultdict(dict)
    for path, node in shown.items():
        if match := _IN_A_STORE.fullmatch(path):
            stores[match[1]][path] = node
    for files in stores.values():
        origins = [
            (path, contents[e.origin.layer], e.origin) for path, e in files.items() if e.origin
        ]
        yield from remember(origins, partial(search, files))


def _files(nodes: Iterator[tuple[str, Node]]) -> dict[str, Node]:
    return {path: node for path, node in nodes if node.item.kind == FILE}


def _read_files(
    layers: Sequence[PackedLayer],
    files: Mapping[str, Node],
    read: Callable[[list[Entry]], list[Note]],
) -> list[Note]:
    """A packed layer can only be read forwards, so they are first copied to a file with no name."""
    starts = {}
    origins = {path: node.origin for path, node in files.items() if node.origin}
    with tempfile.TemporaryFile(dir=cache_folder()) as copy:
        for origin, member in contents_of(layers, set(origins.values())):
            starts[origin] = copy.tell()
            for chunk in member.content:
                if chunk == ZEROS:
                    copy.seek(len(chunk), os.SEEK_CUR)
                else:
                    copy.write(chunk)
        copy.truncate()
        return read([part_of(e, copy, starts[origins[e]], files[e].item.size) for e in origins])
