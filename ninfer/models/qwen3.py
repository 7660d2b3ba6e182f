"""Qwen3: Llama's layout, with a norm on each query and key head."""

from functools import partial

from ..weights.loader import Loader
from .config import Config
from .decoder import Decoder
from .parts import Parts


def build(config: Config, loader: Loader) -> Decoder:
    parts = Parts(config, loader)
    return parts.decoder({"full_attention": partial(parts.attention, head_norms=True)})
