"""Batches through io_uring.

This calls the C liburing that the `liburing` package contains, and not the package's Python functions. Those keep the
interpreter lock while they wait, and their wheel (2026.3.30) kills the process on a CPU without AVX-512.
"""

import errno
import functools
import importlib.util
import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cffi

from .extents import Progress

DEPTH = 64
_RING_WORDS = 128  # struct io_uring has 27, and may grow
_TRY_AGAIN = (errno.EINTR, errno.EAGAIN, errno.EBUSY)

_DECLARATIONS = """
struct iovec { void* base; size_t length; };
struct io_uring_cqe { uint64_t user_data; int32_t res; uint32_t flags; };
int io_uring_queue_init(unsigned entries, void* ring, unsigned flags);
void io_uring_queue_exit(void* ring);
void* io_uring_get_sqe(void* ring);
void io_uring_prep_readv(void* sqe, int fd, const struct iovec* vectors, unsigned count, uint64_t offset);
void io_uring_prep_writev(void* sqe, int fd, const struct iovec* vectors, unsigned count, uint64_t offset);
void io_uring_sqe_set_data64(void* sqe, uint64_t data);
int io_uring_submit_and_wait(void* ring, unsigned count);
unsigned io_uring_peek_batch_cqe(void* ring, struct io_uring_cqe** completions, unsigned count);
void io_uring_cq_advance(void* ring, unsigned count);
"""


@functools.cache
def _load() -> tuple[Any, Any]:
    package = importlib.util.find_spec("liburing")
    folders = (package and package.submodule_search_locations) or []
    path = next((path for folder in folders for path in Path(folder).glob("liburing*.so")), None)
    if path is None:
        raise OSError("the liburing package is not installed")
    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    library = ffi.dlopen(str(path))
    if not all(hasattr(library, name) for name in dir(library)):
        raise OSError("this release of the liburing package does not export the C library")
    return ffi, library


class Ring:
    """For one thread at a time. The constructor raises OSError where io_uring is missing or forbidden."""

    def __init__(self) -> None:
        self._ffi, self._c = _load()
        self._ring = self._ffi.new("uint64_t[]", _RING_WORDS)
        self._completions = self._ffi.new("struct io_uring_cqe*[]", DEPTH)
        self._flying: dict[int, Any] = {}  # what the kernel points at, by the extent's index
        _check(self._c.io_uring_queue_init(DEPTH, self._ring, 0))

    def run(self, batch: Sequence[Progress], finished: Callable[[int], None]) -> None:
        """Raises OSError only if the ring itself fails. It must then be closed."""
        waiting = deque(range(len(batch)))
        try:
            while waiting or self._flying:
                while waiting and len(self._flying) < DEPTH:
                    index = waiting.popleft()
                    if batch[index].finished:
                        finished(index)
                    else:
                        self._queue(index, batch[index])
                for index, result in self._wait():
                    batch[index].advance(result)
                    waiting.appendleft(index)
        finally:
            while self._flying:  # the buffers are the caller's again once this returns
                self._wait()

    def close(self) -> None:
        self._c.io_uring_queue_exit(self._ring)

    def _queue(self, index: int, progress: Progress) -> None:
        memory = [self._ffi.from_buffer(view) for view in progress.rest]
        vectors = self._ffi.new("struct iovec[]", [(part, len(part)) for part in memory])
        prepare = self._c.io_uring_prep_writev if progress.writing else self._c.io_uring_prep_readv
        entry = self._c.io_uring_get_sqe(self._ring)
        prepare(entry, progress.file, vectors, len(memory), progress.offset)
        self._c.io_uring_sqe_set_data64(entry, index)
        self._flying[index] = memory, vectors

    def _wait(self) -> list[tuple[int, int]]:
        if not self._flying:
            return []
        status = self._c.io_uring_submit_and_wait(self._ring, 1)
        if -status not in _TRY_AGAIN:
            _check(status)
        count = self._c.io_uring_peek_batch_cqe(self._ring, self._completions, DEPTH)
        results = [(done.user_data, done.res) for done in self._completions[0:count]]
        for index, _ in results:
            self._flying.pop(index, None)
        self._c.io_uring_cq_advance(self._ring, count)
        return results


def _check(status: int) -> None:
    if status < 0:
        raise OSError(-status, os.strerror(-status))
