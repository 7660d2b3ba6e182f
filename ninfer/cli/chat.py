"""`ninfer`: answer one prompt. The answer goes to stdout, and everything else to stderr."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ..chat.attachments import Attachment
from ..chat.reply import Delta, Reply
from ..chat.request import ChatRequest, Constraint, ConstraintKind, Message, Reading
from ..errors import RequestError
from ..offload.stats import ExpertStats
from .catalog import CHAT
from .generation import open_service
from .messages_file import read_conversation
from .options import run_command
from .parser import CommandParser
from .user_files import read_json, read_text

log = logging.getLogger("ninfer")

_MEDIA = ("image", "video")
# The option that gives each kind, and what to make of its value.
_CONSTRAINTS: dict[ConstraintKind, tuple[str, Callable[[Any], Any]]] = {
    "json_object": ("json_object", lambda _: None),
    "json_schema": ("json_schema_file", read_json),
    "grammar": ("grammar_file", read_text),
    "regex": ("regex", str),
    "choice": ("choice", list),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = CommandParser(
        CHAT,
        prog="ninfer",
        usage="%(prog)s MODEL (--prompt TEXT | --messages FILE) [flags]",
        description="Answer one prompt. The answer goes to stdout; reasoning, progress and timings go to stderr.",
    )
    return run_command(parser, partial(_answer, parser), argv)


def _answer(parser: CommandParser, args: argparse.Namespace) -> None:
    if args.prompt is None and args.messages is None:
        parser.error("give --prompt or --messages")
    _check_alone(parser, args, [name for name in ("prompt", "messages") if getattr(args, name) is not None])
    if shown := [kind for kind in _MEDIA if getattr(args, kind)]:
        _check_alone(parser, args, [shown[0], "messages"] if args.messages else [])
    constraint = _constraint(parser, args)
    messages, tools = read_conversation(args.messages) if args.messages else (_from_user(args), None)
    reading = Reading(frozenset(args.stop_token_ids or ()), args.reasoning_stop or (), bool(args.raw_output))
    request = ChatRequest(messages, tools, constraint=constraint, reading=reading)
    with closing(open_service(args)) as service, closing(service.stream(request)) as deltas:
        before = service.core.expert_stats()
        try:
            _show(deltas, with_ids=args.print_token_ids)
        except RequestError as error:
            if args.messages and (error.field or "").startswith(("messages", "tools")):
                raise RequestError(f"{args.messages}: {error}") from None
            raise
        if before and (after := service.core.expert_stats()):
            log.info(_expert_summary(after - before))


def _from_user(args: argparse.Namespace) -> list[Message]:
    media = [
        Attachment(kind, {"url": source}, f"--{kind} {source:.200}")
        for kind in _MEDIA
        for source in getattr(args, kind) or ()
    ]
    return [{"role": "user", "content": [*media, args.prompt]}]


def _check_alone(parser: CommandParser, args: argparse.Namespace, names: Sequence[str]) -> None:
    if len(names) > 1:
        parser.error(f"{args.given[names[0]].origin} cannot be given with {args.given[names[1]].origin}")


def _constraint(parser: CommandParser, args: argparse.Namespace) -> Constraint | None:
    names = {kind: name for kind, (name, _) in _CONSTRAINTS.items() if getattr(args, name) not in (None, False, [])}
    if args.constraint and args.constraint not in names:
        if args.constraint != "json_object":
            needed = _CONSTRAINTS[args.constraint][0].replace("_", "-")
            parser.error(f"{args.given['constraint'].origin} {args.constraint} needs --{needed}, or its key")
        names["json_object"] = "constraint"
    _check_alone(parser, args, list(names.values()))
    for kind, name in names.items():
        return Constraint(kind, _CONSTRAINTS[kind][1](getattr(args, name)), args.given[name].origin)
    return None


def _show(deltas: Iterable[Delta], *, with_ids: bool) -> None:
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
            if with_ids:
                print("token ids:", *delta.reply.output_ids, file=sys.stderr)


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


def _expert_summary(stats: ExpertStats) -> str:
    hits = "" if stats.hit_rate is None else f"{stats.hit_rate:.1%} hits; "
    return (
        f"experts: {hits}{stats.computed_bytes / 1e9:.1f} GB computed by the CPU, "
        f"{stats.fetched_bytes / 1e9:.1f} fetched, {stats.streamed_bytes / 1e9:.1f} streamed, "
        f"{stats.promoted_bytes / 1e9:.1f} promoted, {stats.disk_bytes / 1e9:.1f} from disk"
    )


if __name__ == "__main__":
    sys.exit(main())
