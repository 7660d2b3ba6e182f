"""Remembers results, within a budget of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_BYTES_PER_ENTRY = 500  # of Python's objects, whatever they hold


class Memo(Generic[Value]):
    """What was used least recently goes first. Any thread may use it.

    An entry is found only with the salt that it was stored with, so the time that a request takes tells nothing about
    another tenant's text.
    """

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._entries: OrderedDict[tuple[str, Hashable], tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, salt: str, key: Hashable) -> Value | None:
        with self._lock:
            if (entry := self._entries.get((salt, key))) is None:
                return None
            self._entries.move_to_end((salt, key))
            return entry[0]

    def put(self, salt: str, key: Hashable, value: Value, size: int) -> None:
        """`size` is that of the key and the value together."""
        size += len(salt) + _BYTES_PER_ENTRY
        with self._lock:
            if size > self._capacity or (salt, key) in self._entries:
                return
            self._entries[salt, key] = value, size
            self.size += size
            while self.size > self._capacity:
                self.size -= self._entries.popitem(last=False)[1][1]
