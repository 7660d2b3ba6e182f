"""Long work on the event loop, done in slices so that other clients' tokens keep flowing."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.001
_HANDOVER_SECONDS = 0.00002
_TURNS_PER_TOKEN = 3  # of the loop, from an update of the engine's to its bytes on a socket


async def collect(items: Iterable[T]) -> list[T]:
    """`list(items)`, for a generator that may have thousands of items to make."""
    collected = []
    due = time.perf_counter() + _SLICE_SECONDS
    for item in items:
        collected.append(item)
        if time.perf_counter() > due:
            await _give_way()
            due = time.perf_counter() + _SLICE_SECONDS
    return collected


async def _give_way() -> None:
    """A timer of the loop's would wait a whole millisecond, and so double the time that the work takes."""
    time.sleep(_HANDOVER_SECONDS)  # lets the engine's thread take the interpreter lock, if it is waiting for it
    for _ in range(_TURNS_PER_TOKEN):
        await asyncio.sleep(0)
