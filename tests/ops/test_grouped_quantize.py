"""Quantizing to the integer formats and FP8 in groups, under given row scales, and with a search."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import Format, Slab

from .compare import assert_same_bits, assert_within
from .grouped import BITS, encoding, per_column, split_codes
from .reference import normal
from .weights import E2M1, E2M1_VALUES, E4M3, E4M3_VALUES, nibbles


def awkward_values(rng, rows, inputs):
    """Groups of very different sizes, which reach FP16's subnormal and zero scales, and the cases that have rules."""
    sizes = per_column(2 ** rng.uniform(-36, 0, (rows, -(-inputs // 128))), 128, inputs)
    sizes[::2] = 2 ** rng.uniform(-20, 20, (-(-rows // 2), 1))
    values = (normal(rng, rows, inputs, dtype=np.float32) * sizes).astype(BF16)
    values[1] = 0
    values[2, :128] = 0
    values[3, :128] = np.resize([3, -3, 1, 0], 128)[:inputs]  # two extremes
    values[4] = abs(values[4])
    for row, bits in enumerate([4, 5, 6, 8], 5):
        # The first makes the step 1, and the rest are ties or the value that saturates.
        values[row] = np.resize([-(2 ** (bits - 1)), 2 ** (bits - 1), *np.arange(-7, 7) + 0.5], inputs)
    return values


def extremes(values, group):
    starts = np.arange(0, values.shape[1], group)
    highest, lowest = np.maximum.reduceat(values, starts, axis=1), np.minimum.reduceat(values, starts, axis=1)
    return np.where(highest > -lowest, highest, lowest)


def quotients(values, steps):
    return np.divide(values, steps, out=np.zeros_like(values), where=steps != 0)


class Rounding:
    """The rules of NinferQuantize, in FP32 as on the devices."""

    def __init__(self, name, values, row_scales=None):
        self.format = Format[name] if name in ("FP8", "NVFP4") else encoding(name).format
        self.kind = self.format if name in ("FP8", "NVFP4") else encoding(name)
        self.group = {Format.FP8: values.shape[1], Format.NVFP4: 16}.get(self.format) or self.kind.group
        self.values = values.astype(np.float32)
        self.row_scales = self._own_row_scales() if row_scales is None else row_scales

    def _own_row_scales(self):
        largest = abs(self.values).max(axis=1)
        if self.format is Format.FP8_GROUPS:
            return np.ones_like(largest)
        scales = largest / 2688 if self.format is Format.NVFP4 else np.ldexp(np.float32(1), np.frexp(largest)[1] - 9)
        return np.where(largest > 0, scales, np.float32(1))

    def scales(self, candidate=0):
        extreme, row_scales = extremes(self.values, self.group), self.row_scales[:, None]
        if self.format is Format.FP8:
            return np.ones_like(extreme)
        if self.format is Format.FP8_GROUPS:
            return abs(extreme) / (448 * row_scales)
        if self.format is Format.NVFP4:
            plain = (abs(extreme) / (6 * row_scales)).clip(0, 448).astype(E4M3).view(np.uint8)
            return (plain.astype(int) + candidate).clip(0, 0x7E).astype(np.uint8).view(E4M3)
        divisor = np.float32(-(2 ** (BITS[self.format] - 1) + candidate / 4))
        return (extreme / (divisor * row_scales)).astype(BF16).astype(np.float32).clip(-65504, 65504).astype(np.float16)

    def steps(self, scales):
        return per_column(scales.astype(np.float32) * self.row_scales[:, None], self.group, self.values.shape[1])

    def counts(self, scales):
        """What the codes stand for."""
        wanted = quotients(self.values, self.steps(scales))
        if self.format is Format.NVFP4:
            return wanted.clip(-6, 6).astype(E2M1).astype(np.float64)
        if self.format in (Format.FP8, Format.FP8_GROUPS):
            return wanted.clip(-448, 448).astype(E4M3).astype(np.float64)
        zero = 2 ** (BITS[self.format] - 1)
        return np.rint(wanted).clip(-zero, zero - 1).astype(np.float64)

    def errors(self, scales):
        squares = (self.counts(scales) * self.steps(scales) - self.values) ** 2
        return np.add.reduceat(squares, np.arange(0, squares.shape[1], self.group), axis=1)

    def check_codes(self, slab, scales):
        codes, counts = slab.codes.download(), self.counts(scales)
        if self.format is Format.NVFP4:
            assert_within("codes", E2M1_VALUES[nibbles(codes)], counts, 0)
        elif self.format in (Format.FP8, Format.FP8_GROUPS):
            assert_within("codes", E4M3_VALUES[codes], counts, 0)
        else:
            bits = BITS[self.format]
            low, high = split_codes((counts + 2 ** (bits - 1)).astype(np.uint8), bits)
            assert_same_bits("codes", codes, low)
            if high is not None:
                assert_same_bits("high bits", slab.high_bits.download(), high)

    def results(self, rig, *, search=False, given=False):
        """Yields the group scales that the device chose, having checked its row scales and codes."""

        def take(shape, dtype):
            return rig.input(self.row_scales) if given and len(shape) == 1 else rig.output(shape, dtype)

        slab, source = Slab.empty(take, self.kind, *self.values.shape), rig.input(self.values, BF16)
        for _ in rig.runs(lambda program: ops.quantize(program, source, slab, search=search, row_scales_given=given)):
            assert_same_bits("row scales", slab.row_scales.download(), self.row_scales)
            scales = slab.group_scales.download() if slab.group_scales else self.scales()
            self.check_codes(slab, scales)
            yield scales


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("FP8_GROUPS", 4304),
        ("INT4-32", 80),
        ("INT4-128", 4304),
        ("INT5-64", 592),
        ("INT6-128", 576),
        ("INT8-32", 4304),
        ("INT8-64", 16),
    ],
)
def test_plain_rounding_follows_the_rules_exactly(rig, rng, name, inputs):
    rounding = Rounding(name, awkward_values(rng, 21, inputs))
    for scales in rounding.results(rig):
        assert_within("group scales", scales, rounding.scales().astype(np.float64), 0)


@pytest.mark.parametrize("name", ["FP8", "NVFP4", "FP8_GROUPS", "INT4-64"])
def test_given_row_scales_are_kept_and_used(rig, rng, name):
    values = normal(rng, 21, 592)
    # Some are so small that FP8's codes and NVFP4's scales saturate.
    rounding = Rounding(name, values, (2 ** rng.uniform(-12, 0, 21)).astype(np.float32))
    for scales in rounding.results(rig, given=True):
        assert_within("group scales", scales, rounding.scales().astype(np.float64), 0)


@pytest.mark.parametrize("name", ["NVFP4", "INT4-32", "INT4-128", "INT5-64", "INT6-128", "INT8-32"])
def test_the_search_finds_the_best_candidate_and_beats_plain_rounding(rig, rng, name):
    rounding = Rounding(name, awkward_values(rng, 41, 1104))
    candidates = [rounding.scales(index) for index in (range(-2, 7) if name == "NVFP4" else range(-4, 9))]
    least, plain = np.min([rounding.errors(each) for each in candidates], axis=0), rounding.errors(rounding.scales())
    for scales in rounding.results(rig, search=True):
        assert np.any([scales == each for each in candidates], axis=0).all()
        # The devices compare errors in FP32. The plain scale is a candidate, so no group is worse than under it.
        errors = rounding.errors(scales)
        assert_within("squared error [row, group]", errors, least, 1e-4 * least)
        assert np.mean(errors[plain > 0] / plain[plain > 0]) < 0.97


def test_fp8_in_groups_has_nothing_to_search(rig, rng):
    rounding = Rounding("FP8_GROUPS", awkward_values(rng, 9, 208))
    for scales in rounding.results(rig, search=True):
        assert_same_bits("group scales", scales, rounding.scales())
