"""Attention over selected blocks, in every type of KV cache."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend.memory import BF16

from .attention import Shape
from .compare import assert_same_bits, assert_within, poison
from .kv_formats import KV_DTYPES
from .layout import LaggingLayout, Layout
from .test_attention_formats import StoredCase

BLOCK = 4


class SparseCase(StoredCase):
    """Each row selects at random. Tokens that no row sees are NaN."""

    def __init__(self, kv_dtype, shape, layout, budget):
        super().__init__(kv_dtype, shape, layout)
        rng = np.random.default_rng(2)
        self.selected, self.seen = poison((layout.row_count, budget), np.int32), {}
        unseen = np.ones(self.pool.shape[:-1], bool)
        for row, (slot, position) in enumerate(layout.rows()[["slot", "position"]][: layout.used_rows].tolist()):
            complete = (position + 1) // BLOCK
            blocks = np.sort(rng.choice(complete, min(budget, complete), replace=False))
            self.selected[row, : len(blocks)] = blocks
            tokens = (BLOCK * blocks[:, None] + np.arange(BLOCK)).ravel()
            self.seen[slot, position] = np.r_[tokens, BLOCK * complete : position + 1]
            unseen[self.places(slot, self.seen[slot, position])] = False
        self.pool[unseen] = poison((), BF16)

    def selection(self, rig):
        return rig.input(self.selected)

    def context(self, slot, positions):
        return self.seen[slot, positions[0]], 1

    def attend(self, pool, slot, rows, queries):
        each = super().attend
        return np.concatenate(
            [each(pool, slot, slice(i, i + 1), queries) for i in range(rows.start, rows.stop)], axis=1
        )


REAL = Shape(256, 2, 12, 32, gated=True, normed=True, axis_pairs=(11, 10))
MEDIUM = Shape(128, 1, 16, 64, gated=False, normed=True)
NARROW = Shape(64, 3, 3, 32, gated=True, normed=False, gates_apart=True)

# Every type meets each head size, and has its rows both split and whole.
CASES = {
    "256-decode": (REAL, LaggingLayout.decode([2050, 2051, 5001, 0], unused=1), 512),
    "128-width-4": (MEDIUM, Layout.decode([700, 62, 1], width=4, unused=1), 16),
    "64-prefill": (NARROW, Layout([(0, 45), (60, 7), (130, 1), (500, 42)], unused=1, padding=9), 7),
}
OTHERS = {
    "budget-1": ("int8", replace(NARROW, group=1), Layout.decode([2, 3, 6, 7, 8, 300]), 1),
    "one-token": ("bf16", REAL, Layout.decode([25_000]), 512),
    "width-16": ("fp8", replace(MEDIUM, group=2), Layout.decode([120, 1000], width=16), 33),
    "across-the-budget": ("bf16", replace(REAL, kv_heads=1), Layout([(2045, 11)], padding=2), 512),
    "prefill-256": ("k8v4", replace(REAL, kv_heads=1), Layout([(50, 140)]), 31),
    "prefill-600": ("bf16", replace(NARROW, kv_heads=1, group=5), Layout([(3, 600)]), 15),
}


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_a_query_sees_its_blocks_and_its_own_incomplete_one(rig, kv_dtype, case):
    SparseCase(kv_dtype, *CASES[case]).check(rig)


@pytest.mark.parametrize("case", OTHERS)
def test_other_budgets_and_batches(rig, case):
    SparseCase(*OTHERS[case]).check(rig)


@pytest.mark.parametrize(
    ("kv_dtype", "layout"),
    [("bf16", Layout.decode([200, 3], width=2)), ("nvfp4", Layout([(170, 33)]))],
    ids=["decode", "prefill"],
)
def test_selecting_every_block_is_dense_attention(rig, kv_dtype, layout):
    dense, sparse = StoredCase(kv_dtype, REAL, layout), SparseCase(kv_dtype, REAL, layout, 50)
    *_, (_, dense_pool) = dense.results(rig)
    for out, pool in sparse.results(rig):
        assert_same_bits("the pool", pool, dense_pool)
        assert_within("out [row, head, i]", out, *dense.expected(dense_pool))


@pytest.mark.large
def test_position_262143(rig):
    SparseCase("fp8", replace(REAL, kv_heads=1), Layout.decode([262_140, 262_000], width=4), 512).check(rig)


@pytest.mark.large
def test_pages_past_4_gib(rig):
    SparseCase("int8", REAL, Layout.decode([200, 70], width=2), 9).check(rig, page_bytes=1 << 30)
