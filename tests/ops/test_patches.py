"""Cutting pictures into patches, and the embedding of their places."""

import numpy as np
import pytest

from ninfer.backend import vision_ops
from ninfer.backend.memory import BF16
from ninfer.backend.vision_ops import Grid, Patching
from ninfer.errors import DeviceError

from .compare import BF16_ROUNDING, assert_within
from .grids import grids, in_row_order
from .reference import normal

SCALE, OFFSET = (1 / 127.5, 1 / 60, 1 / 255), (-1.0, -2.1, 0.0)


def blend_weights(count, side):
    """[patch, entry] along one axis."""
    return np.maximum(1 - abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side)), 0)


def check(rig, rng, grid, *, size=16, frames=2, given_frames=2, side=7, width=48):
    pixels = rng.integers(0, 256, (grid.pictures, given_frames, grid.rows * size, grid.columns * size, 3), np.uint8)
    values = (pixels * np.array(SCALE) + OFFSET).repeat(frames // given_frames, axis=1)
    cut = values.reshape(grid.pictures, frames, grid.rows, size, grid.columns, size, 3).transpose(0, 2, 4, 6, 1, 3, 5)
    expected = in_row_order(cut).reshape(grid.patches, -1)

    table = normal(rng, side, side, width, dtype=np.float32)
    down, across = blend_weights(grid.rows, side), blend_weights(grid.columns, side)
    places = in_row_order(np.stack([np.einsum("ri,cj,ijw->rcw", down, across, table, optimize=True)] * grid.pictures))

    out, residual = rig.output(expected.shape, BF16), rig.output(places.shape, np.float32)
    inputs = rig.input(pixels), Patching(size, frames, SCALE, OFFSET), rig.input(table)
    for _ in rig.runs(lambda program: vision_ops.patches(program, *inputs, out, residual)):
        assert_within("patches [row, value]", out.download(), expected, BF16_ROUNDING * abs(expected) + 1e-6)
        # An FP32 place is off by a rounding of up to `side`, on a slope of a few units.
        assert_within("residual [row, column]", residual.download(), places, 2e-6 * side)


@grids((1, 2, 2), (3, 2, 2), (1, 2, 14), (1, 18, 2), (2, 6, 10), (1, 14, 22))
@pytest.mark.parametrize("given_frames", [1, 2], ids=["image", "video"])
def test_patches_match_reference(rig, rng, grid, given_frames):
    check(rig, rng, grid, given_frames=given_frames)


@pytest.mark.parametrize(("size", "frames", "given_frames"), [(8, 1, 1), (8, 3, 3), (24, 3, 1), (32, 2, 2)])
def test_other_sizes_of_patch(rig, rng, size, frames, given_frames):
    check(rig, rng, Grid(2, 4, 6), size=size, frames=frames, given_frames=given_frames)


@pytest.mark.parametrize(("side", "width"), [(1, 16), (2, 16), (10, 144), (48, 1152)])
def test_tables_smaller_and_larger_than_the_grid(rig, rng, side, width):
    check(rig, rng, Grid(1, 10, 12), side=side, width=width)


def test_a_grid_must_be_whole_blocks(rig, rng):
    inputs = rig.allocate((1, 1, 48, 32, 3), np.uint8), Patching(16, 2, SCALE, OFFSET), rig.allocate((2, 2, 16), "f4")
    outputs = rig.allocate((6, 1536), BF16), rig.allocate((6, 16), np.float32)
    with pytest.raises(DeviceError, match="whole blocks"):
        rig.program(lambda program: vision_ops.patches(program, *inputs, *outputs))
