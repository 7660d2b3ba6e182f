"""`ninfer`: answer one prompt. The answer goes to stdout, and everything else to stderr."""

import argparse
import json
import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ..chat.checkpoint import read_text
from ..chat.reply import Delta, Reply
from ..chat.request import ChatRequest, Constraint
from ..errors import RequestError
from .generation import add_generation_options, open_service
from .options import add_engine_options, run_command

log = logging.getLogger("ninfer")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ninfer",
        usage="%(prog)s MODEL (--prompt TEXT | --messages FILE) [flags]",
        description="Answer one prompt. The answer goes to stdout; reasoning, progress and timings go to stderr.",
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--prompt", metavar="TEXT", help="the user's message")
    add("--messages", type=Path, metavar="FILE", help="JSON: a list of messages, or an object with messages and tools")
    add = parser.add_argument_group("what the answer must be").add_mutually_exclusive_group().add_argument
    add("--json-object", action="store_true", help="any JSON object")
    add("--json-schema-file", type=Path, metavar="FILE", help="JSON that fits this JSON Schema")
    add("--grammar-file", type=Path, metavar="FILE", help="text of this GBNF grammar, from its rule `root`")
    add("--regex", metavar="PATTERN", help="text that this matches as a whole")
    add("--choice", action="append", metavar="TEXT", help="one of these texts; repeat the flag for each")
    add_engine_options(parser)
    add_generation_options(parser, seed="0")
    return run_command(parser, _answer, argv)


def _answer(args: argparse.Namespace) -> None:
    given = _read_json(args.messages) if args.messages else [{"role": "user", "content": args.prompt}]
    conversation = given if isinstance(given, dict) else {"messages": given}
    request = ChatRequest(conversation.get("messages", ()), conversation.get("tools"), constraint=_constraint(args))
    with closing(open_service(args)) as service, closing(service.stream(request)) as deltas:
        _show(deltas)


def _constraint(args: argparse.Namespace) -> Constraint | None:
    if args.json_schema_file:
        return Constraint("json_schema", _read_json(args.json_schema_file), "--json-schema-file")
    if args.grammar_file:
        return Constraint("grammar", read_text(args.grammar_file), "--grammar-file")
    if args.regex is not None:
        return Constraint("regex", args.regex, "--regex")
    if args.choice:
        return Constraint("choice", args.choice, "--choice")
    return Constraint("json_object", None, "--json-object") if args.json_object else None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # which also reads the UTF-16 that PowerShell writes
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}") from None


def _show(deltas: Iterable[Delta]) -> None:
    in_reasoning = False
    for delta in deltas:
        if delta.reasoning:
            in_reasoning = True
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if in_reasoning and (delta.content or delta.reply):
            in_reasoning = False
            print("\n", file=sys.stderr)
        print(delta.content, end="", flush=True)
        if delta.reply:
            _show_ending(delta.reply)


def _show_ending(reply: Reply) -> None:
    if reply.content or not reply.tool_calls:
        print(flush=True)
    for call in reply.tool_calls:
        if call.complete:
            print(
                json.dumps({"name": call.name, "arguments": json.loads(call.arguments)}, ensure_ascii=False), flush=True
            )
        else:
            log.warning("the reply ended inside a call to %s", call.name)
    log.info(_summary(reply))


def _summary(reply: Reply) -> str:
    drafts = f"drafts: {reply.draft_n_accepted} of {reply.draft_n} accepted; " if reply.draft_n else ""
    cached = f"{reply.cached_tokens} cached, " if reply.cached_tokens else ""
    return (
        f"prompt: {cached}{len(reply.prompt_ids) - reply.cached_tokens} tokens at {reply.prompt_rate:.1f} tok/s; "
        f"output: {len(reply.output_ids)} tokens at {reply.decode_rate:.1f} tok/s; "
        f"{drafts}finish: {reply.finish_reason}"
    )


if __name__ == "__main__":
    sys.exit(main())
