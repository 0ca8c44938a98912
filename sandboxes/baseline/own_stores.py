"""Finds the lists of authorities that programs bring with them, and that no variable replaces.

Those are a JDK's cacerts and certifi's bundle. Java can be led elsewhere only by variables that it
announces on stderr at every start, which would change what a test suite sees.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from tightbox.sandboxes.baseline.trust_stores import BUNDLE, JAVA_KEYSTORE
from tightbox.sandboxes.layers.special import JAVA_STORE
from tightbox.sandboxes.spec import Bind

_BENEATH_A_PREFIX = (
    JAVA_STORE[1:],
    f"jre{JAVA_STORE}",
    f"lib/jvm{JAVA_STORE}",
    f"lib/jvm/*{JAVA_STORE}",
    "lib/python*/*-packages/certifi/cacert.pem",
)
# A mount is searched at every start, so only near its top.
_MAX_DEPTH, _MAX_FOLDERS, _MAX_NAMES = 3, 200, 200


def store_for(path: str) -> str:
    """The trial's store that takes this one's place."""
    return JAVA_KEYSTORE if path.endswith(JAVA_STORE) else BUNDLE


def stores_in(binds: Iterable[Bind]) -> Iterator[str]:
    """By their paths inside. A workload could redirect a path in a writable mount."""
    binds = list(binds)
    for bind in (each for each in binds if not each.writable):
        top = Path(bind.source)
        beneath = tuple(f"{e.target}/" for e in binds if e.target.startswith(f"{bind.target}/"))
        for store in {each for prefix in _prefixes(top) for each in _stores_of(prefix)}:
            inside = f"{bind.target}/{store.relative_to(top)}"
            if not f"{inside}/".startswith(beneath):
                yield inside


def trusts_quietly(led: Iterable[str], in_fixture: Iterable[str], binds: Iterable[Bind]) -> bool:
    """Whether the sandbox starts with a JDK, and with none but those whose stores are in `led`.

    A store in the fixture or in a writable mount is the task's own file, and must stay as it is.
    """
    tops = (Path(each.source) for each in binds if each.writable)
    mounted = (str(e) for top in tops for prefix in _prefixes(top) for e in _stores_of(prefix))
    return _has_a_jdk(led) and not _has_a_jdk(chain(in_fixture, mounted))


def _has_a_jdk(stores: Iterable[str]) -> bool:
    return any(each.endswith(JAVA_STORE) for each in stores)


def _prefixes(top: Path) -> Iterator[Path]:
    """Folders that hold an installation, such as a JDK or an environment."""
    waiting, left = deque([(str(top), 0)]), _MAX_FOLDERS
    while waiting and (left := left - 1):
        folder, depth = waiting.popleft()
        with suppress(OSError), os.scandir(folder) as entries:
            names = [e.name for e in islice(entries, _MAX_NAMES) if e.is_dir(follow_symlinks=False)]
            if "lib" in names:
                yield Path(folder)
                names = [each for each in names if each == "envs"]
            if depth < _MAX_DEPTH:
                waiting += ((f"{folder}/{e}", depth + 1) for e in sorted(names) if e != ".git")


def _stores_of(prefix: Path) -> Iterator[Path]:
    for pattern in _BENEATH_A_PREFIX:
        for store in prefix.glob(pattern):
            if os.path.isfile(store) and os.path.realpath(store) == str(store):
                yield store
