"""Keeps the index true to a folder that other processes change too, and the folder within its capacity.

A pending record is written before any of its blocks. It reserves their room, and while its writer holds it, no process
takes them for orphans. Renaming it commits the checkpoint.
"""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterator, Set
from dataclasses import dataclass

from .eviction import Candidate, least_valuable_first
from .faults import Faults
from .folder import COMMITTED, PENDING, Folder, is_passing, new_name, release
from .format import BadFile, Checkpoint, Record, decode_record, encode_record
from .index import Index, drop_users, freed_bytes

_LARGEST_AUTOMATIC_CAPACITY = 64 << 30
_LEFT_FREE = 64 << 20  # for the disk's other users


@dataclass(frozen=True)
class Reservation:
    name: str
    held: int
    new_files: dict[bytes, bytes]  # by the block's key


class Catalog:
    """Its methods raise OSError."""

    def __init__(self, folder: Folder, capacity: int | None, identity: bytes, block_bytes: int, faults: Faults) -> None:
        self.index = Index(identity, block_bytes)
        self.touched: dict[bytes, float] = {}  # uses that the records' times do not show yet
        self._folder = folder
        self._identity = identity
        self._block_bytes = block_bytes
        self._faults = faults
        self._lock = threading.Lock()
        self._ignored: set[str] = set()  # records that are not ours to read or to remove
        self._condemned: set[str] = set()  # records to remove once nobody holds them
        self._sweep_due = True
        with self._current():
            automatic = min((folder.free_bytes() + self.index.nbytes) // 2, _LARGEST_AUTOMATIC_CAPACITY)
            self.capacity = automatic if capacity is None else capacity
            self._make_room(self.capacity, None)

    def reserve(self, checkpoint: Checkpoint) -> Reservation | None:
        """None if it is there already, or if its room would cost checkpoints that are worth more."""
        with self._current():
            if checkpoint.key in self.index.usable:
                return None
            stored = self.index.stored
            new_files = {key: new_name() for key in checkpoint.blocks if key not in stored}
            files = tuple(new_files.get(key) or stored[key] for key in checkpoint.blocks)
            record = Record(self._identity, self._block_bytes, checkpoint, files)
            limit = min(self.capacity, self.index.nbytes + self._folder.free_bytes() - _LEFT_FREE)
            if limit < min(self.capacity, self.index.nbytes + self.index.growth(record)):
                self._faults.failed(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
            name = new_name().hex() + PENDING
            self.index.add(name, record)  # first, so that evictions spare the blocks that it shares
            try:
                if self._make_room(limit, name):
                    return Reservation(name, self._folder.create_record(name, encode_record(record)), new_files)
            except OSError:
                self._forget(name)
                raise
            self._forget(name)
            return None

    def commit(self, reservation: Reservation) -> bool:
        with self._current():
            pending = reservation.name
            if pending not in self.index.records or pending in self._condemned:
                return False
            name = pending.removesuffix(PENDING) + COMMITTED
            os.rename(self._folder.records / pending, self._folder.records / name)
            self.index.rename(pending, name)
            self.index.offer(name)
        release(reservation.held)
        return True

    def abandon(self, reservation: Reservation) -> None:
        with self._lock:
            self._condemned.add(reservation.name)
            self._sweep_due |= reservation.name not in self.index.records  # deleted from outside
        released = False
        try:
            with self._current():  # so that no other process takes this for a crash
                release(reservation.held)
                released = True
                self._remove(reservation.name)
        finally:
            if not released:
                release(reservation.held)

    def condemn(self, name: str, bad_files: Set[bytes] = frozenset()) -> None:
        """Gives up a record, and every other that names one of the files. `refresh` removes them."""
        with self._lock:
            self._condemn(bad_files)
            if name in self.index.records:
                self.index.withdraw(name)
                self._condemned.add(name)

    def refresh(self) -> None:
        with self._current():
            pass

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with self._lock, self._folder.locked():
            self._read_changes()
            for name in [name for name in self.index.records if name.endswith(PENDING)]:
                if name not in self._condemned and not self._folder.is_held(name):
                    self._faults.damaged(self._folder.records / name, "was left unfinished by a process that died")
                    self._condemned.add(name)
            if self._sweep_due:
                self._sweep()
            for name in list(self._condemned):
                self._remove(name)
            while self.touched:
                key, when = self.touched.popitem()
                if key in self.index.usable:
                    self._folder.mark_used(self.index.usable[key][0], when)
            yield

    def _read_changes(self) -> None:
        names = self._folder.record_names()
        self._ignored &= names
        for name in self.index.records.keys() - names:
            self.index.remove(name)
            if name.removesuffix(PENDING) + COMMITTED not in names:
                self._sweep_due = True  # whoever removed it may not have lived to remove its blocks
        for name in names - self.index.records.keys() - self._ignored:
            try:
                self.index.add(name, decode_record(self._folder.read_record(name)))
            except (BadFile, OSError) as error:
                if isinstance(error, OSError) and is_passing(error):
                    raise
                self._faults.damaged(self._folder.records / name, error)
                self._folder.remove_record(name)
                self._ignored.add(name)
                self._sweep_due = True
                continue
            if name.endswith(COMMITTED):
                self.index.offer(name)

    def _sweep(self) -> None:
        """Removes blocks that no record names, and records that name missing blocks."""
        present = self._folder.block_names()
        for orphan in present.difference(self.index.users):
            self._folder.remove_block(orphan)
        committed = (record for name, record in self.index.records.items() if name.endswith(COMMITTED))
        if missing := set().union(*(record.files for record in committed)) - present:
            self._faults.damaged(self._folder.block_path(min(missing)), "is missing")
            self._condemn(missing)
        self._sweep_due = False

    def _condemn(self, bad_files: Set[bytes]) -> None:
        for file in bad_files:
            self.index.distrust(file)
        for name, record in self.index.records.items():
            if bad_files and not bad_files.isdisjoint(record.files):
                self.index.withdraw(name)
                self._condemned.add(name)

    def _make_room(self, limit: int, newcomer: str | None) -> bool:
        """Evicts nothing for a newcomer that would not fit even then."""
        if self.index.nbytes <= limit:
            return True
        users, excess, victims = self.index.users.copy(), self.index.nbytes - limit, []
        for name in self._eviction_order(newcomer):
            if name == newcomer or excess <= 0:
                break
            if not self._folder.is_held(name):
                record = self.index.records[name]
                excess -= freed_bytes(record, drop_users(users, record))
                victims.append(name)
        if excess <= 0 or newcomer is None:
            for name in victims:
                self._remove(name)
        return self.index.nbytes <= limit

    def _eviction_order(self, newcomer: str | None) -> list[str]:
        now, names = time.time(), list(self.index.records)
        candidates = [
            Candidate(
                record.checkpoint.tokens, 0 if name == newcomer else now - self._folder.last_used(name), record.files
            )
            for name, record in self.index.records.items()
        ]
        return [names[index] for index in least_valuable_first(candidates)]

    def _remove(self, name: str) -> None:
        if name not in self.index.records:
            self._condemned.discard(name)
        elif self._folder.remove_record(name):
            self._condemned.discard(name)
            self._forget(name)

    def _forget(self, name: str) -> None:
        for file in self.index.remove(name):
            self._folder.remove_block(file)
