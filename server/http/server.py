"""All the connections of one listening socket: what they may take together, and how they end."""

import asyncio
import socket

from .connection import Connection, Pool
from .limits import Limits
from .messages import Application

BACKLOG = 4096
_POLL_SECONDS = 0.02


async def serve(listener: socket.socket, application: Application, limits: Limits, stop: asyncio.Event) -> int:
    """Serve until `stop` is set, then let open requests finish. Returns how many were cut off instead."""
    loop, pool = asyncio.get_running_loop(), Pool()
    acceptor = await loop.create_server(lambda: Connection(application, limits, pool), sock=listener, backlog=BACKLOG)
    try:
        await stop.wait()
        acceptor.close()
        pool.draining = True
        deadline = loop.time() + limits.drain_seconds
        while (busy := sum(connection.busy for connection in pool.connections)) and loop.time() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return busy
    finally:
        acceptor.close()
        await asyncio.gather(*[connection.cancel() for connection in pool.connections], return_exceptions=True)
