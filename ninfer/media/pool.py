"""Threads whose work can be cancelled even after it has begun."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

from ..errors import NInferError
from .deadline import Checkpoint

Result = TypeVar("Result")

_CLOSED = "the engine is closed"


class Pool:
    def __init__(self, threads: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._closed = False

    def submit(self, work: Callable[[Checkpoint], Result]) -> Future[Result]:
        """The future stays pending until it is done, so `cancel` succeeds and ends the work at its next checkpoint."""
        future: Future[Result] = Future()
        try:
            self._executor.submit(self._run, work, future)
        except RuntimeError:
            future.set_exception(NInferError(_CLOSED))
        return future

    def close(self) -> None:
        self._closed = True
        self._executor.shutdown(wait=False)

    def _run(self, work: Callable[[Checkpoint], Result], future: Future[Result]) -> None:
        def checkpoint() -> None:
            if self._closed:
                raise NInferError(_CLOSED)
            if future.cancelled():
                raise CancelledError

        try:
            checkpoint()
            result = work(checkpoint)
        except BaseException as error:
            if isinstance(error, NInferError):  # its frames would keep the file and the pixels, uncounted
                error.__traceback__ = error.__context__ = None
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        else:
            if future.set_running_or_notify_cancel():
                future.set_result(result)
