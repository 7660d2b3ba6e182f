"""The flags that say how to answer: for `ninfer` its one request, and for `ninfer-serve` the defaults of all."""

import argparse
from dataclasses import fields
from pathlib import Path

from ..chat.request import EFFORTS, ChatOptions
from ..chat.service import ChatService
from .options import count, engine_options


def _seed(text: str) -> int | None:
    return None if text == "random" else count(text)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a token id and a bias, such as 1234=-5") from None


def add_generation_options(parser: argparse.ArgumentParser, *, seed: str) -> None:
    add = parser.add_argument_group("generation", "What is not given follows the model's recommendation.").add_argument
    switch = argparse.BooleanOptionalAction
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template in place of the model's own")
    add("--max-tokens", type=count, metavar="N", help="the longest reply (default: up to the context limit)")
    add("--thinking", dest="enable_thinking", action=switch, help="reason before answering")
    add("--preserve-thinking", action=switch, help="keep the reasoning of earlier turns in the prompt")
    add("--reasoning-effort", choices=EFFORTS, metavar="LEVEL", help=", ".join(EFFORTS))
    add("--thinking-budget", type=count, metavar="N", help="tokens of reasoning, after which the model must answer")
    add("--temperature", type=float, metavar="X", help="0 to 2; 0 always takes the best token")
    add("--top-k", type=count, metavar="N", help="0 is no limit")
    add("--top-p", type=float, metavar="X", help="0 to 1")
    add("--min-p", type=float, metavar="X", help="0 to 1")
    add("--presence-penalty", type=float, metavar="X", help="-2 to 2")
    add("--frequency-penalty", type=float, metavar="X", help="-2 to 2")
    add("--repetition-penalty", type=float, metavar="X", help="0.01 to 10; 1 is none")
    add("--logit-bias", type=_bias, action="append", metavar="ID=X", help="add X to a token's logit; may be repeated")
    add("--min-tokens", type=count, metavar="N", help="the shortest reply")
    add("--ignore-eos", action=switch, help="never end the turn, and run to --max-tokens")
    add("--seed", type=_seed, default=seed, metavar="N|random", help=f"default: {seed}")
    add("--stop", action="append", metavar="TEXT", help="end the answer before this text; may be repeated")


def open_service(args: argparse.Namespace) -> ChatService:
    """Load the model as the engine and generation flags say."""
    flags = {**vars(args), "logit_bias": args.logit_bias and dict(args.logit_bias)}
    defaults = ChatOptions(**{field.name: flags.get(field.name) for field in fields(ChatOptions)})
    return ChatService(args.model, engine_options(args), template=args.chat_template, defaults=defaults)
