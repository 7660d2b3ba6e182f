"""Qwen3: Llama's layout, with a norm on each query and key head."""

from functools import partial

from ..weights.loader import Loader
from .config import Config
from .decoder import Decoder
from .formats import UNQUANTIZED, StateFormats
from .parts import Parts


def build(config: Config, loader: Loader, formats: StateFormats = UNQUANTIZED) -> Decoder:
    parts = Parts(config, loader, formats)
    return parts.decoder({"full_attention": partial(parts.attention, head_norms=True)})
