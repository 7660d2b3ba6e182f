"""What the folder's records say, in memory. No I/O."""

import dataclasses
from collections import Counter

from .format import Record


class Index:
    """One thread at a time may change it, while any reads `usable`."""

    def __init__(self, identity: bytes, block_bytes: int) -> None:
        self._own = identity, block_bytes
        self.records: dict[str, Record] = {}  # by file name: those of every identity, and pending ones too
        self.usable: dict[bytes, tuple[str, Record]] = {}  # by the checkpoint's key
        self.stored: dict[bytes, bytes] = {}  # for a block's key, a file that a committed record names
        self.users: Counter[bytes] = Counter()  # how many records name each block file
        self.nbytes = 0
        self._shared: dict[bytes, tuple[bytes, bytes]] = {}

    def growth(self, record: Record) -> int:
        """The bytes that adding it would take."""
        new_files = {file for file in record.files if file not in self.users}
        return record.bytes_on_disk + len(new_files) * record.block_file_bytes

    def add(self, name: str, record: Record) -> None:
        self.nbytes += self.growth(record)
        self.users.update(record.files)
        # Most blocks are in many records, which would each keep their own copy of a key and a name.
        pairs = zip(record.checkpoint.blocks, record.files, strict=True)
        shared = [pair if (known := self._shared.setdefault(pair[1], pair)) != pair else known for pair in pairs]
        checkpoint = dataclasses.replace(record.checkpoint, blocks=tuple(key for key, _ in shared))
        self.records[name] = dataclasses.replace(record, checkpoint=checkpoint, files=tuple(file for _, file in shared))

    def offer(self, name: str) -> None:
        """Makes a committed record and its blocks available, if they are of this identity."""
        record = self.records[name]
        if (record.identity, record.block_bytes) == self._own:
            self.stored.update(zip(record.checkpoint.blocks, record.files, strict=True))
            self.usable[record.checkpoint.key] = name, record

    def withdraw(self, name: str) -> None:
        key = self.records[name].checkpoint.key
        if key in self.usable and self.usable[key][0] == name:
            del self.usable[key]

    def distrust(self, file: bytes) -> None:
        """No new record will name the file."""
        if file in self._shared and self.stored.get(key := self._shared[file][0]) == file:
            del self.stored[key]

    def rename(self, old: str, new: str) -> None:
        self.records[new] = self.records.pop(old)

    def remove(self, name: str) -> list[bytes]:
        """Returns the block files that nothing needs any more."""
        self.withdraw(name)
        record = self.records.pop(name)
        unused = drop_users(self.users, record)
        for file in unused:
            self.distrust(file)
            del self._shared[file]
        self.nbytes -= freed_bytes(record, unused)
        return unused


def drop_users(users: Counter[bytes], record: Record) -> list[bytes]:
    unused = []
    for file in record.files:
        users[file] -= 1
        if not users[file]:
            unused.append(file)
            del users[file]
    return unused


def freed_bytes(record: Record, unused: list[bytes]) -> int:
    return record.bytes_on_disk + len(unused) * record.block_file_bytes
