"""Opening a step, and picking out each sequence's last row."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import LANE, ROW, Batch, Lanes, Normed

from .compare import assert_same_bits
from .layout import Layout
from .reference import normal

LAYOUTS = {
    "one-lane": Layout.decode([0]),
    "decode": Layout.decode([5, 0, 1400], unused=2),
    "decode-wide": Layout.decode(range(0, 700, 10), width=4, unused=1),
    "prefill": Layout([(3, 1), (0, 1300), (64, 77)], unused=1, padding=30),
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@layouts
def test_begin_step_fills_rows_from_the_lanes(rig, rng, layout):
    histories = rng.integers(0, 250_000, (layout.slot_count, 1501), np.int32)
    lanes = np.zeros(layout.slot_count, LANE)
    lanes["processed"][layout.slots] = [start for start, _ in layout.spans]
    sequences = layout.sequences()
    sequences["start"] = -1
    unused = rig.input([[0]], np.int32)
    batch = Batch(rig.variable(sequences), rig.variable(np.full(layout.row_count, 7, ROW)), unused, layout.width)
    state = Lanes(rig.input(lanes), rig.input(histories), unused, unused)
    expected, used = layout.rows(), slice(layout.used_rows)
    for _ in rig.runs(lambda program: ops.begin_step(program, batch, state)):
        rows = batch.rows.download()
        assert_same_bits("slots", rows["slot"], expected["slot"])
        assert_same_bits("positions", rows["position"][used], expected["position"][used])
        assert_same_bits("tokens", rows["token"][used], histories[expected["slot"], expected["position"]][used])
        count = len(layout.spans)
        assert batch.sequences.download()[:count].tolist() == layout.sequences()[:count].tolist()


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
