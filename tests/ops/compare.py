"""Assertions that say where an array is wrong, and by how much."""

import numpy as np

# The largest relative error of one rounding.
BF16_ROUNDING = 2.0**-8
FP32_ROUNDING = 2.0**-24


def assert_within(name, actual, expected, allowed):
    """`allowed` is the absolute error that each element may have. NaN is never within it."""
    __tracebackhide__ = True
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
    actual = actual.astype(np.float64)
    error = np.abs(actual - expected)
    wrong = ~(error <= allowed)
    if wrong.any():
        excess = np.where(wrong, np.nan_to_num(error / (allowed + 1e-30), nan=1e300), 0)
        at = tuple(int(i) for i in np.unravel_index(excess.argmax(), wrong.shape))
        raise AssertionError(
            f"{name}: {locate(wrong)}; {np.isnan(actual).sum()} are NaN. Worst at {at}: {actual[at]:.7g} instead of "
            f"{expected[at]:.7g}, {error[at] / (np.broadcast_to(allowed, wrong.shape)[at] + 1e-30):.3g} times the "
            f"allowed error. RMS error {rms(error):.3g}, against values of {rms(expected):.3g}"
        )


def assert_same_bits(name, actual, expected):
    __tracebackhide__ = True
    expected = np.broadcast_to(np.asarray(expected, actual.dtype), actual.shape)
    bits = f"u{actual.itemsize}"
    wrong = actual.view(bits) != expected.view(bits)
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise AssertionError(f"{name}: {locate(wrong)}. First at {at}: {actual[at]} instead of {expected[at]}")


def assert_poisoned(name, actual):
    """Nothing was written over the poison."""
    __tracebackhide__ = True
    assert_same_bits(f"{name}, which must stay untouched", actual, poison((), actual.dtype))


def poison(shape, dtype):
    """Every bit set: NaN in each float type, and -1 as an integer."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xFF
    return array


def locate(wrong):
    """Which indices of each axis have wrong elements, as runs: a broken tile shows as its edges."""
    axes = []
    for axis in range(wrong.ndim):
        hit = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        runs = np.split(hit, np.flatnonzero(np.diff(hit) > 1) + 1)
        shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:8]]
        axes.append(",".join(shown) + (f",..{hit[-1]}" if len(runs) > 8 else ""))
    return f"{wrong.sum()} of {wrong.shape} are wrong, at [{' | '.join(axes)}]"


def rms(values):
    return np.sqrt(np.mean(np.square(values)))
