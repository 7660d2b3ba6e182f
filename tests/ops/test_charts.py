"""How images and video reach the text model: charts give rows their lags and features."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import CHARTED, ROW, Batch, Format

from .attention import Case, Shape
from .compare import assert_same_bits, assert_within, poison
from .lanes import Slots
from .layout import LaggingLayout, Layout
from .reference import assert_normed_follows, norm_weight, normal
from .weights import random_weights

HISTORY = 420
# With the tokens that each lane has charted. The charts end before, within and after the rows.
CHARTED_LAYOUTS = {
    "decode": (Layout.decode([0, 40, 40, 40, 40, 300], unused=1), [0, 39, 40, 41, 42, 100]),
    "decode-wide": (Layout.decode([9, 20, 64], width=4, unused=1), [400, 22, 0]),
    "prefill": (Layout([(3, 1), (0, 400), (64, 77)], unused=1, padding=30), [4, 290, 200]),
}


@pytest.mark.parametrize(("layout", "charted"), CHARTED_LAYOUTS.values(), ids=CHARTED_LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"position_shift": -1, "token_shift": 1},
        {"position_shift": 2, "token_shift": 1},
        {"keep_sequences": True, "token_shift": 1},
        {"mask_token": 5},
    ],
    ids=str,
)
def test_rows_take_lags_from_their_position_and_features_from_their_token(rig, rng, layout, charted, options):
    processed, lags = layout.starts - options.get("position_shift", 0), rng.integers(1, 99, len(charted))
    slots = Slots(layout, 1000, history=HISTORY, processed=processed, known=HISTORY, charted=charted, lag=lags)
    charts = poison((layout.slot_count, HISTORY), CHARTED)
    expected = layout.rows()
    for (slot, start, rows), count, lag in zip(layout, charted, lags, strict=True):
        whole = np.zeros(HISTORY, CHARTED)
        whole["lags"] = lag
        whole["lags"][:count], whole["feature"][:count] = rng.integers(0, 999, (count, 3)), rng.integers(0, 999, count)
        charts[slot, :count] = whole[:count]
        positions = start + np.arange(rows.stop - rows.start)
        expected["lags"][rows] = whole["lags"][positions]
        expected["feature"][rows] = whole["feature"][positions + options.get("token_shift", 0)]
        if "mask_token" in options:
            expected["feature"][rows][1:] = 0

    lanes = replace(slots.on_device(rig), charts=rig.input(charts))
    stale = rig.variable(np.full(layout.row_count, 7, ROW))
    batch = Batch(rig.variable(layout.sequences()), stale, rig.input([[0]], np.int32), layout.width)
    for _ in rig.runs(lambda program: ops.begin_step(program, batch, lanes, **options)):
        opened = batch.rows.download()
        for name in ("position", "lags", "feature"):
            assert_same_bits(name, opened[name][: layout.used_rows], expected[name][: layout.used_rows])


def test_without_charts_every_row_is_plain_text(rig):
    layout, charted = CHARTED_LAYOUTS["prefill"]
    lanes = Slots(layout, 1000, history=HISTORY, charted=charted, lag=9).on_device(rig)
    stale = rig.variable(np.full(layout.row_count, 7, ROW))
    batch = Batch(rig.variable(layout.sequences()), stale, rig.input([[0]], np.int32), layout.width)
    for _ in rig.runs(lambda program: ops.begin_step(program, batch, lanes)):
        for name in ("lags", "feature"):
            assert_same_bits(name, batch.rows.download()[name][: layout.used_rows], 0)


@pytest.mark.parametrize("format", [Format.BF16, Format.NVFP4], ids=lambda format: format.name)
@pytest.mark.parametrize("width", [16, 1040, 5120])
@pytest.mark.parametrize("pool", ["device", "mapped", "absent"])
def test_features_stand_in_for_tokens(rig, rng, format, width, pool):
    layout, table, features = Layout([(0, 37)], padding=3), random_weights(format, 20, width), normal(rng, 9, width)
    tokens, chosen = rng.integers(0, 20, 37), np.r_[1, 9, 0, rng.integers(0, 10, 34) * rng.integers(0, 2, 34)]
    rows = layout.rows()
    rows["token"][:37], rows["feature"][:37] = tokens, chosen
    batch = replace(rig.batch(layout), rows=rig.input(rows))
    expected = table.values[tokens]
    if pool != "absent":
        batch = replace(batch, features=rig.variable(features, mapped=pool == "mapped"))
        expected[chosen > 0] = features[chosen[chosen > 0] - 1]

    residual, weight = rig.residual(poison((layout.row_count, width), np.float32)), norm_weight(rng, width)
    matrix, next_norm = table.pack(rig), rig.input(weight)
    for _ in rig.runs(lambda program: ops.embed(program, batch, matrix, residual, next_norm)):
        assert_within("residual [row, column]", residual.values.download()[:37], expected, 1e-6 * abs(expected))
        assert_normed_follows(residual[:37], weight)


@pytest.mark.parametrize(
    "layout",
    [
        LaggingLayout.decode([700, 0, 63, 64], unused=1),
        LaggingLayout.decode([61, 300], width=4),
        LaggingLayout([(0, 70), (100, 93), (130, 1)], unused=1, padding=5),
    ],
    ids=["decode", "decode-width-4", "prefill"],
)
@pytest.mark.parametrize(
    "shape",
    [
        Shape(256, 2, 3, 32, gated=True, normed=True, axis_pairs=(11, 10)),
        Shape(256, 2, 0, 32, gated=False, normed=True, axis_pairs=(11, 10)),
        Shape(128, 1, 2, 64, gated=False, normed=False, axis_pairs=(20, 20)),
        Shape(64, 1, 2, 8, gated=True, normed=True, axis_pairs=(0, 2)),
        Shape(128, 1, 2, 64, gated=False, normed=True),
    ],
    ids=["qwen3.5", "append-only", "mostly-time", "width-only", "token-indices"],
)
def test_attention_turns_each_pair_by_its_own_axis(rig, layout, shape):
    Case(shape, layout).check(rig)
