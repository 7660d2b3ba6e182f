"""Drafts from a drafter's logits: drawn row by row, or walked by DFlash2's selector."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import SELECTOR_CANDIDATES, Format, Logits

from .grouped import random_grouped
from .lanes import FILTERS, Slots, padded_logits, vocabularies
from .layout import Layout
from .reference import normal
from .weights import EXACT_FORMATS, random_weights

heads = pytest.mark.parametrize("columns", [None, 777], ids=["full-head", "shortlist"])


class Case:
    """Lanes that sample in different ways, and logits [sequence, row, column] whose rows favour the same few tokens."""

    def __init__(self, rng, width, tokens=1000, columns=None, count=10, **fields):
        self.layout = Layout.decode(7 * np.arange(count), width, unused=1)
        options = {name: values[-count:] for name, values in FILTERS.items()} | {"drafted": 9, "unsettled": 2} | fields
        self.slots = Slots(self.layout, tokens, counts=rng.integers(0, 2, (count, tokens)), **options)
        self.tokens = rng.permutation(tokens)[:columns].astype(np.int32) if columns else np.arange(tokens)
        self.has_shortlist = bool(columns)
        self.logits = normal(rng, count, 1, len(self.tokens), deviation=3, dtype=np.float32)
        self.logits = self.logits + normal(rng, count, width, len(self.tokens), deviation=0.3, dtype=np.float32)
        if columns:
            self.tokens[:3] = self.tokens[5::7] = self.tokens[-columns // 5 :] = -1
            self.logits[..., self.tokens < 0] = 1e30

    def results(self, rig, op, *arguments, **options):
        """Yields the lanes after each run."""
        lanes, batch = self.slots.on_device(rig), rig.batch(self.layout)
        values = rig.input(padded_logits(self.layout, self.logits))
        logits = Logits(values, rig.input(self.tokens) if self.has_shortlist else None)
        for _ in rig.runs(lambda program: op(program, batch, logits, lanes, *arguments, **options)):
            yield lanes

    def check_draft(self, rig, first_draft=0, skipped_rows=0):
        self.logits[:, :skipped_rows] = np.nan
        favourites = self.tokens[np.argsort(np.where(self.tokens < 0, np.inf, -self.logits[:, -1]))[:, :3]]
        for slot, tokens in zip(self.layout.slots, favourites, strict=True):
            self.slots.set_drafts(slot, np.resize(tokens, first_draft))
        expected = self.slots.copy()
        for slot, rows in zip(self.layout.slots, self.logits[:, skipped_rows:], strict=True):
            earlier = self.slots.drafts(slot)
            drawn = [self.slots.draw(slot, row, first_draft + j, earlier, self.tokens) for j, row in enumerate(rows)]
            expected.set_drafts(slot, earlier + drawn)
        for lanes in self.results(rig, ops.draft, first_draft=first_draft, skipped_rows=skipped_rows):
            expected.check(lanes)

    def walk(self, slot, rows, hidden, predecessors, successors):
        lane = self.slots.lanes[slot]
        path = [int(self.slots.histories[slot, lane["known"] - 1])]
        for j in range(1, len(rows)):
            scores = self.slots.penalised(slot, rows[j], column_tokens=self.tokens)
            best = np.sort(np.argsort(-scores, kind="stable")[:SELECTOR_CANDIDATES])
            gains = successors[self.tokens[best]].values @ (predecessors[path[-1:]].values[0] * hidden[j])
            scaled = (scores[best] + gains) / (lane["temperature"] or 1)
            path.append(self.slots.choose(slot, scaled, self.tokens[best], j - 1))
        return path[1:]

    def selector(self, rig, format=Format.BF16, rank=48, strength=3):
        """Returns the op's own operands, and the same on the host. A pair's score has about this deviation."""
        tokens = self.slots.counts.shape[1]
        if format in EXACT_FORMATS:
            codebooks = [random_weights(format, tokens, rank, seed) for seed in range(2)]
        else:
            codebooks = [random_grouped(format, tokens, rank, seed).on(rig.device) for seed in range(2)]
        hidden = np.full((self.layout.row_count, rank), np.nan, np.float32)
        rows = hidden[: self.layout.used_rows].reshape(-1, self.layout.width, rank)
        rows[:, 1:] = np.random.default_rng(2).normal(0, strength * np.sqrt(rank), rows[:, 1:].shape)
        return [rig.input(hidden), *(codebook.pack(rig) for codebook in codebooks)], rows, codebooks

    def check_selector(self, rig, *shape, **options):
        self.logits[:, 0] = np.nan
        operands, hidden, codebooks = self.selector(rig, *shape, **options)
        expected = self.slots.copy()
        for slot, rows, hidden_rows in zip(self.layout.slots, self.logits, hidden, strict=True):
            expected.set_drafts(slot, self.walk(slot, rows, hidden_rows, *codebooks))
        for lanes in self.results(rig, ops.select_drafts, *operands):
            expected.check(lanes)


@heads
@pytest.mark.parametrize(
    ("width", "first_draft", "skipped_rows"), [(1, 0, 0), (1, 1, 0), (1, 14, 0), (8, 0, 1), (16, 0, 1), (5, 4, 2)]
)
def test_drafts_are_drawn_with_the_noise_of_their_position(rig, rng, columns, width, first_draft, skipped_rows):
    Case(rng, width, columns=columns).check_draft(rig, first_draft, skipped_rows)


@pytest.mark.large
@pytest.mark.parametrize("columns", [None, 777, 40_001])
def test_drafts_from_a_large_vocabulary(rig, rng, columns):
    Case(rng, 2, 248_077, columns).check_draft(rig, first_draft=2, skipped_rows=1)


@pytest.mark.parametrize("temperature", [0, 1])
def test_tied_drafts_go_by_column_and_their_noise_by_token(rig, rng, temperature):
    case = Case(rng, 3, columns=777, temperature=temperature, presence_penalty=0, frequency_penalty=0)
    case.logits[..., case.tokens >= 0] = 1
    case.check_draft(rig)


@heads
@pytest.mark.parametrize("format", EXACT_FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize(("rank", "width"), [(256, 8), (48, 2), (48, 16)])
def test_the_selector_walks_its_candidates(rig, rng, columns, format, rank, width):
    Case(rng, width, columns=columns).check_selector(rig, format, rank)


@pytest.mark.parametrize(("name", "rank"), [("INT4-32z", 48), ("INT8-64", 256), ("FP8_GROUPS", 144)])
def test_the_selector_reads_codebooks_in_groups(rig, rng, name, rank):
    Case(rng, 8).check_selector(rig, name, rank)


@pytest.mark.large
@pytest.mark.parametrize("columns", [None, 40_001])
def test_the_selector_in_a_large_vocabulary(rig, rng, columns):
    Case(rng, 4, 248_077, columns, count=3).check_selector(rig, Format.NVFP4)


@vocabularies
@pytest.mark.parametrize("strength", [0, 30], ids=["equal-scores", "pairs-decide"])
def test_the_selector_keeps_the_lower_columns_of_a_tie(rig, rng, tokens, strength):
    """Rows have five clear candidates and 60 that tie for the other places, or nothing but ties."""
    case = Case(rng, 8, tokens, count=3, temperature=0, presence_penalty=0, frequency_penalty=0)
    case.logits[:] = 0
    for row in case.logits[1:].reshape(-1, tokens):
        row[rng.choice(tokens, 65, replace=False)] = [2] * 5 + [1] * 60
    case.check_selector(rig, Format.NVFP4, strength=strength)


def test_the_selector_with_just_enough_used_columns_or_all_its_best_side_by_side(rig, rng):
    case = Case(rng, 8, columns=777)
    case.tokens[np.flatnonzero(case.tokens >= 0)[SELECTOR_CANDIDATES:]] = -1
    case.check_selector(rig, strength=30)
    case = Case(rng, 8)
    case.logits[:5, :, 512:528] += 20
    case.logits[5:, :, 7::32] += 20
    case.check_selector(rig, strength=30)


@heads
@pytest.mark.parametrize("selector", [False, True], ids=["draft", "selector"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_still_give_tokens(rig, rng, columns, selector, temperature):
    case = Case(rng, 4, columns=columns, temperature=temperature)
    logits = case.logits
    logits[0], logits[1], logits[2, :, ::2], logits[3, :, 5:9], logits[4, :, ::3] = (
        np.nan,
        -np.inf,
        np.nan,
        np.inf,
        3e38,
    )
    if selector:
        results = case.results(rig, ops.select_drafts, *case.selector(rig, strength=np.nan)[0])
    else:
        results = case.results(rig, ops.draft, skipped_rows=1)
    for lanes in results:
        drafts = lanes.histories.download()[np.c_[case.layout.slots], np.c_[case.layout.starts] + [1, 2, 3]]
        assert np.isin(drafts, case.tokens[case.tokens >= 0]).all(), f"drafted {drafts.tolist()}"
