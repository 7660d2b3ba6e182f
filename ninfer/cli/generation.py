"""The flags that say how to answer: for `ninfer` its one request, and for `ninfer-serve` the defaults of all."""

import argparse
from dataclasses import fields

from ..chat.request import ChatOptions
from ..chat.service import ChatService
from ..chat.vision import VisionOptions
from .options import engine_options


def open_service(args: argparse.Namespace, *, for_strangers: bool = False) -> ChatService:
    """Load the model as the engine and generation flags say. Strangers may not name just any local file."""
    flags = {**vars(args), "logit_bias": dict(args.logit_bias) if args.logit_bias else None}
    defaults = ChatOptions(**{field.name: flags.get(field.name) for field in fields(ChatOptions)})
    media = {field.name: flags[field.name] for field in fields(VisionOptions) if field.name in flags}
    vision = VisionOptions(**media, any_path=not for_strangers)
    return ChatService(args.model, engine_options(args), template=args.chat_template, defaults=defaults, vision=vision)
