"""The small ops that fill, copy, norm or convolve rows."""

from ...backend import ops
from ...backend.operands import BLOCK_CONV_GROUP
from ..compare import EXACT, FP32
from ..rig import EPS, Check, Rig

_WIDTH = 2576


def fill(rig: Rig) -> None:
    values = rig.blank(100_008)
    rig.run(ops.random_fill, values[:100_003], seed=7, deviation=0.02, first=1 << 33)
    rig.run(ops.read_memory, values)
    rig.expect("values", values, EXACT)


def norm(rig: Rig) -> None:
    for count in range(3):
        out = rig.blank(5, _WIDTH + 16)
        rig.run(ops.norm, rig.floats(5, _WIDTH), [rig.weights(_WIDTH) for _ in range(count)], out, column=8, eps=EPS)
        rig.expect(f"{count} weights", out, FP32)


def last_rows(rig: Rig) -> None:
    target = rig.normed(4, _WIDTH)
    rig.run(ops.last_rows, rig.batch([(0, 9), (4, 1), (70, 20)]), rig.normed(33, _WIDTH), target)
    rig.expect("values", target.values[:3], EXACT)
    rig.expect("squares", target.squares[:3], EXACT)


def block_conv(rig: Rig) -> None:
    batch, out, residual = rig.batch([(3, 8), (90, 8)], 8), rig.blank(24, _WIDTH), rig.residual(24, _WIDTH)
    taps = rig.floats(2, 2, _WIDTH), rig.floats(24, 4 * _WIDTH // BLOCK_CONV_GROUP)
    rig.run(ops.block_conv, batch, rig.normed(24, _WIDTH), *taps, out, eps=EPS)
    rig.expect("before a sublayer", out[:16], FP32)
    rig.run(ops.add_block_conv, batch, rig.normal(24, _WIDTH), *taps, residual, rig.weights(_WIDTH))
    rig.expect_residual("after it", residual[:16], FP32)


CHECKS = [
    Check("filling and reading memory", fill),
    Check("norm", norm),
    Check("last rows", last_rows),
    Check("block convolution", block_conv),
]
