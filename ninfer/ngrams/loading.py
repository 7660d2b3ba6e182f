"""Makes a table's records, into host memory or into a file, on many threads."""

import errno
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..backend.device import Device
from ..errors import DeviceError
from ..host.extents import DIRECT_ALIGNMENT, Extent, open_unlinked
from ..host.file_io import FileIO
from ..host.pinning import map_slab
from ..sizes import size_text
from ..weights import ngram_table
from ..weights.ngram_table import RANDOM_CODE_MASK, Plane, Shard, StoredTable
from .table_files import TableFiles

RUN = 1 << 16  # records. A random table's values depend on it, and it keeps every run aligned for direct I/O
_LEAST_THREADS, _MOST_THREADS = 4, 16  # even few cores need several reads under way


def load_records(device: Device, table: StoredTable) -> NDArray[np.uint8]:
    """[entries, record_bytes], in huge pages near the device."""
    try:
        records = map_slab(table.nbytes).reshape(table.entries, table.record_bytes)
    except OSError as error:
        raise DeviceError(
            f"cannot take {size_text(table.nbytes)} of host memory for the n-gram table ({error.strerror}). "
            "Try --ngram-residency stream"
        ) from None
    if table.seed is not None:
        _for_each_run(device, table, lambda first, stop: _draw(table, first, records[first:stop]))
        return records
    with closing(TableFiles(table)) as files:
        _for_each_run(device, table, lambda first, stop: files.read_run(first, records[first:stop]))
    return records


def write_random_table(device: Device, table: StoredTable, folder: Path) -> TableFiles:
    """Into a file that has no name, and so ends with the process."""

    def write(first: int, stop: int) -> None:
        nbytes = (stop - first) * table.record_bytes
        buffer = map_slab(-(-nbytes // DIRECT_ALIGNMENT) * DIRECT_ALIGNMENT)
        _draw(table, first, buffer[:nbytes])
        if error := io.write([Extent(file, first * table.record_bytes, [buffer])])[0]:
            raise error

    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = open_unlinked(folder)
        try:
            _allocate(file, table.nbytes)
            with closing(FileIO()) as io:
                _for_each_run(device, table, write)
            plane = Plane((ngram_table.Extent(folder, 0, table.nbytes),), table.record_bytes, 1, table.record_bytes)
            return TableFiles(replace(table, shards=(Shard(table.entries, 1.0, (plane,)),)), lambda _: os.dup(file))
        finally:
            os.close(file)
    except OSError as error:
        raise DeviceError(
            f"cannot write {size_text(table.nbytes)} of n-gram table to {folder} ({error.strerror}). "
            "Try another --expert-folder, or a smaller table"
        ) from None


def _allocate(file: int, nbytes: int) -> None:
    """A full disk then shows at once, and writes need not take turns to extend the file."""
    try:
        os.posix_fallocate(file, 0, nbytes)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise


def _draw(table: StoredTable, first: int, out: NDArray[np.uint8]) -> None:
    assert table.seed is not None, "only a random table is drawn"
    words = np.random.SFC64([table.seed, first]).random_raw(out.size // 8)
    np.bitwise_and(words.view(np.uint8), RANDOM_CODE_MASK, out=out.reshape(-1))


def _for_each_run(device: Device, table: StoredTable, fill: Callable[[int, int], None]) -> None:
    entries = table.entries

    def fill_nearby(first: int) -> None:
        with device.nearby():
            fill(first, min(first + RUN, entries))

    pool = ThreadPoolExecutor(min(max(len(os.sched_getaffinity(0)), _LEAST_THREADS), _MOST_THREADS), "ninfer-table")
    try:
        list(pool.map(fill_nearby, range(0, entries, RUN)))
    finally:
        pool.shutdown(cancel_futures=True)
