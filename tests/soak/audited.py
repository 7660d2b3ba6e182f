"""`ninfer-serve` with one more route, /audit, which tells what the server holds once it has come to rest.

Its sockets also have small buffers. Loopback's own take megabytes, so no reader could be slow enough to be waited for.
"""

import asyncio
import gc
import os
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ninfer_server import main
from ninfer_server.api.app import App
from ninfer_server.http.connection import Connection
from ninfer_server.http.content import json_response

_SEND_BUFFER = 4096
_SETTLING_SECONDS = 60  # for the requests of clients that have left


def is_at_rest(core):
    """A reply can end before the step that was queued behind it, which keeps the lane and its pages until then."""
    return not (core.running or core.waiting or core._scheduler.running)


def stray_blocks(core):
    """In the device's pool and the host's: those whose holds are not those of the checkpoints that own them."""
    tiers, stray = core._caching.tiers, 0
    for tier, pool in tiers.pools.items():
        places = [checkpoint.places[tier] for checkpoint in tiers.tree if tier in checkpoint.places]
        owners = Counter(block for place in places for block in place.pages + place.state)
        stray += sum(holds != owners[block] for block, holds in enumerate(pool.holds))
        stray += abs(pool.size - pool.free - len(owners))
    return stray


def resident_bytes(process):
    """With its children, such as the worker that prepares large requests."""
    folder = Path(f"/proc/{process}")
    children = [child for file in folder.glob("task/*/children") for child in file.read_text().split()]
    pages = int((folder / "statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident_bytes, children))


def own_threads():
    """Without io_uring's, which the kernel starts and ends as it sees fit."""
    count = 0
    for file in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            count += not file.read_text().startswith("iou-")
    return count


def audit(service, pool):
    core, deadline = service.core, time.monotonic() + _SETTLING_SECONDS
    while (len(pool.connections) > 1 or not is_at_rest(core)) and time.monotonic() < deadline:
        time.sleep(0.01)
    core.flush_cache()
    gc.collect()
    scheduler, device = core._scheduler, core.device
    held = {
        "connections": len(pool.connections) - 1,
        "bytes of bodies": pool.buffered,
        "bytes of media": service.media_library.live_bytes,
        "requests": core.running + core.waiting,
        "lanes": scheduler.limits.lanes - len(scheduler._free_slots),
        "pages of lanes": scheduler.pages.most - scheduler.pages.spare,
        "blocks": core.inspect(lambda _: stray_blocks(core)),
    }
    sizes = {
        "host bytes": resident_bytes(os.getpid()),
        "device bytes": core.inspect(lambda _: device.total_bytes - device.free_bytes()) if device.is_gpu else 0,
        "Python objects": sys.getallocatedblocks(),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": own_threads(),
    }
    return {"held": held, "sizes": sizes}


class AuditedApp(App):
    def __init__(self, context, **options):
        super().__init__(context, **options)
        self._service = context.service

    async def respond(self, request):
        if request.path != "/audit":
            return await super().respond(request)
        found = await asyncio.to_thread(audit, self._service, NarrowConnection.pool)
        return json_response(found | {"waits for readers": NarrowConnection.waits})


class NarrowConnection(Connection):
    pool, waits = None, 0

    def connection_made(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        NarrowConnection.pool = self._pool
        super().connection_made(transport)

    def pause_writing(self):
        NarrowConnection.waits += 1
        super().pause_writing()


if __name__ == "__main__":
    main.App, sys.modules["ninfer_server.http.server"].Connection = AuditedApp, NarrowConnection
    sys.exit(main.main())
