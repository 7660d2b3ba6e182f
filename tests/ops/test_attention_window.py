"""Attention as drafters use it: windows, bidirectional blocks, rings of pages, and appending alone."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend.memory import BF16

from .attention import Case, Shape
from .compare import assert_within
from .layout import Layout

DFLASH = Shape(128, 8, 4, 64, gated=False, normed=True)
NARROW = replace(DFLASH, kv_heads=1)
directions = pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])


@directions
@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize(("window", "ring_pages"), [(0, 0), (100, 0), (96, 2)], ids=["full", "window", "ring"])
def test_blocks_at_the_shape_of_dflash(rig, width, bidirectional, window, ring_pages):
    shape = replace(DFLASH, window=window, bidirectional=bidirectional, ring_pages=ring_pages)
    Case(shape, Layout.decode([0, 60, 123, 250], width, unused=1)).check(rig)


@directions
@pytest.mark.parametrize("window", [1, 5, 64, 65, 200])
@pytest.mark.parametrize("width", [1, 16])
def test_windows_that_start_anywhere_in_a_page(rig, window, width, bidirectional):
    starts = [0, 3, *(window + offset for offset in (-1, 0, 7, 55, 62, 63, 64, 1000))]
    Case(replace(NARROW, window=window, bidirectional=bidirectional), Layout.decode(starts, width)).check(rig)


@pytest.mark.parametrize("window", [1, 30, 130])
@pytest.mark.parametrize(
    "shape", [NARROW, Shape(256, 1, 6, 32, True, True), Shape(64, 2, 1, 32, False, False)], ids=["128", "256", "64"]
)
def test_windows_in_a_prefill(rig, shape, window):
    layout = Layout([(0, 200), (500, 70), (129, 1), (60, 7)], unused=1, padding=9)
    Case(replace(shape, window=window), layout).check(rig)


@directions
@pytest.mark.parametrize(("window", "ring_pages"), [(32, 1), (96, 2), (100, 3), (20, 4)])
@pytest.mark.parametrize("width", [1, 16])
def test_rings_wrap(rig, window, ring_pages, width, bidirectional):
    """With the tightest rings, a window begins in the page that its block is written to."""
    shape = replace(NARROW, window=window, bidirectional=bidirectional, ring_pages=ring_pages)
    starts = [0, 40, *(64 * ring_pages + offset for offset in (-16, -5, -1, 0, 10, 31, 63)), 262_120]
    Case(shape, Layout.decode(starts, width, unused=2)).check(rig)


@directions
@pytest.mark.parametrize(("window", "ring_pages"), [(0, 0), (2048, 0), (2048, 33)], ids=["full", "window", "ring"])
@pytest.mark.parametrize("starts", [[5001], [2040, 9, 70_000]], ids=["one-lane", "unequal"])
def test_long_contexts_are_split(rig, starts, window, ring_pages, bidirectional):
    shape = replace(NARROW, window=window, bidirectional=bidirectional, ring_pages=ring_pages)
    Case(shape, Layout.decode(starts, width=8)).check(rig)


@directions
@pytest.mark.parametrize(("window", "ring_pages"), [(3, 1), (2048, 0), (2048, 33), (4064, 64)])
def test_each_token_of_a_window_counts_exactly_once(rig, window, ring_pages, bidirectional):
    """With equal scores and one-hot values the output is a histogram, where one token too many or too few shows."""
    layout = Layout.decode([window - 2, 3 * window + 58], width=16)
    case = Case(
        replace(NARROW, normed=False, window=window, bidirectional=bidirectional, ring_pages=ring_pages), layout
    )
    one_hot = np.eye(128, dtype=BF16)
    case.queries[:] = 0
    case.values[:, 0] = one_hot[case.positions % 128]
    counts = []
    for slot, start, _ in layout:
        cached = np.arange(max(start - window + 1, 0), start)
        pages, _, _, offsets = case.places(slot, cached)
        case.pool[pages, 0, 1, offsets] = one_hot[cached % 128]
        for position in range(start, start + 16):
            end = min(start + 16, position + window) if bidirectional else position + 1
            counts.append([np.bincount(np.arange(max(position - window + 1, 0), end) % 128, minlength=128)] * 4)
    counts = np.array(counts)
    for out, _ in case.results(rig):
        seen = out.astype(np.float64) * counts.sum(axis=-1, keepdims=True)
        assert_within("tokens seen [row, head, position % 128]", seen, counts, 0.25)


@pytest.mark.parametrize(("window", "ring_pages"), [(0, 0), (32, 1), (96, 2)], ids=["pages", "ring-1", "ring-2"])
@pytest.mark.parametrize(
    "layout",
    [
        Layout.decode([0, 60, 127, 1000], width=8, unused=1),
        Layout([(0, 300)]),
        Layout([(5, 129), (0, 128), (70, 3), (1000, 65), (63, 400)], unused=1, padding=140),
    ],
    ids=["decode", "prefill", "prefill-several"],
)
def test_without_query_heads_it_only_appends(rig, layout, window, ring_pages):
    Case(replace(DFLASH, kv_heads=2, group=0, window=window, ring_pages=ring_pages), layout).check(rig)


@pytest.mark.large
def test_rings_past_4_gib(rig):
    Case(replace(NARROW, window=96, ring_pages=2), Layout.decode([200, 70, 0, 9, 127], 8)).check(
        rig, page_bytes=1 << 30
    )
