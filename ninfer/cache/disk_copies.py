"""Moves checkpoints to and from the disk store. Apart from `paths`, everything here blocks."""

import hashlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..backend import transfers
from ..backend.device import Device, Event
from ..backend.operands import PAGE_TOKENS
from ..host.pinning import Pinner
from .disk import Checkpoint, DiskStore, Reader, Writer
from .host import HostBlocks
from .path import Path
from .pool import pages_for
from .spans import DeviceBlocks, Pieces

_READERS = 8  # each reads, verifies and uploads a batch in turn, so together they do all three at once
_BATCH_BYTES = 16 << 20
_MOST_BATCH_BLOCKS = 64


class DiskCopies:
    """One read and one write may be under way at a time."""

    def __init__(self, store: DiskStore, device: Device, blocks: DeviceBlocks, pinner: Pinner) -> None:
        self.store = store
        self._device = device
        self._state_blocks = blocks.state_blocks
        self._batch = batch = min(max(_BATCH_BYTES // store.block_bytes, 1), _MOST_BATCH_BLOCKS)
        staging = HostBlocks((_READERS + 1) * batch, blocks.block_bytes, batch, pinner)
        areas = (range(first, first + batch) for first in range(0, (_READERS + 1) * batch, batch))
        self._write_area, *self._read_areas = (_Area(staging, area) for area in areas)
        self._readers = ThreadPoolExecutor(_READERS, "ninfer-disk")

    def paths(self) -> list[Path]:
        """Of the checkpoints that the store has."""
        entries = self.store.checkpoints()
        return [Path(entry.extra, list(entry.blocks[: entry.tokens // PAGE_TOKENS])) for entry in entries]

    def read(self, path: Path, wanted: Sequence[int], target: Pieces, after: Event) -> int | None:
        """The checkpoint's blocks at the indexes in `wanted`. Each is verified before the device gets it."""
        if (reader := self.store.reader(path.key)) is None:
            return None
        batches: queue.SimpleQueue[range] = queue.SimpleQueue()
        for first in range(0, len(wanted), self._batch):
            batches.put(range(first, min(first + self._batch, len(wanted))))

        def read_batches(reader: Reader, area: _Area) -> bool:
            with suppress(queue.Empty):
                while batch := batches.get_nowait():
                    keys = [reader.checkpoint.blocks[wanted[index]] for index in batch]
                    if not reader.read(keys, area.buffers[: len(keys)]):
                        return False
                    transfers.transfer(self._device, target.of(batch).out_of(area.addresses), after)
            return True

        with reader:
            tasks = [self._readers.submit(read_batches, reader, area) for area in self._read_areas[: batches.qsize()]]
            wait(tasks)  # for all, even if one fails: they write to pages that the lane would give up
        return len(wanted) * self.store.block_bytes if all(task.result() for task in tasks) else None

    def write_from_host(self, path: Path, buffers: Sequence[NDArray[np.uint8]]) -> int | None:
        def write(writer: Writer, keys: list[bytes], indexes: list[int]) -> bool:
            return writer.write(keys, [buffers[index] for index in indexes])

        return self._write(path, write)

    def write_from_device(self, path: Path, source: Pieces, after: Event) -> int | None:
        def write(writer: Writer, keys: list[bytes], indexes: list[int]) -> bool:
            transfers.transfer(self._device, source.of(indexes).into(self._write_area.addresses), after)
            return writer.write(keys, self._write_area.buffers[: len(keys)])

        return self._write(path, write)

    def close(self) -> None:
        self._readers.shutdown()
        self.store.close()

    def _write(self, path: Path, write: Callable[[Writer, list[bytes], list[int]], bool]) -> int | None:
        own = range(pages_for(len(path)) - len(path.keys) + self._state_blocks)
        keys = (*path.keys, *(hashlib.sha256(path.key + b"block %d" % index).digest() for index in own))
        if (writer := self.store.writer(Checkpoint(path.key, len(path), keys, path.text))) is None:
            return 0 if path.key in self.store else None
        indexes = {key: index for index, key in enumerate(keys)}
        with writer:
            for first in range(0, len(writer.missing), self._batch):
                batch = writer.missing[first : first + self._batch]
                if not write(writer, batch, [indexes[key] for key in batch]):
                    return None
            return len(writer.missing) * self.store.block_bytes if writer.commit() else None


class _Area:
    """Room in host memory for one batch."""

    def __init__(self, staging: HostBlocks, blocks: range) -> None:
        self.addresses = staging.addresses(blocks)
        self.buffers = staging.buffers(blocks)
