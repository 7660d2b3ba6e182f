"""Where each layer's bytes lie within a page or a slot."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from ..backend.memory import ALIGNMENT, Arena
from ..backend.operands import Strided


class Layout:
    """A block, be it a page or a slot, holds every layer's part, so that one copy moves it."""

    def __init__(self, part_bytes: Iterable[int]) -> None:
        sizes = list(part_bytes)
        *offsets, self.block_bytes = accumulate((-(-n // ALIGNMENT) * ALIGNMENT for n in sizes), initial=0)
        self.parts = list(zip(offsets, sizes, strict=True))

    def reserve(self, arena: Arena, blocks: int) -> list[Strided]:
        """Each layer's part of `blocks` new blocks, which become `memory`."""
        self.memory = memory = arena.reserve((blocks, self.block_bytes), np.uint8)
        return [Strided(memory.view((size,), byte_offset=offset), self.block_bytes) for offset, size in self.parts]
