"""Paged attention. Each case starts from a cache made up on the host, so one step shows everything."""

from dataclasses import dataclass

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import PAGE_TOKENS, AttentionHeads

from .compare import BF16_ROUNDING, assert_same_bits, assert_within, poison
from .layout import Layout
from .reference import norm_weight, normal, root_mean_square, sigmoid
from .rig import Pool

EPS = 1e-3
MOST_DISTINCT_PAGES = 61


@dataclass(frozen=True)
class Shape:
    size: int
    kv_heads: int
    group: int
    rotary_pairs: int
    gated: bool
    normed: bool

    @property
    def query_heads(self):
        return self.kv_heads * self.group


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
    "prefill-one-token": Layout([(0, 1)]),
    "prefill": Layout([(0, 200)]),
    "prefill-several": Layout([(0, 65), (60, 7), (130, 1), (100, 93), (0, 2), (64, 64)], unused=2, padding=24),
    "prefill-after-long-context": Layout([(2500, 5)], padding=11),
}


class Case:
    """A batch's inputs, and a pool in which all that its sequences have not yet written is NaN."""

    def __init__(self, shape, layout):
        rng = np.random.default_rng(0)
        self.shape, self.layout = shape, layout
        # Scores spread over a few units, so that single tokens matter.
        self.scale = 2 / np.sqrt(shape.size)
        self.frequencies = (1e6 ** -(np.arange(shape.rotary_pairs) / shape.rotary_pairs)).astype(np.float32)
        self.query_norm, self.key_norm = (norm_weight(rng, shape.size) if shape.normed else None for _ in range(2))
        self.queries = normal(rng, layout.used_rows, shape.query_heads, 1 + shape.gated, shape.size)
        self.keys, self.values = normal(rng, 2, layout.used_rows, shape.kv_heads, shape.size)
        self.positions = layout.rows()["position"][: layout.used_rows]
        self._make_cache(rng)

    def _make_cache(self, rng):
        # A very long context maps runs of its full pages to the same page, which keeps the reference cheap.
        tables = []
        for (start, _), count in zip(self.layout.spans, self.layout.page_counts(), strict=True):
            full = start // PAGE_TOKENS
            distinct = min(full, MOST_DISTINCT_PAGES)
            tables.append(np.r_[np.arange(full) * distinct // max(full, 1), distinct + np.arange(count - full)])
        free = rng.permutation(sum(table[-1] + 1 for table in tables) + 1)
        self.pool = poison((len(free), self.shape.kv_heads, 2, PAGE_TOKENS, self.shape.size), BF16)
        self.tables = np.full((self.layout.slot_count, max(map(len, tables)) + 1), free[-1], np.int32)
        for (slot, start, _), table in zip(self.layout, tables, strict=True):
            pages, free = free[table], free[table[-1] + 1 :]
            self.tables[slot, : len(pages)] = pages
            full, rest = divmod(start, PAGE_TOKENS)
            filled = np.unique(pages[: full + 1])
            self.pool[filled] = normal(rng, len(filled), *self.pool.shape[1:])
            self.pool[pages[full], :, :, rest:] = poison((), BF16)

    def rotated(self, heads, weight):
        heads = heads.astype(np.float64)
        if weight is not None:
            heads = heads / root_mean_square(heads, EPS) * weight
        pairs = self.shape.rotary_pairs
        angles = self.positions.astype(np.float32)[:, None, None] * self.frequencies
        turned = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * np.exp(1j * angles.astype(np.float64))
        return np.concatenate([turned.real, turned.imag, heads[..., 2 * pairs :]], axis=-1)

    def check_pool(self, pool):
        slots = self.layout.rows()["slot"][: self.layout.used_rows]
        pages, offsets = self.tables[slots, self.positions // PAGE_TOKENS], self.positions % PAGE_TOKENS
        keys = self.rotated(self.keys, self.key_norm)
        assert_within("new keys [row, head, i]", pool[pages, :, 0, offsets], keys, BF16_ROUNDING * abs(keys) + 1e-5)
        assert_same_bits("new values [row, head, i]", pool[pages, :, 1, offsets], self.values)
        expected = self.pool.copy()
        expected[pages, :, :, offsets] = pool[pages, :, :, offsets]
        assert_same_bits("the rest of the pool [page, head, key or value, token, i]", pool, expected)

    def attend(self, pool, slot, rows, queries):
        """One sequence's result, and how far rounding its queries and probabilities to BF16 may move it."""
        positions = self.positions[rows]
        table = self.tables[slot, : positions[-1] // PAGE_TOKENS + 1]
        pages, indices, repeats = np.unique(table, return_index=True, return_counts=True)
        cached_positions = (indices[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
        cached = pool[pages].transpose(2, 1, 0, 3, 4).reshape(2, self.shape.kv_heads, 1, -1, self.shape.size)
        written = cached_positions <= positions[-1]
        keys, values = cached[..., written, :].astype(np.float64)
        queries = queries[rows].transpose(1, 0, 2).reshape(self.shape.kv_heads, self.shape.group, len(positions), -1)

        scores = np.where(cached_positions[written] <= positions[:, None], queries @ keys.mT, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True)) * repeats.repeat(PAGE_TOKENS)[written]
        weights /= weights.sum(axis=-1, keepdims=True)
        out = weights @ values
        # The roundings are independent, so they add as squares. Each has a deviation under half its bound.
        variances = weights**2 * (1 + queries**2 @ keys.mT**2)
        spread = np.sqrt(variances @ values**2 + variances.sum(axis=-1, keepdims=True) * out**2)
        by_row = np.stack([out, 3 * BF16_ROUNDING * spread]).reshape(2, -1, *out.shape[2:])
        return by_row.transpose(0, 2, 1, 3)

    def expected(self, pool):
        queries = self.rotated(self.queries[:, :, 0], self.query_norm) * self.scale
        out, allowed = np.concatenate([self.attend(pool, slot, rows, queries) for slot, _, rows in self.layout], axis=1)
        gate = sigmoid(self.queries[:, :, 1].astype(np.float64)) if self.shape.gated else 1
        return out * gate, (allowed + BF16_ROUNDING * abs(out)) * gate

    def results(self, rig, page_bytes=None):
        """Yields the output and the pool after each run."""
        shape, layout = self.shape, self.layout
        parts = [part.reshape(layout.used_rows, -1) for part in (self.queries, self.keys, self.values)]
        projected = rig.input(layout.padded(np.concatenate(parts, axis=1)))
        norms = [None if weight is None else rig.input(weight) for weight in (self.query_norm, self.key_norm)]
        sizes = shape.query_heads, shape.kv_heads, shape.size
        heads = AttentionHeads(*sizes, rig.input(self.frequencies), self.scale, shape.gated, *norms, EPS)
        pool = Pool(rig, [self.pool], page_bytes)
        batch, out = rig.batch(layout, self.tables), rig.output((layout.row_count, shape.query_heads, shape.size), BF16)
        for _ in rig.runs(lambda program: ops.attention(program, batch, projected, heads, *pool.parts, out)):
            yield out.download()[: layout.used_rows], *pool.download()

    def check(self, rig, page_bytes=None):
        for out, pool in self.results(rig, page_bytes):
            self.check_pool(pool)
            assert_within(f"out [row, head, i] of sequences {self.layout.spans}", out, *self.expected(pool))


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


@pytest.mark.large
@pytest.mark.parametrize("shape", ["qwen3.5", "llama"])
@pytest.mark.parametrize("layout", [Layout.decode([262_143, 3]), Layout([(262_140, 4)])], ids=["decode", "prefill"])
def test_position_262143(rig, shape, layout):
    Case(SHAPES[shape], layout).check(rig)


@pytest.mark.large
@pytest.mark.parametrize("layout", [Layout.decode([200, 70]), Layout([(100, 120), (0, 70)])], ids=["decode", "prefill"])
def test_pages_past_4_gib(rig, layout):
    Case(SHAPES["qwen3.5"], layout).check(rig, page_bytes=1 << 30)
