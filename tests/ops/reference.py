"""The maths that several ops share, in float64."""

import numpy as np

from ninfer.backend.memory import BF16

from .compare import BF16_ROUNDING, assert_within


def normal(rng, *shape, deviation=1.0, dtype=BF16):
    return (rng.standard_normal(shape, np.float32) * np.float32(deviation)).astype(dtype)


def norm_weight(rng, size):
    return rng.uniform(0.5, 1.5, size).astype(np.float32)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def root_mean_square(x, eps):
    return np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def rms_normed(x, weight, eps):
    x = x.astype(np.float64)
    return x / root_mean_square(x, eps) * weight


def rounded_to_bf16(exact, doubt):
    """The middle of what values within `doubt` of `exact` may round to, and how far the ends are from it."""
    low, high = ((exact + sign * doubt).astype(BF16).astype(np.float64) for sign in (-1, 1))
    return (low + high) / 2, (high - low) / 2


def turned(heads, rows, frequencies, axis_pairs, scale):
    """Heads [row, head, i] at the rotary positions of their rows."""
    pairs = len(frequencies)
    axes = np.zeros(pairs, int)
    for axis, count in enumerate(axis_pairs, 1):
        axes[axis : 3 * count : 3] = axis
    positions = rows["position"][:, None] - rows["lags"][:, axes] * any(axis_pairs)
    angles = positions.astype(np.float32)[:, None] * frequencies
    points = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * np.exp(1j * angles.astype(np.float64)) * scale
    return np.concatenate([points.real, points.imag, heads[..., 2 * pairs :]], axis=-1)


def assert_normed_follows(residual, weight, rows=slice(None)):
    """The next layer's copy matches whatever the residual stream now holds."""
    values = residual.values.download()[rows].astype(np.float64)
    weighted, squares = values * weight, np.sum(values * values, axis=1)
    normed = residual.normed
    assert_within("normed values", normed.values.download()[rows], weighted, 1.001 * BF16_ROUNDING * abs(weighted))
    assert_within("sums of squares", normed.squares.download()[rows].sum(axis=1), squares, 1e-5 * squares)


def random_bits(seed, counters):
    """SplitMix64, started from the scrambled seed."""

    def scramble(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return bits ^ bits >> 31

    return scramble(scramble(np.array([seed], np.uint64)) + (counters.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15)
