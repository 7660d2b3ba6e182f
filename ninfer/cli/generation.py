"""The flags that say how to answer: for `ninfer` its one request, and for `ninfer-serve` the defaults of all."""

import argparse
from dataclasses import fields

from ..chat.request import ChatOptions
from ..chat.service import ChatService
from .options import engine_options


def open_service(args: argparse.Namespace) -> ChatService:
    """Load the model as the engine and generation flags say."""
    flags = {**vars(args), "logit_bias": dict(args.logit_bias) if args.logit_bias else None}
    defaults = ChatOptions(**{field.name: flags.get(field.name) for field in fields(ChatOptions)})
    return ChatService(args.model, engine_options(args), template=args.chat_template, defaults=defaults)
