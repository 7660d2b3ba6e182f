"""Opening a step, and moving single rows of its sequences."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import ROW, SEQUENCE, Batch, Normed

from .compare import assert_same_bits, poison
from .lanes import Slots
from .layout import Layout
from .reference import normal
from .rig import Pool

LAYOUTS = {
    "one-lane": Layout.decode([0]),
    "decode": Layout.decode([5, 0, 1400], unused=2),
    "decode-wide": Layout.decode(range(0, 700, 10), width=4, unused=1),
    "prefill": Layout([(3, 1), (0, 1300), (64, 77)], unused=1, padding=30),
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def check_begin_step(rig, layout, sequences, processed, **options):
    """`layout` is the batch that must come of `sequences`, for lanes that have come as far as `processed`."""
    count, used = len(layout.spans), slice(layout.used_rows)
    unsettled, at_limit = np.arange(count) % 5, np.arange(count) % 3 == 1
    slots = Slots(
        layout, 1000, history=1502, processed=processed, known=1502, limit=1503 - at_limit, unsettled=unsettled
    )
    lanes, tables = slots.on_device(rig), rig.input([[0]], np.int32)
    batch = Batch(rig.variable(sequences), rig.variable(np.full(layout.row_count, 7, ROW)), tables, layout.width)

    held = at_limit & (layout.width > 0)
    expected_sequences = sequences if options.get("keep_sequences") else layout.sequences(unsettled, held)
    expected = layout.rows()
    expected["token"] = slots.histories[expected["slot"], expected["position"] + options.get("token_shift", 0)]
    if "mask_token" in options:
        expected["token"][np.setdiff1d(np.arange(layout.row_count), layout.first_rows)] = options["mask_token"]
    for _ in rig.runs(lambda program: ops.begin_step(program, batch, lanes, **options)):
        rows, opened = batch.rows.download(), batch.sequences.download()
        assert opened[:count].tolist() == expected_sequences[:count].tolist()
        assert_same_bits("the rows of unused sequences", opened["rows"][count:], 0)
        assert_same_bits("slots", rows["slot"], expected["slot"])
        assert_same_bits("positions", rows["position"][used], expected["position"][used])
        assert_same_bits("tokens", rows["token"][used], expected["token"][used])
        slots.check(lanes)


@layouts
@pytest.mark.parametrize(
    "options", [{}, {"position_shift": -1, "token_shift": 1}, {"position_shift": 2}, {"mask_token": 0}], ids=str
)
def test_begin_step_fills_rows_from_the_lanes(rig, layout, options):
    sequences = layout.sequences(unsettled=-1, held=1)
    sequences["start"] = -1
    check_begin_step(rig, layout, sequences, layout.starts - options.get("position_shift", 0), **options)


@layouts
def test_begin_step_can_keep_the_sequences_of_an_earlier_pass(rig, layout):
    check_begin_step(rig, layout, layout.sequences(unsettled=9), layout.starts + 3, keep_sequences=True, token_shift=1)


@pytest.mark.parametrize(("width", "members_width"), [(1, 4), (8, 1), (16, 3)])
@pytest.mark.parametrize(
    ("starts", "unused"), [([9], 0), ([5, 0, 1400], 2), (range(0, 700, 10), 1)], ids=["1", "3", "70"]
)
def test_begin_step_takes_its_members_from_another_batch(rig, width, members_width, starts, unused):
    layout = Layout.decode(starts, width, unused)
    members = Layout.decode([77] * len(starts), members_width, unused).sequences(unsettled=9)
    stale = np.full(layout.sequence_count, 1, SEQUENCE)
    check_begin_step(rig, layout, stale, layout.starts, members=rig.input(members), mask_token=248_070)


@layouts
@pytest.mark.parametrize(("width", "column"), [(8, 0), (576, 8), (5120, 5120)])
@pytest.mark.parametrize("save", [True, False], ids=["save", "load"])
def test_keep_row_moves_one_row_of_each_sequence(rig, rng, layout, width, column, save):
    # In turn: the last row, the first, the one before the first, the one after the last, and one in between.
    offsets = [(rows - 1, 0, -1, rows, rows // 2)[i % 5] for i, (_, rows) in enumerate(layout.spans)]
    slots = Slots(layout, 16, history=1502, processed=layout.starts + offsets + 1)
    values, kept = poison((layout.row_count, column + width), BF16), normal(rng, layout.slot_count, width)
    values[: layout.used_rows] = normal(rng, layout.used_rows, column + width)
    expected_values, expected_kept = values.copy(), kept.copy()
    for (slot, _, rows), offset in zip(layout, offsets, strict=True):
        if not save:
            expected_values[rows.start, column:] = kept[slot]
        elif 0 <= offset < rows.stop - rows.start:
            expected_kept[slot] = values[rows.start + offset, column:]

    batch, lanes, tensor, pool = rig.batch(layout), slots.on_device(rig), rig.variable(values), Pool(rig, [kept], None)
    used = slice(layout.used_rows)
    for _ in rig.runs(
        lambda program: ops.keep_row(program, batch, lanes, tensor, *pool.parts, save=save, column=column)
    ):
        assert_same_bits("the kept rows [slot, column]", *pool.download(), expected_kept)
        assert_same_bits("the batch [row, column]", tensor.download()[used], expected_values[used])


@layouts
@pytest.mark.parametrize("width", [16, 576, 5120])
def test_last_rows_are_gathered(rig, rng, layout, width):
    values = normal(rng, layout.row_count, width)
    squares = rng.random((layout.row_count, -(-width // 128)), np.float32)
    batch, source = rig.batch(layout), Normed(rig.input(values), rig.input(squares))
    target = rig.normed(layout.sequence_count, width)
    last = [rows.stop - 1 for _, _, rows in layout]
    for _ in rig.runs(lambda program: ops.last_rows(program, batch, source, target)):
        assert_same_bits("values", target.values.download()[: len(last)], values[last])
        assert_same_bits("squares", target.squares.download()[: len(last)], squares[last])
