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
    experts = {"experts_implementation": "eager"} if "num_experts" in config else {}
    with torch.device(device), no_init_weights():
        return AutoModelForCausalLM.from_config(settings, dtype=dtype, **experts).eval()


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


def fp8_blocks(weight):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    grid = (padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448).bfloat16()
    tensors, values = _fp8(weight, grid.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns])
    return {"weight": tensors["weight"], "weight_scale_inv": grid}, values


def _words(codes, bits, order=None):
    """Packs along the rows. `order` has the field of each value of a word."""
    count = 32 // bits
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[1] % count)).unflatten(1, (-1, count)).long()
    return (fields << bits * fields.new_tensor(order or list(range(count)))).sum(2).int().contiguous()


def integers(packing, bits, group, *, symmetric=False):
    """`packing` is compressed-tensors, gptq, gptq_v2 or awq. A `group` of None is the whole row."""

    def encode(weight):
        size, most = group or weight.shape[1], 2**bits - 1
        groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        scales = (2 * groups.abs().amax(2) if symmetric else high - low) / most
        scales = scales.to(torch.bfloat16 if packing == "compressed-tensors" else torch.float16)
        zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, most)
        scale, zero = (each.float().repeat_interleave(size, 1)[:, : weight.shape[1]] for each in (scales, zeros))
        codes = (weight / scale + zero).round().clamp(0, most)
        if packing == "compressed-tensors":
            tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales}
            tensors["weight_shape"] = torch.tensor(weight.shape)
            tensors |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
        elif packing == "awq":
            order = [0, 4, 1, 5, 2, 6, 3, 7]
            tensors = {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}
        else:
            qzeros, g_idx = _words(zeros.T - int(packing == "gptq"), bits), torch.arange(weight.shape[1]).int() // size
            tensors = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}, (codes - zero) * scale

    return encode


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


_CT = "compressed-tensors"
GROUPED_LAYOUTS = {
    "fp8-block": [(_DECODER, fp8_blocks)],
    "w4a16": [(_DECODER, integers(_CT, 4, 128, symmetric=True))],
    "w8a16": [(_DECODER + "|lm_head", integers(_CT, 8, None, symmetric=True))],
    "w4a16-zeros": [(_DECODER, integers(_CT, 4, 32))],
    "gptq": [(r"mlp\.", integers("gptq", 4, 64)), (_DECODER, integers("gptq", 8, 128, symmetric=True))],
    "gptq_v2": [(_DECODER, integers("gptq_v2", 4, 128))],
    "awq": [(_DECODER, integers("awq", 4, 128))],
    # Every packing at once. Gates and ups differ in each way that they can, but for layer 3's.
    "medley": [
        (r"0\.mlp\.gate|[23]\.mlp\.up|3\.mlp\.gate|k_proj", integers("awq", 4, 128)),
        (r"0\.mlp\.up|lm_head", integers("gptq", 8, 64)),
        (r"1\.mlp\.gate|q_proj|out_proj", fp8_blocks),
        (r"1\.mlp\.up", fp8_per_channel),
        (r"2\.mlp\.gate|proj_qkv|embed", integers(_CT, 4, 32, symmetric=True)),
        (r"proj_z|v_proj", integers(_CT, 8, None, symmetric=True)),
        (_DECODER, integers("gptq", 4, 64, symmetric=True)),
    ],
}


def encoding_of(module, layout):
    """`layout` is a name, or rules of one's own. Routers are never quantized."""
    rules = (LAYOUTS | GROUPED_LAYOUTS)[layout] if isinstance(layout, str) else layout
    rules = [] if module.endswith(("mlp.gate", "shared_expert_gate")) else rules
    return next((how for which, how in rules if re.search(which, module)), plain(torch.bfloat16))


def declared(layout):
    """What the config must say."""
    return {"quantization_config": {"quant_method": "gptq", "checkpoint_format": layout}} if "gptq" in layout else {}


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


def _experts(name, bank, layout, fused):
    """The tensors of a bank that transformers has fused, and their values."""
    experts, _, kind = name.rpartition(".")
    halves = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    tensors, values = {}, torch.empty_like(bank)
    for index, expert in enumerate(bank):
        for half, weight, value in zip(
            halves, expert.chunk(len(halves)), values[index].chunk(len(halves)), strict=True
        ):
            module = f"{experts}.{index}.{half}"
            parts, value[:] = encoding_of(module, layout)(weight)
            tensors |= {f"{module}.{part}": tensor.to("cpu", copy=True) for part, tensor in parts.items()}
    return {name: torch.cat(list(tensors.values())).view(bank.shape)} if fused else tensors, values


def add_shard(folder, name, tensors):
    save_file(tensors, folder / name)
    index = folder / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, name)})
    )


def publish(folder, config, layout="bf16", *, device="cpu", outliers=False, multimodal=False, fused=False):
    """Writes a checkpoint of two shards, and returns its values as a state dict for `transformers_model(config)`."""
    generator = torch.Generator(device).manual_seed(0)
    values, tensors = {}, {}
    for name, parameter in transformers_model(config, torch.float32, "meta").state_dict().items():
        if name == "lm_head.weight" and config.get("tie_word_embeddings"):
            values[name] = values["model.embed_tokens.weight"]
            continue
        if ".ple_embedding." in name:  # see flash.py
            continue
        zero_centred = config["model_type"].startswith(("qwen3_5", "qwen4_exp"))
        weight = random_parameter(name, parameter.shape, zero_centred, generator)
        if outliers:
            _add_outliers(name, weight)
        weight = weight.bfloat16().float()
        stored = name.replace("model.", "model.language_model.") if multimodal else name
        if weight.dim() == 2:
            module = stored.removesuffix(".weight")
            parts, values[name] = encoding_of(module, layout)(weight)
            tensors |= {f"{module}.{part}": tensor.cpu() for part, tensor in parts.items()}
        elif ".experts." in name:
            parts, values[name] = _experts(stored, weight, layout, fused)
            tensors |= parts
        else:
            tensors[stored] = weight.to("cpu", torch.float32 if "A_log" in name else torch.bfloat16)
            values[name] = weight

    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    saved = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config} if multimodal else config
    (folder / "config.json").write_text(json.dumps(saved | declared(layout)))
    return values
