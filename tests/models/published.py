"""Writes random models as their publishers would, with torch alone, and keeps the values that the files stand for."""

import copy
import json
import re

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

E4M3 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def transformers_model(config, dtype, device):
    """With its parameters left uninitialised."""
    settings = AutoConfig.for_model(**copy.deepcopy(config))  # it rewrites nested settings in place
    with torch.device(device), no_init_weights():
        return AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()


def loaded_model(config, values, dtype, device="cpu"):
    model = transformers_model(config, dtype, device)
    model.load_state_dict(values)
    return model


# ---- Encodings: each turns a weight into its module's tensors and the FP32 values that those mean ----


def plain(dtype):
    return lambda weight: ({"weight": weight.to(dtype)}, weight.to(dtype).float())


def _fp8(weight, scale):
    codes = (weight / scale).clamp(-448, 448).to(E4M3)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def fp8_per_tensor(weight):
    tensors, values = _fp8(weight, weight.abs().max() / 448)
    return tensors | {"input_scale": torch.tensor(0.3)}, values


def fp8_per_channel(weight):
    return _fp8(weight, (weight.abs().amax(1, keepdim=True) / 448).bfloat16())


def _nvfp4(weight, scale):
    groups = weight.unflatten(1, (-1, 16))
    group_scales = (groups.abs().amax(2) / (6 * scale)).clamp(max=448).to(E4M3)
    unit = (group_scales.float() * scale)[..., None]
    wanted = (groups.abs() / unit).nan_to_num(0).clamp(max=6)
    spacing = torch.where(wanted < 2, 0.5, torch.where(wanted < 4, 1.0, 2.0))
    magnitudes = (wanted / spacing).round() * spacing
    codes = (torch.bucketize(magnitudes, weight.new_tensor(E2M1)) + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, group_scales, (magnitudes * groups.sign() * unit).flatten(1)


def nvfp4_modelopt(weight):
    scale = weight.abs().max() / (448 * 6)
    codes, groups, values = _nvfp4(weight, scale)
    return {"weight": codes, "weight_scale": groups, "weight_scale_2": scale, "input_scale": torch.tensor(0.3)}, values


def nvfp4_compressed_tensors(weight):
    divisor = (448 * 6 / weight.abs().max()).reshape(1)
    codes, groups, values = _nvfp4(weight, 1 / divisor)
    tensors = {"weight_packed": codes, "weight_scale": groups, "weight_global_scale": divisor}
    return tensors | {"input_global_scale": torch.tensor([3.0])}, values


def _rounded_at_load(encode, largest):
    def stored_in_bf16(weight):
        *_, values = encode(weight, weight.abs().amax(1, keepdim=True) / largest)
        return {"weight": weight.bfloat16()}, values

    return stored_in_bf16


# Each layout lists (modules, encoding); the first match counts, and everything else is BF16.
_DECODER = r"proj$|proj_qkv|proj_z"
LAYOUTS = {
    "bf16": [],
    "fp16": [(".", plain(torch.float16))],
    "fp32": [(".", plain(torch.float32))],
    "fp8": [(_DECODER + "|lm_head", fp8_per_channel)],
    "nvfp4": [(_DECODER + "|lm_head", nvfp4_compressed_tensors)],
    "nvidia": [(r"mlp\.|lm_head", nvfp4_modelopt), (_DECODER, fp8_per_tensor)],
    "unsloth": [(r"layers\.[012]\.mlp\.", nvfp4_compressed_tensors), (_DECODER + "|lm_head", fp8_per_channel)],
    "patchwork": [
        (r"0\.mlp\.gate|1\.mlp\.up|k_proj|proj_z", nvfp4_modelopt),
        (r"[02]\.mlp\.up|q_proj|proj_a|embed", fp8_per_tensor),
    ],
    "quantize-fp8": [(_DECODER, _rounded_at_load(_fp8, 448))],
    "quantize-nvfp4": [(_DECODER, _rounded_at_load(_nvfp4, 448 * 6))],
}


def random_parameter(name, shape, zero_centred, generator):
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if "norm" in name:
        return 0.3 * noise + (0 if zero_centred and "linear_attn" not in name else 1)
    if name.endswith("dt_bias"):
        return 1.5 * noise - 3  # some heads forget at once, and some remember across chunks
    return noise * shape[-1] ** -0.5 if len(shape) > 1 and "embed" not in name else noise


def _add_outliers(name, weight):
    """Past FP16's range: one channel of some tokens' residual stream, and the inside of one MLP."""
    if "embed_tokens" in name:
        weight[::8, 5] = 1e5
    elif ".1.mlp.up_proj" in name:
        weight *= 2**16
    elif ".1.mlp.down_proj" in name:
        weight /= 2**16


def publish(folder, config, layout="bf16", *, device="cpu", outliers=False, multimodal=False):
    """Writes a checkpoint of two shards, and returns its values as a state dict for `transformers_model(config)`."""
    generator = torch.Generator(device).manual_seed(0)
    values, tensors = {}, {}
    for name, parameter in transformers_model(config, torch.float32, "meta").state_dict().items():
        if name == "lm_head.weight" and config.get("tie_word_embeddings"):
            values[name] = values["model.embed_tokens.weight"]
            continue
        weight = random_parameter(name, parameter.shape, config["model_type"] == "qwen3_5_text", generator)
        if outliers:
            _add_outliers(name, weight)
        weight = weight.bfloat16().float()
        stored = name.replace("model.", "model.language_model.") if multimodal else name
        if weight.dim() == 2:
            module = stored.removesuffix(".weight")
            encode = next((how for which, how in LAYOUTS[layout] if re.search(which, module)), plain(torch.bfloat16))
            parts, values[name] = encode(weight)
            tensors |= {f"{module}.{part}": tensor.cpu() for part, tensor in parts.items()}
        else:
            tensors[stored] = weight.to("cpu", torch.float32 if "A_log" in name else torch.bfloat16)
            values[name] = weight

    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    saved = {"model_type": "qwen3_5", "text_config": config} if multimodal else config
    (folder / "config.json").write_text(json.dumps(saved))
    return values
