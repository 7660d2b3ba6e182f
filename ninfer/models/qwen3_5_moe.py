"""Qwen3.5 and 3.6 with a mixture of experts in place of each MLP."""

from functools import partial

from ..backend.operands import MOST_CHOSEN, MOST_EXPERTS
from ..weights.loader import Loader
from . import qwen3_5
from .config import Config
from .decoder import Decoder
from .formats import UNQUANTIZED, StateFormats
from .layers import Mixture
from .parts import Parts

MODEL_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")


def build(config: Config, loader: Loader, formats: StateFormats = UNQUANTIZED) -> Decoder:
    parts = qwen3_5.parts_of(config, loader, formats)
    return qwen3_5.decoder(parts, partial(mixture, parts))


def mixture(parts: Parts, block: str) -> Mixture:
    module, config, loader = f"{block}.mlp", parts.config, parts.loader
    config.choice("norm_topk_prob", True)
    config.choice("mlp_only_layers", [])
    config.choice("decoder_sparse_step", 1)
    count = config.at_most("num_experts", MOST_EXPERTS)
    return Mixture(
        *parts.layer_norm(f"{block}.post_attention_layernorm"),
        chosen=config.at_most("num_experts_per_tok", min(count, MOST_CHOSEN)),
        project=loader.joined({f"{module}.gate": count, f"{module}.shared_expert_gate": 1}, parts.hidden),
        routed=loader.experts(f"{module}.experts", count, config.size("moe_intermediate_size"), parts.hidden),
        shared=loader.swiglu(f"{module}.shared_expert", config.size("shared_expert_intermediate_size"), parts.hidden),
    )
