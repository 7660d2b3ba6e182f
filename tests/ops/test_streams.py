"""Into and out of a residual of several streams."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend import stream_ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import Format
from ninfer.backend.stream_ops import STREAMS, Streams

from .compare import BF16_ROUNDING, assert_poisoned, assert_same_bits, assert_within, poison
from .grouped import GroupedWeights, random_grouped
from .reference import norm_weight, normal, rms_normed, rounded_to_bf16, sigmoid, silu
from .weights import random_weights

EPS = 1e-3
GATES_COLUMN = 5  # so that the gates are aligned to 4 bytes only

INJECTIONS = {
    "one-row": (1, 2560, ""),
    "narrowest": (3, 16, ""),
    "widest": (5, 4096, ""),
    "prefill": (600, 272, ""),
    "embedding": (9, 2560, "starts ungated"),
    "gated-start": (2, 48, "starts"),
    "norm-alone": (7, 1040, "nothing ungated"),
    "unnormed": (4, 2560, "unnormed"),
    "zeros": (2, 16, "starts nothing"),
}


@pytest.mark.parametrize(("rows", "width", "options"), INJECTIONS.values(), ids=INJECTIONS)
def test_inject_shares_a_sum_among_the_streams_and_norms_each(rig, rng, rows, width, options):
    starts, adds = "starts" in options, "nothing" not in options
    gated, normed = "ungated" not in options, "unnormed" not in options
    # Streams of very different sizes show a norm that takes in its neighbour.
    before = normal(rng, rows, STREAMS, width, dtype=np.float32) * np.float32([[0.01], [1], [30], [0.3]])
    y, weight = normal(rng, rows, width, deviation=0.1, dtype=np.float32), norm_weight(rng, (STREAMS, width))
    gates = normal(rng, rows, STREAMS, deviation=6, dtype=np.float32)
    gates[1:2] = 1e4, -1e4, 0, -300
    among_poison = poison((rows, GATES_COLUMN + STREAMS + 2), np.float32)
    among_poison[:, GATES_COLUMN:-2] = gates

    shape = rows, STREAMS * width
    values = rig.variable(poison(shape, np.float32) if starts else before.reshape(shape))
    streams = Streams(values, rig.output(shape, BF16))
    operands = rig.input(y) if adds else None, rig.input(weight) if normed else None
    settings = {"gates": rig.input(among_poison) if gated else None, "gates_column": GATES_COLUMN, "starts": starts}
    kept = before.astype(np.float64) * (not starts)
    added = adds * y[:, None] * (2 * sigmoid(gates[..., None].astype(np.float64) / STREAMS) if gated else 1)
    for _ in rig.runs(lambda program: stream_ops.inject(program, streams, *operands, **settings, eps=EPS)):
        after, copy = (tensor.download().reshape(before.shape) for tensor in (streams.values, streams.normed))
        assert_within("values [row, stream, i]", after, kept + added, 2e-6 * (abs(kept) + abs(added)) + 1e-30)
        if normed:
            expected = rms_normed(after, weight, EPS)
            assert_within("normed [row, stream, i]", copy, *rounded_to_bf16(expected, 1e-5 * abs(expected) + 1e-30))
        else:
            assert_poisoned("normed", copy)


def check_mix(rig, weights, lowered, normed, spoiled_rows=()):
    (rows, _, width), rank = normed.shape, lowered.shape[1]
    lifted = silu(lowered.astype(np.float64) / STREAMS)
    lifted, doubt = rounded_to_bf16(lifted, 1e-5 * abs(lifted))
    logits = lifted @ weights.values.T
    moved = (doubt + 1e-6 * abs(lifted)) @ abs(weights.values.T)
    if rig.device.is_gpu:
        moved += BF16_ROUNDING * abs(logits)
        if isinstance(weights, GroupedWeights):
            moved += 1.01 * abs(lifted @ replace(weights, rounded=True).values.T - logits)
    gates, factors = sigmoid(logits).reshape(normed.shape), normed.astype(np.float64)
    gate_errors = (sigmoid(logits + moved) - sigmoid(logits - moved)).reshape(normed.shape) * 0.6 + 1e-5
    expected, allowed = rounded_to_bf16((gates * factors).mean(axis=1), (gate_errors * abs(factors)).mean(axis=1))

    sound = np.setdiff1d(np.arange(rows), spoiled_rows)
    padded, spoiled = poison((rows, rank + 8), np.float32), poison(normed.shape, BF16)
    padded[sound, :rank], spoiled[sound] = lowered[sound], normed[sound]
    shape = rows, STREAMS * width
    streams = Streams(rig.input(poison(shape, np.float32)), rig.input(spoiled.reshape(shape)))
    operands = rig.input(padded), weights.pack(rig)
    layer = rig.residual(poison((rows, width), np.float32))
    for _ in rig.runs(lambda program: stream_ops.mix(program, streams, *operands, layer)):
        assert_within("x [row, i]", layer.normed.values.download()[sound], expected[sound], allowed[sound])
        assert_same_bits("the layer's values", layer.values.download()[sound], 0)
        assert_same_bits("the layer's squares", layer.normed.squares.download()[sound], 0)


# Rows, width and rank. A GPU changes its method above 64 rows or a rank of 320, and every format meets both.
MIXES = [
    ("BF16", 1, 2560, 320),
    ("BF16", 64, 48, 16),
    ("BF16", 65, 2560, 320),
    ("BF16", 3, 16, 336),
    ("BF16", 600, 144, 64),
    ("FP8", 4, 2560, 320),
    ("FP8", 200, 80, 1040),
    ("NVFP4", 9, 144, 304),
    ("NVFP4", 129, 48, 320),
    ("FP8_GROUPS", 8, 80, 320),
    ("FP8_GROUPS", 193, 48, 272),
    ("INT4-32z", 17, 48, 208),
    ("INT4-128", 70, 32, 320),
    ("INT5-64", 2, 80, 320),
    ("INT5-32z", 1, 32, 400),
    ("INT6-128z", 63, 32, 144),
    ("INT6-64", 300, 16, 80),
    ("INT8-32", 1, 2560, 320),
    ("INT8-64z", 7, 4096, 48),
    ("INT8-32", 520, 272, 320),
]


@pytest.mark.parametrize(("format", "rows", "width", "rank"), MIXES)
def test_mix_gates_the_streams_and_clears_the_layers_residual(rig, rng, format, rows, width, rank):
    shape = STREAMS * width, rank
    exact = format in ("BF16", "FP8", "NVFP4")
    weights = random_weights(Format[format], *shape) if exact else random_grouped(format, *shape, bf16_scales=False)
    check_mix(rig, weights, normal(rng, rows, rank, deviation=8, dtype=np.float32), normal(rng, rows, STREAMS, width))


@pytest.mark.parametrize("rows", [13, 70])
def test_mix_keeps_rows_of_nan_and_outliers_to_themselves(rig, rng, rows):
    lowered = normal(rng, rows, 80, deviation=8, dtype=np.float32)
    lowered[2, 7], lowered[3, 70] = 1e5, -1e5
    weights = random_weights(Format.BF16, STREAMS * 48, 80)
    check_mix(rig, weights, lowered, normal(rng, rows, STREAMS, 48), spoiled_rows=[0, 9, rows - 1])
