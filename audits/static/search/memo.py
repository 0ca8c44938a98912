"""Remembers answers under a digest of all that they depend on, the running code included.

Concurrent audits share it. It only ever saves time: if it cannot be used, the work is done again.
"""

import hashlib
import json
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.cache import discard, remove_tree
from tightbox.system.code import code_digest

SEARCHES = "searches"
"""The cache's folder for the memo and for the trees' indexes."""

_NAME = "memo.sqlite"
_MAX_BYTES = 1024**3
_BATCH = 20_000


def key_of(*inputs: object) -> str:
    return hashlib.sha256(ascii((code_digest(), inputs)).encode()).hexdigest()[:32]


class Memo:
    """Use with `with`. Answers are what JSON can hold."""

    def __init__(self) -> None:
        self._path = cache_folder() / SEARCHES / _NAME
        self._new: dict[str, str] = {}
        self._database: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        with suppress(OSError, sqlite3.Error):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=2)
        self._run("CREATE TABLE IF NOT EXISTS memo (key PRIMARY KEY, answer) WITHOUT ROWID")
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        if self._database:
            self._database.close()

    def get(self, key: str) -> Any:
        """None if there is no answer."""
        row = self._run("SELECT answer FROM memo WHERE key = ?", key)
        return json.loads(row[0]) if row else None

    def put(self, key: str, answer: object) -> None:
        self._new[key] = json.dumps(answer)
        if len(self._new) >= _BATCH:
            self._save()

    def _run(self, statement: str, *values: str) -> Any:
        try:
            return self._database and self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    self._path.unlink()
            return None

    def _save(self) -> None:
        new, self._new = self._new, {}
        if new and self._database:
            with suppress(OSError, sqlite3.Error):
                with self._database as database:
                    database.executemany("INSERT OR REPLACE INTO memo VALUES (?, ?)", new.items())
                if self._path.stat().st_size > _MAX_BYTES:
                    self._path.unlink()


def forget_searches(older_than: float) -> None:
    """Remove the indexes that no audit has used for so many seconds, and a memo as old."""
    folder = cache_folder() / SEARCHES

    def is_old(path: Path) -> bool:
        return time.time() - path.stat().st_mtime > older_than

    for path in (*folder.glob("*.lock"), folder / _NAME):
        with suppress(OSError):
            if is_old(path) and path.name == _NAME:
                path.unlink()
            elif is_old(path):
                discard(path.with_suffix(""))
    for path in folder.glob("*.removed"):
        with suppress(OSError):
            remove_tree(path)
