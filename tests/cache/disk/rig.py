"""Checkpoints whose blocks' bytes follow from their keys, so that any wrong byte shows."""

import hashlib
import logging
import mmap

from ninfer.cache.disk import Checkpoint, DiskStore

BLOCK = 8192
BLOCK_FILE = BLOCK + 4096
RECORD_FILE = 4096


def key(name):
    return hashlib.sha256(str(name).encode()).digest()


def content(block):
    return hashlib.shake_128(block).digest(BLOCK)


def turn(conversation, pages):
    """Pages that the conversation's other turns share, and one block of its own."""
    blocks = (*(key((conversation, page)) for page in range(pages)), key((conversation, pages, "state")))
    return Checkpoint(key((conversation, pages, "checkpoint")), 64 * pages, blocks, f"{conversation}".encode())


def room(blocks, records):
    return blocks * BLOCK_FILE + records * RECORD_FILE


def open_store(directory, capacity=1 << 30, identity=b"model"):
    return DiskStore(directory, capacity, identity, BLOCK)


def buffers(keys, *, filled=False):
    views = [memoryview(mmap.mmap(-1, BLOCK)) for _ in keys]
    for block, view in zip(keys, views, strict=True):
        view[:] = content(block) if filled else b"?" * BLOCK
    return views


def write(writer, keys):
    return writer.write(keys, buffers(keys, filled=True))


def save(store, checkpoint):
    writer = store.writer(checkpoint)
    if writer is None:
        return False
    with writer:
        write(writer, writer.missing)
        return writer.commit()


def read(reader):
    """Whether the store says it is intact, in which case it must be."""
    keys = reader.checkpoint.blocks
    views = buffers(keys)
    intact = reader.read(keys, views)
    assert not intact or [bytes(view) for view in views] == [content(block) for block in keys]
    return intact


def load(store, checkpoint):
    reader = store.reader(checkpoint.key)
    if reader is None:
        return False
    with reader:
        assert reader.checkpoint == checkpoint
        return read(reader)


def files(directory, pattern="*.*"):
    return sorted(directory.glob(f"ninfer-cache/*/{pattern}"))


def file_of(directory, block):
    [path] = [path for path in files(directory, "*.block") if path.read_bytes()[56:88] == block]
    return path


def bytes_on_disk(directory):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in files(directory))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
