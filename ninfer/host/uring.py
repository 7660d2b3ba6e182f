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
import numpy as np
from numpy.typing import NDArray

from .extents import Progress

DEPTH = 64
BLOCK_DEPTH = 256  # a disk needs many more small reads than large ones to stay busy
_TRY_AGAIN = (errno.EINTR, errno.EAGAIN, errno.EBUSY)

# The kernel's submission and completion entries. They lack names here for whatever a plain read leaves at zero.
_OP_READ = 22
_SUBMISSION = np.dtype(
    {
        "names": ["opcode", "fd", "off", "addr", "len", "user_data"],
        "formats": ["u1", "i4", "i8", "i8", "i4", "i8"],
        "offsets": [0, 4, 8, 16, 24, 32],
        "itemsize": 64,
    }
)
_COMPLETION = np.dtype([("user_data", "i8"), ("res", "i4"), ("flags", "u4")])

# The queues' layout is part of liburing's ABI, since its inline functions use it.
_DECLARATIONS = """
struct iovec { void* base; size_t length; };
struct io_uring_cqe { uint64_t user_data; int32_t res; uint32_t flags; };
struct io_uring_sq { void* shared[7]; char* sqes; unsigned sqe_head, sqe_tail; size_t size; void* ring; int rest[4]; };
struct io_uring_cq { unsigned* khead; void* shared[5]; char* cqes; };
struct io_uring { struct io_uring_sq sq; struct io_uring_cq cq; uint64_t rest_and_room_to_grow[108]; };
int io_uring_queue_init(unsigned entries, void* ring, unsigned flags);
void io_uring_queue_exit(void* ring);
void* io_uring_get_sqe(void* ring);
void io_uring_prep_readv(void* sqe, int fd, const struct iovec* vectors, unsigned count, uint64_t offset);
void io_uring_prep_writev(void* sqe, int fd, const struct iovec* vectors, unsigned count, uint64_t offset);
void io_uring_sqe_set_data64(void* sqe, uint64_t data);
int io_uring_submit_and_wait(void* ring, unsigned count);
unsigned io_uring_peek_batch_cqe(void* ring, struct io_uring_cqe** completions, unsigned count);
unsigned io_uring_cq_ready(void* ring);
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
        self._ring = self._ffi.new("struct io_uring*")
        self._completions = self._ffi.new("struct io_uring_cqe*[]", DEPTH)
        self._flying: dict[int, Any] = {}  # what the kernel points at, by the extent's index
        _check(self._c.io_uring_queue_init(BLOCK_DEPTH, self._ring, 0))
        self._submission_queue = self._array(self._ring.sq.sqes, BLOCK_DEPTH, np.dtype(f"V{_SUBMISSION.itemsize}"))
        self._completion_queue = self._array(self._ring.cq.cqes, 2 * BLOCK_DEPTH, _COMPLETION)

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

    def read_blocks(
        self, files: NDArray[np.int32], offsets: NDArray[np.int64], blocks: NDArray[np.uint8], moved: NDArray[np.int32]
    ) -> None:
        """One try for each, whose result goes into `moved`. NumPy fills the queue, so no read costs a Python call."""
        count, size = blocks.shape
        reads = np.zeros(count, _SUBMISSION)
        reads["opcode"], reads["fd"], reads["off"], reads["len"] = _OP_READ, files, offsets, size
        reads["user_data"] = numbers = np.arange(count)
        reads["addr"] = blocks.ctypes.data + numbers * size
        whole, queue = reads.view(self._submission_queue.dtype), self._ring.sq
        queued = flying = 0
        try:
            while queued < count:
                more = min(count - queued, BLOCK_DEPTH - flying)
                self._submission_queue[(queue.sqe_tail + numbers[:more]) % BLOCK_DEPTH] = whole[queued : queued + more]
                queue.sqe_tail = (queue.sqe_tail + more) % 2**32
                queued, flying = queued + more, flying + more
                if queued < count:
                    flying -= self._reap(BLOCK_DEPTH // 4, moved)
        finally:
            while flying:  # the blocks are the caller's again once this returns
                flying -= self._reap(flying, moved)

    def close(self) -> None:
        self._c.io_uring_queue_exit(self._ring)

    def _array(self, memory: Any, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.frombuffer(self._ffi.buffer(memory, count * dtype.itemsize), dtype)

    def _submit_and_wait(self, count: int) -> None:
        status = self._c.io_uring_submit_and_wait(self._ring, count)
        if -status not in _TRY_AGAIN:
            _check(status)

    def _reap(self, awaited: int, moved: NDArray[np.int32]) -> int:
        self._submit_and_wait(awaited)
        count: int = self._c.io_uring_cq_ready(self._ring)
        done = self._completion_queue[(self._ring.cq.khead[0] + np.arange(count)) % len(self._completion_queue)]
        moved[done["user_data"]] = done["res"]
        self._c.io_uring_cq_advance(self._ring, count)
        return count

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
        self._submit_and_wait(1)
        count = self._c.io_uring_peek_batch_cqe(self._ring, self._completions, DEPTH)
        results = [(done.user_data, done.res) for done in self._completions[0:count]]
        for index, _ in results:
            self._flying.pop(index, None)
        self._c.io_uring_cq_advance(self._ring, count)
        return results


def _check(status: int) -> None:
    if status < 0:
        raise OSError(-status, os.strerror(-status))
