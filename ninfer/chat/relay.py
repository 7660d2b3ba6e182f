"""Carries updates from other threads to event loops, waking a loop once for a whole round."""

import asyncio
import threading
from typing import Any, TypeVar

Update = TypeVar("Update")


class Relay:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Queue[Any], Any]]] = {}

    def post(self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Update], update: Update) -> None:
        with self._lock:
            batch = self._batches.setdefault(loop, [])
            batch.append((queue, update))
            if len(batch) > 1:
                return  # the loop has been woken already
        try:
            loop.call_soon_threadsafe(self._deliver, loop)
        except RuntimeError:  # the loop has closed, so no one is listening
            self._take(loop)

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        for queue, update in self._take(loop):
            queue.put_nowait(update)

    def _take(self, loop: asyncio.AbstractEventLoop) -> list[tuple[asyncio.Queue[Any], Any]]:
        with self._lock:
            return self._batches.pop(loop)
