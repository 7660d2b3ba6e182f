"""`ninfer-serve`: serve one model over HTTP."""

import argparse
import asyncio
import gc
import logging
import os
import re
import resource
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing

from ninfer.cli.generation import add_generation_options, open_service
from ninfer.cli.options import add_engine_options, count, positive, run_command, size
from ninfer.errors import NInferError

from .api.app import App
from .api.context import Context
from .http.access import ApiKey
from .http.limits import Limits
from .http.server import BACKLOG, serve

KEY_VARIABLE = "NINFER_API_KEY"
_OTHER_FILES = 256  # descriptors for everything but connections

log = logging.getLogger("ninfer")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), run, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ninfer-serve",
        usage="%(prog)s MODEL [flags]",
        description="Serve a model with OpenAI's and Anthropic's APIs.",
    )
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=count, default=8080, help="0 takes any free port (default: %(default)s)")
    add("--model-id", metavar="NAME", help="what clients call the model (default: its own name)")
    add("--api-key", type=_api_key, default=os.environ.get(KEY_VARIABLE), metavar="KEY", help=f"or set {KEY_VARIABLE}")
    add("--cors", action=argparse.BooleanOptionalAction, help="let web pages of any origin call the server")
    add(
        "--responses-events",
        choices=("openai", "open-responses"),
        default="openai",
        help="whose names the reasoning events of a Responses stream have (default: %(default)s)",
    )
    for flag, kind, default, metavar, meaning in (
        ("--max-request-size", size, _in_mib(Limits.max_body), "SIZE", "of a body"),
        ("--max-connections", positive, Limits.max_connections, "N", "open at once"),
        ("--drain-timeout", _seconds, f"{Limits.drain_seconds:g}s", "TIME", "for open requests after SIGTERM"),
        ("--response-store-max-records", count, Context.store_max_records, "N", "stored responses"),
        ("--response-store-max-size", size, _in_mib(Context.store_max_size), "SIZE", "of them all"),
    ):
        add(flag, type=kind, default=default, metavar=metavar, help=f"{meaning} (default: {default})")
    for name in ("max_request", "response_store_max"):  # as older scripts spell the two sizes
        flag = f"--{name.replace('_', '-')}-mib"
        add(flag, dest=f"{name}_size", type=_mebibytes, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    add_engine_options(parser, lanes=4, queue=256, prefix_reuse=True)
    add_generation_options(parser, seed="random")
    return parser


def _in_mib(size: int) -> str:
    return f"{size >> 20}MiB"


def _mebibytes(text: str) -> int:
    return count(text) << 20


def _api_key(text: str) -> ApiKey:
    # An empty key is most likely an unset shell variable, and must not leave the server open.
    if not text or text != text.strip():
        raise argparse.ArgumentTypeError(f"the key, here or in {KEY_VARIABLE}, is empty or has white space at an end")
    return ApiKey(text)


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)(ms|s)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 30s or 500ms")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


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
    with _listen(args.host, args.port) as listener, closing(open_service(args)) as service:
        service.warm_up()
        context = Context(
            service,
            model_id=args.model_id or service.name,
            alias=None if os.path.exists(os.path.expanduser(args.model)) else args.model,
            store_max_records=args.response_store_max_records,
            store_max_size=args.response_store_max_size,
            open_responses_events=args.responses_events == "open-responses",
        )
        app = App(context, api_key=args.api_key, cors=bool(args.cors))
        # A full collection holds up every stream while it walks the heap, so leave out all that has been loaded.
        gc.freeze()
        if on_ready:
            on_ready(context, listener.getsockname()[1])
        asyncio.run(_serve(listener, app, _limits(args), context.model_id))


def _listen(host: str, port: int) -> socket.socket:
    if port > 65535:
        raise NInferError(f"--port must be at most 65535, not {port}")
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
