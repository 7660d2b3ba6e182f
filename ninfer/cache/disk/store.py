"""The store behind --disk-cache.

    store = DiskStore(directory, capacity, identity, block_bytes)

    if writer := store.writer(checkpoint):        # None: already there, not worth its room, or a fault
        with writer:
            writer.write(writer.missing, buffers)  # in as many batches and threads as suit the caller
            writer.commit()

    if reader := store.reader(key):               # None: evicted meanwhile
        with reader:
            intact = reader.read(keys, buffers)    # any of the checkpoint's blocks; likewise

`get`, `in`, `checkpoints` and `touch` do no I/O and never wait. Everything else blocks, and belongs on a worker thread.
Any thread may call anything. After the constructor, a fault is a warning in the log and a False or None, never an
exception. A buffer is a contiguous NumPy array or memoryview of `block_bytes` bytes, at a multiple of ALIGNMENT.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from ...errors import RequestError
from ...host.extents import Buffer, as_bytes
from ...host.file_io import FileIO
from .blocks import Block, BlockFiles
from .catalog import Catalog, Reservation
from .faults import Faults
from .folder import Folder, is_passing, release
from .format import ALIGNMENT, KEY_BYTES, Checkpoint, Record


class DiskStore:
    def __init__(
        self, directory: str | os.PathLike[str], capacity: int | None, identity: bytes, block_bytes: int
    ) -> None:
        """Reads the records and tidies the folder. Raises RequestError if the folder cannot be used.

        `identity` is any bytes that stand for the weights and the settings: only entries with the same are seen.
        `capacity` is for all identities together; None takes half of the free space, up to 64 GiB.
        """
        assert block_bytes > 0 and block_bytes % ALIGNMENT == 0, "direct I/O needs aligned blocks"
        self.block_bytes = block_bytes
        path = Path(os.path.abspath(os.path.expanduser(directory)))
        identity = hashlib.sha256(identity).digest()
        self._folder = Folder(path)
        self._faults = Faults(path)
        try:
            self._catalog = Catalog(self._folder, capacity, identity, block_bytes, self._faults)
        except OSError as error:
            raise RequestError(f"cannot use {path} for --disk-cache: {error.strerror}", "disk_cache") from error
        self._io = FileIO()
        self._files = BlockFiles(self._folder, identity, self._io)

    @property
    def capacity(self) -> int:
        return self._catalog.capacity

    @property
    def nbytes(self) -> int:
        """What every identity has stored or reserved, as of this store's last write."""
        return self._catalog.index.nbytes

    def __contains__(self, key: bytes) -> bool:
        return key in self._catalog.index.usable

    def get(self, key: bytes) -> Checkpoint | None:
        found = self._catalog.index.usable.get(key)
        return found[1].checkpoint if found else None

    def checkpoints(self) -> list[Checkpoint]:
        """Those that other processes add appear after this store's next write."""
        return [record.checkpoint for _, record in self._catalog.index.usable.copy().values()]

    def touch(self, key: bytes) -> None:
        """Notes a use that another tier served, so that eviction knows of it."""
        if key in self:
            self._catalog.touched[key] = time.time()

    def writer(self, checkpoint: Checkpoint) -> "Writer | None":
        """Makes room. Blocks are shared only with committed checkpoints, so write related ones one after another."""
        assert all(len(key) == KEY_BYTES for key in (checkpoint.key, *checkpoint.blocks))
        self.touch(checkpoint.key)
        try:
            reservation = self._catalog.reserve(checkpoint)
        except OSError as error:
            self._faults.failed(error)
            return None
        return Writer(self, reservation) if reservation else None

    def reader(self, key: bytes) -> "Reader | None":
        """Counts as a use. If this returns None, the key is no longer in the store."""
        found = self._catalog.index.usable.get(key)
        if found is None:
            return None
        name, record = found
        try:
            held = self._folder.hold(name)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # which is another process's eviction
                self._report(self._folder.records / name, error)
            self._catalog.condemn(name)
            return None
        self._folder.mark_used(name, time.time())
        return Reader(self, name, record, held)

    def close(self) -> None:
        """Saves the times of use. Readers and writers must have been closed."""
        if self._catalog.touched:
            self._refresh()
        self._io.close()

    def _refresh(self) -> None:
        with contextlib.suppress(OSError):  # the next write tries again, and reports it
            self._catalog.refresh()

    def _report(self, path: str | Path, error: Exception) -> None:
        if isinstance(error, OSError) and is_passing(error):
            self._faults.failed(error)
        else:
            self._faults.damaged(path, error)

    def _blocks(self, keys: Sequence[bytes], buffers: Sequence[Buffer], files: Mapping[bytes, bytes]) -> list[Block]:
        blocks = [Block(key, files[key], as_bytes(buffer)) for key, buffer in zip(keys, buffers, strict=True)]
        assert all(len(block.content) == self.block_bytes for block in blocks), "a buffer is not one block long"
        return blocks


class Writer:
    """Until it is closed, nothing evicts the checkpoint's blocks. Closing it uncommitted removes what it wrote."""

    def __init__(self, store: DiskStore, reservation: Reservation) -> None:
        self.missing = list(reservation.new_files)  # the blocks to write, in the checkpoint's order
        self._store = store
        self._reservation = reservation
        self._unwritten = set(self.missing)
        self._failed = False
        self._open = True

    def write(self, keys: Sequence[bytes], buffers: Sequence[Buffer]) -> bool:
        """Writes some of `missing`, each once. After a False, the commit will fail."""
        if self._failed or not self._open:
            return False
        try:
            self._store._files.write(self._store._blocks(keys, buffers, self._reservation.new_files))
        except OSError as error:
            self._failed = True
            self._store._faults.failed(error)
            return False
        self._unwritten.difference_update(keys)
        return True

    def commit(self) -> bool:
        """Puts the checkpoint in the index, if all of `missing` was written."""
        if self._unwritten or not self._open:
            return False
        try:
            self._open = not self._store._catalog.commit(self._reservation)
        except OSError as error:
            self._store._faults.failed(error)
        return not self._open

    def close(self) -> None:
        if self._open:
            self._open = False
            try:
                self._store._catalog.abandon(self._reservation)
            except OSError as error:
                self._store._faults.failed(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Reader:
    """Until it is closed, nothing evicts the checkpoint's blocks."""

    def __init__(self, store: DiskStore, name: str, record: Record, held: int) -> None:
        self.checkpoint = record.checkpoint
        self._store = store
        self._name = name
        self._files = dict(zip(record.checkpoint.blocks, record.files, strict=True))
        self._held: int | None = held
        self._failed = False

    def read(self, keys: Sequence[bytes], buffers: Sequence[Buffer]) -> bool:
        """Reads and verifies blocks. Four threads with 16 or more blocks a call keep a fast disk busy.

        After a False the buffers hold rubbish, and the store has dropped every checkpoint that needs a bad block.
        """
        if self._failed:
            return False
        store = self._store
        try:
            bad = store._files.read(store._blocks(keys, buffers, self._files))
        except OSError as error:
            store._faults.failed(error)
            bad = {}
        else:
            if not bad:
                return True
        self._failed = True
        for file, cause in bad.items():
            store._report(store._folder.block_path(file), cause)
        spoilt = {file for file, cause in bad.items() if not (isinstance(cause, OSError) and is_passing(cause))}
        store._catalog.condemn(self._name, spoilt)
        return False

    def close(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            release(held)
            if self._failed:
                self._store._refresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
