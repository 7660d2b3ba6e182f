"""Keeps a worker on the checks, and outlives it, so that a kernel that crashes or hangs is reported by name."""

import multiprocessing
import signal
import time
from collections.abc import Sequence

from .report import Report, Result, Status
from .rig import Check
from .worker import Entering, Failure, Message, Opened, Which, work

_OPENING_SECONDS = 120  # the driver may first have to compile the kernels
_MOST_WORKERS = 4
_EXIT_SECONDS = 5


def self_test(which: Which, checks: Sequence[Check], patience_seconds: float = 30) -> Report:
    """A check that takes longer than `patience_seconds` in one mode has hung."""
    report, started = Report(), time.monotonic()
    for _ in range(_MOST_WORKERS):
        done = len(report.results)
        _watch_worker(which, checks[done:], report, patience_seconds)
        if len(report.results) in (done, len(checks)):
            break
    report.results += [Result(check.name, "not run") for check in checks[len(report.results) :]]
    report.seconds = time.monotonic() - started
    return report


def _watch_worker(which: Which, checks: Sequence[Check], report: Report, patience_seconds: float) -> None:
    """Adds its results to the report, and blames its end on the check that it had entered."""
    context = multiprocessing.get_context("spawn")
    messages, sender = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(which, checks, sender), daemon=True)
    worker.start()
    sender.close()
    left, mode = list(checks), None

    def blame(status: Status, reason: str) -> None:
        if mode is None:
            report.notes.append(f"The device could not be opened: {reason}")
        else:
            report.results.append(Result(left[0].name, status, reason=f"[{mode}] {reason}"))

    try:
        while left:
            seconds = _OPENING_SECONDS if mode is None else patience_seconds
            if not messages.poll(seconds):
                return blame("hung", f"no answer in {seconds:g} s")
            message: Message = messages.recv()
            match message:
                case Opened(machine, notes) if not report.machine:
                    report.machine, report.notes = machine, notes
                case Entering():
                    mode = message.mode
                case Result():
                    report.results.append(message)
                    left.pop(0)
                case Failure(reason):
                    return blame("failed", reason)
    except EOFError:
        worker.join(_EXIT_SECONDS)
        status = worker.exitcode or 0
        blame("crashed", str(signal.strsignal(-status)) if status < 0 else f"exit status {status}")
    finally:
        worker.kill()
        worker.join(_EXIT_SECONDS)  # a process that is stuck in the driver may never end
        messages.close()
