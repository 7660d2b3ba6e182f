"""Quantizing against ml_dtypes' rounding, and random weights against the formula."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import Format, Slab

from .compare import FP32_ROUNDING, assert_same_bits, assert_within
from .reference import normal, random_bits
from .weights import E2M1, E2M1_VALUES, E4M3, E4M3_VALUES, nibbles


def assert_rounds(name, actual, quotients, dtype, largest, slack):
    """A quotient within `slack` of a tie may go either way, since FP32 division can land on either side."""
    low, high = (
        (quotients * factor).clip(-largest, largest).astype(np.float32).astype(dtype).astype(np.float64)
        for factor in (1 - slack, 1 + slack)
    )
    assert_within(name, actual, (low + high) / 2, abs(high - low) / 2)


def check_quantize(rig, format, values, slack):
    rows, inputs = values.shape
    nvfp4 = format is Format.NVFP4
    codes = rig.output((rows, inputs // 2 if nvfp4 else inputs), np.uint8)
    groups = rig.output((rows, inputs // 16), np.uint8) if nvfp4 else None
    slab = Slab(format, codes, rig.output((rows,), np.float32), groups)
    source, values = rig.input(values), values.astype(np.float64)
    largest = abs(values).max(axis=1)
    expected_scales = np.where(largest > 0, largest / (448 * 6 if nvfp4 else 448), 1)
    for _ in rig.runs(lambda program: ops.quantize(program, source, slab)):
        row_scales = slab.row_scales.download()
        assert_within("row scales", row_scales, expected_scales, slack * expected_scales)
        scaled = values / row_scales[:, None]
        if not nvfp4:
            assert_rounds("codes", E4M3_VALUES[codes.download()], scaled, E4M3, 448, slack)
            continue
        group_scales = E4M3_VALUES[groups.download()]
        assert_rounds("group scales", group_scales, abs(scaled).reshape(rows, -1, 16).max(axis=2) / 6, E4M3, 448, slack)
        scales = group_scales.repeat(16, axis=1)
        decoded = E2M1_VALUES[nibbles(codes.download())] * (scales > 0)
        assert_rounds("codes", decoded, scaled / np.where(scales > 0, scales, np.inf), E2M1, 6, slack)


@pytest.mark.parametrize("format", [Format.FP8, Format.NVFP4], ids=lambda format: format.name)
@pytest.mark.parametrize(("rows", "inputs"), [(3, 16), (67, 576), (5, 17408)])
def test_quantize_rounds_to_nearest(rig, rng, format, rows, inputs):
    # Groups of very different sizes reach the subnormal and zero scales, under which codes saturate.
    sizes = 2 ** rng.uniform(-22, 0, (rows, inputs // 16)).repeat(16, axis=1)
    values = (normal(rng, rows, inputs, dtype=np.float32) * sizes).astype(BF16)
    values[1] = 0
    values[2, -16:] = 0
    check_quantize(rig, format, values, slack=4 * FP32_ROUNDING)


def test_fp8_ties_go_to_even(rig):
    every_bf16 = np.arange(1 << 16, dtype=np.uint16).view(BF16)
    in_range = every_bf16[every_bf16.view(np.uint16) & 0x7FFF <= np.array(448, BF16).view(np.uint16)]
    check_quantize(rig, Format.FP8, np.pad(in_range, (0, -len(in_range) % 16))[None], slack=0)


def test_nvfp4_ties_go_to_even(rig):
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    group = np.concatenate([ties, -ties])
    # The first group makes the row scale 1. The last two put the group scale itself on a tie.
    values = np.concatenate([group * scale for scale in (448, 1, 2**-4, 2**-9, 17, 19)])
    check_quantize(rig, Format.NVFP4, values.astype(BF16)[None], slack=0)


@pytest.mark.parametrize(("count", "first"), [(1, 0), (1003, 5), (100_000, 2**33 + 1)])
def test_random_fill_depends_on_seed_and_index_alone(rig, count, first):
    seed, target = 2**63 + 9, rig.output((count,), BF16)
    uniforms = random_bits(seed, first + np.arange(count)).view(np.uint16).reshape(count, 4)
    centred = (uniforms.sum(axis=1, dtype=np.int64) - 2 * 0xFFFF).astype(np.float32)
    expected = centred * np.float32(np.sqrt(3) / 65536) * np.float32(0.02)
    for _ in rig.runs(lambda program: ops.random_fill(program, target, seed=seed, deviation=0.02, first=first)):
        assert_same_bits("noise", target.download(), expected.astype(BF16))


def test_random_fill_has_the_deviation_asked_for(rig):
    target = rig.output((100_000,), BF16)
    for _ in rig.runs(lambda program: ops.random_fill(program, target, seed=1, deviation=3.0)):
        values = target.download().astype(np.float64)
        assert abs(values.mean()) < 0.05
        assert values.std() == pytest.approx(3, rel=0.01)
