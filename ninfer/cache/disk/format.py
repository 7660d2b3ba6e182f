"""The bytes of version 1, as docs/disk-cache.md specifies them. Every later release must read these. No I/O."""

import struct
from dataclasses import dataclass

import xxhash

ALIGNMENT = 4096
VERSION = 1
KEY_BYTES = 32
NAME_BYTES = 16
BLOCK_HEADER_BYTES = ALIGNMENT

_MAGIC = b"NInferCache\n"
SIGNATURE = _MAGIC + VERSION.to_bytes(4, "little")
_BLOCK = struct.Struct("<16s8s32s32sQ16s")  # signature, kind, identity, key, block size, checksum
_RECORD = struct.Struct("<16s8s32s32sQQQQ")  # signature, kind, identity, key, block size, tokens, blocks, extra bytes
_ENTRY = struct.Struct(f"{KEY_BYTES}s{NAME_BYTES}s")
_BLOCK_KIND = b"block\0\0\0"
_RECORD_KIND = b"record\0\0"
_CHECKSUM_BYTES = 16


class BadFile(Exception):
    """The message completes a sentence that starts with the file's path."""


@dataclass(frozen=True)
class Checkpoint:
    key: bytes  # 32 bytes
    tokens: int  # its position, which is how much a loss of it would cost
    blocks: tuple[bytes, ...]  # the 32-byte key of every block that it needs
    extra: bytes = b""  # opaque


@dataclass(frozen=True)
class Record:
    identity: bytes
    block_bytes: int
    checkpoint: Checkpoint
    files: tuple[bytes, ...]  # the name of each block's file

    @property
    def bytes_on_disk(self) -> int:
        size = _record_bytes(len(self.files), len(self.checkpoint.extra))
        return -(-size // ALIGNMENT) * ALIGNMENT

    @property
    def block_file_bytes(self) -> int:
        return BLOCK_HEADER_BYTES + self.block_bytes


def is_ours(start: bytes) -> bool:
    """Whether a file that starts so is one of this version, or what is left of one."""
    return SIGNATURE.startswith(start[: len(SIGNATURE)])


def check_signature(start: bytes) -> None:
    if is_ours(start):
        return
    if start.startswith(_MAGIC) and len(start) >= len(SIGNATURE):
        version = int.from_bytes(start[len(_MAGIC) : len(SIGNATURE)], "little")
        raise BadFile(f"has format version {version}, and this release reads version {VERSION}")
    raise BadFile("is not a cache file")


def block_header(identity: bytes, key: bytes, content: memoryview) -> bytes:
    checksum = xxhash.xxh3_128_digest(content)
    return _BLOCK.pack(SIGNATURE, _BLOCK_KIND, identity, key, len(content), checksum).ljust(BLOCK_HEADER_BYTES, b"\0")


def check_block(identity: bytes, key: bytes, header: bytes, content: memoryview) -> None:
    check_signature(header)
    if header != block_header(identity, key, content):
        in_place = _BLOCK.unpack_from(header)[1:4] == (_BLOCK_KIND, identity, key)
        raise BadFile("is damaged" if in_place else "is damaged or holds another entry")


def encode_record(record: Record) -> bytes:
    checkpoint = record.checkpoint
    sizes = record.block_bytes, checkpoint.tokens, len(record.files), len(checkpoint.extra)
    head = _RECORD.pack(SIGNATURE, _RECORD_KIND, record.identity, checkpoint.key, *sizes)
    body = b"".join([head, *map(_ENTRY.pack, checkpoint.blocks, record.files), checkpoint.extra])
    return body + xxhash.xxh3_128_digest(body)


def decode_record(content: bytes) -> Record:
    check_signature(content)
    if len(content) < _RECORD.size:
        raise BadFile("is truncated")
    _, kind, identity, key, block_bytes, tokens, count, extra_bytes = _RECORD.unpack_from(content)
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    size = _record_bytes(count, extra_bytes)
    if kind != _RECORD_KIND or len(content) != size or checksum != xxhash.xxh3_128_digest(body):
        raise BadFile("is truncated" if kind == _RECORD_KIND and len(content) < size else "is damaged")
    end = len(body) - extra_bytes
    keys, files = zip(*_ENTRY.iter_unpack(body[_RECORD.size : end]), strict=True) if count else ((), ())
    return Record(identity, block_bytes, Checkpoint(key, tokens, keys, body[end:]), files)


def _record_bytes(blocks: int, extra_bytes: int) -> int:
    return _RECORD.size + blocks * _ENTRY.size + extra_bytes + _CHECKSUM_BYTES
