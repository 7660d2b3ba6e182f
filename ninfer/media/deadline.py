"""Ends long work: at a time, or when nobody wants it any more."""

import time
from collections.abc import Callable

from .error import MediaError

Checkpoint = Callable[[], None]  # raises if the work is no longer wanted

_LONGEST_WAIT = 0.2


class Deadline:
    def __init__(self, start: float, seconds: float, work: str, code: str, checkpoint: Checkpoint) -> None:
        self._end = start + seconds
        self._complaint = f"{work} took more than {seconds:g} s", code
        self._checkpoint = checkpoint

    def left(self) -> float:
        """The seconds that remain. Raises if there are none."""
        self._checkpoint()
        if (seconds := self._end - time.monotonic()) <= 0:
            raise MediaError(*self._complaint)
        return seconds

    def slice(self) -> float:
        """How long to block before asking again."""
        return min(self.left(), _LONGEST_WAIT)
