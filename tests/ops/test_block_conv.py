"""DFlash2's convolution along the rows of a block, on both sides of a sublayer."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import BLOCK_CONV_GROUP, Normed

from .compare import BF16_ROUNDING, FP32_ROUNDING, assert_within, poison
from .layout import Layout
from .reference import assert_normed_follows, norm_weight, normal

EPS = 0.01

pytestmark = pytest.mark.parametrize(
    ("layout", "width"),
    [
        (Layout.decode([3, 0], width=1), 16),
        (Layout.decode([0, 9, 5], width=2, unused=2), 592),
        (Layout.decode([100, 7], width=8, unused=1), 5120),
        (Layout.decode(range(9), width=16), 144),
    ],
    ids=["1x16", "2x592", "8x5120", "16x144"],
)


class Case:
    def __init__(self, rig, rng, layout, width):
        self.rig, self.layout, self.used = rig, layout, slice(layout.used_rows)
        self.x = normal(rng, layout.used_rows, width)
        self.base = normal(rng, 2, 2, width, dtype=np.float32)
        self.dynamic = normal(rng, layout.used_rows, 2, 2, width // BLOCK_CONV_GROUP, dtype=np.float32)
        self.batch = rig.batch(layout)
        self.kernel = rig.input(self.base), rig.input(layout.padded(self.dynamic.reshape(layout.used_rows, -1)))

    def above_padding(self, values):
        padding = poison((self.layout.row_count - len(values), values.shape[1]), values.dtype)
        return np.concatenate([values, padding])

    def convolve(self, side, x):
        """Returns y, and the error that FP32 may add to it."""
        previous = np.roll(x, 1, axis=0)
        previous[self.layout.first_rows] = 0
        taps = np.stack([x, previous], axis=1).astype(np.float64)
        base, dynamic = self.base[side] * taps, self.dynamic[:, side].repeat(BLOCK_CONV_GROUP, axis=-1) * taps
        return (base + dynamic).sum(axis=1), 16 * FP32_ROUNDING * (abs(base) + abs(dynamic)).sum(axis=1)


def test_the_first_side_finishes_the_norm_of_each_row(rig, rng, layout, width):
    case, rows = Case(rig, rng, layout, width), layout.used_rows
    squares = (rng.uniform(0, 1, (rows, -(-width // 128))) * rng.uniform(1, 500, (rows, 1))).astype(np.float32)
    y, allowed = case.convolve(0, case.x / np.sqrt(squares.sum(axis=1, keepdims=True, dtype=np.float64) / width + EPS))
    x = Normed(rig.input(case.above_padding(case.x)), rig.input(case.above_padding(squares)))
    out = rig.output((layout.row_count, width), BF16)
    for _ in rig.runs(lambda program: ops.block_conv(program, case.batch, x, *case.kernel, out, eps=EPS)):
        assert_within("out [row, column]", out.download()[case.used], y, allowed + BF16_ROUNDING * (abs(y) + allowed))


def test_the_second_side_adds_to_the_residual(rig, rng, layout, width):
    case = Case(rig, rng, layout, width)
    y, allowed = case.convolve(1, case.x)
    before, weight = normal(rng, *y.shape, dtype=np.float32), norm_weight(rng, width)
    allowed += 2 * FP32_ROUNDING * (abs(before) + abs(y))
    x, residual = rig.input(case.above_padding(case.x)), rig.residual(case.above_padding(before))
    next_norm = rig.input(weight)
    for _ in rig.runs(lambda program: ops.add_block_conv(program, case.batch, x, *case.kernel, residual, next_norm)):
        assert_within("residual [row, column]", residual.values.download()[case.used], before + y, allowed)
        assert_normed_follows(residual, weight, case.used)
