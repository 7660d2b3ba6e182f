"""Which rows of the pool hold the features of which pictures. There is no I/O here."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

_GRAIN = 32  # rows, so that the runs are few enough to search


@dataclass
class _Run:
    first: int
    end: int
    holds: int = 0


class FeatureCache:
    """A run of rows stays while it is held, and after that until its room is needed."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._runs: OrderedDict[Hashable, _Run] = OrderedDict()  # from the longest idle on

    def __contains__(self, key: Hashable) -> bool:
        return key in self._runs

    def hold(self, key: Hashable) -> int:
        """Returns the first row."""
        run = self._runs[key]
        run.holds += 1
        return run.first

    def release(self, key: Hashable) -> None:
        self._runs[key].holds -= 1
        self._runs.move_to_end(key)

    def add(self, key: Hashable, rows: int) -> bool:
        """Finds rows for the caller to fill. If the held runs leave no room, it evicts nothing."""
        rows = -(-rows // _GRAIN) * _GRAIN
        idle = [other for other, run in self._runs.items() if not run.holds]
        # The gap that opens first, as more and more recent runs are given up. Only those that lie in it then go.
        fewest = bisect_left(range(len(idle)), True, key=lambda count: self._gap(rows, set(idle[:count])) is not None)
        if (first := self._gap(rows, set(idle[:fewest]))) is None:
            return False
        for other in idle[:fewest]:
            if self._runs[other].first < first + rows and first < self._runs[other].end:
                del self._runs[other]
        self._runs[key] = _Run(first, first + rows)
        return True

    def _gap(self, rows: int, ignored: set[Hashable]) -> int | None:
        """The first row of the first gap that is long enough."""
        start = 0
        for first, end in sorted((run.first, run.end) for key, run in self._runs.items() if key not in ignored):
            if first - start >= rows:
                break
            start = end
        return start if start + rows <= self._rows else None
