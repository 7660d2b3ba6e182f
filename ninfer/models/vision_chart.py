"""Where a prompt's tokens lie on the axes of time, height and width, and which of them are features.

A picture that starts at the rotary position p has its token at (row, column) at (p, p + row, p + column), and text
goes on from p + max(rows, columns). So rotary positions fall behind token indices, and a chart says by how much.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.operands import CHARTED


class Picture(NamedTuple):
    """An image, or one pair of a video's frames."""

    start: int  # the index of its first token
    rows: int  # of tokens, not of patches
    columns: int
    first_feature: int  # the row of `Batch.features` for its first token; the others follow

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class Chart(NamedTuple):
    entries: NDArray[Any]  # of CHARTED, up to the end of the last picture. Their number is the lane's `charted`
    lag: int  # of every later token, in the prompt or generated


def chart_of(pictures: Sequence[Picture]) -> Chart:
    """`pictures` are in the order of the prompt."""
    entries = np.zeros(max((picture.end for picture in pictures), default=0), CHARTED)
    lag = done = 0
    for picture in pictures:
        start, rows, columns, first_feature = picture
        assert start >= done, "pictures must be in order, and not overlap"
        index = np.arange(rows * columns)
        row, column = np.divmod(index, columns)
        entries["lags"][done:start] = lag
        entries["lags"][start : picture.end] = lag + np.stack([index, index - row, index - column], axis=1)
        entries["feature"][start : picture.end] = 1 + first_feature + index
        lag += rows * columns - max(rows, columns)
        done = picture.end
    return Chart(entries, lag)
