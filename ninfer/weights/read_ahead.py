"""Does the host's share of loading on other threads, so that the loading thread only copies."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from mmap import PAGESIZE
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

_THREADS = 4
_AHEAD = 8  # bounds the memory that results take

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(prepare: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`, but some results ahead of its reader."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="ninfer-load") as threads:
        for item in items:
            pending.append(threads.submit(prepare, item))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def resident(array: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Contiguous, and readable without a page fault. A view of a file stays one if it can."""
    array = np.ascontiguousarray(array, dtype)
    array.reshape(-1).view(np.uint8)[::PAGESIZE].max()  # NumPy lets go of the interpreter lock meanwhile
    return array
