"""Reads counts that come by a copy from the device, without hanging if the device has."""

import threading
from collections.abc import Callable

from ..offload.stats import ExpertStats

_PATIENCE_SECONDS = 0.1


class ExpertReader:
    """Any thread may call it."""

    def __init__(self, ask: Callable[[], ExpertStats]) -> None:
        self._ask = ask
        self._latest = ExpertStats()
        self._lock = threading.Lock()
        self._asking: threading.Thread | None = None

    def read(self) -> ExpertStats:
        """If the answer is late, the last one must do."""
        with self._lock:
            asking = self._asking
            if not (asking and asking.is_alive()):
                asking = self._asking = threading.Thread(target=self._refresh, name="ninfer-counts", daemon=True)
                asking.start()
        asking.join(_PATIENCE_SECONDS)
        return self._latest

    def _refresh(self) -> None:
        self._latest = self._ask()
