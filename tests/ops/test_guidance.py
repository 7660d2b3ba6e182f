"""What steers a draw from outside, and what is reported of it: masks, biases, the repetition penalty and odds."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import IN_PROMPT, MOST_ODDS, ODDS, OUTPUT_RING, ROW, SIGNAL, Masks

from .compare import assert_same_bits, assert_within, poison
from .lanes import Slots, padded_logits, vocabularies
from .layout import Layout
from .reference import normal
from .test_verify import check_round, give_drafts

LAYOUTS = {
    "prefill": Layout([(0, 70), (30, 5), (9, 1)], unused=1, padding=4),
    "decode": Layout.decode([3, 63, 70], unused=1),
    "drafts": Layout.decode([3, 61, 70], width=4, unused=1),
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@vocabularies
@layouts
@pytest.mark.parametrize("enabled", [0, 1])
def test_masks_rule_out_just_their_tokens(rig, rng, tokens, layout, enabled):
    width = max(layout.width, 1)
    logits = padded_logits(layout, normal(rng, 3, width, tokens, dtype=np.float32))
    bits = rng.integers(0, 2**32, (layout.slot_count, 5, -(-tokens // 32)), np.uint32)
    rows = np.full(layout.slot_count, 2**32 - 1, np.uint32)
    rows[layout.slots] = 0b1111, 0, 0b0101

    expected = logits.copy()
    for index, slot in enumerate(layout.slots):
        for row in range(width):
            allowed = np.unpackbits(bits[slot, row].view(np.uint8), count=tokens, bitorder="little")
            if enabled and rows[slot] >> row & 1:
                expected[index * width + row, :tokens][allowed == 0] = -np.inf

    masks = Masks(rig.input([enabled], np.int32), rig.variable(rows, mapped=True), rig.variable(bits, mapped=True))
    batch, values = rig.batch(layout), rig.variable(logits)
    for _ in rig.runs(lambda program: ops.mask(program, batch, values, masks, tokens)):
        assert_same_bits("logits [row, token]", values.download(), expected)


@vocabularies
@pytest.mark.parametrize("allowed", [1, 3])
def test_few_allowed_tokens_survive_every_filter(rig, rng, tokens, allowed):
    layout = Layout.decode([5] * 4)
    slots = Slots(layout, tokens, top_k=[0, 20, 20, 0], top_p=[1, 0.9, 1, 1], temperature=[1.5, 1, 2, 0])
    logits = np.full((4, 1, tokens), -np.inf, np.float32)
    chosen = rng.choice(tokens, allowed, replace=False)
    logits[..., chosen] = normal(rng, 4, 1, allowed, dtype=np.float32) - 90
    assert all(token in chosen for [token] in check_round(rig, slots, logits))


@vocabularies
@pytest.mark.parametrize("width", [1, 8])
def test_bias_and_the_repetition_penalty(rig, rng, tokens, width):
    """A few tokens lead in every row, so drafts repeat and each setting changes the draws."""
    layout = Layout.decode([5] * 6, width=width, unused=1)
    settings = {
        "repetition_penalty": [0, 3, 0.4, 0, 3, 1.5],
        "biased": [0, 0, 0, 1, 1, 1],
        "presence_penalty": [0.5, 0, 0, 0, 0, 0.5],
    }
    leaders = rng.choice(tokens, 12, replace=False)
    logits = normal(rng, 6, width, tokens, dtype=np.float32) - 60
    logits[..., leaders] = (
        3 * normal(rng, 6, width, 12, dtype=np.float32) + np.array([2, 2, -9, 2, -9, 2])[:, None, None]
    )
    counts = np.zeros(tokens, np.int32)
    counts[leaders[:8]] = [IN_PROMPT] * 4 + [IN_PROMPT + 2, 1, 3, 1]

    slots = Slots(layout, tokens, counts=counts, temperature=0.5, **settings)
    slots.biases[layout.slots[3:]] = 0
    slots.biases[np.ix_(layout.slots[3:], leaders)] = 5 * normal(rng, 3, 12, dtype=np.float32)
    plain = Slots(layout, tokens, temperature=0.5)
    assert any(
        slots.draw(slot, rows[0]) != plain.draw(slot, rows[0]) for slot, rows in zip(layout.slots, logits, strict=True)
    )
    give_drafts(slots, logits, [width] * 6, [width - 1] * 6)
    assert list(map(len, check_round(rig, slots, logits))) == [width] * 6


@vocabularies
@layouts
def test_odds_are_the_log_softmax_of_each_new_tokens_row(rig, rng, tokens, layout):
    width = max(layout.width, 1)
    logits = np.round(4 * normal(rng, 3, width, tokens, dtype=np.float32), 1)  # with ties among the best
    logits[..., ::7] = -np.inf
    slots = Slots(layout, tokens, odds=[1 + MOST_ODDS, 1, 0], temperature=2, presence_penalty=1)
    if width > 1:
        give_drafts(slots, logits, [width, 1, width], [width - 1] * 3)
    lanes, batch, values = slots.on_device(rig), rig.batch(layout), rig.input(padded_logits(layout, logits))
    odds = rig.variable(poison((layout.slot_count, OUTPUT_RING), ODDS), mapped=True)

    def record(program):
        ops.sample(program, batch, values, lanes)
        ops.find_odds(program, batch, values, lanes, odds)

    for _ in rig.runs(record):
        histories, known, found = lanes.histories.download(), lanes.lanes.download()["known"], odds.host_array()
        written = np.zeros(found.shape, bool)
        for slot, rows, listed in zip(layout.slots, logits, (MOST_ODDS, 0), strict=False):
            for position, row in zip(range(slots.lanes["known"][slot], known[slot]), rows, strict=False):
                logprobs = row - np.log(np.exp(row.astype(np.float64)).sum())
                best, entry = np.argsort(-row, kind="stable")[:listed], found[slot, position % OUTPUT_RING]
                assert entry["tokens"][:listed].tolist() == best.tolist()
                actual = np.r_[entry["drawn"], entry["logprobs"][:listed]]
                assert_within("logprobs", actual, logprobs[np.r_[histories[slot, position], best]], 2e-5)
                written[slot, position % OUTPUT_RING] = True
        assert written.sum() == (width + 2 if width > 1 else 2)
        assert np.array_equal(~np.isnan(found["drawn"]), written)


def test_a_step_shows_its_rows_to_the_host(rig):
    layout = LAYOUTS["drafts"]
    slots = Slots(layout, 1000)
    for slot in layout.slots:
        slots.set_drafts(slot, [slot, 7, 999])
    batch = replace(rig.batch(layout), rows=rig.output((layout.row_count,), ROW))
    lanes, shown = slots.on_device(rig), rig.output((layout.row_count,), ROW, mapped=True)
    for _ in rig.runs(lambda program: ops.begin_step(program, batch, lanes, shown_rows=shown)):
        assert batch.rows.download().tobytes() == shown.host_array().tobytes()
        assert shown.host_array()["token"].reshape(-1, 4)[:3, 1:].tolist() == [[slot, 7, 999] for slot in layout.slots]


@pytest.mark.parametrize("enabled", [0, 1])
def test_a_disabled_exchange_neither_posts_nor_waits(rig, enabled):
    signal, flag = rig.allocate((1,), SIGNAL, mapped=True), rig.input([enabled], np.int32)
    signal.host_array()[0] = 5, 0, 0, 0

    def record(program):
        ops.post(program, signal, flag)
        ops.wait(program, signal, 0.001, flag)

    rig.program(record).run()
    rig.device.synchronize()
    assert signal.host_array().tolist() == [(5 + enabled, 0, 0, enabled)]
