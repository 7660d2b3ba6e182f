"""What counts as a disagreement, and what is said of it."""

import numpy as np
import pytest

from ninfer.backend.memory import BF16
from ninfer.selftest.checks import attention
from ninfer.selftest.compare import EXACT, FP32, Output, compare, rounded

VALUES = np.random.default_rng(1).standard_normal((40, 256), np.float32)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def found(actual, expected, bound):
    return compare(Output("out", actual, bound), expected)


def bf16(values):
    return values.astype(BF16).astype(np.float32)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_neighbours_agree_but_two_steps_do_not(dtype):
    expected = VALUES.astype(dtype)
    one, two = ((expected.view(np.uint16) + steps).view(dtype) for steps in (1, 2))
    assert found(one, expected, FP32).error < 1e-7  # which FP16's subnormals leave
    assert found(two, expected, FP32).evidence and found(one, expected, EXACT).evidence


def test_a_broken_tile_is_located():
    actual = VALUES.copy()
    actual[8:16, 128:144] += 1
    evidence = found(actual, VALUES, rounded(2)).evidence
    assert "128 of [40, 256] differ, at [8-15 | 128-143]" in evidence and "more than the contract's" in evidence


def test_a_near_miss_blames_the_bound(rng):
    evidence = found(VALUES + rng.normal(0, 4e-3, VALUES.shape).astype(np.float32), VALUES, 1e-2).evidence
    assert "the bound may be too tight" in evidence


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_without_a_size_must_be_on_both_sides(value):
    spoiled = VALUES.copy()
    spoiled[3, 5] = value
    assert not found(spoiled * np.float32(1 + 1e-6), spoiled, FP32).evidence
    for actual, expected in ((spoiled, VALUES), (VALUES, spoiled)):
        finding = found(actual, expected, FP32)
        assert finding.error is None and "[3 | 5]" in finding.evidence and "a kernel is wrong" in finding.evidence


def test_large_integers_are_exact():
    assert found(np.array([2**40 + 1]), np.array([2**40]), EXACT).evidence


def test_a_gpus_roundings_in_a_matmul_leave_room(rng):
    x, weights = bf16(rng.standard_normal((385, 656))), rng.standard_normal((400, 656), np.float32)
    assert 0.1 < found(bf16(x @ bf16(weights).T), x @ weights.T, rounded(2)).severity < 0.6


@pytest.mark.parametrize("keys", [3, 60, 1100])
def test_a_gpus_roundings_in_attention_leave_room(rng, keys):
    q, k, v, gate = (rng.standard_normal((rows, 64), np.float32) for rows in (2000, keys, keys, 2000))

    def attend(narrow):
        scores = narrow(q) @ narrow(k).T * np.float32(1.8 / 8)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return (narrow(weights) @ narrow(v) / weights.sum(axis=1, keepdims=True) / (1 + np.exp(gate))).astype(BF16)

    assert 0.05 < found(attend(bf16), attend(np.asarray), attention.BOUND).severity < 0.6
