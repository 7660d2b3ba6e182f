"""Gated DeltaNet's state: its 16-bit formats, and steps that settle it."""

import numpy as np
import pytest

from ninfer.backend.operands import DELTA_HEAD_SIZE as SIZE
from ninfer.backend.operands import StateFormat

from .delta_rule import Case
from .layout import Layout

narrow_formats = pytest.mark.parametrize("format", [StateFormat.FP16, StateFormat.BF16], ids=["fp16", "bf16"])
all_formats = pytest.mark.parametrize("format", StateFormat, ids=[format.name.lower() for format in StateFormat])


@narrow_formats
@pytest.mark.parametrize(
    "layout",
    [Layout([(0, 33), (1, 1), (50, 70)], unused=1, padding=5), Layout.decode([0, 2, 1001], unused=1)],
    ids=["prefill", "decode"],
)
def test_a_narrow_state_is_rounded_once_a_step(rig, format, layout):
    Case(layout, 1, 3, state_format=format).check(rig)


@all_formats
@pytest.mark.parametrize("width", [1, 4, 16])
def test_accepted_rows_are_settled_and_held_rows_stay_out(rig, format, width):
    case = Case(Layout.decode([0, 30, 31, 32, 33, 34, 35], width, unused=1), 1, 2, state_format=format)
    case.leave_unsettled([0, 0, 1, 16, 0, 3, 16])
    case.hold([4, 5, 6])
    case.check(rig)


@pytest.mark.parametrize("width", [1, 2])
def test_fp16_saturates(rig, width):
    case = Case(Layout.decode([9], width), 1, 1, state_format=StateFormat.FP16)
    case.leave_unsettled([1])
    case.hold([0])
    case.updates[:, 0, :, SIZE : 2 * SIZE] *= 1e7
    assert np.abs(case.settled(0)).max() > 1e5
    case.check(rig)
