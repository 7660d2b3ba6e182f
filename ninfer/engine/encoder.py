"""Runs the vision tower between steps, in the memory that steps work in, and keeps the features on the host."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from ..backend.memory import BF16, Arena, Tensor
from ..backend.program import Program
from ..backend.vision_ops import PATCH_BLOCK, Grid
from ..models.vision import MERGED_PATCHES, Tower
from .pictures import Optics

# In tokens. The least is a 1920x1080 screenshot, and the most is the published models' own limit.
_LEAST_PICTURE, _LARGEST_PICTURE, _PICTURE_GRAIN = 2048, 16384, 256
_GPU_PIECE, _CPU_PIECE = 2048, 256  # other lanes stand still for one piece
_POOL_TOKENS = 2 * _LARGEST_PICTURE
_SCRATCH_GRAIN = 1 << 20
_WARMING_SIDES = 2, 32  # in tokens


class Encoder:
    """Making one allocates nothing."""

    def __init__(self, tower: Tower, features: Tensor, lent: Sequence[Tensor]) -> None:
        """No step may expect anything of what an earlier one left in `lent`."""
        self._tower = tower
        self._lent = lent
        self.features = features

    @cached_property
    def optics(self) -> Optics:
        sizes = range(_LEAST_PICTURE, _LARGEST_PICTURE + 1, _PICTURE_GRAIN)
        fitting = bisect_left(sizes, True, lo=1, key=lambda tokens: not _fits(self._tower, tokens, self._lent))
        piece = _GPU_PIECE if self.features.arena.device.is_gpu else _CPU_PIECE
        return Optics(self._tower.config.patching, sizes[fitting - 1], piece, self.features.shape[0])

    def run(self, pixels: NDArray[np.uint8], first_row: int) -> list[Program]:
        """Queues the encoding of some pictures. Keep the programs until they have run."""
        grid = self._tower.config.patching.grid_of(pixels.shape)
        tokens = grid.patches // MERGED_PATCHES
        if (buffers := self._tower.borrow(grid, pixels.shape[1], self._lent)) is None:
            # Attention pads each picture, so many small ones can need more than a large one.
            assert grid.pictures > 1, "a picture is larger than the plan allows"
            half = grid.pictures // 2
            second_row = first_row + half * tokens // grid.pictures
            return self.run(pixels[:half], first_row) + self.run(pixels[half:], second_row)
        buffers.pixels.upload(pixels)
        return self._tower.encode(buffers, self.features[first_row : first_row + tokens])

    def warm_up(self) -> list[Program]:
        """Kernels change with the row count, so it takes a small picture and a large one."""
        side = self._tower.config.patching.size * PATCH_BLOCK
        longest = isqrt(min(self.optics.picture_tokens, self.optics.pool_tokens))
        lengths = (min(tokens, longest) * side for tokens in _WARMING_SIDES)
        pictures = (np.zeros((1, 1, length, length, 3), np.uint8) for length in lengths)
        return [program for pixels in pictures for program in self.run(pixels, 0)]


def reserve_features(tower: Tower, mapped: Arena) -> Tensor:
    return mapped.reserve((_POOL_TOKENS, tower.config.outputs), BF16)


def least_scratch_bytes(tower: Tower, activations: Tensor) -> int:
    """What the least picture needs beside the activations."""
    whole = Arena(activations.arena.device).reserve((tower.working_bytes(_strip(_LEAST_PICTURE)),), np.uint8)
    sizes = range(0, whole.nbytes, _SCRATCH_GRAIN)
    index = bisect_left(sizes, True, key=lambda size: _fits(tower, _LEAST_PICTURE, [activations, whole[:size]]))
    return index * _SCRATCH_GRAIN


def _fits(tower: Tower, tokens: int, lent: Sequence[Tensor]) -> bool:
    return tower.borrow(_strip(tokens), tower.config.patching.frames, lent) is not None


def _strip(tokens: int) -> Grid:
    """Of all pictures with so many tokens, the one that needs most."""
    return Grid(1, PATCH_BLOCK, PATCH_BLOCK * tokens)
