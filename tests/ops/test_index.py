"""The indexer of sparse attention: the keys that it gives to blocks, and the blocks that it selects."""

import numpy as np
import pytest

from ninfer.backend import index_ops
from ninfer.backend.index_ops import IndexHeads
from ninfer.backend.memory import BF16
from ninfer.backend.operands import PAGE_TOKENS

from .compare import assert_same_bits, assert_within, poison
from .layout import LaggingLayout as Layout
from .reference import norm_weight, normal, rms_normed, root_mean_square, rounded_to_bf16, turned
from .rig import Pool
from .steps import STEPS, widest

EPS = 1e-3
HEADS, SIZE, BLOCK = 4, 128, 4
PAGE_BLOCKS = PAGE_TOKENS // BLOCK
COLUMN = 24  # of the indexer's part of the projection
RAW_KEY = np.dtype([("key", np.uint16, SIZE), ("lags", np.int32, 3), ("padding", np.int32)])


def score_bounds(queries, doubt, keys):
    """The least and the most that each block may score. Both are 0 where no rounding could make it more."""
    products, errors = keys @ queries.T, abs(keys) @ (doubt + 1e-6 * abs(queries)).T
    return (np.fmax(products + sign * errors, 0).sum(axis=1) for sign in (-1, 1))


def assert_best(name, selected, least, most, kinds):
    """No block that was left out is sure to beat a selected one. Blocks of one kind have the same key."""
    __tracebackhide__ = True
    assert selected[0] >= 0 and selected[-1] < len(least) and all(np.diff(selected) > 0), f"{name}: {selected}"
    left_out = np.setdiff1d(np.arange(len(least)), selected)
    best = left_out[least[left_out].argmax()]
    beaten = selected[(most[selected] < least[best]) | ((most[selected] == least[best]) & (selected > best))]
    assert not len(beaten), f"{name}: {beaten} score {most[beaten]} at most, but {best} scores {least[best]}"
    first_left_out = np.full(kinds.max() + 1, len(least))
    np.minimum.at(first_left_out, kinds[left_out], left_out)
    late = selected[selected > first_left_out[kinds[selected]]]
    assert not len(late), f"{name}: {late} are selected before their earlier equals"


class Indexer:
    """Pages and rings with a made-up past among NaN, and the reference's own record of each position's raw key."""

    def __init__(self, budget, steps, *, rotary=(32, (11, 10), 1.0), spare_ring_rows=0, table_pages=0):
        rng = self.rng = np.random.default_rng(0)
        self.budget, self.steps, first = budget, steps, steps[0]
        pairs, self.axis_pairs, self.rotary_scale = rotary
        self.frequencies = (1e7 ** -(np.arange(pairs) / max(pairs, 1))).astype(np.float32)
        self.query_norm, self.key_norm = norm_weight(rng, (2, SIZE))
        counts = np.max([layout.page_counts() for layout in steps], axis=0)
        spare, *free = rng.permutation(counts.sum() + 1)
        self.tables = np.full((first.slot_count, max(*counts + 1, table_pages)), spare, np.int32)
        self.pages = poison((counts.sum() + 1, PAGE_BLOCKS, SIZE), BF16)
        self.rings = poison((first.slot_count, BLOCK - 1 + widest(steps) + spare_ring_rows), RAW_KEY)
        self.raw_keys = {}  # by slot and position
        for (slot, start, _), count in zip(first, counts, strict=True):
            self.tables[slot, :count], free = free[:count], free[count:]
            self.pages[self.places(slot, np.arange(start // BLOCK))] = self.past_keys(start // BLOCK)
            for position in range(start - start % BLOCK, start):
                self.raw_keys[slot, position] = key, lags = normal(rng, SIZE), rng.integers(0, position + 1, 3)
                self.rings[slot, position % self.rings.shape[1]] = key.view(np.uint16), lags, -1

    def past_keys(self, count):
        return normal(self.rng, count, SIZE)

    def projected(self, rows):
        """The queries, and then the raw key."""
        return normal(self.rng, rows, HEADS + 1, SIZE)

    def places(self, slots, blocks):
        return self.tables[slots, blocks // PAGE_BLOCKS], blocks % PAGE_BLOCKS

    def finished(self, heads, weight, rows):
        """Normed, turned and rounded, with the doubt of that."""
        exact = turned(rms_normed(heads, weight, EPS), rows, self.frequencies, self.axis_pairs, self.rotary_scale)
        return rounded_to_bf16(exact, 2e-6 * (abs(exact) + root_mean_square(exact, 0)))

    def check_pages(self, pages, rows):
        firsts = rows[rows["position"] % BLOCK == BLOCK - 1]
        firsts["position"] -= BLOCK - 1
        means = np.zeros((len(firsts), 1, SIZE))
        for mean, row in zip(means, firsts, strict=True):
            keys, lags = zip(*(self.raw_keys[row["slot"], row["position"] + i] for i in range(BLOCK)), strict=True)
            mean[:], row["lags"] = np.mean(np.array(keys, np.float64), axis=0), lags[0]
        places = self.places(firsts["slot"], firsts["position"] // BLOCK)
        assert_within("new keys [block, 1, i]", pages[places][:, None], *self.finished(means, self.key_norm, firsts))
        expected = self.pages.copy()
        expected[places] = pages[places]
        assert_same_bits("the rest of the pages [page, block, i]", pages, expected)

    def check_rings(self, rings, rows):
        expected = self.rings.copy()
        for slot, position in rows[["slot", "position"]].tolist():
            key, lags = self.raw_keys[slot, position]
            expected[slot, position % rings.shape[1]] = key.view(np.uint16), lags, 0
        for field in ("key", "lags"):
            assert_same_bits(f"the rings' {field} [slot, row, i]", rings[field], expected[field])

    def check_selection(self, selected, pages, layout, queries):
        """It is held to the keys as the op left them."""
        queries, doubts = self.finished(queries, self.query_norm, layout.rows()[: layout.used_rows])
        for slot, start, rows in layout:
            keys = pages[self.places(slot, np.arange((start + rows.stop - rows.start) // BLOCK))]
            kinds = np.unique(keys.view(f"V{2 * SIZE}")[:, 0], return_inverse=True)[1]
            keys = keys.astype(np.float64)
            for position, row in enumerate(range(rows.start, rows.stop), start):
                name, blocks = f"the blocks of row {row}, at position {position}", (position + 1) // BLOCK
                if blocks <= self.budget:
                    assert_same_bits(name, selected[row, :blocks], np.arange(blocks))
                else:
                    assert_best(name, selected[row], *score_bounds(queries[row], doubts[row], keys[:blocks]), kinds)

    def check_step(self, rig, layout, stride_bytes):
        rows, heads = layout.rows()[: layout.used_rows], self.projected(layout.used_rows)
        for row, key in zip(rows, heads[:, -1], strict=True):
            self.raw_keys[row["slot"], row["position"]] = key, row["lags"]
        columns = (heads if self.budget else heads[:, -1]).reshape(len(rows), -1)
        projected = rig.input(layout.padded(np.concatenate([poison((len(rows), COLUMN), BF16), columns], axis=1)))
        norms = rig.input(self.query_norm), rig.input(self.key_norm)
        weights = IndexHeads(*norms, EPS, rig.input(self.frequencies), self.rotary_scale, *self.axis_pairs)
        pool, slots = Pool(rig, [self.pages], stride_bytes), Pool(rig, [self.rings], stride_bytes)
        selected = rig.output((layout.row_count, self.budget), np.int32) if self.budget else None
        operands = rig.batch(layout, self.tables), projected, weights, *pool.parts, *slots.parts, selected
        for _ in rig.runs(lambda program: index_ops.index(program, *operands, column=COLUMN)):
            (pages,), (rings,) = pool.download(), slots.download()
            self.check_pages(pages, rows)
            self.check_rings(rings, rows)
            if selected:
                self.check_selection(selected.download(), pages, layout, heads[:, :HEADS])
        self.pages, self.rings = pages, rings

    def check(self, rig, stride_bytes=None):
        for layout in self.steps:
            self.check_step(rig, layout, stride_bytes)


@pytest.mark.parametrize("steps", STEPS)
def test_blocks_get_keys_and_are_selected_however_the_steps_divide_them(rig, steps):
    # Each selection is slow under compute-sanitizer, and rows within their budget make none.
    Indexer(160 if steps == "prefill-600" else 13, STEPS[steps]).check(rig)


BUDGETS = {
    "1-decode": (1, Layout.decode([2, 3, 6, 7, 8, 300])),
    "2-prefill": (2, Layout([(0, 30)], padding=2)),
    "100-width-3": (100, Layout.decode([401, 9000, 20], width=3, unused=1)),
    "511-prefill": (511, Layout([(2040, 13), (3000, 6)])),
    "512-decode": (512, Layout.decode([1000, 2046, 2047, 2050, 2051, 2111, 8194, 8195, 25_000], unused=1)),
    "512-width-4": (512, Layout.decode([2049, 40_001], width=4)),
}


@pytest.mark.parametrize(("budget", "layout"), BUDGETS.values(), ids=BUDGETS)
def test_contexts_under_at_and_past_the_budget(rig, budget, layout):
    Indexer(budget, [layout], spare_ring_rows=15).check(rig)


@pytest.mark.parametrize("rotary", [(64, (0, 0), 1.2), (5, (1, 2), 1.0)], ids=["all-pairs-without-lags", "few-pairs"])
def test_other_rotations(rig, rotary):
    Indexer(5, [Layout([(101, 9), (2, 7)])], rotary=rotary).check(rig)


@pytest.mark.parametrize("steps", ["rejected-drafts", "prefill-several"])
def test_rows_without_queries_only_make_keys(rig, steps):
    Indexer(0, STEPS[steps]).check(rig)


class MostlyZero(Indexer):
    """All queries turn away from most keys, in a dimension that does not rotate. Some keys and queries are NaN."""

    def past_keys(self, count):
        keys, draws = super().past_keys(count), self.rng.random(count)
        keys[draws > 0.03, -1] = -60
        keys[draws > 0.9, 5] = np.nan
        return keys

    def projected(self, rows):
        heads = super().projected(rows)
        heads[:, :HEADS, -1] = 4
        heads[1, 2], heads[2, :HEADS] = np.nan, np.nan
        return heads


class FewKinds(Indexer):
    def past_keys(self, count):
        return super().past_keys(5)[self.rng.integers(0, 5, count)]


@pytest.mark.parametrize("indexer", [MostlyZero, FewKinds])
@pytest.mark.parametrize(
    ("budget", "layout"), [(512, Layout.decode([20_001, 2500], width=2)), (20, Layout([(700, 11)]))], ids=["512", "20"]
)
def test_of_equal_scores_the_earliest_are_selected(rig, indexer, budget, layout):
    indexer(budget, [layout]).check(rig)


@pytest.mark.large
@pytest.mark.parametrize("layout", [Layout.decode([262_143, 3]), Layout([(262_138, 6)])], ids=["decode", "prefill"])
def test_position_262143(rig, layout):
    Indexer(512, [layout]).check(rig)


@pytest.mark.large
def test_more_rows_than_have_room_for_their_scores_at_once(rig):
    Indexer(32, [Layout([(300, 509), (150, 90)], padding=4)], table_pages=4096).check(rig)


@pytest.mark.large
def test_pages_and_rings_past_4_gib(rig):
    Indexer(3, [Layout.decode([30, 41, 3, 19, 22], width=2)]).check(rig, stride_bytes=1 << 30)
