"""A bounded map for what one trial has proved. It forgets the entry used longest ago."""

from collections import OrderedDict


class Memo[K, V]:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        if (value := self._entries.pop(key, None)) is not None:
            self._entries[key] = value
        return value

    def put(self, key: K, value: V) -> None:
        self._entries[key] = value
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
