"""Which of a video's frames the model sees, and the times that it is told. Arithmetic only."""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from .preprocessing import Rules


def sample(
    starts: NDArray[np.int64], last_duration: int, tick: Fraction, rates: Iterable[Fraction | None], rules: Rules
) -> tuple[list[int], tuple[float, ...]]:
    """Returns an even number of indices into `starts`, and the mean time of each pair in seconds.

    `starts` are the frames' times in ticks, in order. `rates` are the frame rates that the container claims.
    """
    total = len(starts)
    seconds = (starts - starts[0]) * float(tick)
    if fps := next((float(rate) for rate in rates if rate and _is_steady(seconds, rate, tick)), None):
        indices = np.linspace(0, total - 1, rules.frame_count(total / fps, total)).round().astype(int)
        times = indices / fps
    elif (count := rules.frame_count(seconds[-1] + float(last_duration * tick), total)) == total:
        indices, times = np.arange(total), seconds
    else:
        # Even in time, since a screen recording has most of its frames in its few busy seconds.
        times = np.linspace(0, seconds[-1], count)
        indices = np.searchsorted(seconds, times + 1e-9, side="right") - 1
    if len(indices) % 2:
        indices, times = np.append(indices, indices[-1]), np.append(times, times[-1])
    return indices.tolist(), tuple(((times[::2] + times[1::2]) / 2).tolist())


def _is_steady(seconds: NDArray[np.float64], rate: Fraction, tick: Fraction) -> bool:
    """Allows for rounding to ticks, which are milliseconds in WebM, but never for a whole frame."""
    drift = np.abs(seconds - np.arange(len(seconds)) / float(rate)).max()
    return bool(drift <= min(1.01 * tick, 0.5 / rate))
