"""Runs a function in another process, so that it never holds this one's interpreter lock.

multiprocessing does not suit a library: forking is unsafe beside threads and CUDA, and spawning runs the user's script
again. This child is a plain interpreter that exchanges pickles over its standard streams, and it ends when its input
does, however the parent died.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, ParamSpec, TypeVar

from ..errors import NInferError, RequestError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Worker(Generic[Arguments, Result]):
    def __init__(self, build: Callable[[], Callable[Arguments, Result]]) -> None:
        """The child calls `build` once to get the function. It starts on first use, and again if it has died."""
        self._build = build
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._courier = ThreadPoolExecutor(1, "ninfer-worker")

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise NInferError("the engine is closed")
            if self._child is None or self._child.poll() is not None:
                self._stop()
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # Ctrl-C is for the parent
                )
                _send(self._child.stdin, pickle.dumps(self._build))
            return self._child

    def submit(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Future[Result]:
        return self._courier.submit(self._call, args, kwargs)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _call(self, *call: object) -> Result:
        try:
            pickle.dump(call, job := _Frames())
        except (RecursionError, pickle.PicklingError, TypeError, AttributeError):
            raise RequestError("messages and tools must be plain JSON values of modest depth", "messages") from None
        try:
            child = self.start()
            assert child.stdout
            _send(child.stdin, *job.frames)
            outcome: Result | Exception = pickle.load(child.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            with self._lock:
                self._stop()
            raise NInferError("the process that prepares prompts has stopped") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            # Leaving the block closes the pipes and reaps the child.
            with suppress(BrokenPipeError), child:
                child.kill()


class _Frames:
    """The pickler holds the interpreter lock throughout, so this lets go of it at each 64 KiB frame."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []

    def write(self, frame: bytes) -> None:
        self.frames.append(frame)
        time.sleep(0)


def _send(stream: Any, *frames: bytes) -> None:
    stream.writelines(frames)
    stream.flush()


def serve() -> None:
    """The child's whole life."""
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        # On a thread of its own, it notices the parent's death even in the middle of a job.
        try:
            while True:
                inbox.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        function = inbox.get()()
        while True:
            args, kwargs = inbox.get()
            try:
                outcome = function(*args, **kwargs)
            except Exception as error:
                outcome = error
            _send(sys.stdout.buffer, pickle.dumps(outcome))
    except Exception as error:
        print(f"the process that prepares prompts failed: {error}", file=sys.stderr)
        os._exit(1)  # an ordinary exit would abort on the lock that `listen` holds
