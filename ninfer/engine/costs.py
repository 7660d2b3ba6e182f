"""What each shape of round costs, as far as measurements tell. There is no I/O here."""

import statistics
from collections import Counter, deque
from collections.abc import Collection, Mapping

import numpy as np

from .shapes import Shape

_SAMPLES = 5  # their median ignores a stall of the host or the device
_LEAST_PER_DRAFT = 0.005  # so that noise never makes a draft look free
_LONGEST_UNCHECKED = 128  # rounds
_LIFETIME = 2048  # rounds, of what is known about a shape that does not run, if costs are fickle


class RoundCosts:
    """A cost is a multiple of the plain step's with the same lanes. Times drift as contexts grow, so the two are
    compared only when one runs right after the other."""

    def __init__(self, shapes: Collection[Shape], measured: Mapping[Shape, float], *, fickle: bool = False) -> None:
        """`measured` has seconds. The other shapes start from a linear fit to those.

        Costs are `fickle` if experts are offloaded. Padding misses none, so `measured` flatters every shape, which is
        therefore tried. A cold cache then makes it look dear, so it is given its first cost back after a while.
        """
        work, times = np.array([_work(shape) for shape in measured], float), list(measured.values())
        fit = np.linalg.lstsq(work, times, rcond=None)[0].clip(0)
        seconds = {shape: measured.get(shape) or max(float(fit @ _work(shape)), min(times)) for shape in shapes}
        plain = {shape.sequences: seconds[shape] for shape in shapes if shape.width == 1}
        self._samples: dict[Shape, deque[float]] = {shape: deque(maxlen=_SAMPLES) for shape in shapes}
        self._costs: dict[Shape, float] = {}
        self._unchecked: Counter[Shape] = Counter()
        self._previous: tuple[Shape, float] | None = None
        self._first = {shape: seconds[shape] / plain[shape.sequences] for shape in shapes}
        self._is_fickle = fickle
        self._rounds = 0
        self._lately_run: set[Shape] = set()
        self._start_afresh(shapes)

    def __getitem__(self, shape: Shape) -> float:
        return self._costs[shape]

    def wants_check(self, shape: Shape) -> bool:
        """Asked before each round with drafts: whether a plain step should run instead, for comparison."""
        self._unchecked[shape] += 1
        if self._unchecked[shape] <= min(3 ** len(self._samples[shape]), _LONGEST_UNCHECKED):
            return False
        self._unchecked[shape] = 0
        return True

    def observe(self, shape: Shape, seconds: float, *, same_lanes: bool) -> None:
        """`same_lanes` says that the previous round had them too."""
        if same_lanes and self._previous:
            (narrow, narrow_seconds), (wide, wide_seconds) = sorted([self._previous, (shape, seconds)])
            if narrow.width == 1 < wide.width:
                self._add(wide, wide_seconds / narrow_seconds)
        self._previous = shape, seconds
        self._rounds += 1
        self._lately_run.add(shape)
        if self._is_fickle and self._rounds % _LIFETIME == 0:
            self._start_afresh(self._first.keys() - self._lately_run)
            self._lately_run.clear()

    def _start_afresh(self, shapes: Collection[Shape]) -> None:
        for shape in shapes:
            self._samples[shape].clear()
            self._add(shape, self._first[shape])

    def _add(self, shape: Shape, ratio: float) -> None:
        self._samples[shape].append(ratio)
        self._costs[shape] = max(statistics.median(self._samples[shape]), 1 + _LEAST_PER_DRAFT * (shape.width - 1))
        self._unchecked[shape] = 0


def _work(shape: Shape) -> tuple[int, int, int]:
    return 1, shape.rows - 1, shape.drafts
