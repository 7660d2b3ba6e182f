"""A prefill leaves the fixed state at each sequence's mark in a spare slot."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import DELTA_HEAD_SIZE as SIZE
from ninfer.backend.operands import MARK, DeltaState, StateFormat

from .compare import BF16_ROUNDING, assert_poisoned, assert_same_bits
from .delta_rule import RECURRENT_ROUNDING, Case
from .lanes import Slots
from .layout import Layout
from .reference import normal
from .rig import Pool

all_formats = pytest.mark.parametrize("format", StateFormat, ids=[format.name.lower() for format in StateFormat])
# Each sequence's start, its rows, and those before its mark. Short pieces use up all the room for unfinished chunks.
SEVERAL = [(0, 33, 0), (1, 2, 1), (50, 70, 65), (2, 2, 0), (0, 3, 2), (7, 64, 32), (9, 1, 0), (5, 34, 1), (3, 2, 1)]


class MarkedLayout(Layout):
    """The spare slots come after the others, and in the opposite order to their sequences."""

    def __init__(self, spans, **options):
        super().__init__([(start, rows) for start, rows, _ in spans], **options)
        self.marks = np.zeros(self.sequence_count, MARK)
        self.marks["slot"] = self.idle_slot
        self.marks["rows"] = [before for _, _, before in spans] + [1] * (self.sequence_count - len(spans))  # stale
        for index in np.flatnonzero(self.marks["rows"][: len(spans)])[::-1]:
            self.marks["slot"][index] = self.slot_count
            self.slot_count += 1

    def batch(self, rig):
        return replace(rig.batch(self), marks=rig.input(self.marks))


def piece_of(case, slot, start, rows, states, rings):
    """The case of a step that has only these rows, and finds these slots."""
    piece = copy.copy(case)
    piece.layout = Layout([(start, rows.stop - rows.start)])
    piece.layout.slots, piece.layout.first_rows = [slot], [rows.start]
    piece.states, piece.rings = states, rings
    return piece


def run_delta_rule(rig, case, batch, projected, slots, slot_bytes=None):
    """Yields the outputs, the states and the rings after each run."""
    pool, heads, inputs = Pool(rig, slots, slot_bytes), case.heads(rig), rig.input(projected)
    state = DeltaState(*(part.first for part in pool.parts), None, pool.parts[0].stride_bytes)
    out = rig.output((len(projected), case.value_heads, SIZE), BF16)
    for _ in rig.runs(lambda program: ops.delta_rule(program, batch, inputs, heads, state, out)):
        yield out.download(), *pool.download()


def check_delta_rule(rig, case, slot_bytes=None):
    """The rows after a mark go on from what the spare slot has, once that has been checked."""
    layout, rounding = case.layout, BF16_ROUNDING if rig.device.is_gpu else RECURRENT_ROUNDING
    projected, before = layout.padded(case.projected()), [case.states, case.rings]
    for outs, states, rings in run_delta_rule(rig, case, layout.batch(rig), projected, before, slot_bytes):
        for (slot, start, rows), (count, spare) in zip(layout, layout.marks.tolist(), strict=False):
            first, rest = slice(rows.start, rows.start + count), slice(rows.start + count, rows.stop)
            piece = piece_of(case, slot, start, first if count else rest, *before)
            if count:
                piece.check_sequence(0, outs[first], states[spare], rings[spare], rounding)
                piece = piece_of(case, spare, start + count, rest, states, rings)
            piece.check_sequence(0, outs[rest], states[slot], rings[slot], rounding)
        assert_poisoned("the idle slot's state", states[layout.idle_slot])
        assert_poisoned("the idle slot's ring", rings[layout.idle_slot])


@pytest.mark.parametrize("start", [0, 1, 77])
@pytest.mark.parametrize("mark", [1, 2, 3, 31, 32, 33, 139])
def test_the_delta_rule_leaves_its_state_at_a_mark(rig, start, mark):
    check_delta_rule(rig, Case(MarkedLayout([(start, 140, mark)], padding=3), 1, 2))


@all_formats
@pytest.mark.parametrize("spare_ring_rows", [0, 7])
def test_only_some_sequences_have_marks(rig, format, spare_ring_rows):
    layout = MarkedLayout(SEVERAL, unused=2, padding=21)
    check_delta_rule(rig, Case(layout, 2, 4, state_format=format, spare_ring_rows=spare_ring_rows))


def test_every_sequence_of_a_full_batch_has_two_unfinished_chunks(rig):
    check_delta_rule(rig, Case(MarkedLayout([(start, 2, 1) for start in range(6)]), 1, 1))


def test_an_early_mark_with_the_heads_of_the_27b(rig):
    check_delta_rule(rig, Case(MarkedLayout([(9, 35, 1)]), 16, 48))


@pytest.mark.large
def test_spare_slots_past_4_gib(rig):
    check_delta_rule(rig, Case(MarkedLayout([(0, 5, 2), (3, 5, 4)]), 1, 2), slot_bytes=1 << 30)


@all_formats
@pytest.mark.parametrize("mark", [2, 45])
def test_a_step_with_a_mark_gives_the_bits_of_two_steps(rig, format, mark):
    start, rows = 9, 80
    layout = MarkedLayout([(start, rows, mark)])
    case = Case(layout, 1, 2, state_format=format)
    projected, [slot], spare = layout.padded(case.projected()), layout.slots, layout.marks["slot"][0]

    def after(batch, projected, *slots):
        return list(run_delta_rule(rig, case, batch, projected, slots))[-1]

    outs, states, _ = after(layout.batch(rig), projected, case.states, case.rings)
    first_outs, *halfway = after(rig.batch(Layout([(start, mark)])), projected[:mark], case.states, case.rings)
    last_outs, last_states, _ = after(rig.batch(Layout([(start + mark, rows - mark)])), projected[mark:], *halfway)
    assert_same_bits("out [row, head, i]", outs, np.concatenate([first_outs, last_outs]))
    assert_same_bits("the state at the mark", states[spare], halfway[0][slot])
    assert_same_bits("the state at the end", states[slot], last_states[slot])


@pytest.mark.parametrize(("width", "column"), [(8, 0), (5120, 5120)])
def test_keep_row_also_saves_the_row_before_a_mark(rig, rng, width, column):
    layout = MarkedLayout(SEVERAL, unused=2, padding=21)
    lanes = Slots(layout, 16, history=200, processed=[start + rows for start, rows in layout.spans]).on_device(rig)
    values, kept = normal(rng, layout.row_count, column + width), normal(rng, layout.slot_count, width)
    expected = kept.copy()
    for (slot, _, rows), (count, spare) in zip(layout, layout.marks.tolist(), strict=False):
        expected[slot] = values[rows.stop - 1, column:]
        if count:
            expected[spare] = values[rows.start + count - 1, column:]

    batch, tensor, pool = layout.batch(rig), rig.input(values), Pool(rig, [kept], None)
    for _ in rig.runs(
        lambda program: ops.keep_row(program, batch, lanes, tensor, *pool.parts, save=True, column=column)
    ):
        assert_same_bits("the kept rows [slot, column]", *pool.download(), expected)
