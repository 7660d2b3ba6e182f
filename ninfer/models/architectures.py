"""Picks the architecture that a config names."""

from collections.abc import Callable

from ..errors import ModelError
from ..weights.loader import Loader
from . import llama, qwen3, qwen3_5, qwen3_5_moe, qwen4_exp
from .config import Config
from .decoder import Decoder
from .formats import StateFormats

Builder = Callable[[Config, Loader, StateFormats], Decoder]

_BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(qwen3_5.MODEL_TYPES, qwen3_5.build),
    **dict.fromkeys(qwen3_5_moe.MODEL_TYPES, qwen3_5_moe.build),
    **dict.fromkeys(qwen4_exp.MODEL_TYPES, qwen4_exp.build),
    "qwen3": qwen3.build,
    "llama": llama.build,
}


def builder_for(config: Config) -> Builder:
    model_type = str(config.get("model_type"))
    if model_type not in _BUILDERS:
        raise ModelError(f"unknown architecture '{model_type}'; NInfer runs {', '.join(_BUILDERS)}")
    return _BUILDERS[model_type]
