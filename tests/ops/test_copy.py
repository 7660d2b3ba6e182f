"""Copy drafts: finding the longest earlier match, and continuing it."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import LONGEST_MATCH, MAX_WIDTH

from .lanes import Slots
from .layout import Layout


def longest_match(history):
    """Returns its length and the position after it, by searching the tokens as text."""
    text = "".join(map(chr, history))
    for length in range(min(LONGEST_MATCH, len(text) - 1), 0, -1):
        if (found := text.rfind(text[-length:], 0, -1)) >= 0:
            return length, found + length
    return 0, None


def slots_with(histories, width, **fields):
    layout = Layout.decode([len(history) - 1 for history in histories], width, unused=2)
    slots = Slots(layout, 16, history=max(map(len, histories)) + MAX_WIDTH + 1, **fields)
    for slot, history in zip(layout.slots, histories, strict=True):
        slots.histories[slot, : len(history)] = history
    return slots


def check_find(rig, histories):
    """Returns each history's match."""
    slots = slots_with(histories, 4, copy_length=99, copy_source=-1, drafted=2)
    # Whatever lies around a history would lengthen a match of its last token.
    for slot, history in zip(slots.layout.slots, histories, strict=True):
        slots.histories[slot, len(history) :] = history[-1]
    lanes, batch = slots.on_device(rig), rig.batch(slots.layout)
    matches = [longest_match(history) for history in histories]
    for _ in rig.runs(lambda program: ops.find_copy(program, batch, lanes)):
        sources = lanes.lanes.download()["copy_source"]
        for slot, (length, source) in zip(slots.layout.slots, matches, strict=True):
            slots.lanes["copy_length"][slot] = slots.copy_lengths[slot] = length
            slots.lanes["copy_source"][slot] = source if length else sources[slot]
        slots.check(lanes)
    return matches


def test_matches_in_short_histories(rig):
    cases = [
        ([7], (0, None)),
        ([7, 8], (0, None)),
        ([7, 7], (1, 1)),
        ([*range(33)], (0, None)),
        ([*range(32), 0], (1, 1)),
        ([7] * 32, (31, 31)),
        ([7] * 33, (32, 32)),
        ([7] * 100, (32, 99)),
        ([1, 2, 3] * 5, (12, 12)),
        ([1, 2, 3] * 50, (32, 147)),
        ([1, 2, 9, 1, 2, 8, 1, 2], (2, 5)),  # the latest of equals
        ([0, 1, 2, 9, 1, 2, 8, 2, 0, 1, 2], (3, 3)),  # the longest, though the earliest
        ([*range(40), 99, *range(8, 40), 98, *range(40)], (32, 73)),  # past 32, length breaks no tie
    ]
    histories, matches = zip(*cases, strict=True)
    assert check_find(rig, histories) == list(matches)


@pytest.mark.parametrize("alphabet", [2, 5, 300])
def test_matches_in_random_histories(rig, rng, alphabet):
    sizes = [1, 2, 3, 31, 32, 33, 34, 255, 256, 257, 1023, 1024, 1025, 4097, 9000]
    check_find(rig, [248_000 - rng.integers(0, alphabet, size) for size in sizes])


@pytest.mark.parametrize("length", [1, 20, 32])
def test_matches_around_the_edges_of_any_tile(rig, length):
    sources = [length, *(edge + offset for edge in (64, 256, 1024, 4096) for offset in (-1, 0, 1, 16))]
    histories = np.tile(np.arange(5000), (len(sources), 1))
    for history, source in zip(histories, sources, strict=True):
        history[-length:] = history[source - length : source]
    assert check_find(rig, histories) == [(length, source) for source in sources]


@pytest.mark.large
def test_matches_in_262144_tokens(rig, rng):
    size = 262_144
    early, twice = np.arange(size), np.arange(size)
    early[-32:] = early[:32]
    twice[-9:] = twice[200_000:200_009] = twice[100:109]
    histories = [early, twice, np.arange(size), np.full(size, 3), np.arange(size) % 1000, rng.integers(0, 4, size), [1]]
    assert check_find(rig, histories)[:5] == [(32, 32), (9, 200_009), (0, None), (32, size - 1), (32, size - 1000)]


@pytest.mark.parametrize("width", [2, 4, 16])
def test_a_copy_replaces_the_drafts_if_it_is_long_or_agreed(rig, rng, width):
    # The match's length, how far back it ends, the drafter's drafts, whether its first agrees, and the outcome.
    cases = [
        (0, 1, 3, True, False),
        (2, 30, 3, True, False),
        (3, 30, 3, True, True),
        (3, 30, 1, True, True),
        (3, 30, 0, True, False),
        (7, 30, 3, False, False),
        (8, 30, 15, False, True),
        (8, 39, 0, False, True),
        *((32, period, 0, False, True) for period in (1, 2, 3, 14, 15, 16)),
    ]
    lengths, distances, *_ = np.array(cases).T
    histories = [rng.permutation(1000)[:40].tolist() for _ in cases]
    slots = slots_with(histories, width, copy_length=lengths, copy_source=40 - distances)
    for slot, history, (_, distance, drafted, agrees, _) in zip(slots.layout.slots, histories, cases, strict=True):
        slots.set_drafts(slot, [history[-distance] if agrees else 1000] + [1001] * 14)
        slots.lanes["drafted"][slot] = drafted

    expected = slots.copy()
    for slot, history, (_, distance, _, _, copies) in zip(slots.layout.slots, histories, cases, strict=True):
        if copies:
            expected.set_drafts(slot, (history[-distance:] * width)[: width - 1])
            expected.lanes["copied"][slot] = 1
    lanes, batch = slots.on_device(rig), rig.batch(slots.layout)
    for _ in rig.runs(lambda program: ops.copy_draft(program, batch, lanes, least_length=8, least_agreed_length=3)):
        expected.check(lanes)
