"""`ninfer-serve`: serve one model over HTTP."""

import argparse
import asyncio
import logging
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import closing

from ninfer.cli.generation import add_generation_options, open_service
from ninfer.cli.options import add_engine_options, count, run_command, size
from ninfer.errors import NInferError

from .api.app import App
from .api.context import Context
from .http.connection import Connection

_BACKLOG = 1024

log = logging.getLogger("ninfer")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ninfer-serve", usage="%(prog)s MODEL [flags]", description="Serve a model with OpenAI's chat API."
    )
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=count, default=8080, help="0 takes any free port (default: %(default)s)")
    add("--model-id", metavar="NAME", help="what clients call the model (default: its own name)")
    add("--max-request-size", type=size, default="384MiB", metavar="SIZE", help="of a body (default: %(default)s)")
    add_engine_options(parser, lanes=4, queue=256)
    add_generation_options(parser, seed="random")
    return run_command(parser, _run, argv)


def _run(args: argparse.Namespace) -> None:
    # The port comes first, so that a taken one is not discovered after minutes of loading.
    with _listen(args.host, args.port) as listener, closing(open_service(args)) as service:
        service.worker.start()  # ahead of the first long prompt
        model_id = args.model_id or service.name
        host, port = listener.getsockname()[:2]
        log.info("serving %s at http://%s:%d/v1", model_id, f"[{host}]" if ":" in host else host, port)
        hub_id = None if os.path.exists(os.path.expanduser(args.model)) else args.model
        asyncio.run(_serve(listener, App(Context(service, model_id, hub_id)), args.max_request_size))


def _listen(host: str, port: int) -> socket.socket:
    if port > 65535:
        raise NInferError(f"--port must be at most 65535, not {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError):
        raise NInferError(f"--host {host!r} is not a known address") from None
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise NInferError(f"cannot listen on {host}:{port}: {reason}; choose another --port or --host") from None
    # Connections inherit this. Without it, a token could wait for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def _serve(listener: socket.socket, app: App, max_body: int) -> None:
    loop = asyncio.get_running_loop()
    # Not serve_forever, which when interrupted waits for every idle client to hang up.
    with closing(await loop.create_server(lambda: Connection(app, max_body), sock=listener, backlog=_BACKLOG)):
        await loop.create_future()


if __name__ == "__main__":
    sys.exit(main())
