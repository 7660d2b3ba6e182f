"""`ninfer-serve`: serve one model over HTTP."""

import argparse
import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing

from ninfer.cli.catalog import SERVE
from ninfer.cli.generation import open_service
from ninfer.cli.options import run_command
from ninfer.cli.parser import CommandParser
from ninfer.errors import NInferError

from .api.app import App
from .api.context import Context
from .http.access import ApiKey
from .http.limits import Limits
from .http.server import BACKLOG, serve

_DEFAULTS = {"max_concurrency": "4", "max_pending_requests": "256", "prefix_reuse": "true", "seed": "random"}
_OTHER_FILES = 256  # descriptors for everything but connections

log = logging.getLogger("ninfer")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


def make_parser() -> CommandParser:
    return CommandParser(
        SERVE, _DEFAULTS, prog="ninfer-serve", description="Serve a model with OpenAI's and Anthropic's APIs."
    )


def _limits(args: argparse.Namespace) -> Limits:
    return Limits(
        max_body=args.max_request_size,
        max_buffered=max(Limits.max_buffered, 2 * args.max_request_size),
        max_connections=_reserve_connections(args.max_connections),
        drain_seconds=args.drain_timeout,
    )


def _reserve_connections(wanted: int) -> int:
    """Raise the limit on open files, which is often just 1024. Returns how many connections it has room for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(wanted + _OTHER_FILES, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, files), hard))
    room = max(files - _OTHER_FILES, 1)
    if room < wanted:
        log.warning("the limit of %d open files leaves room for only %d connections", hard, room)
    return room


def run(args: argparse.Namespace, on_ready: Callable[[Context, int], None] | None = None) -> None:
    """Serves until SIGTERM, and then closes the engine. `on_ready` is also told the port, and must not block."""
    # The port comes first, so that a taken one is not discovered after minutes of loading.
    with _listen(args.host, args.port) as listener, closing(open_service(args, for_strangers=True)) as service:
        service.warm_up()
        context = Context(
            service,
            model_id=args.model_id or service.name,
            alias=None if os.path.exists(os.path.expanduser(args.model)) else args.model,
            store_max_records=args.response_store_max_records,
            store_max_size=args.response_store_max_size,
            open_responses_events=args.responses_events == "open-responses",
        )
        app = App(context, api_key=ApiKey(args.api_key) if args.api_key else None, cors=bool(args.cors))
        # A full collection holds up every stream while it walks the heap, so leave out all that has been loaded.
        gc.freeze()
        if on_ready:
            on_ready(context, listener.getsockname()[1])
        asyncio.run(_serve(listener, app, _limits(args), context.model_id))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (socket.gaierror, UnicodeError):
        raise NInferError(f"--host {host!r} is not a known address") from None
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise NInferError(f"cannot listen on {host}:{port}: {reason}; choose another --port or --host") from None
    # Connections inherit this. Without it, a token could wait for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def _serve(listener: socket.socket, app: App, limits: Limits, model_id: str) -> None:
    stop = asyncio.Event()

    def drain() -> None:
        log.info("stopping: open requests have %g s to finish", limits.drain_seconds)
        stop.set()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain)
    host, port = listener.getsockname()[:2]
    log.info("serving %s at http://%s:%d/v1", model_id, f"[{host}]" if ":" in host else host, port)
    if unfinished := await serve(listener, app, limits, stop):
        log.warning("requests that were cut off: %d", unfinished)


if __name__ == "__main__":
    sys.exit(main())
