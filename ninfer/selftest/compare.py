"""How far two devices' results may lie apart, and what a disagreement looks like.

An element's error is its distance from the reference, less the one step by which two roundings of nearly equal values
can differ, as a share of its own size plus the root mean square of its vector. A bound limits that share.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EXACT = 0.0
FP32 = 1e-4  # short sums in any order, and approximate exponentials, roots and sines
_BF16_ROUNDING = 2.0**-8  # at most; its deviation is 0.43 of this
_MISSING_BITS = {"float32": 0, "float16": 13, "bfloat16": 16}  # of FP32's mantissa
_NEAR_MISS = 3  # times the bound. A wrong index or a lost term is far beyond it


def summed(terms: int) -> float:
    """For a dot product in FP32. Tensor cores truncate their sum once for every 16 terms."""
    return FP32 + (terms / 16 + 16) * 2.0**-23 * math.sqrt(terms)


def rounded(times: int, gain: float = 1) -> float:
    """Nine deviations of so many independent roundings to BF16 in each term, which later steps magnify by `gain`."""
    return 4 * _BF16_ROUNDING * math.sqrt(times) * gain


@dataclass(frozen=True)
class Output:
    name: str
    values: Array  # vectors along the last axis
    bound: float
    pooled: bool = False  # a vector may cancel to nothing, so all of them share one root mean square


@dataclass(frozen=True)
class Finding:
    output: str
    error: float | None  # the worst; None if it has no size, as for NaN or a wrong integer
    bound: float
    evidence: str = ""  # only of a disagreement

    @property
    def severity(self) -> float:
        """Above 1 for a disagreement."""
        return math.inf if self.error is None else self.error / (self.bound or 1)


def compare(output: Output, expected: Array) -> Finding:
    actual, bound = output.values, output.bound
    if actual.tobytes() == expected.tobytes():
        return Finding(output.name, 0.0, bound)
    with np.errstate(all="ignore"):
        errors = _errors(output, expected) if bound else np.where(_same(actual, expected), 0, np.inf)
        worst = float(errors.max())
        evidence = _evidence(output, expected, errors) if worst > bound else ""
    return Finding(output.name, worst if math.isfinite(worst) else None, bound, evidence)


def _same(actual: Array, expected: Array) -> Array:
    """Memory that an op must leave alone is NaN on both sides."""
    return np.asarray((actual == expected) | (np.isnan(actual) & np.isnan(expected)))


def _errors(output: Output, expected: Array) -> Array:
    actual, wanted = output.values.astype(np.float32), expected.astype(np.float32)
    sizes = np.where(np.isfinite(wanted), abs(wanted), 0)
    typical = np.sqrt(np.mean(sizes**2, axis=None if output.pooled else -1, keepdims=True))
    step = np.spacing(np.maximum(abs(actual), sizes)) * 2.0 ** _MISSING_BITS[expected.dtype.name]
    errors = np.maximum(abs(actual - wanted) - step, 0) / (sizes + typical)
    return np.where(_same(actual, wanted), 0, np.where(np.isnan(errors), np.inf, errors))


def _evidence(output: Output, expected: Array, errors: Array) -> str:
    actual, wrong = output.values, errors > output.bound
    at = tuple(int(index) for index in np.unravel_index(errors.argmax(), errors.shape))
    text = (
        f"{wrong.sum():,} of {list(wrong.shape)} differ, at [{_locate(wrong)}]. "
        f"The worst, at {list(at)}, is {actual[at].item():.7g} and not {expected[at].item():.7g}."
    )
    if not output.bound:
        return f"{text} The contract is exact, so a kernel is wrong."
    if unsized := np.isinf(errors).sum():
        return f"{text} {unsized:,} are NaN, infinite, unwritten or out of place, so a kernel is wrong."
    # Bounds are about nine deviations, so rounding alone cannot put many elements beyond one, or any far beyond.
    is_tail = errors.max() < _NEAR_MISS * output.bound and wrong.mean() < 0.01
    median, high, worst = np.quantile(errors, [0.5, 0.99, 1]) / output.bound
    verdict = "the tail of rounding, so the bound may be too tight" if is_tail else "more than the contract's rounding"
    return (
        f"{text} In bounds, the median error is {median:.2g}, 99% are within {high:.2g} and all {worst:.3g}: {verdict}."
    )


def _locate(wrong: Array) -> str:
    """The runs of indices on each axis that have wrong elements: a broken tile shows as its edges."""
    axes = []
    for axis in range(wrong.ndim):
        hit = np.unique(np.nonzero(wrong)[axis])
        runs = np.split(hit, np.flatnonzero(np.diff(hit) > 1) + 1)
        shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:6]]
        axes.append(",".join(shown) + (f",..{hit[-1]}" if len(runs) > 6 else ""))
    return " | ".join(axes)
