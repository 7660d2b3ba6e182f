"""Causal attention over the whole of a paged cache."""

import numpy as np
import pytest

from ninfer.backend.memory import BF16
from ninfer.backend.operands import PAGE_TOKENS

from .attention import Case, Shape
from .compare import assert_same_bits, assert_within
from .layout import Layout

SHAPES = {
    "qwen3.5": Shape(256, 2, 6, 32, gated=True, normed=True),
    "qwen3": Shape(128, 1, 8, 64, gated=False, normed=True),
    "llama": Shape(64, 3, 3, 32, gated=False, normed=False),
    "no-groups": Shape(128, 2, 1, 12, gated=True, normed=False),
}
LAYOUTS = {
    "first-token": Layout.decode([0]),
    "decode-page-edges": Layout.decode([1, 62, 63, 64, 65, 127, 128], unused=1),
    "decode-unequal": Layout.decode([3000, 0, 17, 1025, 5, 700, 2, 256]),
    "decode-many": Layout.decode(range(0, 160, 4), unused=24),
    "decode-width-4": Layout.decode([0, 61, 62, 64, 1023], width=4, unused=1),
    "decode-width-16": Layout.decode([0, 55, 300], width=16, unused=1),
    "prefill-one-token": Layout([(0, 1)]),
    "prefill": Layout([(0, 200)]),
    "prefill-several": Layout([(0, 65), (60, 7), (130, 1), (100, 93), (0, 2), (64, 64)], unused=2, padding=24),
    "prefill-after-long-context": Layout([(2500, 5)], padding=11),
}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@shapes
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_attention_matches_reference(rig, shape, layout):
    Case(shape, layout).check(rig)


@pytest.mark.parametrize("layout", ["decode-page-edges", "decode-width-4", "prefill-after-long-context"])
@pytest.mark.parametrize(
    "shape",
    [Shape(256, 4, 6, 32, True, True), Shape(256, 1, 8, 128, False, True), Shape(64, 1, 20, 8, True, True)],
    ids=["27b", "full-rotary", "group-20"],
)
def test_other_head_counts(rig, shape, layout):
    Case(shape, LAYOUTS[layout]).check(rig)


@pytest.mark.parametrize(
    "layout",
    [Layout.decode([3839, 1000, 64]), Layout.decode([2046], width=4), Layout([(1500, 140)])],
    ids=["decode", "decode-width-4", "prefill"],
)
def test_every_token_counts_exactly_once(rig, layout):
    """With equal scores and one-hot values the output is a histogram, where one lost token in thousands shows."""
    case = Case(Shape(128, 1, 3, 32, gated=False, normed=False), layout)
    one_hot = np.eye(128, dtype=BF16)
    case.queries[:] = 0
    case.values[:, 0] = one_hot[case.positions % 128]
    for slot, start, _ in layout:
        cached = np.arange(start)
        case.pool[case.tables[slot, cached // PAGE_TOKENS], 0, 1, cached % PAGE_TOKENS] = one_hot[cached % 128]
    lengths = case.positions[:, None, None] + 1
    counts = ((lengths + 127 - np.arange(128)) // 128).repeat(3, axis=1)
    for out, _ in case.results(rig):
        assert_within("tokens seen [row, head, position % 128]", out.astype(np.float64) * lengths, counts, 0.25)


@pytest.mark.parametrize("layout", ["decode-unequal", "prefill-several"])
def test_scores_far_beyond_the_range_of_exp(rig, layout):
    case = Case(SHAPES["llama"], LAYOUTS[layout])
    # The last pair is kept from turning, so this adds -400 to every score, in numbers that BF16 holds exactly.
    case.frequencies[-1] = 0
    case.queries[..., -1], case.keys[..., -1] = -40, 40
    case.pool[:, :, 0, :, -1] = np.where(np.isnan(case.pool[:, :, 0, :, -1]), case.pool[:, :, 0, :, -1], 40)
    for out, pool in case.results(rig):
        # A constant added to every score changes nothing, so the reference and its tolerance can do without.
        case.queries[..., -1] = 0
        assert_within("out [row, head, i]", out, *case.expected(pool))


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_on_a_cpu_a_few_queries_get_the_same_bits_as_many(rig, rows):
    if rig.device.is_gpu:
        pytest.skip("a GPU makes no such promise")
    many, few = (Case(SHAPES["no-groups"], Layout([(139, count)])) for count in (30, rows))
    few.pool, few.tables = many.pool, many.tables
    few.queries, few.keys, few.values = many.queries[:rows], many.keys[:rows], many.values[:rows]
    assert_same_bits("out [row, head, i]", next(few.results(rig))[0], next(many.results(rig))[0][:rows])


@pytest.mark.large
@pytest.mark.parametrize("shape", ["qwen3.5", "llama"])
@pytest.mark.parametrize("layout", [Layout.decode([262_143, 3]), Layout([(262_140, 4)])], ids=["decode", "prefill"])
def test_position_262143(rig, shape, layout):
    Case(SHAPES[shape], layout).check(rig)


@pytest.mark.large
@pytest.mark.parametrize("layout", [Layout.decode([200, 70]), Layout([(100, 120), (0, 70)])], ids=["decode", "prefill"])
def test_pages_past_4_gib(rig, layout):
    Case(SHAPES["qwen3.5"], layout).check(rig, page_bytes=1 << 30)
