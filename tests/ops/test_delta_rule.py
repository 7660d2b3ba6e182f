"""Gated DeltaNet against the token-by-token recurrence."""

import pytest

from .delta_rule import Case
from .layout import Layout

SEVERAL = Layout([(0, 33), (1, 1), (50, 70), (2, 2), (0, 1), (7, 64)], unused=2, padding=21)
CASES = {
    **{f"prefill-{rows}": (Layout([(0, rows)]), 1, 3) for rows in (1, 2, 31, 32, 33, 100, 300)},
    **{f"continued-{rows}": (Layout([(77, rows)], padding=3), 2, 2) for rows in (1, 2, 32, 65)},
    "several": (SEVERAL, 2, 4),
    "several-long-ring": (SEVERAL, 1, 1, (0.1, 0.1), False, 7),
    "strong-decay": (Layout([(5, 100)]), 1, 3, (4, 60)),
    "weak-decay": (Layout([(5, 300)]), 1, 2, (1e-6, 1e-3)),
    "similar-keys": (Layout([(0, 130)]), 1, 2, (1e-4, 0.05), True),
    "prefill-27b": (Layout([(9, 35)]), 16, 48),
    "decode-27b": (Layout.decode([9, 0]), 16, 48),
    "decode-27b-width-8": (Layout.decode([9], width=8), 16, 48),
    "decode-width-16": (Layout.decode([0, 2, 30], width=16, unused=1), 1, 2),
    "decode-many": (Layout.decode(range(40), unused=24), 1, 2),
    "decode-strong-decay": (Layout.decode([5], width=4), 1, 3, (4, 60)),
    "decode-long-ring": (Layout.decode([0, 6, 262_143]), 1, 2, (0.1, 1), False, 7),
    **{
        f"decode-width-{width}-ratio-{ratio}": (Layout.decode([0, 1, 2, 3, 1001], width, unused=3), 2, 2 * ratio)
        for width in (1, 4)
        for ratio in (1, 2, 3)
    },
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return Case(*CASES[request.param])


def test_delta_rule_matches_the_recurrence(rig, case):
    case.check(rig)


@pytest.mark.parametrize(
    "layout", [SEVERAL, Layout.decode([9, 0]), Layout.decode([5], width=4)], ids=["prefill", "decode", "drafts"]
)
def test_the_gate_may_be_a_sigmoid(rig, layout):
    Case(layout, 1, 3, sigmoid_gate=True).check(rig)


@pytest.mark.large
@pytest.mark.parametrize("width", [0, 1, 2], ids=["prefill", "decode", "drafts"])
def test_slots_past_4_gib(rig, width):
    Case(Layout([(start, max(width, 1)) for start in range(5)], width=width), 1, 2).check(rig, slot_bytes=1 << 30)
