"""Pins version 1 with files built from docs/disk-cache.md alone. Users have such files: never change this to pass."""

import hashlib

import xxhash

from ninfer.cache.disk import Checkpoint

from .rig import BLOCK, content, files, load, open_store, save
from .test_engine import PROMPT, serve

IDENTITY = hashlib.sha256(b"model").digest()
CHECKPOINT = Checkpoint(b"K" * 32, 100_000, (b"A" * 32, b"B" * 32), b"opaque")


def u64(value):
    return value.to_bytes(8, "little")


def checksum(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "big")


def start(kind, key):
    return b"NInferCache\n\1\0\0\0" + kind.ljust(8, b"\0") + IDENTITY + key + u64(BLOCK)


def block(key):
    return (start(b"block", key) + checksum(content(key))).ljust(4096, b"\0") + content(key)


def record(names):
    body = start(b"record", b"K" * 32) + u64(100_000) + u64(2) + u64(6)
    body += b"A" * 32 + names[0] + b"B" * 32 + names[1] + b"opaque"
    return body + checksum(body)


def test_the_checksum_is_xxh3_128():
    assert checksum(b"").hex() == "99aa06d3014798d86001c324468d497f"


def test_specified_files_are_read(tmp_path, caplog):
    names = [bytes(range(16)), b"\xfe" * 16]
    specified = {
        f"blocks/{names[0].hex()}.block": block(b"A" * 32),
        f"blocks/{names[1].hex()}.block": block(b"B" * 32),
        f"records/{'5c' * 16}.checkpoint": record(names),
    }
    for name, data in specified.items():
        path = tmp_path / "ninfer-cache" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert load(open_store(tmp_path), CHECKPOINT)
    assert not caplog.records


def test_written_files_are_as_specified(tmp_path):
    assert save(open_store(tmp_path), CHECKPOINT)
    names = {path.read_bytes(): bytes.fromhex(path.stem) for path in files(tmp_path, "*.block")}
    assert names.keys() == {block(key) for key in CHECKPOINT.blocks}
    [path] = files(tmp_path, "*.checkpoint")
    assert path.read_bytes() == record([names[block(key)] for key in CHECKPOINT.blocks])


def test_the_engine_names_its_entries_as_specified(backend, tmp_path):
    def sha(data):
        return hashlib.sha256(data).digest()

    serve(backend, tmp_path)
    records = {data[96:104]: data for data in (path.read_bytes() for path in files(tmp_path, "*.checkpoint"))}
    data, tokens = records[u64(99)], b"".join(token.to_bytes(4, "little") for token in PROMPT[:99])
    page = sha(sha(b"") + tokens[:256])
    key, count = sha(page + tokens[256:]), int.from_bytes(data[104:112], "little")
    others = [sha(key + f"block {number}".encode()) for number in range(count - 1)]
    assert (data[56:88], data[120 + 48 * count : -16]) == (key, sha(b"") + tokens)
    assert [data[120 + 48 * index :][:32] for index in range(count)] == [page, *others]
