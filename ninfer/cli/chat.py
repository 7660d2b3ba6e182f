"""`ninfer`: answer one prompt. The answer goes to stdout, and everything else to stderr."""

import argparse
import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing

from ..chat.reply import Delta, Reply
from ..chat.request import ChatRequest
from .generation import add_generation_options, open_service
from .options import add_engine_options, run_command

log = logging.getLogger("ninfer")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ninfer",
        usage="%(prog)s MODEL --prompt TEXT [flags]",
        description="Answer one prompt. The answer goes to stdout; reasoning, progress and timings go to stderr.",
    )
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the user's message")
    add_engine_options(parser)
    add_generation_options(parser, seed="0")
    return run_command(parser, _answer, argv)


def _answer(args: argparse.Namespace) -> None:
    request = ChatRequest([{"role": "user", "content": args.prompt}])
    with closing(open_service(args)) as service, closing(service.stream(request)) as deltas:
        _show(deltas)


def _show(deltas: Iterable[Delta]) -> None:
    in_reasoning = False
    for delta in deltas:
        if delta.reasoning:
            in_reasoning = True
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if in_reasoning and (delta.content or delta.reply):
            in_reasoning = False
            print("\n", file=sys.stderr)
        print(delta.content, end="\n" if delta.reply else "", flush=True)
        if delta.reply:
            log.info(_summary(delta.reply))


def _summary(reply: Reply) -> str:
    drafts = f"drafts: {reply.draft_n_accepted} of {reply.draft_n} accepted; " if reply.draft_n else ""
    return (
        f"prompt: {len(reply.prompt_ids)} tokens at {reply.prompt_rate:.1f} tok/s; "
        f"output: {len(reply.output_ids)} tokens at {reply.decode_rate:.1f} tok/s; "
        f"{drafts}finish: {reply.finish_reason}"
    )


if __name__ == "__main__":
    sys.exit(main())
