"""Where the bytes of blocks and of slots lie, as spans to copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.memory import Tensor
from ..backend.transfers import Spans
from .copies import End

Addresses = NDArray[np.int64]


class Pieces(NamedTuple):
    """Runs of the device's memory, each of which is a part of one block of a copy."""

    blocks: Addresses  # the block's index in the copy: first come its pages, then its state
    offsets: Addresses  # within that block
    addresses: Addresses
    sizes: Addresses

    def of(self, blocks: Sequence[int]) -> "Pieces":
        """Only those of these blocks, which ascend, and are numbered anew."""
        chosen = np.isin(self.blocks, blocks)
        renumbered = np.searchsorted(blocks, self.blocks[chosen])
        return Pieces(renumbered, self.offsets[chosen], self.addresses[chosen], self.sizes[chosen])

    def into(self, blocks: Addresses) -> Spans:
        return np.stack([blocks[self.blocks] + self.offsets, self.addresses, self.sizes], axis=1)

    def out_of(self, blocks: Addresses) -> Spans:
        return self.into(blocks)[:, [1, 0, 2]]


def joined(spans: Spans) -> Spans:
    """Each that follows the one before at both ends becomes part of it. No target may overlap any source."""
    follows = np.zeros(len(spans), bool)
    follows[1:] = (spans[1:, :2] == spans[:-1, :2] + spans[:-1, 2:]).all(axis=1)
    firsts = np.flatnonzero(~follows)
    return np.column_stack([spans[firsts, :2], np.add.reduceat(spans[:, 2], firsts)])


class DeviceBlocks:
    """A checkpoint has the settled parts of a slot end to end, cut into blocks."""

    def __init__(self, pool: Tensor, slots: Tensor, settled: Sequence[tuple[int, int]]) -> None:
        """`settled` has the offset and the size of each such part."""
        self.block_bytes = pool.shape[1]
        self._pool = pool
        self._slots = slots
        pieces, packed = [], 0
        for offset, size in settled:
            end = offset + size
            while offset < end:
                block, place = divmod(packed, self.block_bytes)
                length = min(end - offset, self.block_bytes - place)
                pieces.append((block, place, offset, length))
                offset, packed = offset + length, packed + length
        self.state_blocks = -(-packed // self.block_bytes)
        self._slot_pieces = Pieces(*np.array(pieces, np.int64).reshape(-1, 4).T)

    def addresses(self, blocks: Sequence[int]) -> Addresses:
        return self._pool.address + np.array(blocks, np.int64) * self.block_bytes

    def pieces(self, end: End) -> Pieces:
        if not isinstance(end.state, int):
            return self._whole(end.pages + end.state)
        blocks, offsets, in_slot, sizes = self._slot_pieces
        state = blocks + len(end.pages), offsets, in_slot + self._slots[end.state].address, sizes
        return Pieces(*map(np.concatenate, zip(self._whole(end.pages), state, strict=True)))

    def _whole(self, blocks: Sequence[int]) -> Pieces:
        indexes = np.arange(len(blocks))
        return Pieces(indexes, np.zeros_like(indexes), self.addresses(blocks), np.full_like(indexes, self.block_bytes))
