"""Llama, and the models that share its layout, such as SmolLM2."""

from ..weights.loader import Loader
from .config import Config
from .decoder import Decoder
from .formats import UNQUANTIZED, StateFormats
from .parts import Parts


def build(config: Config, loader: Loader, formats: StateFormats = UNQUANTIZED) -> Decoder:
    parts = Parts(config, loader, formats)
    return parts.decoder({"full_attention": parts.attention})
