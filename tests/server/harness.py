"""Two ways to run the server on a free loopback port: in this process, and as the real command."""

import asyncio
import re
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import contextmanager

from ninfer_server.http.connection import Connection


@contextmanager
def serving(application, max_body=1 << 20):
    """Yields the port."""
    started = Future()

    async def serve():
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        server = await loop.create_server(lambda: Connection(application, max_body), "127.0.0.1", 0)
        started.set_result((server.sockets[0].getsockname()[1], lambda: loop.call_soon_threadsafe(stop.set)))
        await stop.wait()
        server.close()

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    port, stop = started.result()
    try:
        yield port
    finally:
        stop()
        thread.join()


@contextmanager
def ninfer_serve(model, *flags):
    """Yields the process and its base URL."""
    command = [sys.executable, "-m", "ninfer_server.main", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r"serving .* at (\S+)", log)):
                line = process.stderr.readline()
                assert line, f"the server ended:\n{log}"
                log += line
            yield process, ready[1]
        finally:
            process.kill()
