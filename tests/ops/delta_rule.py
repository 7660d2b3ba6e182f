"""A step of Gated DeltaNet, and the token-by-token recurrence as its reference."""

import functools

import ml_dtypes
import numpy as np

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import CONV_WIDTH, DELTA_UPDATE_BYTES, DeltaHeads, DeltaState, StateFormat
from ninfer.backend.operands import DELTA_HEAD_SIZE as SIZE

from .compare import BF16_ROUNDING, assert_poisoned, assert_same_bits, assert_within, poison
from .reference import norm_weight, normal, root_mean_square, sigmoid, silu
from .rig import Pool

EPS = 1e-6
TAIL = CONV_WIDTH - 1
# FP32 sums of 128 terms, and approximate exponentials.
RECURRENT_ROUNDING = 2.0**-18
UPDATE_FLOATS = DELTA_UPDATE_BYTES // 4
STATE_TYPES = {StateFormat.FP32: np.float32, StateFormat.FP16: np.float16, StateFormat.BF16: BF16}


def replay(state, updates):
    """Applies recorded updates [token, head, float] to states [head, value, key]."""
    for update in updates.astype(np.float64):
        key, value, decay = update[:, None, :SIZE], update[:, SIZE : 2 * SIZE, None], update[:, 2 * SIZE, None, None]
        state = value * key + decay * state
    return state


def assert_stored(name, actual, exact, allowed):
    """`actual` is the nearest that its type has to some value within `allowed` of `exact`."""
    __tracebackhide__ = True
    if actual.itemsize == 2:
        largest = float(ml_dtypes.finfo(actual.dtype).max)
        bounds = np.stack([exact - allowed, exact + allowed]).clip(-largest, largest)
        low, high = bounds.astype(actual.dtype).astype(np.float64)
        exact, allowed = (low + high) / 2, (high - low) / 2
    assert_within(name, actual, exact, allowed)


def recur(state, q, k, v, decay, beta):
    """Returns each token's S q and the last S, each with the size of the terms that went into it.

    The sizes add as squares, as rounding errors do, and nothing in them cancels.
    """
    squares = state**2
    outs, out_squares = np.empty((2, *v.shape))
    for t in range(len(v)):
        key, query, fade, gain = k[t, :, :, None], q[t, :, :, None], decay[t, :, None, None], beta[t, :, None, None]
        state = fade * state
        terms = gain**2 * (v[t, :, :, None] ** 2 + (state @ key) ** 2 + state**2 @ key**2)
        state += gain * (v[t, :, :, None] - state @ key) * key.mT
        squares = fade**2 * squares + terms * key.mT**2
        outs[t] = (state @ query)[..., 0]
        out_squares[t] = (squares @ query**2)[..., 0]
    return outs, np.sqrt(out_squares), state, np.sqrt(squares + squares.mean(axis=(1, 2), keepdims=True))


class Case:
    """A batch's inputs, and slots in which all that its sequences have not yet written is NaN."""

    def __init__(
        self,
        layout,
        key_heads,
        value_heads,
        decay_rates=(0.01, 1.0),
        similar_keys=False,
        spare_ring_rows=0,
        state_format=StateFormat.FP32,
        sigmoid_gate=False,
    ):
        rng = np.random.default_rng(0)
        self.layout, self.key_heads, self.value_heads = layout, key_heads, value_heads
        self.state_format, self.sigmoid_gate = state_format, sigmoid_gate
        self.unsettled, self.held = np.zeros((2, len(layout.spans)), int)
        channels = (2 * key_heads + value_heads) * SIZE
        self.conv_weight = normal(rng, CONV_WIDTH, channels, deviation=0.5, dtype=np.float32)
        self.decay_rate = np.geomspace(*decay_rates, value_heads, dtype=np.float32)
        self.dt_bias = normal(rng, value_heads, dtype=np.float32)
        self.norm_weight = norm_weight(rng, SIZE)
        self.inputs, self.z = normal(rng, layout.used_rows, channels), normal(rng, layout.used_rows, value_heads * SIZE)
        self.a, self.b = normal(rng, 2, layout.used_rows, value_heads, deviation=2)
        if similar_keys:
            keys = self.inputs[:, key_heads * SIZE : 2 * key_heads * SIZE]
            keys[:] = keys[0] + normal(rng, *keys.shape, deviation=0.01)
            self.b[:] = 5
        self.states = poison((layout.slot_count, value_heads, SIZE, SIZE), STATE_TYPES[state_format])
        self.rings = poison((layout.slot_count, TAIL + max(layout.width, 1) + spare_ring_rows, channels), BF16)
        self.updates = poison((layout.slot_count, max(layout.width, 1), value_heads, UPDATE_FLOATS), np.float32)
        for slot, start, _ in layout:
            if start:
                self.states[slot] = normal(rng, value_heads, SIZE, SIZE, deviation=0.05, dtype=np.float32)
                self.rings[slot, self.ring_rows(start, TAIL)] = normal(rng, min(start, TAIL), channels)

    def leave_unsettled(self, counts):
        """Makes up the updates that an earlier round recorded and accepted for each sequence."""
        rng, self.unsettled = np.random.default_rng(1), counts
        self.updates = poison((len(self.updates), max(*counts, self.layout.width), *self.updates.shape[2:]), np.float32)
        for slot, count in zip(self.layout.slots, counts, strict=True):
            self.updates[slot, :count] = normal(rng, count, *self.updates.shape[2:], deviation=0.1, dtype=np.float32)
            self.updates[slot, :count, :, 2 * SIZE] = rng.uniform(0.8, 1, (count, self.value_heads))

    def hold(self, indices):
        """Their rows become NaN, as they may be in a step that only settles."""
        self.held[indices] = 1
        for index in indices:
            _, _, rows = list(self.layout)[index]
            self.inputs[rows] = self.a[rows] = self.b[rows] = np.nan

    def settled(self, index):
        slot = self.layout.slots[index]
        return replay(np.nan_to_num(self.states[slot].astype(np.float64)), self.updates[slot, : self.unsettled[index]])

    def ring_rows(self, end, count):
        return np.arange(max(end - count, 0), end) % self.rings.shape[1]

    def history(self, slot, start, rows):
        """The convolution's inputs, from those in the ring to the sequence's last row."""
        return np.concatenate([self.rings[slot, self.ring_rows(start, TAIL)], self.inputs[rows]])

    def operands(self, slot, start, rows):
        """One sequence's q, k, v, decay and beta, by token and value head."""
        count = rows.stop - rows.start
        inputs = np.pad(self.history(slot, start, rows).astype(np.float64), [(max(TAIL - start, 0), 0), (0, 0)])
        heads = silu(sum(self.conv_weight[tap] * inputs[tap : tap + count] for tap in range(CONV_WIDTH)))
        q, k, v = np.split(heads.reshape(count, -1, SIZE), [self.key_heads, 2 * self.key_heads], axis=1)
        ratio = self.value_heads // self.key_heads
        q, k = ((x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)).repeat(ratio, axis=1) for x in (q, k))
        decay = np.exp(-self.decay_rate * np.logaddexp(0, self.a[rows].astype(np.float64) + self.dt_bias))
        return q / np.sqrt(SIZE), k, v, decay, sigmoid(self.b[rows].astype(np.float64))

    @functools.cached_property
    def recurrences(self):
        return [
            None if self.held[index] else recur(self.settled(index), *self.operands(*sequence))
            for index, sequence in enumerate(self.layout)
        ]

    def check_only_settled(self, index, state, ring):
        slot, start, _ = list(self.layout)[index]
        settled, kept = self.settled(index), self.ring_rows(start, TAIL)
        allowed = RECURRENT_ROUNDING * (abs(settled) + root_mean_square(settled, 0)) * (self.unsettled[index] > 0)
        assert_stored(f"sequence {index}: the settled state [head, value, key]", state, settled, allowed)
        assert_same_bits(f"sequence {index}: the ring before its rows", ring[kept], self.rings[slot, kept])

    def check_sequence(self, index, out, state, ring, rounding):
        slot, start, rows = list(self.layout)[index]
        name = f"sequence {index} (start {start}, {rows.stop - rows.start} rows)"
        raw, raw_size, expected_state, state_size = self.recurrences[index]

        length = root_mean_square(raw, EPS)
        gate = sigmoid if self.sigmoid_gate else silu
        gain = self.norm_weight * gate(self.z[rows].astype(np.float64).reshape(raw.shape)) / length
        # An error moves its own element, and through the norm the whole head. Either bound comes to about eight
        # deviations of the half-dozen roundings that a term goes through.
        moved = 4 * rounding * (raw_size + root_mean_square(raw_size, 0) * (1 + abs(raw) / length))
        assert_within(f"{name}: out [row, head, i]", out, raw * gain, (moved + BF16_ROUNDING * abs(raw)) * abs(gain))
        assert_stored(f"{name}: state [head, value, key]", state, expected_state, 8 * rounding * state_size)

        kept = self.ring_rows(start + rows.stop - rows.start, TAIL + self.layout.width)
        assert_same_bits(f"{name}: ring, oldest first", ring[kept], self.history(slot, start, rows)[-len(kept) :])

    def projected(self):
        return np.concatenate([self.inputs, self.z, self.a, self.b], axis=1)

    def heads(self, rig):
        weights = map(rig.input, (self.conv_weight, self.decay_rate, self.dt_bias, self.norm_weight))
        return DeltaHeads(self.key_heads, self.value_heads, *weights, EPS, self.state_format, self.sigmoid_gate)

    def check(self, rig, slot_bytes=None):
        layout, has_drafts = self.layout, self.layout.width > 1
        projected, heads = rig.input(layout.padded(self.projected())), self.heads(rig)
        slots = Pool(rig, [self.states, self.rings, self.updates], slot_bytes)
        recurrent, ring, records = (part.first for part in slots.parts)
        state = DeltaState(
            recurrent, ring, records if has_drafts or any(self.unsettled) else None, slots.parts[0].stride_bytes
        )
        batch = rig.batch(layout, unsettled=self.unsettled, held=self.held)
        out = rig.output((layout.row_count, self.value_heads, SIZE), BF16)
        # The GPU's prefill works in chunks on the tensor cores, which take BF16.
        rounding = BF16_ROUNDING if rig.device.is_gpu and not layout.width else RECURRENT_ROUNDING
        idle = layout.idle_slot
        for _ in rig.runs(lambda program: ops.delta_rule(program, batch, projected, heads, state, out)):
            outs, (states, rings, updates) = out.download(), slots.download()
            for index, (slot, start, rows) in enumerate(layout):
                if (has_drafts and start) or self.held[index]:
                    self.check_only_settled(index, states[slot], rings[slot])
                if self.held[index]:
                    continue
                after = replay(self.settled(index), updates[slot, : layout.width]) if has_drafts else states[slot]
                self.check_sequence(index, outs[rows], after, rings[slot], rounding)
            assert_poisoned("the idle slot's state", states[idle])
            assert_poisoned("the idle slot's ring", rings[idle])
            assert_poisoned("the idle slot's updates", updates[idle])
