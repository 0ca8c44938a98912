"""Synthetic addresses: a connection to one says which name the sandbox looked up."""

from tightbox.system.layout import NAME_POOL

# Unlisted names get only part of the pool, so that a flood of them cannot shut out listed ones.
_MAX_NAMES = 16384
_MAX_UNLISTED_NAMES = 4096


class NamePool:
    """An address is never reused within a trial, so a cached one cannot come to mean another."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def address_for(self, name: str, *, listed: bool) -> str | None:
        """None once the pool is full."""
        if name not in self._addresses:
            if len(self._addresses) >= (_MAX_NAMES if listed else _MAX_UNLISTED_NAMES):
                return None
            address = str(NAME_POOL[len(self._addresses) + 1])
            self._addresses[name], self._names[address] = address, name
        return self._addresses[name]

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)
