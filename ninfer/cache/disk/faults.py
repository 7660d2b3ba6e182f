"""One warning for a fault, however many files it spoils."""

import logging
import math
import threading
import time
from pathlib import Path

log = logging.getLogger("ninfer")

_DAMAGE_QUIET_SECONDS = 60


class Faults:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._quiet_until: dict[int | str | None, float] = {}

    def damaged(self, path: str | Path, cause: Exception | str) -> None:
        text = f"cannot be read: {cause.strerror}" if isinstance(cause, OSError) else cause
        self._warn("damage", _DAMAGE_QUIET_SECONDS, f"the disk cache file {path} {text}; its state will be recomputed")

    def failed(self, error: OSError) -> None:
        """A full disk stays full, so each cause is reported only once."""
        message = f"cannot use the disk cache in {self._directory}: {error.strerror or error}"
        self._warn(error.errno, math.inf, f"{message}; what it lacks will be recomputed")

    def _warn(self, kind: int | str | None, quiet_seconds: float, message: str) -> None:
        now = time.monotonic()
        with self._lock:
            repeated = now < self._quiet_until.get(kind, -math.inf)
            if not repeated:
                self._quiet_until[kind] = now + quiet_seconds
        log.log(logging.DEBUG if repeated else logging.WARNING, "%s", message)
