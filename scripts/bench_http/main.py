"""The command line."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from . import __doc__ as description
from .client import Client
from .endpoint import Endpoint
from .errors import BenchError
from .figures import Row
from .loads import Loads
from .neighbour import Neighbour
from .tables import tables

_LONGEST_MESSAGE = 600  # an error may quote a whole web page


def main() -> None:
    args = _arguments()
    api_key = (os.environ.get("OPENAI_API_KEY", "") if args.api_key is None else args.api_key).strip()
    try:
        _report(Client(Endpoint(args.url, api_key), args.model, args.extra_body), args)
    except BenchError as error:
        sys.exit(f"bench-http: {_printable(str(error), api_key)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _report(client: Client, args: argparse.Namespace) -> None:
    """What was measured is printed even if a later part fails."""
    loads = Loads(client, max(args.prompt_tokens if args.lanes else 0, *args.first_token, *args.prefill_load, 0))
    sections: dict[str, list[Row]] = {"first_token": [], "results": [], "prefill_load": []}
    try:
        for name, row in _measure(client, loads, args):
            sections[name].append(row)
    finally:
        if any(sections.values()):
            whole = {"model": client.model, **sections, "warnings": loads.warnings()}
            print(json.dumps(whole, indent=2) if args.json else tables(client.model, sections), flush=True)
            for warning in loads.warnings():
                print(f"bench-http: warning: {warning}", file=sys.stderr)


def _measure(client: Client, loads: Loads, args: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    with ExitStack() as stack:
        completed = stack.enter_context(Neighbour(client).running()).completed if args.count_load else lambda: 0
        for length in args.first_token:
            yield "first_token", loads.first_token(length, args.requests)
        for lanes in args.lanes:
            before = completed()
            row = loads.decode(lanes, args.prompt_tokens, args.tokens, args.runs)
            yield "results", row | ({"count_requests": completed() - before} if args.count_load else {})
        for length in args.prefill_load:
            yield "prefill_load", loads.pause(length, args.tokens, args.runs)
        completed()  # raises if the load did not last


def _printable(message: str, api_key: str) -> str:
    """One short line. A server may repeat the key in its refusal, as it is or as JSON spells it."""
    if api_key:
        escaped = json.dumps(api_key)[1:-1]
        for spelling in (escaped.replace("/", "\\/"), escaped, api_key):
            message = message.replace(spelling, "***")
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in message).split())
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]}..."


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench-http", description=description)
    add = parser.add_argument
    add("url", metavar="URL", help="the server, with or without /v1, such as http://127.0.0.1:8080")
    add("--model", metavar="NAME", help="needed unless the server lists exactly one")
    add("--api-key", metavar="KEY", help="sent as a bearer token (default: $OPENAI_API_KEY)")
    add("--extra-body", type=_json_object, default={}, metavar="JSON", help="more fields for each request")
    add("--first-token", type=_numbers, default=[], metavar="LIST", help="time it at these prompt lengths")
    add("--requests", type=_positive, default=20, metavar="N", help="for each of those lengths (default: 20)")
    add(
        "--lanes",
        type=_numbers,
        default=[1],
        metavar="LIST",
        help="requests at once, such as 1,8, or none (default: 1)",
    )
    add("--prompt-tokens", type=_positive, default=1024, metavar="P", help="each lane's prompt (default: 1024)")
    add("--tokens", type=_positive, default=256, metavar="N", help="the longest reply (default: 256)")
    add("--runs", type=_positive, default=3, metavar="N", help="for --lanes and --prefill-load (default: 3)")
    add("--count-load", action="store_true", help="meanwhile, post 1 MB prompts to count_tokens")
    add("--prefill-load", type=_numbers, default=[], metavar="LIST", help="time a stream's pauses during such prompts")
    add("--json", action="store_true", help="print JSON in place of the tables")
    args, unknown = parser.parse_known_args()
    if unknown:  # only the first is named, since a misspelt flag may be followed by the key
        parser.error(f"unrecognized argument: {unknown[0].partition('=')[0]}")
    if not (args.first_token or args.lanes or args.prefill_load):
        parser.error("--lanes none needs --first-token or --prefill-load")
    return args


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _numbers(text: str) -> list[int]:
    return [] if text == "none" else [_positive(number) for number in text.split(",")]


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("not a JSON object")
    return value
