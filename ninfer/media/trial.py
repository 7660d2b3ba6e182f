"""A program: demuxes its standard input, and ends itself if that takes too much memory. See containers.py.

It is run by its path and imports nothing of NInfer, so that it starts quickly.
"""

import json
import mmap
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

TOO_MUCH_MEMORY = 3


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _main(allowance: int, options: dict[str, str]) -> None:
    import av

    limit = _resident() + allowance

    def check() -> None:
        if _resident() > limit:
            os._exit(TOO_MUCH_MEMORY)

    def watch() -> None:
        # Not a resource limit: FFmpeg carries on after a failed allocation, so the file would seem harmless.
        while True:
            check()
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    # The parent will meet any error again, and explain it.
    with suppress(Exception), av.open(sys.stdin.buffer, "r", "mov", container_options=options) as container:
        for _ in container.demux():
            pass
        check()
    os._exit(0)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
