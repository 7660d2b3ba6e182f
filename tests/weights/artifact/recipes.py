"""The official artifacts' configs and choices of format, and a small model of the same kind."""

import re

import numpy as np

from .encoders import NVFP4, Q4, Q5, Q6, Q8, ROW_FP8
from .inventory import Inventory


def formats(*rules):
    """Each rule is a pattern and a format. The first match counts."""
    return lambda name: next(format for pattern, format in rules if re.search(pattern, name))


_AROUND_THE_TEXT = [
    ("^proposal", Q4),
    ("^(mtp|dflash)|merger", Q8),
    ("patch_embedding", Q6),
    ("^vision.*(query|key|value|fc1)", Q4),
    ("^vision", Q5),
]
_TABLES = "token_embedding|output_head"
_INTEGER_LAYERS = [("(query|key|mlp/gate|mlp/up)$", Q4), ("", Q5)]
_WIDE_IN_3_6 = r"/(3|7|11|15|19|23)/attention/(query|key|gate|value)|/(3|7)/attention/output|/4/gdn/output"
_EXPERTS = [(r"experts/.*(gate|up)$", Q4), (r"/(34|38|39)/moe/experts", Q6), ("experts", Q5)]
FORMATS = {
    "qwen3_6_27b": formats(*_AROUND_THE_TEXT, (_TABLES, Q6), *_INTEGER_LAYERS),
    "qwen3_8_27b": formats(*_AROUND_THE_TEXT, (_TABLES, Q8), *_INTEGER_LAYERS),
    "qwen3_6_27b_nvfp4": formats(*_AROUND_THE_TEXT, (_TABLES, Q8), (_WIDE_IN_3_6, "bf16"), ("", NVFP4)),
    "qwen3_8_27b_nvfp4": formats(*_AROUND_THE_TEXT, (r"/([1-4]?\d|5[0-5])/mlp", NVFP4), ("", ROW_FP8)),
    "qwen3_6_35b_a3b": formats(*_AROUND_THE_TEXT, ("output_head", Q6), *_EXPERTS, ("", Q8)),
}


def text_config(hidden, layers, heads, gdn_heads, **more):
    moe = "num_experts" in more
    return {
        "architectures": ["Qwen3_5MoeForCausalLM" if moe else "Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_moe_text" if moe else "qwen3_5_text",
        "hidden_size": hidden,
        "vocab_size": 248320,
        "num_hidden_layers": layers,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "layer_types": ["full_attention" if i % 4 == 3 else "linear_attention" for i in range(layers)],
        **dict(zip(("num_attention_heads", "num_key_value_heads"), heads, strict=True)),
        "head_dim": 256,
        "rope_parameters": {"rope_theta": 10**7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        **dict(zip(("linear_num_key_heads", "linear_num_value_heads"), gdn_heads, strict=True)),
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    } | more


def drafter_config(kind, layer_types, width, window, taps, mask, heads=(32, 8), rank=256):
    second = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": rank, "selector_top_k": 16}
    return {
        "architectures": [{"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}[kind]],
        "model_type": "qwen3",
        "num_hidden_layers": len(layer_types),
        "layer_types": [f"{layer_type}_attention" for layer_type in layer_types],
        **dict(zip(("num_attention_heads", "num_key_value_heads"), heads, strict=True)),
        "head_dim": 128,
        "intermediate_size": width,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 10**7},
        "sliding_window": window,
        "dflash_config": {"target_layer_ids": taps, "mask_token_id": mask} | (second if kind == "dflash2" else {}),
    }


def vision_config(depth=27, width=1152, inner=4304, heads=16, positions=2304, patch=16):
    sizes = {"depth": depth, "hidden_size": width, "intermediate_size": inner, "num_heads": heads, "patch_size": patch}
    patches = {"temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": positions}
    return {"model_type": "qwen3_5_vision", **sizes, **patches}


def official(name):
    configs = {"mtp": {"architectures": ["Qwen3_5MTP"]}, "vision": vision_config()}
    if "35b" in name:
        sizes = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        configs["text"] = text_config(2048, 40, (16, 2), (16, 32), num_experts=256, num_experts_per_tok=8, **sizes)
        taps = [1, 6, 11, 16, 22, 27, 32, 37]
        configs["dflash"] = drafter_config("dflash", ["sliding"] * 5 + ["full"], 6144, 4096, taps, 248077)
    else:
        configs["text"] = text_config(5120, 64, (24, 4), (16, 48), intermediate_size=17408)
    if "3_8" in name:
        configs["dflash2"] = drafter_config("dflash2", ["sliding"] * 5, 17408, 2048, [5, 19, 33, 47, 61], 248070)
    joined = name in ("qwen3_6_35b_a3b", "qwen3_8_27b_nvfp4")
    return Inventory(configs, FORMATS[name], proposal_rows=131072, joined_controls=joined)


def small_configs(*components, **text):
    """Its keys start in the middle of an NVFP4 tile, and the vision tower's rows need padding."""
    rope = {"rope_theta": 10**7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    text = {"vocab_size": 384, "head_dim": 64, "intermediate_size": 256, "rope_parameters": rope} | text
    configs = {
        "text": text_config(128, 4, (2, 1), (1, 2), **text),
        "mtp": {"architectures": ["Qwen3_5MTP"]},
        "vision": vision_config(1, 144, 80, 2, 16, 8),
        "dflash": drafter_config("dflash", ["sliding", "full"], 128, 128, [0, 2], 300, (2, 1)),
        "dflash2": drafter_config("dflash2", ["sliding"], 128, 128, [0, 2], 300, (2, 1), rank=32),
    }
    return {name: configs[name] for name in ("text", *components)}


def random_sources(inventory):
    generator, sources = np.random.default_rng(0), {}
    for parameter in (each for tensor in inventory.tensors for each in tensor.parameters):
        name, shape = parameter.source, parameter.source_shape
        noise = generator.standard_normal(shape, np.float32)
        if name == "proposal:tokens":
            sources[name] = generator.permutation(inventory.configs["text"]["vocab_size"])[: shape[0]]
        elif "norm" in name:
            sources[name] = 0.3 * noise + ("linear_attn" in name or "dflash" in name)
        else:
            sources[name] = noise * shape[-1] ** -0.5 if len(shape) > 1 and "embed_tokens" not in name else noise
    return sources
