"""Small artifacts, and ways to read them without an engine."""

import functools
import json
from contextlib import contextmanager

import pytest

from ninfer.chat import stand_in
from ninfer.engine.options import EngineOptions
from ninfer.engine.speculation import open_drafter, with_drafter
from ninfer.errors import ModelError
from ninfer.models.config import Config
from ninfer.weights.source import open_source
from tests.chat.fakes import byte_tokenizer
from tests.models.building import building

from . import recipes
from .inventory import Inventory
from .writer import encode_model

EVERYTHING = ("mtp", "vision", "dflash", "dflash2")
RESOURCES = {
    "tokenizer.json": byte_tokenizer(vision=True).to_str().encode(),
    "tokenizer_config.json": b'{"eos_token": "<|im_end|>"}',
    "chat_template.jinja": stand_in.TEMPLATE.encode(),
    "generation_config.json": b'{"eos_token_id": [256, 258], "temperature": 0.5}',
}


@functools.cache
def _small(recipe, components, proposal_rows, text):
    format_of = recipes.FORMATS.get(recipe) or recipes.formats(("", recipe))
    configs = recipes.small_configs(*components, **dict(text))
    inventory = Inventory(configs, format_of, proposal_rows=proposal_rows, joined_controls="nvfp4" in recipe)
    directory, payload, values = encode_model(inventory, RESOURCES, recipes.random_sources(inventory))
    return json.dumps(directory), bytes(payload), values


def small(recipe="qwen3_8_27b", components=EVERYTHING, proposal_rows=128, **text):
    """As `encode_model`. `recipe` is an official one, or a format for every matrix."""
    directory, payload, values = _small(recipe, components, proposal_rows, tuple(text.items()))
    return json.loads(directory), bytearray(payload), values


def object_of(directory, id):
    return next(entry for entry in directory["objects"] if entry["id"] == id)


def configs_of(directory):
    return {name: component["config"] for name, component in directory["components"].items()}


@contextmanager
def planning(path, spec="mtp", token_count=None, **options):
    """The model, its way of drafting and their loader, with nothing allocated."""
    source, options = open_source(str(path)), EngineOptions(spec=spec, **options)
    with building(source.config, source.open_checkpoint()) as (model, loader):
        config, drafter = Config.of_text_model(source.config), open_drafter(source, options)
        yield model, with_drafter(drafter, config, loader, model, options, token_count or model.head.outputs), loader


def plan(path, spec="mtp", **options):
    with planning(path, spec, **options) as planned:
        return planned


def refusal(path, action=plan):
    with pytest.raises(ModelError) as caught:
        action(path)
    [line] = str(caught.value).splitlines()
    return line
