"""Attention over every type of KV cache: the bytes that it appends, and what it makes of the bytes that are there."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend.memory import BF16
from ninfer.backend.operands import PAGE_TOKENS, KvFormat

from .attention import Case, Shape
from .compare import FP32_ROUNDING, assert_same_bits, assert_within
from .kv_formats import KV_DTYPES, Codec, spreading
from .layout import Layout
from .reference import root_mean_square


class StoredCase(Case):
    """The made-up cache counts as already spread. Outputs are held to the pages as the op left them."""

    def __init__(self, kv_dtype, shape, layout):
        super().__init__(shape, layout)
        keys, values = self.formats = KV_DTYPES[kv_dtype]
        self.codecs = (
            Codec(keys, shape.size, keys != KvFormat.BF16),
            Codec(values, shape.size, values == KvFormat.NVFP4),
        )
        # Only INT8's products of code and scale are not exact in BF16.
        self.roundings = 2 if kv_dtype == "int8" else 1
        # Neighbouring tokens and groups must differ in scale, or taking the wrong one would not show.
        rng = np.random.default_rng(1)
        for vectors in (self.pool, self.values):
            sizes = 2.0 ** rng.integers(-2, 2, (*vectors.shape[:-1], shape.size // 64))
            vectors *= sizes.astype(BF16).repeat(64, axis=-1)

    def stored_pool(self):
        vectors = self.pool.astype(np.float32)
        self.before = np.concatenate([codec.pack(vectors[:, :, i]) for i, codec in enumerate(self.codecs)], axis=-1)
        return self.before

    def unpacked(self, pool):
        parts = np.split(pool, [self.codecs[0].nbytes], axis=-1)
        return [codec.unpack(part) for codec, part in zip(self.codecs, parts, strict=True)]

    def check_pool(self, pool):
        stored, (pages, _, _, tokens) = self.appended()
        new = self.rotated(self.keys, self.key_norm)[stored], self.values[stored].astype(np.float64)
        parts = zip(("keys", "values"), self.codecs, new, self.unpacked(pool), strict=True)
        for name, codec, vectors, (codes, scales) in parts:
            codes, scales, groups = (
                codes[pages, :, tokens],
                scales[pages, :, tokens],
                codec.grouped(codec.spread(vectors)),
            )
            # FP32 arithmetic may move an element by this much, and so across the edge between two codes.
            doubt = abs(groups) * 2.0**-21 * (codec.format == KvFormat.INT8)
            if name == "keys" or codec.spreads:
                doubt = doubt + 2e-5 * root_mean_square(vectors, 0)[..., None]
            bounds = [codec.scales(abs(groups) + sign * doubt) for sign in (-1, 1)]
            assert_between(f"the scales of new {name} [row, head, group, 1]", scales, *bounds)
            bounds = [codec.codes(groups + sign * doubt, scales) for sign in (-1, 1)]
            assert_between(f"the codes of new {name} [row, head, group, i]", codes, *bounds)

        written = np.zeros((len(pool), 1, PAGE_TOKENS), bool)
        written[pages, 0, tokens] = True
        owners = np.concatenate([codec.owners() for codec in self.codecs])
        assert_same_bits(
            "the rest of the pool [page, head, byte]", pool, np.where(written[..., owners], pool, self.before)
        )

    def scaled_queries(self):
        return self.codecs[0].spread(super().scaled_queries())

    def expected(self, pool):
        keys, values = ((codes * scales).reshape(self.pool[:, :, 0].shape) for codes, scales in self.unpacked(pool))
        if self.codecs[1].spreads:
            values = values @ spreading(self.shape.size).T
        out, allowed = super().expected(np.stack([keys, values], axis=2))
        # Bringing a result back shares the FP32 roundings of its largest elements among all of them.
        return out, allowed + self.codecs[1].spreads * 32 * FP32_ROUNDING * root_mean_square(out, 0)


def assert_between(name, actual, low, high):
    __tracebackhide__ = True
    assert_within(name, actual, (low + high) / 2, (high - low) / 2)


WIDE = Shape(256, 2, 6, 32, gated=True, normed=True)
MEDIUM = Shape(128, 1, 6, 64, gated=False, normed=True)
NARROW = Shape(64, 3, 3, 32, gated=False, normed=False, rotary_scale=1.14)
LONE = replace(WIDE, kv_heads=1, rotary_scale=1.3)
RING = replace(MEDIUM, group=4, window=96, ring_pages=2, bidirectional=True)
SEVERAL = Layout([(0, 65), (60, 7), (130, 1), (100, 93)], unused=1, padding=24)

# Every type meets each head size in decoding and in a prefill, and each of the other settings once.
CASES = {
    "256-decode": (WIDE, Layout.decode([0, 63, 64, 700], unused=1)),
    "256-width-4": (LONE, Layout.decode([1022, 61], width=4)),
    "256-width-16": (LONE, Layout.decode([0, 311], width=16)),
    "128-width-8": (MEDIUM, Layout.decode([2044, 3, 120], width=8, unused=1)),
    "128-width-2-window": (replace(MEDIUM, group=8, window=130), Layout.decode([2047, 3, 190], width=2)),
    "64-decode": (NARROW, Layout.decode([1, 127, 530])),
    "256-prefill-few-after-long": (LONE, Layout([(2100, 5)], padding=11)),
    "256-prefill": (replace(LONE, group=2), Layout([(900, 270)])),
    # Here each block walks through enough pages to reuse its buffers several times.
    "256-prefill-long-spans": (WIDE, Layout([(500, 400)])),
    "256-decode-long-spans": (WIDE, Layout.decode([14_000, 9_000])),
    "256-width-8-long-spans": (WIDE, Layout.decode([14_000, 9_000], width=8)),
    "128-prefill-window": (replace(MEDIUM, group=2, window=130), SEVERAL),
    "64-prefill": (NARROW, SEVERAL),
    "128-ring-bidirectional": (RING, Layout.decode([0, 123, 250, 262_120], width=16, unused=1)),
    "128-append-to-ring": (replace(RING, kv_heads=2, group=0, bidirectional=False), Layout([(5, 300), (70, 3)])),
}
QUANTIZED = [name for name in KV_DTYPES if name != "bf16"]


@pytest.mark.parametrize("kv_dtype", QUANTIZED)
@pytest.mark.parametrize("case", CASES)
def test_attention_reads_and_writes_quantized_pages(rig, kv_dtype, case):
    StoredCase(kv_dtype, *CASES[case]).check(rig)


@pytest.mark.parametrize("case", ["256-width-4", "256-prefill-long-spans", "128-width-8", "64-prefill"])
def test_bf16_pages_with_a_rotary_scale(rig, case):
    shape, layout = CASES[case]
    StoredCase("bf16", replace(shape, rotary_scale=1.2), layout).check(rig)


@pytest.mark.parametrize("layout", [Layout.decode([70, 3]), Layout([(0, 40)])], ids=["decode", "prefill"])
def test_gates_may_follow_the_keys(rig, layout):
    StoredCase("bf16", replace(WIDE, gates_apart=True), layout).check(rig)


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("layout", [Layout.decode([70], width=8), Layout([(50, 40)])], ids=["decode", "prefill"])
def test_outliers_of_100000(rig, kv_dtype, layout):
    """They are beyond the range of FP16."""
    case = StoredCase(kv_dtype, replace(LONE, normed=False), layout)
    case.values[1, 0, 9], case.values[2, 0, 200] = 1e5, -1e5
    case.keys[5, 0, -1] = 1e5
    # One head sees nothing but that key. The others turn away from it, firmly enough that rounding cannot decide.
    case.queries[:, :, 0, -1] = 4, -4, -4, -4, -4, -4
    case.check(rig)


@pytest.mark.parametrize("kv_dtype", QUANTIZED)
def test_scales_reach_both_of_their_limits(rig, kv_dtype):
    sizes = np.r_[0, 2.0 ** np.arange(-46, 47, 2)].astype(BF16)
    case = StoredCase(kv_dtype, replace(LONE, group=0, normed=False), Layout([(30, len(sizes))]))
    case.keys *= sizes[:, None, None]
    case.values *= sizes[:, None, None]
    case.values[20:24, 0, 0] = 448, 450, 127, 6  # at the edges between scales
    case.check(rig)


@pytest.mark.large
@pytest.mark.parametrize(
    ("kv_dtype", "layout"),
    [
        ("fp8", Layout.decode([262_140], width=4)),
        ("nvfp4", Layout.decode([262_143, 3])),
        ("int8", Layout([(262_142, 2)])),
        ("k8v4", Layout([(262_140, 4)])),
    ],
    ids=["fp8-width-4", "nvfp4-decode", "int8-prefill", "k8v4-prefill"],
)
def test_position_262143(rig, kv_dtype, layout):
    StoredCase(kv_dtype, replace(LONE, group=2), layout).check(rig)


@pytest.mark.large
@pytest.mark.parametrize("layout", [Layout.decode([200, 70]), Layout([(200, 120)])], ids=["decode", "prefill"])
def test_pages_past_4_gib(rig, layout):
    StoredCase("k8v4", WIDE, layout).check(rig, page_bytes=1 << 30)
