"""The time limit."""

import time
from collections.abc import Callable


class OutOfTimeError(Exception):
    pass


class Deadline:
    def __init__(self, seconds: float, now: Callable[[], float] = time.perf_counter) -> None:
        self.now = now
        self._end = now() + seconds

    @property
    def left(self) -> float:
        return max(self._end - self.now(), 0.0)

    def need(self, seconds: float = 0.0) -> None:
        """For before work that cannot be interrupted."""
        if self.left <= seconds:
            raise OutOfTimeError

    def part(self, share: float) -> "Deadline":
        """Of what is left."""
        return Deadline(self.left * share, self.now)
