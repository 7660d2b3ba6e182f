"""Attention within pictures, with rotary positions on two axes."""

import numpy as np
import pytest

from ninfer.backend import vision_ops
from ninfer.backend.memory import BF16
from ninfer.backend.vision_ops import Grid
from ninfer.errors import DeviceError

from .compare import BF16_ROUNDING, assert_same_bits, assert_within, poison
from .grids import grids, in_row_order
from .reference import normal

head_sizes = pytest.mark.parametrize("size", [64, 72])


def frequencies_of(size):
    return (1e4 ** -(np.arange(size // 4) / (size // 4))).astype(np.float32)


def projections(rng, grid, heads, size):
    """[row, query or key or value, head, i], with scores that spread over a few units so that single keys matter."""
    projected = normal(rng, grid.patches, 3, heads, size)
    projected[:, 0] *= 2
    return projected


def rotated(grid, heads):
    size = heads.shape[-1]
    places = in_row_order(np.moveaxis(np.indices((grid.pictures, grid.rows, grid.columns))[1:], 0, -1))
    angles = (places[:, :, None] * frequencies_of(size).astype(np.float64)).reshape(grid.patches, 1, size // 2)
    turned = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def attend(queries, keys, values, rounds):
    """One head's result, and how far it may move if the device `rounds` queries, keys and probabilities to BF16."""
    scores = queries @ keys.T
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    out = weights @ values
    # The roundings are independent, so they add as squares. Each has a deviation under half its bound.
    variances = weights**2 * (1 + 2 * queries**2 @ keys.T**2)
    spread = np.sqrt(variances @ values**2 + variances.sum(axis=-1, keepdims=True) * out**2)
    return out, BF16_ROUNDING * (abs(out) + (3 if rounds else 0.01) * spread)


def reference(device, grid, projected, rows):
    """The results and their allowed errors, for the `rows` of each picture, as [picture, head, row, i]."""
    queries, keys, values = projected.astype(np.float64).swapaxes(0, 1)
    heads, size = values.shape[1:]
    parts = np.stack([rotated(grid, queries) / np.sqrt(size), rotated(grid, keys), values])
    by_head = parts.reshape(3, grid.pictures, -1, heads, size).transpose(1, 3, 0, 2, 4).copy()
    results = [[attend(q[rows], k, v, device.is_gpu) for q, k, v in picture] for picture in by_head]
    return np.moveaxis(np.array(results), 2, 0)


def results(rig, grid, projected):
    """Yields [picture, head, row, i] after each run."""
    *_, heads, size = projected.shape
    inputs = rig.input(projected.reshape(grid.patches, -1)), rig.input(frequencies_of(size))
    out = rig.output((grid.patches, heads * size), BF16)
    for _ in rig.runs(lambda program: vision_ops.patch_attention(program, grid, *inputs, out)):
        yield out.download().reshape(grid.pictures, -1, heads, size).swapaxes(1, 2)


def check(rig, grid, projected, rows=slice(None)):
    expected, allowed = reference(rig.device, grid, projected, rows)
    for out in results(rig, grid, projected):
        assert np.isfinite(out.astype(np.float32)).all()
        assert_within("out [picture, head, row, i]", out[:, :, rows], expected, allowed)


@head_sizes
@grids((1, 2, 2), (5, 2, 2), (1, 2, 6), (1, 6, 10), (2, 8, 8), (3, 2, 34), (1, 8, 16), (2, 22, 6), (1, 14, 30))
def test_patch_attention_matches_reference(rig, rng, grid, size):
    check(rig, grid, projections(rng, grid, 3, size))


@pytest.mark.parametrize(("heads", "size"), [(1, 72), (16, 72), (12, 64)])
def test_other_head_counts(rig, rng, heads, size):
    grid = Grid(2, 10, 14)
    check(rig, grid, projections(rng, grid, heads, size))


@head_sizes
@grids((1, 50, 54), (2, 34, 30), (1, 68, 120), (1, 2, 400), (300, 4, 6))
def test_large_grids(rig, rng, grid, size):
    if not rig.device.is_gpu:
        pytest.skip("these sizes only reach other code on a GPU")
    check(rig, grid, projections(rng, grid, 2, size), rows=slice(None, None, 1 + grid.rows * grid.columns // 1000 * 2))


@head_sizes
@pytest.mark.parametrize("trend", ["none", "rising", "falling"])
def test_peaked_scores(rig, rng, size, trend):
    """Scores reach the hundreds, and their maximum may move with every tile of keys."""
    grid = Grid(2, 14, 22)
    projected = projections(rng, grid, 2, size).astype(np.float32)
    growth = {"none": 1, "rising": np.linspace(0.1, 2, 308), "falling": np.linspace(2, 0.1, 308)}[trend]
    projected[:, 1] *= 20 * np.resize(growth, grid.patches)[:, None, None]
    check(rig, grid, projected.astype(BF16))


@head_sizes
def test_scores_far_below_zero_still_outweigh_the_padding(rig, rng, size):
    grid = Grid(2, 6, 14)
    projected = projections(rng, grid, 2, size)
    slowest_pair = size // 4 - 1
    projected[:, 0, :, slowest_pair], projected[:, 1, :, slowest_pair] = 32, -32
    check(rig, grid, projected)


@head_sizes
@grids((2, 10, 14), (1, 30, 38))
def test_every_patch_counts_exactly_once(rig, rng, grid, size):
    """With equal scores and one-hot values the output is a histogram, where one lost patch shows."""
    projected = projections(rng, grid, 1, size)
    projected[:, 0] = 0
    projected[:, 2, 0] = one_hot = np.eye(size)[rng.integers(0, size, grid.patches)]
    shares = one_hot.reshape(grid.pictures, 1, -1, size).mean(axis=2, keepdims=True)
    for out in results(rig, grid, projected):
        assert_within("out [picture, head, row, i]", out, shares + np.zeros(out.shape), 1.01 * BF16_ROUNDING * shares)


@head_sizes
def test_a_picture_does_not_depend_on_its_neighbours(rig, rng, size):
    grid = Grid(3, 6, 14)
    projected = projections(rng, grid, 2, size)
    (among_numbers, *_) = results(rig, grid, projected)
    projected = projected.copy()
    projected[:84] = projected[168:] = poison((), BF16)
    for among_nan in results(rig, grid, projected):
        assert_same_bits("the middle picture [head, row, i]", among_nan[1], among_numbers[1])


def test_other_head_sizes_are_refused(rig, rng):
    with pytest.raises(DeviceError, match="64 or 72"):
        next(results(rig, Grid(1, 2, 2), normal(rng, 4, 3, 2, 80)))
