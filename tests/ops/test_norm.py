"""The norm that stands alone."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16

from .compare import BF16_ROUNDING, assert_poisoned, assert_same_bits, assert_within
from .reference import norm_weight, normal, root_mean_square

EPS = 0.01


@pytest.mark.parametrize("norms", [0, 1, 2])
@pytest.mark.parametrize(("rows", "width", "column"), [(1, 16, 0), (9, 592, 8), (3, 5120, 5120), (300, 128, 0)])
def test_norms_apply_in_turn(rig, rng, norms, rows, width, column):
    # Rows range from where eps dominates to far beyond it, and the first weight is small enough for it to count twice.
    x = normal(rng, rows, width, dtype=np.float32) * np.geomspace(0.05, 1e4, rows, dtype=np.float32)[:, None]
    weights = [norm_weight(rng, width) * np.float32(scale) for scale in (0.2, 3)[:norms]]
    expected = x.astype(np.float64)
    for weight in weights:
        expected = expected / root_mean_square(expected, EPS) * weight

    operands = rig.input(x), [rig.input(weight) for weight in weights]
    out = rig.output((rows, column + width + 8), BF16)
    for _ in rig.runs(lambda program: ops.norm(program, *operands, out, column=column, eps=EPS)):
        before, result, after = np.split(out.download(), [column, column + width], axis=1)
        assert_within("out [row, column]", result, expected, 1.001 * BF16_ROUNDING * abs(expected))
        if not norms:
            assert_same_bits("the rounded rows", result, x.astype(BF16))
        assert_poisoned("the other columns", np.concatenate([before, after], axis=1))
