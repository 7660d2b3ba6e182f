"""Long work on the event loop, done in slices so that other clients' tokens keep flowing."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.0005


async def collect(items: Iterable[T]) -> list[T]:
    """`list(items)`, for a generator that may have thousands of items to make."""
    collected = []
    due = time.perf_counter() + _SLICE_SECONDS
    for item in items:
        collected.append(item)
        if time.perf_counter() > due:
            # A real pause, in which the engine's thread can also take the interpreter lock.
            await asyncio.sleep(_SLICE_SECONDS)
            due = time.perf_counter() + _SLICE_SECONDS
    return collected
