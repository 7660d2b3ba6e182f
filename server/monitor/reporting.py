"""The periodic line of statistics, from a thread of its own, so that a stalled terminal does not stall clients."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import summary
from .snapshots import Monitor, Snapshot

_CLOSING_SECONDS = 1.0

log = logging.getLogger("ninfer")


@contextmanager
def reporting(monitor: Monitor, seconds: float) -> Iterator[None]:
    """Also marks the server's start and stop in the request log. With 0 seconds, it does no more than that."""
    stop = threading.Event()
    arguments = monitor, monitor.snapshot(), seconds, stop
    thread = threading.Thread(target=_report, args=arguments, name="ninfer-statistics", daemon=True)
    monitor.ledger.log("server_start", **monitor.info())
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_CLOSING_SECONDS)
        monitor.ledger.log("server_stop", ready=monitor.snapshot()["ready"])


def _report(monitor: Monitor, before: Snapshot, seconds: float, stop: threading.Event) -> None:
    while seconds and not stop.wait(min(seconds, threading.TIMEOUT_MAX)):
        after = monitor.snapshot()
        change, before = summary.interval(before, after), after
        if not summary.is_quiet(change):
            monitor.ledger.log("throughput", **change)
            log.info("%s", summary.line(change))
