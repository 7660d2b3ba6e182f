"""Rejected drafts leave no trace in Gated DeltaNet: rounds of any width give the bits of single rows."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import DELTA_HEAD_SIZE, MAX_WIDTH, Batch, DeltaState

from .compare import assert_same_bits, poison
from .delta_rule import TAIL, UPDATE_FLOATS, Case
from .layout import Layout
from .reference import normal
from .rig import Pool


class Decoder:
    """Lanes that decode from position 0, in slots that start as NaN. Every lane has the same text."""

    def __init__(self, rig, text, lanes, widest):
        self.rig, self.text, self.heads = rig, text.projected(), text.heads(rig)
        self.positions, self.unsettled = np.zeros((2, lanes), int)
        self.slots = Layout.decode(self.positions).slots
        self.pool = Pool(
            rig,
            [
                poison((lanes + 1, *text.states.shape[1:]), np.float32),
                poison((lanes + 1, TAIL + widest, text.rings.shape[2]), BF16),
                poison((lanes + 1, widest, text.value_heads, UPDATE_FLOATS), np.float32),
            ],
            None,
        )
        self.state = DeltaState(*(part.first for part in self.pool.parts), self.pool.parts[0].stride_bytes)
        self.rng, self.steps = np.random.default_rng(1), {}

    def prepare(self, layout):
        rig = self.rig
        batch = Batch(rig.variable(layout.sequences()), rig.variable(layout.rows()), rig.input([[0]]), layout.width)
        projected = rig.variable(layout.padded(self.text[:1]))
        out = rig.output((layout.row_count, self.heads.value_heads, DELTA_HEAD_SIZE), BF16)
        operands = batch, projected, self.heads, self.state, out
        return batch, projected, out, rig.program(lambda program: ops.delta_rule(program, *operands), capture=True)

    def step(self, width, kept):
        """Each lane's first `kept` rows are its text and the others wrong. Returns outputs and states by lane."""
        layout = Layout.decode(self.positions, width, unused=1)
        if width not in self.steps:
            self.steps[width] = self.prepare(layout)
        batch, projected, out, program = self.steps[width]
        rows = normal(self.rng, len(kept), width, self.text.shape[1])
        for lane, (position, count) in enumerate(zip(self.positions, kept, strict=True)):
            rows[lane, :count] = self.text[position : position + count]
        projected.upload(layout.padded(rows.reshape(layout.used_rows, -1)))
        batch.sequences.upload(layout.sequences(self.unsettled))
        batch.rows.upload(layout.rows())
        program.run()
        self.positions, self.unsettled = self.positions + kept, np.multiply(kept, width > 1)
        self.poison_what_was_rejected()
        outputs = out.download()[: layout.used_rows].reshape(len(kept), width, *out.shape[1:])
        return outputs, self.pool.download()[0][self.slots]

    def poison_what_was_rejected(self):
        for slot, unsettled in zip(self.slots, self.unsettled, strict=True):
            rejected = self.state.updates[int(unsettled) :]
            if rejected.nbytes:
                replace(rejected, offset=rejected.offset + slot * self.state.slot_bytes).fill_bytes(0xFF)


def check_rounds(rig, rounds, key_heads=1, value_heads=2):
    """Each round is a width, and how many rows each lane keeps."""
    length = int(np.sum([kept for _, kept in rounds], axis=0).max())
    text = Case(Layout([(0, length)]), key_heads, value_heads)
    plain = Decoder(rig, text, lanes=1, widest=1)
    plain_outputs, plain_states = map(np.concatenate, zip(*(plain.step(1, [1]) for _ in range(length)), strict=True))
    assert np.isfinite(plain_outputs.astype(np.float32)).all()

    decoder = Decoder(rig, text, lanes=len(rounds[0][1]), widest=max(width for width, _ in rounds))
    for index, (width, kept) in enumerate(rounds):
        starts, unsettled = decoder.positions, decoder.unsettled
        outputs, states = decoder.step(width, kept)
        for lane, (start, count) in enumerate(zip(starts, kept, strict=True)):
            name = f"round {index} of width {width}, lane {lane} at position {start} with {unsettled[lane]} unsettled"
            if settled := start + (width == 1):
                assert_same_bits(f"{name}: state [head, value, key]", states[lane], plain_states[settled - 1])
            assert_same_bits(
                f"{name}: out [row, head, i]", outputs[lane, :count], plain_outputs[start : start + count, 0]
            )


@pytest.mark.parametrize("width", [2, 4, 8, 16])
@pytest.mark.parametrize("single_rows_first", [0, 5], ids=["from-position-0", "later"])
def test_every_accepted_length(rig, width, single_rows_first):
    """Each length is settled once by a wide step and once by a single row."""
    lengths, single = np.arange(1, width + 1), (1, [1] * width)
    check_rounds(rig, [*[single] * single_rows_first, (width, lengths), (width, lengths[::-1]), single, single])


@pytest.mark.parametrize(("key_heads", "value_heads"), [(1, 1), (2, 6)])
def test_widths_that_change(rig, rng, key_heads, value_heads):
    widths = [16, 2, 1, 8, 3, MAX_WIDTH, 1, 1, 4, 13, 5, 1]
    check_rounds(rig, [(width, rng.integers(1, width + 1, 3)) for width in widths], key_heads, value_heads)


def test_a_lane_at_its_limit_runs_again_without_harm(rig):
    check_rounds(rig, [(4, [3, 4, 0]), (4, [0, 2, 0]), (8, [0, 0, 5]), (2, [0, 1, 0]), (1, [1, 1, 1])])


@pytest.mark.large
def test_rounds_at_the_shape_of_the_27b(rig):
    check_rounds(rig, [(4, [4, 2]), (8, [3, 7]), (1, [1, 1])], 16, 48)
