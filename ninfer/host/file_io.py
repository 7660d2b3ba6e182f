"""Batches of positional reads and writes in the caller's buffers: through io_uring, or threads where it is blocked."""

import errno
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .extents import EndOfFile, Extent, Progress
from .uring import Ring

log = logging.getLogger("ninfer")

_THREADS = 16
# The kernel spends some microseconds of the submitting thread on each read, which is more than a fast disk does.
_MOST_RINGS, _BLOCKS_PER_RING = 4, 1024

Results = list[OSError | None]


class FileIO:
    """Any number of threads may call this at once. A call blocks, without the interpreter lock, until it is all done.

    It returns None for each extent that was moved whole, and otherwise the error: EndOfFile if the file was too short.
    """

    def __init__(self, *, uring: bool = True) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "ninfer-io")  # starts threads only when it has work
        self._lock = threading.Lock()
        self._idle_rings: list[Ring] = []
        self.uses_uring = uring
        if ring := self._take_ring():  # so that the notice comes at start
            self._idle_rings.append(ring)

    def read(self, extents: Sequence[Extent], arrived: Callable[[int], None] | None = None) -> Results:
        """`arrived` gets the index of each extent that was read whole, on this thread, while the rest are read."""
        return self._run([Progress(extent, writing=False) for extent in extents], arrived)

    def read_blocks(
        self, files: NDArray[np.int32], offsets: NDArray[np.int64], blocks: NDArray[np.uint8]
    ) -> tuple[NDArray[np.int32], OSError | None]:
        """For many small reads, each into its row of `blocks`. Returns the bytes of each that arrived, and an error.

        That is of a read that fell short, and is EndOfFile only if there is no other.
        """
        if not (blocks.flags.c_contiguous and blocks.flags.writeable and len(files) == len(offsets) == len(blocks)):
            raise ValueError("each read needs a file, an offset and a row of a contiguous, writable array")
        if offsets.min(initial=0) < 0:
            raise ValueError("an offset cannot be negative")
        count, size = blocks.shape
        moved = np.zeros(count, np.int32)
        shares = min(count // _BLOCKS_PER_RING, _MOST_RINGS) if self.uses_uring else min(count, _THREADS)
        if shares <= 1:
            self._try_blocks(files, offsets, blocks, moved)
        else:
            tries = []
            with suppress(RuntimeError):  # closed, which leaves them to the second try
                for first, stop in pairwise(count * share // shares for share in range(shares + 1)):
                    part = files[first:stop], offsets[first:stop], blocks[first:stop], moved[first:stop]
                    tries.append(self._pool.submit(self._try_blocks, *part))
            wait(tries)
            for each in tries:
                each.result()
        short = np.flatnonzero(moved != size).tolist()
        if not short:
            return moved, None
        again = [Progress(Extent(files.item(at), offsets.item(at), [blocks[at]]), writing=False) for at in short]
        errors = [error for error in self._run(again, None) if error]
        moved[short] = [progress.offset for progress in again] - offsets[short]
        return moved, min(errors, key=lambda error: isinstance(error, EndOfFile), default=None)

    def write(self, extents: Sequence[Extent]) -> Results:
        return self._run([Progress(extent, writing=True) for extent in extents], None)

    def close(self) -> None:
        with self._lock:
            self.uses_uring = False
            while self._idle_rings:
                self._idle_rings.pop().close()
        self._pool.shutdown()

    def _run(self, batch: list[Progress], arrived: Callable[[int], None] | None) -> Results:
        def finished(index: int) -> None:
            if arrived and batch[index].error is None:
                arrived(index)

        if ring := self._take_ring():
            with self._giving_back(ring):
                ring.run(batch, finished)
        else:
            self._run_in_threads(batch, finished)
        return [progress.error for progress in batch]

    def _try_blocks(
        self, files: NDArray[np.int32], offsets: NDArray[np.int64], blocks: NDArray[np.uint8], moved: NDArray[np.int32]
    ) -> None:
        if ring := self._take_ring():
            with self._giving_back(ring):
                ring.read_blocks(files, offsets, blocks, moved)
            return
        for index, (file, offset) in enumerate(zip(files.tolist(), offsets.tolist(), strict=True)):
            with suppress(OSError):  # the second try reports it
                moved[index] = os.preadv(file, [blocks[index].data], offset)

    def _take_ring(self) -> Ring | None:
        with self._lock:
            if not self.uses_uring:
                return None
            if self._idle_rings:
                return self._idle_rings.pop()
            try:
                return Ring()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):  # which pass
                    self.uses_uring = False
                    _notice(error.strerror or str(error))
                return None

    @contextmanager
    def _giving_back(self, ring: Ring) -> Iterator[None]:
        reusable = False
        try:
            yield
            reusable = True
        finally:
            with self._lock:
                if reusable and self.uses_uring:
                    self._idle_rings.append(ring)
                else:
                    ring.close()

    def _run_in_threads(self, batch: list[Progress], finished: Callable[[int], None]) -> None:
        indices = {}
        try:
            for index, progress in enumerate(batch):
                try:
                    indices[self._pool.submit(_move, progress)] = index
                except RuntimeError:  # closed, or the interpreter is exiting, when caches write their last entries
                    _move(progress)
                    finished(index)
            for future in as_completed(indices):
                future.result()
                finished(indices[future])
        finally:
            wait(indices)  # the buffers are the caller's again once this returns


def _move(progress: Progress) -> None:
    call = os.pwritev if progress.writing else os.preadv
    while not progress.finished:
        try:
            progress.advance(call(progress.file, progress.rest, progress.offset))
        except OSError as error:
            progress.advance(-(error.errno or errno.EIO))


@cache  # once for the process
def _notice(reason: str) -> None:
    log.info("io_uring is not available (%s), so threads read and write the disk", reason)
