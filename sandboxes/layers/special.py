"""Lists the files of a cached layer that need something done at each start.

No copy on the host is ever set-id, so those bits are kept in this list and set again inside. A
program's own list of authorities is replaced by the trial's.
"""

import re
import stat
from pathlib import Path

from tightbox.sandboxes.layers.layer import FILE, Item, Layer, read_listing, write_listing

SPECIAL = "special.jsonl"

JAVA_STORE = "/lib/security/cacerts"
_OWN_STORE = re.compile(rf"(?:{JAVA_STORE}|/(?:site|dist)-packages/certifi/cacert\.pem)\Z")


def is_set_id(item: Item) -> bool:
    return item.kind == FILE and bool(item.mode & (stat.S_ISUID | stat.S_ISGID))


def is_own_store(path: str, item: Item) -> bool:
    return item.kind == FILE and bool(_OWN_STORE.search(path))


def write_special(entry: Path, layer: Layer) -> None:
    found = {path: e for path, e in layer.items() if is_set_id(e) or is_own_store(path, e)}
    write_listing(entry / SPECIAL, found)


def read_special(entry: Path) -> Layer:
    """A fixture has no such list."""
    try:
        return read_listing(entry / SPECIAL)
    except FileNotFoundError:
        return {}
