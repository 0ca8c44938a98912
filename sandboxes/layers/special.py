"""Lists the files of a cached layer that need something done at each start.

No copy on the host is ever set-id, so those bits are kept in this list and set again inside. A
program's own list of authorities is replaced by the trial's.
"""

import re
import stat
from pathlib import Path

from tightbox.sandboxes.layers.layer import FILE, LINK, Item, Layer, read_listing, write_listing

SPECIAL = "special.jsonl"

JAVA_STORE = "/lib/security/cacerts"
_OWN_STORE = re.compile(rf"(?:{JAVA_STORE}|/(?:site|dist)-packages/certifi/cacert\.pem)\Z")


def is_set_id(item: Item) -> bool:
    return item.kind == FILE and bool(item.mode & (stat.S_ISUID | stat.S_ISGID))


def is_own_store(path: str, item: Item) -> bool:
    return item.kind == FILE and bool(_OWN_STORE.search(path))


def write_special(entry: Path, layer: Layer) -> None:
    """A store that is a link is listed too: it marks a JDK that reads the system's."""
    found = {
        path: item
        for path, item in layer.items()
        if is_set_id(item) or (item.kind in (FILE, LINK) and _OWN_STORE.search(path))
    }
    write_listing(entry / SPECIAL, found)


def read_special(entry: Path) -> Layer:
    try:
        return read_listing(entry / SPECIAL)
    except FileNotFoundError:
        return {}
