"""Ends long work: at a time, or when the library closes."""

import threading
import time

from ..errors import NInferError
from .error import MediaError

_LONGEST_WAIT = 0.2


class Deadline:
    def __init__(self, seconds: float, work: str, code: str, closed: threading.Event) -> None:
        self._end = time.monotonic() + seconds
        self._complaint = f"{work} took more than {seconds:g} s", code
        self._closed = closed

    def left(self) -> float:
        """The seconds that remain. Raises if there are none."""
        if self._closed.is_set():
            raise NInferError("the engine is closed")
        if (seconds := self._end - time.monotonic()) <= 0:
            raise MediaError(*self._complaint)
        return seconds

    def slice(self) -> float:
        """How long to block before asking again."""
        return min(self.left(), _LONGEST_WAIT)
