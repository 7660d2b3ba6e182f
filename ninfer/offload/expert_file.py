"""Every expert in one file that has no name, read and written past the page cache."""

import errno
import logging
import os
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ..errors import DeviceError
from ..host.extents import Extent, open_unlinked
from ..host.file_io import FileIO, Results
from ..sizes import size_text
from .store_plan import StorePlan

log = logging.getLogger("ninfer")

Buffers = Sequence[NDArray[np.uint8]]


class ExpertFile:
    """Any thread may use it. Experts go by their numbers, and a buffer has room for the padding."""

    def __init__(self, plan: StorePlan) -> None:
        assert plan.folder is not None
        self._plan = plan
        self._sizes = plan.padded_bytes
        self._starts = [0, *accumulate(size * plan.expert_count for size in self._sizes)]
        self._lock = threading.Lock()
        self._users = 1  # the owner, and each call under way
        self.bytes_read = 0
        self.failed_reads = 0
        self.last_error: OSError | None = None
        self._is_failing = False
        try:
            plan.folder.mkdir(parents=True, exist_ok=True)
            self._file = open_unlinked(plan.folder)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            os.posix_fallocate(self._file, 0, plan.disk_bytes)  # so that a full disk shows before the load
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                os.close(self._file)
                raise self._unwritable(error) from None
        self._io = FileIO()

    def write(self, experts: Sequence[int], buffers: Buffers) -> None:
        for error in self._run(self._io.write, self._extents(experts, buffers)):
            if error:
                raise self._unwritable(error)

    def read(self, experts: Sequence[int], buffers: Buffers) -> Results:
        extents = self._extents(experts, buffers)
        results = self._run(self._io.read, extents)
        errors = [error for error in results if error]
        with self._lock:
            self.bytes_read += sum(each.buffers[0].nbytes for each, e in zip(extents, results, strict=True) if not e)
            self.failed_reads += len(errors)
            if errors:
                self.last_error = errors[0]
                if self._users and not self._is_failing:
                    log.warning("Cannot read an expert from the file in %s: %s", self._plan.folder, errors[0].strerror)
            self._is_failing = bool(errors)
        return results

    def close(self) -> None:
        """Does not wait for a disk that is stuck: the last call to end closes the file."""
        self._leave()

    def _extents(self, experts: Sequence[int], buffers: Buffers) -> list[Extent]:
        places = (divmod(expert, self._plan.expert_count) for expert in experts)
        return [
            Extent(self._file, self._starts[layer] + index * self._sizes[layer], [buffer[: self._sizes[layer]]])
            for (layer, index), buffer in zip(places, buffers, strict=True)
        ]

    def _run(self, move: Callable[[list[Extent]], Results], extents: list[Extent]) -> Results:
        with self._lock:
            if not self._users:
                return [OSError(errno.EBADF, "the file is closed")] * len(extents)
            self._users += 1
        try:
            return move(extents)
        except OSError as error:  # of the ring itself; the next call gets another
            return [error] * len(extents)
        finally:
            self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._io.close()
                os.close(self._file)

    def _unwritable(self, error: OSError) -> DeviceError:
        return DeviceError(
            f"cannot write {size_text(self._plan.disk_bytes)} of experts to {self._plan.folder} ({error.strerror}). "
            "Try another --expert-folder, or a larger --host-expert-capacity"
        )
