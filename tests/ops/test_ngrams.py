"""The n-gram embedding: its hash, the decoding of its records, and how it joins the streams."""

import numpy as np
import pytest

from ninfer.backend import stream_ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import CONV_WIDTH
from ninfer.backend.stream_ops import STREAMS, NgramGate, NgramHash, RecordCoding, RecordFormat, Streams

from .compare import assert_same_bits, assert_within, poison
from .layout import Layout
from .reference import norm_weight, normal, rms_normed, rounded_to_bf16, sigmoid, silu
from .rig import Pool, raw
from .steps import STEPS, widest
from .weights import E4M3_VALUES, FINITE_E4M3_CODES, nibbles

# ---- Hashing ----

SEPARATOR = 248_044
PRIMES = [20_000_000 + i for i in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]


def hashing_of(multipliers, sizes):
    return NgramHash(multipliers, tuple(sizes), tuple(sum(sizes[:head]) for head in range(len(sizes))), SEPARATOR)


FLASH_NEXT = hashing_of((23703573157769, 20109073645365, 8052911324071), PRIMES)
WRAPPING = hashing_of((2**63 - 25, -(3**39), 5**27), [1, 7, 2**33 + 1, 1000, 2**40, 3])


def entries_of(hashing, tokens):
    """For the last of the tokens, in Python's own integers."""
    *earlier, last = map(int, tokens)
    since_separator = earlier[len(earlier) - [*earlier[::-1], SEPARATOR].index(SEPARATOR) :]
    ngram = last, *since_separator[::-1], SEPARATOR, SEPARATOR
    a, b, c = (token * multiplier for token, multiplier in zip(ngram, hashing.multipliers, strict=False))
    hashes = np.repeat([(bits + 2**63) % 2**64 - 2**63 for bits in (a ^ b, a ^ b ^ c)], hashing.heads // 2)
    return hashes % hashing.sizes + hashing.offsets


@pytest.mark.parametrize(
    ("hashing", "layout", "mapped"),
    [
        (FLASH_NEXT, Layout.decode([0, 1, 2, 3, 500], unused=2), True),
        (FLASH_NEXT, Layout.decode([0, 1, 77], width=8, unused=1), False),
        (FLASH_NEXT, Layout([(0, 500), (1, 1), (2, 70), (0, 1), (40, 9)], unused=1, padding=19), True),
        (WRAPPING, Layout([(0, 90), (5, 33)], padding=2), False),
    ],
    ids=["decode", "drafts", "prefill", "wrapping"],
)
def test_the_hash_looks_back_to_a_separator_or_the_start(rig, rng, hashing, layout, mapped):
    histories, tokens = poison((layout.slot_count, 512), np.int32), np.zeros(layout.row_count, int)
    expected = np.full((layout.row_count, hashing.heads), -1)
    for slot, start, rows in layout:
        end = start + rows.stop - rows.start
        text = np.where(rng.random(end) < 0.25, SEPARATOR, rng.integers(0, 248_320, end))
        histories[slot, :end], tokens[rows] = text, text[start:]
        expected[rows] = [entries_of(hashing, text[: position + 1]) for position in range(start, end)]
    operands = rig.batch(layout, tokens=tokens), rig.input(histories), hashing
    entries = rig.variable(np.full(expected.shape, 7), mapped=mapped)
    for _ in rig.runs(lambda program: stream_ops.hash_ngrams(program, *operands, entries)):
        assert_same_bits("entries [row, head]", entries.download(), expected)


# ---- Looking up ----


def random_records(rng, format, count, width, code_values):
    """Their bytes, and their FP32 values."""
    if format is RecordFormat.BF16:
        values = normal(rng, count, width)
        return values.view(np.uint8), values.astype(np.float32)
    if format is RecordFormat.FP8:
        codes = rng.choice(FINITE_E4M3_CODES, (count, width))
        return codes, E4M3_VALUES[codes].astype(np.float32)
    codes, scales = (
        rng.integers(0, 256, (count, width // 2), np.uint8),
        rng.choice(FINITE_E4M3_CODES, (count, width // 16)),
    )
    return np.c_[codes, scales], code_values[nibbles(codes)] * E4M3_VALUES[scales].astype(np.float32).repeat(16, axis=1)


def check_look_up(rig, rng, format, width, entries, shard_entries, place):
    """`place(records, entries)` puts a record for each entry on the device, and returns whether they are fetched."""
    code_values = normal(rng, 16, dtype=np.float32)
    factors = norm_weight(rng, entries.max() // shard_entries + 1)
    _, first, again = np.unique(entries, return_index=True, return_inverse=True)
    stored, values = (each[again] for each in random_records(rng, format, len(first), width, code_values))
    expected = np.where(entries[:, None] < 0, 0, values * factors[entries // shard_entries, None]).astype(BF16)
    assert stored.shape[1] == format.record_bytes(width)
    stored = np.c_[stored, poison((len(stored), stored.shape[1] % 2), np.uint8)]
    stored[entries < 0] = 0xFF

    coding = RecordCoding(format, width, stored.shape[1], rig.input(factors), shard_entries, tuple(code_values))
    (records, fetched), out = place(stored), rig.output(expected.shape, BF16)
    wanted = rig.variable(entries, mapped=fetched)
    for _ in rig.runs(lambda program: stream_ops.look_up(program, wanted, records, coding, out, fetched=fetched)):
        assert_same_bits("values [entry, i]", out.download(), expected)


@pytest.mark.parametrize(
    ("format", "width", "count", "fetched"),
    [
        *((format, 160, count, fetched) for format in RecordFormat for count, fetched in ((16, False), (1201, True))),
        (RecordFormat.BF16, 16, 3, False),
        (RecordFormat.FP8, 528, 77, False),
        (RecordFormat.FOUR_BITS, 272, 300, False),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_records_are_decoded_exactly(rig, rng, format, width, count, fetched):
    entries = rng.integers(0, 100, count)
    entries[:3], entries[7::11] = (99, -1, 0), -1
    # Fetched records can stand for a table of any size.
    spacing = 2**27 if fetched else 1

    def place(stored):
        table = poison((100, stored.shape[1]), np.uint8)
        table[entries[entries >= 0]] = stored[entries >= 0]
        misaligned = rig.variable(np.r_[poison(2, np.uint8), raw(stored if fetched else table)], mapped=True)
        return misaligned[2:], fetched

    check_look_up(rig, rng, format, width, np.maximum(entries * spacing, -1), 33 * spacing, place)


@pytest.mark.large
def test_records_past_4_gib(rig, rng):
    entries = np.array([0, 2**31 // 160, 2**31 // 160 + 1, -1, 2**32 // 160, 2**32 // 160 + 1, 27_000_000])

    def place(stored):
        table = rig.allocate((entries.max() + 1, 160), np.uint8)
        for entry, record in zip(entries[entries >= 0], stored[entries >= 0], strict=True):
            table[int(entry)].upload(record)
        return table, False

    check_look_up(rig, rng, RecordFormat.FP8, 160, entries, 2_500_012, place)


# ---- Adding ----

EPS = 1e-3
REACH, DILATION = 9, 3


class Convolution:
    """Slots whose rings hold a made-up past among NaN, and the reference's own record of each position's c."""

    def __init__(self, width, steps, spare_ring_rows=0):
        rng = self.rng = np.random.default_rng(0)
        self.width, self.steps = width, steps
        self.norms = norm_weight(rng, (3, STREAMS, width))
        self.taps = normal(rng, CONV_WIDTH, STREAMS, width, deviation=0.5, dtype=np.float32)
        self.rings = poison((steps[0].slot_count, REACH + widest(steps) + spare_ring_rows, STREAMS, width), BF16)
        self.inputs = {}  # by slot and position: c, and how far its rounding is in doubt
        for slot, start, _ in steps[0]:
            for position in range(max(start - REACH, 0), start):
                c = self.rings[slot, position % self.rings.shape[1]] = normal(rng, STREAMS, width)
                self.inputs[slot, position] = np.stack([c.astype(np.float64), np.zeros(c.shape)])

    def gated(self, before, keys, values):
        """u, and the relative error that it may have."""
        key_norm, query_norm, _ = self.norms
        terms = rms_normed(keys, key_norm, EPS) * rms_normed(before, query_norm, EPS) / np.sqrt(self.width)
        match, doubt = terms.sum(axis=-1, keepdims=True), 1e-6 * abs(terms).sum(axis=-1, keepdims=True)
        low, high = (sigmoid(np.sign(g) * np.sqrt(np.maximum(abs(g), 1e-6))) for g in (match - doubt, match + doubt))
        return (low + high) / 2 * values.astype(np.float64), (high - low) / low + 2e-6

    def convolved(self, slot, position):
        """The sum over the taps, and its possible error."""
        nothing = np.zeros((2, STREAMS, self.width))
        seen = range(position - REACH, position + 1, DILATION)
        c, doubt = np.stack([self.inputs[slot, each] if each >= 0 else nothing for each in seen], axis=1)
        return (self.taps * c).sum(axis=0), (abs(self.taps) * (doubt + 2e-6 * abs(c))).sum(axis=0)

    def check_step(self, rig, layout, slot_bytes):
        count, width, ring_rows = layout.used_rows, self.width, self.rings.shape[1]
        before = normal(self.rng, count, STREAMS, width, dtype=np.float32) * np.float32([[0.1], [1], [3], [0.3]])
        projected = normal(self.rng, count, STREAMS + 1, width)
        projected[1::5, 2] = 0  # a match of exactly 0 has no sign
        u, slack = self.gated(before, projected[:, :STREAMS], projected[:, STREAMS:])
        c = rms_normed(u, self.norms[2], EPS)
        # The norm takes away nearly all of the gate's error.
        c = np.stack(rounded_to_bf16(c, (1e-5 + slack / 8) * abs(c)), axis=1)
        rows = [(int(row["slot"]), int(row["position"])) for row in layout.rows()[:count]]
        self.inputs |= dict(zip(rows, c, strict=True))
        sums, errors = np.stack([self.convolved(*row) for row in rows], axis=1)
        allowed = slack * abs(u) + 1.1 * errors + 1e-6 * abs(before)
        newest = {(slot, position % ring_rows): row for row, (slot, position) in enumerate(rows)}
        written = tuple(np.transpose(list(newest)))

        values = rig.variable(layout.padded(before.reshape(count, -1), spare_columns=0))
        streams = Streams(values, rig.input(poison(values.shape, BF16)))
        operands = rig.batch(layout), streams, rig.input(layout.padded(projected.reshape(count, -1)))
        gate = NgramGate(*map(rig.input, self.norms), rig.input(self.taps), EPS)
        slots = Pool(rig, [self.rings.reshape(len(self.rings), ring_rows, -1)], slot_bytes)
        for _ in rig.runs(lambda program: stream_ops.add_ngrams(program, *operands, gate, *slots.parts)):
            after, rings = (
                values.download()[:count].reshape(before.shape),
                slots.download()[0].reshape(self.rings.shape),
            )
            assert_within(f"values [row, stream, i] of {layout.spans}", after, before + u + silu(sums), allowed)
            assert_within("new rows of the rings", rings[written], *c[list(newest.values())].swapaxes(0, 1))
            expected = self.rings.copy()
            expected[written] = rings[written]
            assert_same_bits("the rest of the rings [slot, row, stream, i]", rings, expected)
        self.rings = rings

    def check(self, rig, slot_bytes=None):
        for layout in self.steps:
            self.check_step(rig, layout, slot_bytes)


@pytest.mark.parametrize("steps", STEPS)
def test_ngrams_join_the_streams_however_the_steps_divide_them(rig, steps):
    Convolution(48, STEPS[steps]).check(rig)


@pytest.mark.parametrize(
    ("width", "layout", "spare_ring_rows"),
    [
        (2560, Layout.decode([262_143]), 0),
        (2560, Layout([(5, 27)], padding=1), 15),
        (4096, Layout.decode([8, 0], width=2), 3),
        (16, Layout([(20, 11), (3, 40)]), 15),
    ],
    ids=["real-decode", "real-prefill", "widest", "narrowest"],
)
def test_ngrams_at_other_widths_and_in_longer_rings(rig, width, layout, spare_ring_rows):
    Convolution(width, [layout], spare_ring_rows).check(rig)


@pytest.mark.large
def test_rings_past_4_gib(rig):
    Convolution(16, [Layout.decode(range(7, 12))]).check(rig, slot_bytes=1 << 30)
