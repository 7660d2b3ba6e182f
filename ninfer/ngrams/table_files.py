"""Reads records from the checkpoint's own files, past the page cache."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError
from ..host.extents import DIRECT_ALIGNMENT, EndOfFile, Extent, open_direct
from ..host.file_io import FileIO
from ..host.pinning import map_slab
from ..weights.ngram_table import StoredTable
from .addresses import FILE_SPAN, PlaneMap, paths_of

BLOCK = DIRECT_ALIGNMENT
MOST_GATHERED = 4096  # entries at once


class Failure(NamedTuple):
    lost: NDArray[np.bool_]  # for each entry
    error: OSError


class _Pieces(NamedTuple):
    """Runs of bytes of one length, and the rows and columns of the records that they fill."""

    addresses: NDArray[np.int64]
    nbytes: int
    rows: slice | int
    columns: slice


def gathering_bytes(record_bytes: int, planes: int) -> int:
    """What `gather` may need, since each plane's row can start at the very end of a block."""
    return MOST_GATHERED * (record_bytes // BLOCK + 2 * planes) * BLOCK


class TableFiles:
    def __init__(self, table: StoredTable, open_file: Callable[[Path], int] | None = None) -> None:
        self.table = table
        self.blocks_read = 0  # by `gather`
        self._paths = paths_of(table)
        self._planes = [PlaneMap(table, index, self._paths) for index in range(len(table.shards[0].planes))]
        self._blocks = map_slab(0).reshape(0, BLOCK)
        with ExitStack() as closing:
            files = []
            for path in self._paths:
                files.append((open_file or _open)(path))
                closing.callback(os.close, files[-1])
            _check_lengths(table, dict(zip(self._paths, files, strict=True)))
            self._io = FileIO()
            closing.callback(self._io.close)
            self._closing = closing.pop_all()
        self._files = np.array(files, np.int32)

    def close(self) -> None:
        self._closing.close()

    def read_run(self, first: int, out: NDArray[np.uint8]) -> None:
        """Consecutive records, in a few large reads. Several threads may call this at once."""
        entries = np.arange(first, first + len(out))
        wanted = [(plane, plane.positions(entries)) for plane in self._planes]
        spans = [list(plane.spans(at.item(0), at.item(-1) + plane.row_bytes)) for plane, at in wanted]
        read = self._read_spans(span for each in spans for span in each)
        for (plane, positions), each in zip(wanted, spans, strict=True):
            parts = [read(*span) for span in each]
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
            if len(joined) == len(out) * plane.row_bytes:
                out[:, plane.columns] = joined.reshape(len(out), -1)
            else:
                out[:, plane.columns] = _runs_at(joined, positions - positions[0], plane.row_bytes)

    def gather(self, entries: NDArray[np.int64], out: NDArray[np.uint8]) -> Failure | None:
        """Any records, with one read for each block that holds some of them. For one thread at a time."""
        pieces = [each for plane in self._planes for each in _pieces_of(plane, entries)]
        starts = [each.addresses // BLOCK for each in pieces]
        touched = [*starts, *((each.addresses + each.nbytes - 1) // BLOCK for each in pieces)]
        for each, start in zip(pieces, starts, strict=True):
            touched += (start + more for more in range(1, (each.nbytes - 1) // BLOCK + 1))
        numbers = np.sort(np.concatenate(touched))
        numbers = numbers[np.append(True, numbers[1:] != numbers[:-1])]
        if len(numbers) > len(self._blocks):
            self._blocks = map_slab(2 * len(numbers) * BLOCK).reshape(-1, BLOCK)
        blocks = self._blocks[: len(numbers)]
        files, offsets = np.divmod(numbers * BLOCK, FILE_SPAN)
        try:
            moved, error = self._io.read_blocks(self._files[files], offsets, blocks)
        except OSError as failure:  # of the ring itself; the next call gets another
            return Failure(np.ones(len(entries), np.bool_), failure)
        self.blocks_read += len(numbers)

        lost = np.zeros(len(entries), np.bool_)
        for each, start in zip(pieces, starts, strict=True):
            # Blocks that follow each other in a file do so here too, so a piece may cross from one into the next.
            places = numbers.searchsorted(start) * BLOCK + each.addresses % BLOCK
            target = out[each.rows, each.columns]
            target[...] = _runs_at(blocks.reshape(-1), places, each.nbytes).reshape(target.shape)
            if error:
                gaps = _unread_before(places + each.nbytes, moved) != _unread_before(places, moved)
                lost[each.rows] |= gaps if isinstance(each.rows, slice) else gaps.any()
        return Failure(lost, error) if error and lost.any() else None

    def _read_spans(self, spans: Iterable[tuple[int, int]]) -> Callable[[int, int], NDArray[np.uint8]]:
        """Planes that share their pages are read once. Returns what finds a span's bytes."""
        merged: list[list[int]] = []
        for first, stop in sorted(spans):
            if merged and first <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([first - first % BLOCK, stop])
        buffers = {first: self._read_span(first, stop) for first, stop in merged}

        def find(first: int, stop: int) -> NDArray[np.uint8]:
            start = max(start for start in buffers if start <= first)
            return buffers[start][first - start : stop - start]

        return find

    def _read_span(self, first: int, stop: int) -> NDArray[np.uint8]:
        number, offset = divmod(first, FILE_SPAN)
        file, buffer = self._files.item(number), map_slab(-(-(stop - first) // BLOCK) * BLOCK)
        (error,) = self._io.read([Extent(file, offset, [buffer])])
        ends_in_padding = isinstance(error, EndOfFile) and os.fstat(file).st_size >= offset + stop - first
        if error and not ends_in_padding:
            raise _unreadable(self._paths[number], error)
        return buffer


def _pieces_of(plane: PlaneMap, entries: NDArray[np.int64]) -> list[_Pieces]:
    """A row that two files share is taken a byte at a time."""
    positions = plane.positions(entries)
    addresses, room = plane.addresses(positions)
    divided = (room < plane.row_bytes).nonzero()[0].tolist()
    if not divided:
        return [_Pieces(addresses, plane.row_bytes, slice(None), plane.columns)]
    pieces = [
        _Pieces(plane.addresses(positions[row] + np.arange(plane.row_bytes))[0], 1, row, plane.columns)
        for row in divided
    ]
    runs = (slice(before + 1, after) for before, after in zip([-1, *divided], [*divided, len(entries)], strict=True))
    return pieces + [_Pieces(addresses[rows], plane.row_bytes, rows, plane.columns) for rows in runs]


def _runs_at(memory: NDArray[np.uint8], starts: NDArray[np.int64], nbytes: int) -> NDArray[np.uint8]:
    """[len(starts), nbytes]"""
    every_run: NDArray[np.void] = np.ndarray(len(memory) - nbytes + 1, f"V{nbytes}", memory, strides=(1,))
    return every_run[starts].view(np.uint8).reshape(-1, nbytes)


def _unread_before(places: NDArray[np.int64], moved: NDArray[np.int32]) -> NDArray[np.int64]:
    """How many of the blocks' bytes before each place did not arrive."""
    blocks, within = np.divmod(places, BLOCK)
    in_earlier_blocks = np.append(0, np.cumsum(BLOCK - moved))[blocks]
    return np.asarray(in_earlier_blocks + np.maximum(within - np.append(moved, 0)[blocks], 0))


def _check_lengths(table: StoredTable, files: dict[Path, int]) -> None:
    """So that a file that was cut short is refused at the start, and not by some request."""
    sizes = {path: os.fstat(file).st_size for path, file in files.items()}
    for extent in (extent for shard in table.shards for plane in shard.planes for extent in plane.extents):
        if extent.offset + extent.nbytes > sizes[extent.path]:
            raise _unreadable(extent.path, EndOfFile())


def _open(path: Path) -> int:
    try:
        return open_direct(path, os.O_RDONLY)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read the n-gram table from {path}: {error.strerror}")
