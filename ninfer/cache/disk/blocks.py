"""Moves blocks between buffers and their files, with their checksums."""

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

from ...host.extents import EndOfFile, Extent
from ...host.file_io import FileIO
from .folder import Folder
from .format import BLOCK_HEADER_BYTES, BadFile, block_header, check_block, check_signature

_OPEN_FILES = 16  # for each calling thread


class Block(NamedTuple):
    key: bytes
    file: bytes
    content: memoryview


class BlockFiles:
    def __init__(self, folder: Folder, identity: bytes, io: FileIO) -> None:
        self._folder = folder
        self._identity = identity
        self._io = io

    def write(self, blocks: Sequence[Block]) -> None:
        """Raises OSError."""
        headers = _headers()
        for start in range(0, len(blocks), _OPEN_FILES):
            with contextlib.ExitStack() as files:
                extents = []
                for block, header in zip(blocks[start : start + _OPEN_FILES], headers, strict=False):
                    header[:] = block_header(self._identity, block.key, block.content)
                    extents.append(Extent(self._folder.create_block(block.file), 0, (header, block.content)))
                    files.callback(os.close, extents[-1].file)
                for error in filter(None, self._io.write(extents)):
                    raise error

    def read(self, blocks: Sequence[Block]) -> dict[bytes, Exception]:
        """What is wrong with each bad file, up to the first batch that has one. Raises OSError if I/O itself fails."""
        headers = _headers()
        for start in range(0, len(blocks), _OPEN_FILES):
            if bad := self._read_batch(blocks[start : start + _OPEN_FILES], headers):
                return bad
        return {}

    def _read_batch(self, blocks: Sequence[Block], headers: list[memoryview]) -> dict[bytes, Exception]:
        bad: dict[bytes, Exception] = {}

        def verify(index: int) -> None:
            try:
                check_block(self._identity, blocks[index].key, bytes(headers[index]), blocks[index].content)
            except BadFile as error:
                bad[blocks[index].file] = error

        with contextlib.ExitStack() as files:
            extents = []
            for block, header in zip(blocks, headers, strict=False):
                try:
                    extents.append(Extent(self._folder.open_block(block.file), 0, (header, block.content)))
                except (BadFile, OSError) as error:
                    return {block.file: error}
                files.callback(os.close, extents[-1].file)
            for block, failure in zip(blocks, self._io.read(extents, verify), strict=True):
                if failure:
                    bad[block.file] = self._explain(block.file) if isinstance(failure, EndOfFile) else failure
        return bad

    def _explain(self, short_file: bytes) -> BadFile:
        try:
            with open(self._folder.block_path(short_file), "rb") as file:
                check_signature(file.read(BLOCK_HEADER_BYTES))
        except BadFile as error:
            return error
        return BadFile("is truncated")


def _headers() -> list[memoryview]:
    memory = memoryview(mmap.mmap(-1, _OPEN_FILES * BLOCK_HEADER_BYTES))  # aligned, for direct I/O
    return [memory[start : start + BLOCK_HEADER_BYTES] for start in range(0, len(memory), BLOCK_HEADER_BYTES)]
