"""Large read-only data that several processes share, in a memory file that none can change.

The owner lends a descriptor, and pickles the file by reference. The borrower maps it with one
system call, `mmap`. Any other pickle carries the content.
"""

import ctypes
import fcntl
import gc
import io
import os
import pickle
import threading
import weakref
from collections.abc import Buffer, Callable, Collection, Iterable
from typing import Any

from tightbox.system.syscalls import malloc_trim, memfd_create, mmap_read_only, munmap

# Linux's values, since not every build of Python names them.
_F_ADD_SEALS, _SEAL_GROW, _EVERY_SEAL = 1033, 0x4, 0xF
_SMALLEST_LENT = 256 * 1024
_WORTH_A_COLLECTION = 64 * 1024 * 1024

_by_key: "weakref.WeakValueDictionary[str, SealedFile]" = weakref.WeakValueDictionary()
_borrowed: "weakref.WeakValueDictionary[str, SealedFile]" = weakref.WeakValueDictionary()
_lock = threading.RLock()
_made_since_collection = 0


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class SealedFile:
    """`key` names the content. It lies on the heap until it is first lent."""

    def __init__(self, key: str, size: int, content: Buffer = b"") -> None:
        self.key, self.size, self.view = key, size, memoryview(content)
        self._fd: int | None = None
        self._borrowers = 0

    @staticmethod
    def shared(key: str, make: Callable[[], Iterable[Buffer]]) -> "SealedFile":
        """The one that this process holds under `key`, made from these parts if there is none."""
        global _made_since_collection
        with _lock:
            if (file := _by_key.get(key)) is None:
                if _made_since_collection > _WORTH_A_COLLECTION:
                    # A failed trial holds its own in cycles, whose weight the collector cannot see.
                    gc.collect()
                    _made_since_collection = 0
                content = b"".join(make())
                file = _by_key[key] = SealedFile(key, len(content), content)
                _made_since_collection += file.size
                if file.is_worth_lending:
                    malloc_trim()
            return file

    @property
    def is_worth_lending(self) -> bool:
        """A batch may hold thousands of small ones, which must not take a descriptor each."""
        return self.size >= _SMALLEST_LENT

    def fileno(self) -> int:
        """The descriptor to lend. It stays this object's."""
        if self._fd is None:
            with open(memfd_create("sealed", may_seal=True), "wb") as file:
                file.write(self.view)
                file.flush()
                fcntl.fcntl(file, _F_ADD_SEALS, _EVERY_SEAL)
                # Pages that no process has touched would count towards nobody's memory.
                self.view = _mapped(file.fileno(), self.size, populate=True)
                self._fd = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._fd).atexit = False
        return self._fd

    def borrow(self, fd: int) -> None:
        """Give content to one that was pickled by reference. This closes `fd`."""
        try:
            if not self._borrowers:
                self.view = _mapped(fd, self.size)
            self._borrowers += 1
        finally:
            os.close(fd)

    def give_back(self) -> None:
        """The last borrower unmaps it now, and not when the collector finds its last holder."""
        self._borrowers -= 1
        if not self._borrowers:
            self.view = memoryview(b"")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.key, bytes(self.view))


def stop_growth(fd: int) -> None:
    """Of a memory file that another process can write to."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_GROW)


def _unpickled(key: str, content: bytes) -> SealedFile:
    return SealedFile.shared(key, lambda: [content])


def _mapped(fd: int, size: int, *, populate: bool = False) -> memoryview:
    """Unmapped with its last view."""
    address = mmap_read_only(fd, size, populate=populate)
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()


def _referred_to(key: str, size: int) -> SealedFile:
    return _borrowed.setdefault(key, SealedFile(key, size))


class _Pickler(pickle.Pickler):
    lent: Collection[SealedFile]

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, SealedFile) and part in self.lent:
            return _referred_to, (part.key, part.size)
        reduce = getattr(type(part), "reduce_without", None)
        return reduce(part, self.lent) if reduce else NotImplemented


def pickle_without(value: object, lent: Collection[SealedFile]) -> bytes:
    """The `lent` files arrive empty, and the receiver must `borrow` each.

    A class can shorten its own part with a method `reduce_without(lent)`.
    """
    pickler = _Pickler(stream := io.BytesIO())
    pickler.lent = lent
    pickler.dump(value)
    return stream.getvalue()


def pack_without(value: object, lent: Collection[SealedFile]) -> int:
    """As `pack_pickle`, with `pickle_without`."""
    fd = memfd_create("pickle")
    with open(fd, "wb", closefd=False) as file:
        file.write(pickle_without(value, lent))
    return fd


class Span:
    """A part of a sealed file that stands in for `bytes`. Only what is sliced out is copied."""

    __slots__ = ("_size", "_start", "file")

    def __init__(self, file: SealedFile, start: int, size: int) -> None:
        self.file, self._start, self._size = file, start, size

    def __buffer__(self, flags: int) -> memoryview:
        return self.file.view[self._start : self._start + self._size]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        return bytes(memoryview(self)[part])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Span) and other.place == self.place:
            return True
        return isinstance(other, bytes | Span) and self[:] == other[:]

    def __hash__(self) -> int:
        return hash(self[:])

    @property
    def place(self) -> tuple[str, int, int]:
        return self.file.key, self._start, self._size


type Body = bytes | Span
