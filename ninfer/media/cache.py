"""What is kept between requests."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

Value = TypeVar("Value")

_OVERHEAD = 1024  # an entry's key and objects


class Cache:
    """Drops what was used least recently. Threads that want the same missing value share one making of it."""

    def __init__(self, capacity: int) -> None:
        self.used = 0
        self._capacity = capacity
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._underway: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> Any:
        with self._lock:
            return self._find(key)

    def obtain(
        self, key: Hashable, make: Callable[[], tuple[Value, int]], valid: Callable[[Value], bool] = lambda _: True
    ) -> Value:
        """`make` returns a value and its size. Failures are not kept."""
        mine: Future[Value] = Future()
        with self._lock:
            value: Value | None = self._find(key)
            if value is not None and valid(value):
                return value
            making: Future[Value] = self._underway.setdefault(key, mine)
        if making is not mine:
            try:
                return making.result()
            except CancelledError:  # its maker's request has gone, but this one has not
                return self.obtain(key, make, valid)
        try:
            try:
                value, size = make()
                self._keep(key, value, size + _OVERHEAD)
            finally:
                with self._lock:
                    del self._underway[key]
        except BaseException as error:
            mine.set_exception(error)
            raise
        mine.set_result(value)
        return value

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._drop(key)

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
            self.used = 0

    def _find(self, key: Hashable) -> Any:
        if key not in self._kept:
            return None
        self._kept.move_to_end(key)
        return self._kept[key][0]

    def _keep(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            self._drop(key)
            if size <= self._capacity:
                self._kept[key] = value, size
                self.used += size
            while self.used > self._capacity:
                self._drop(next(iter(self._kept)))

    def _drop(self, key: Hashable) -> None:
        self.used -= self._kept.pop(key, (None, 0))[1]
