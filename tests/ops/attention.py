"""An attention step and its reference. Each starts from a cache made up on the host, so one step shows everything."""

from dataclasses import dataclass, replace

import numpy as np

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import PAGE_TOKENS, AttentionHeads, KvFormat

from .compare import BF16_ROUNDING, assert_poisoned, assert_same_bits, assert_within, poison
from .reference import norm_weight, normal, rms_normed, sigmoid, turned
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
    window: int = 0
    bidirectional: bool = False
    ring_pages: int = 0
    rotary_scale: float = 1.0
    gates_apart: bool = False
    axis_pairs: tuple[int, int] = (0, 0)  # of the height and the width

    @property
    def query_heads(self):
        return self.kv_heads * self.group


class Case:
    """A batch's inputs, and a pool in which all that its sequences have not yet written, or cannot see, is NaN."""

    formats = KvFormat.BF16, KvFormat.BF16
    roundings = 1  # to BF16, among the two factors of each product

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
        (self._make_window_cache if shape.window else self._make_cache)(rng)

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

    def _make_window_cache(self, rng):
        shape, slots, counts = self.shape, self.layout.slot_count, self.layout.page_counts()
        oldest = [max(start - shape.window + 1, 0) for start, _ in self.layout.spans]
        if shape.ring_pages:
            page_count = slots * shape.ring_pages
            self.tables = np.arange(slots)[:, None] * shape.ring_pages + np.arange(max(counts)) % shape.ring_pages
        else:
            # The pages before a window are all the one spare page.
            columns = np.arange(max(counts) + 1)
            live = np.zeros((slots, len(columns)), bool)
            live[self.layout.slots] = (columns >= np.c_[oldest] // PAGE_TOKENS) & (columns < np.c_[counts])
            page_count = live.sum() + 1
            spare, *pages = rng.permutation(page_count)
            self.tables = np.full(live.shape, spare)
            self.tables[live] = pages
        self.pool = poison((page_count, shape.kv_heads, 2, PAGE_TOKENS, shape.size), BF16)
        for (slot, start, _), first in zip(self.layout, oldest, strict=True):
            seen = np.arange(first, start)
            self.pool[self.places(slot, seen)] = normal(rng, len(seen), shape.kv_heads, 2, shape.size)

    def places(self, slots, positions):
        """Indexes a pool as [position, head, key or value, i]."""
        return self.tables[slots, positions // PAGE_TOKENS], slice(None), slice(None), positions % PAGE_TOKENS

    def sees(self, positions, cached_positions):
        """[query, key], for one sequence's rows."""
        last = positions[-1] if self.shape.bidirectional else positions[:, None]
        return (cached_positions <= last) & (abs(cached_positions - positions[:, None]) < (self.shape.window or np.inf))

    def rotated(self, heads, weight):
        heads = heads.astype(np.float64) if weight is None else rms_normed(heads, weight, EPS)
        rows = self.layout.rows()[: self.layout.used_rows]
        return turned(heads, rows, self.frequencies, self.shape.axis_pairs, self.shape.rotary_scale)

    def selection(self, rig):
        return None

    def stored_pool(self):
        return self.pool

    def appended(self):
        """The rows that are stored, and where."""
        room = self.shape.ring_pages * PAGE_TOKENS or self.layout.used_rows
        stored = np.concatenate([np.arange(rows.start, rows.stop)[-room:] for _, _, rows in self.layout])
        return stored, self.places(self.layout.rows()["slot"][stored], self.positions[stored])

    def check_pool(self, pool):
        stored, places = self.appended()
        keys = self.rotated(self.keys, self.key_norm)[stored]
        assert_within("new keys [row, head, i]", pool[places][:, :, 0], keys, BF16_ROUNDING * abs(keys) + 1e-5)
        assert_same_bits("new values [row, head, i]", pool[places][:, :, 1], self.values[stored])
        expected = self.pool.copy()
        expected[places] = pool[places]
        assert_same_bits("the rest of the pool [page, head, key or value, token, i]", pool, expected)

    def context(self, slot, positions):
        """The positions that a sequence's queries may see, and for how many tokens each stands."""
        if self.shape.window:
            return np.arange(max(positions[0] - self.shape.window + 1, 0), positions[-1] + 1), 1
        table = self.tables[slot, : positions[-1] // PAGE_TOKENS + 1]
        _, indices, repeats = np.unique(table, return_index=True, return_counts=True)
        cached_positions = (indices[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
        written = cached_positions <= positions[-1]
        return cached_positions[written], repeats.repeat(PAGE_TOKENS)[written]

    def attend(self, pool, slot, rows, queries):
        """One sequence's result, and how far rounding its queries and probabilities to BF16 may move it."""
        positions = self.positions[rows]
        cached_positions, repeats = self.context(slot, positions)
        cached = pool[self.places(slot, cached_positions)].transpose(2, 1, 0, 3)[:, :, None]
        keys, values = cached.astype(np.float64, order="C")
        queries = queries[rows].transpose(1, 0, 2).reshape(self.shape.kv_heads, self.shape.group, len(positions), -1)

        scores = np.where(self.sees(positions, cached_positions), queries @ keys.mT, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True)) * repeats
        weights /= weights.sum(axis=-1, keepdims=True)
        out = weights @ values
        # The roundings are independent, so they add as squares. Each has a deviation under half its bound.
        variances = self.roundings * weights**2 * (1 + queries**2 @ keys.mT**2)
        spread = np.sqrt(variances @ values**2 + variances.sum(axis=-1, keepdims=True) * out**2)
        by_row = np.stack([out, 3 * BF16_ROUNDING * spread]).reshape(2, -1, *out.shape[2:])
        return by_row.transpose(0, 2, 1, 3)

    def scaled_queries(self):
        return self.rotated(self.queries[:, :, 0], self.query_norm) * self.scale

    def expected(self, pool):
        queries = self.scaled_queries()
        out, allowed = np.concatenate([self.attend(pool, slot, rows, queries) for slot, _, rows in self.layout], axis=1)
        gate = sigmoid(self.queries[:, :, 1].astype(np.float64)) if self.shape.gated else 1
        return out * gate, (allowed + BF16_ROUNDING * abs(out)) * gate

    def results(self, rig, page_bytes=None):
        """Yields the output and the pool after each run."""
        shape, layout = self.shape, self.layout
        parts = self.queries, self.keys, self.values
        if shape.gates_apart:
            parts = self.queries[:, :, 0], self.keys, self.queries[:, :, 1], self.values
        parts = [part.reshape(layout.used_rows, part[0].size) for part in parts]
        projected = rig.input(layout.padded(np.concatenate(parts, axis=1)))
        norms = [None if weight is None else rig.input(weight) for weight in (self.query_norm, self.key_norm)]
        sizes = shape.query_heads, shape.kv_heads, shape.size
        rest = shape.window, shape.bidirectional, shape.ring_pages, shape.rotary_scale, *self.formats, shape.gates_apart
        heads = AttentionHeads(*sizes, rig.input(self.frequencies), self.scale, shape.gated, *norms, EPS, *rest)
        heads = replace(heads, height_pairs=shape.axis_pairs[0], width_pairs=shape.axis_pairs[1])
        stored = self.stored_pool()
        pool = Pool(rig, [stored.reshape(-1, shape.ring_pages or 1, *stored.shape[1:])], page_bytes)
        batch = rig.batch(layout, poison(self.tables.shape, np.int32) if shape.ring_pages else self.tables)
        out = rig.output((layout.row_count, max(shape.query_heads, 1), shape.size), BF16)
        selected = self.selection(rig)
        for _ in rig.runs(lambda program: ops.attention(program, batch, projected, heads, *pool.parts, out, selected)):
            yield out.download()[: layout.used_rows], pool.download()[0].reshape(stored.shape)

    def check(self, rig, page_bytes=None):
        for out, pool in self.results(rig, page_bytes):
            self.check_pool(pool)
            if self.shape.query_heads:
                assert_within(f"out [row, head, i] of sequences {self.layout.spans}", out, *self.expected(pool))
            else:
                assert_poisoned("the output of an op that only appends", out)
