"""Pictures in patches, in the order of a vision tower's rows."""

import pytest

from ninfer.backend.vision_ops import Grid


def in_row_order(per_patch):
    """From [picture, patch row, patch column, ...] to [row, ...]."""
    pictures, rows, columns, *rest = per_patch.shape
    blocks = per_patch.reshape(pictures, rows // 2, 2, columns // 2, 2, *rest)
    return blocks.swapaxes(2, 3).reshape(-1, *rest)


def grids(*sizes):
    return pytest.mark.parametrize("grid", [Grid(*size) for size in sizes], ids=["x".join(map(str, s)) for s in sizes])
