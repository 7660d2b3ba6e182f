"""Where a table's records are in its files. This does no I/O.

An *address* is a byte of one of the files: the file's number times FILE_SPAN, plus the offset.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..weights.ngram_table import StoredTable

FILE_SPAN = 1 << 48


def paths_of(table: StoredTable) -> list[Path]:
    planes = (plane for shard in table.shards for plane in shard.planes)
    return list(dict.fromkeys(extent.path for plane in planes for extent in plane.extents))


class PlaneMap:
    """One plane of every shard. A *position* is a byte of all their extents, joined."""

    def __init__(self, table: StoredTable, index: int, paths: Sequence[Path]) -> None:
        planes = [shard.planes[index] for shard in table.shards]
        extents = [extent for plane in planes for extent in plane.extents]
        numbers = {path: number for number, path in enumerate(paths)}
        self.row_bytes = planes[0].row_bytes
        first_column = sum(plane.row_bytes for plane in table.shards[0].planes[:index])
        self.columns = slice(first_column, first_column + self.row_bytes)  # of a record
        self._shard_entries = table.shard_entries
        starts = accumulate((sum(extent.nbytes for extent in plane.extents) for plane in planes[:-1]), initial=0)
        self._shards = np.array([(at, p.page_rows, p.page_bytes) for at, p in zip(starts, planes, strict=True)]).T
        self._ends = np.cumsum([extent.nbytes for extent in extents])
        self._starts = np.append(0, self._ends[:-1])
        self._shifts = np.array([numbers[each.path] * FILE_SPAN + each.offset for each in extents]) - self._starts

    def positions(self, entries: NDArray[np.int64]) -> NDArray[np.int64]:
        shards, rows = np.divmod(entries, self._shard_entries)
        starts, page_rows, page_bytes = self._shards.take(shards, axis=1)
        pages, rows = np.divmod(rows, page_rows)
        positions: NDArray[np.int64] = starts + pages * page_bytes + rows * self.row_bytes
        return positions

    def addresses(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """With the bytes from each to the end of its extent."""
        extents = self._ends.searchsorted(positions, "right")
        return positions + self._shifts[extents], self._ends[extents] - positions

    def spans(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """The addresses from which and up to which the positions from `first` up to `stop` lie."""
        for extent in range(self._ends.searchsorted(first, "right"), self._starts.searchsorted(stop)):
            shift = self._shifts.item(extent)
            yield max(first, self._starts.item(extent)) + shift, min(stop, self._ends.item(extent)) + shift
