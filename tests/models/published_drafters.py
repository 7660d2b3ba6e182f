"""The drafters' tensors as their publishers name them, and random files of those."""

import json

import torch
from safetensors.torch import save_file

from .published import random_parameter


def _block_shapes(block, config, gated=False):
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries * (1 + gated), hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
    }
    mlp, width, banks = "mlp", config.get("intermediate_size"), {}
    if count := config.get("num_experts"):
        mlp, width, inner = (
            "mlp.shared_expert",
            config["shared_expert_intermediate_size"],
            config["moe_intermediate_size"],
        )
        shapes |= {"mlp.gate": (count, hidden), "mlp.shared_expert_gate": (1, hidden)}
        banks = {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)}
    shapes |= {
        f"{mlp}.gate_proj": (width, hidden),
        f"{mlp}.up_proj": (width, hidden),
        f"{mlp}.down_proj": (hidden, width),
    }
    banks = {f"{block}.mlp.experts.{name}": shape for name, shape in banks.items()}
    return {f"{block}.{module}.weight": shape for module, shape in shapes.items()} | banks


def mtp_shapes(config):
    hidden = config["hidden_size"]
    norms = {f"mtp.{norm}.weight": (hidden,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    return norms | {"mtp.fc.weight": (hidden, 2 * hidden)} | _block_shapes("mtp.layers.0", config, gated=True)


def dflash_shapes(config):
    hidden, own = config["hidden_size"], config["dflash_config"]
    blocks = [f"layers.{index}" for index in range(config["num_hidden_layers"])]
    shapes = {"fc.weight": (hidden, len(own["target_layer_ids"]) * hidden)}
    shapes |= {"hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    for block in blocks:
        shapes |= _block_shapes(block, config)
    if config["architectures"] == ["DFlash2DraftModel"]:
        for module in (f"{block}.{name}_conv" for block in blocks for name in ("attention", "mlp")):
            shapes[f"{module}.base_kernel"] = (2, 2, hidden)
            shapes[f"{module}.kernel_projection.weight"] = (4 * hidden // 16, hidden)
        shapes["candidate_selector.hidden_projection.weight"] = (own["selector_rank"], hidden)
        for name in ("predecessor", "successor"):
            shapes[f"candidate_selector.{name}_codebook"] = (config["vocab_size"], own["selector_rank"])
    return shapes


def _write(path, shapes, zero_centred):
    generator = torch.Generator().manual_seed(1)
    tensors = {name: random_parameter(name, shape, zero_centred, generator) for name, shape in shapes.items()}
    for name, tensor in tensors.items():  # so that every part has a say, and none drowns the others
        tensor *= 8 if "base_kernel" in name else 0.3 if "kernel_projection" in name else 1
        tensor *= 2 if "codebook" in name else 1
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(tensors, path)
    return tensors


def publish_mtp(folder, config):
    """Adds a shard to the model in `folder`, and returns its tensors."""
    tensors = _write(folder / "model_mtp.safetensors", mtp_shapes(config), zero_centred=True)
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, "model_mtp.safetensors")
    index.write_text(json.dumps({"weight_map": shards}))
    return tensors


def publish_dflash(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return _write(folder / "model.safetensors", dflash_shapes(config), zero_centred=False)
