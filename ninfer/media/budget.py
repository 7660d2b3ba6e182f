"""Counts the bytes that are in use, against a capacity."""

import threading
import weakref
from typing import Self

from .deadline import Deadline
from .error import BUSY, TOO_LARGE, MediaError, in_units


class Budget:
    def __init__(self, capacity: int, purpose: str) -> None:
        self.used = 0
        self._capacity = capacity
        self._purpose = purpose
        self._changed = threading.Condition()  # re-entrant: the collector may end a lease at any point

    def check(self, size: int) -> None:
        """Refuses what could never fit."""
        if size > self._capacity:
            limit = f"--media-live-capacity leaves {in_units(self._capacity)} for {self._purpose}"
            raise MediaError(f"it needs {in_units(size)} of memory, and {limit}", TOO_LARGE)

    def take(self, size: int, patience: Deadline | None) -> None:
        """Without patience, it refuses at once."""
        with self._changed:
            while patience and self.used + size > self._capacity:
                self._changed.wait(patience.slice())
            if self.used + size > self._capacity:
                cause = f"other media fills the memory that --media-live-capacity leaves for {self._purpose}"
                raise MediaError(cause, BUSY)
            self.used += size

    def give(self, size: int) -> None:
        with self._changed:
            self.used -= size
            self._changed.notify_all()


class Lease:
    """A share of a budget, until the end of a `with` block."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = 0

    def grow_to(self, size: int, patience: Deadline | None = None) -> None:
        if size > self._size:
            self._budget.check(size)
            self._budget.take(size - self._size, patience)
            self._size = size

    def pass_to(self, owner: object, size: int) -> None:
        """These bytes stay counted for as long as `owner` lives."""
        self.grow_to(size)
        self._size -= size
        weakref.finalize(owner, self._budget.give, size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.give(self._size)
        self._size = 0
