"""Batches of positional reads and writes in the caller's buffers: through io_uring, or threads where it is blocked."""

import errno
import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

from .extents import Extent, Progress
from .uring import Ring

log = logging.getLogger("ninfer")

_THREADS = 16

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
            self._run_in_ring(ring, batch, finished)
        else:
            self._run_in_threads(batch, finished)
        return [progress.error for progress in batch]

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

    def _run_in_ring(self, ring: Ring, batch: list[Progress], finished: Callable[[int], None]) -> None:
        reusable = False
        try:
            ring.run(batch, finished)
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


@functools.cache  # once for the process
def _notice(reason: str) -> None:
    log.info("io_uring is not available (%s), so threads read and write the disk", reason)
