"""Tells a stuck engine from a slow one.

No time limit on a step could: an honest one takes 2 ms on a GPU, and many minutes on a slow CPU or from a slow disk.
So the limit is on how long requests may wait while nothing at all shows that they are being worked on.
"""

import os
import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

LOOKS = 20  # in the time that is allowed
_LEAST_SHARE = 0.02  # of one core, which tells computing from polling


class Signs(NamedTuple):
    progress: tuple[object, ...]  # counts that change only when work gets done
    computed_seconds: float = 0.0


class Verdict:
    """It counts looks and not seconds, so that a process that was suspended is not taken for stuck when it wakes."""

    def __init__(self, seconds: float) -> None:
        self._least_computed = _LEAST_SHARE * seconds
        self._last_alive: Signs | None = None
        self._still_looks = 0

    def is_stuck(self, signs: Signs | None) -> bool:
        """Takes the next look. None means that nothing is expected of the engine."""
        last = self._last_alive
        if (
            signs is None
            or last is None
            or signs.progress != last.progress
            or abs(signs.computed_seconds - last.computed_seconds) > self._least_computed  # it falls if a thread ends
        ):
            self._last_alive, self._still_looks = signs, 0
        else:
            self._still_looks += 1
        return self._still_looks >= LOOKS


def keep_watch(seconds: float, look: Callable[[], Signs | None], ended: threading.Event) -> bool:
    """Returns True once the engine is stuck, or False once it has ended."""
    verdict = Verdict(seconds)
    while not ended.wait(seconds / LOOKS):
        if verdict.is_stuck(look()):
            return True
    return False


def blocks_read() -> int:
    """By this process from any disk, which includes the swap and files that are mapped."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def native_seconds() -> float:
    """The processor time of the threads that Python did not start. Those that it did may be busy with clients."""
    try:
        threads = set(map(int, os.listdir("/proc/self/task")))
    except OSError:  # too many open files, say; and in doubt the engine is working
        return time.process_time()
    seconds = 0.0
    for thread in threads - {each.native_id or 0 for each in threading.enumerate()}:
        with suppress(OSError):  # it has just ended
            seconds += time.clock_gettime(_clock_of(thread))
    return seconds


def _clock_of(thread: int) -> int:
    """Linux's name for the clock of a thread's processor time."""
    return ~thread << 3 | 6
