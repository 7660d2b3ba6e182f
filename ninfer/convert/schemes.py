"""How compressed-tensors lays out and declares each format. Nothing here is NInfer's own."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..backend.memory import BF16
from ..backend.operands import NVFP4_GROUP, Encoding, Format
from ..weights.stored import E4M3
from .shards import Outline

_WORD_BITS = 32


def outlines(encoding: Encoding, rows: int, inputs: int) -> dict[str, Outline]:
    """A module's tensors."""
    match encoding.format:
        case Format.BF16:
            return {"weight": Outline(BF16, (rows, inputs))}
        case Format.FP8:
            return {"weight": Outline(E4M3, (rows, inputs)), "weight_scale": Outline(BF16, (rows, 1))}
        case Format.NVFP4:
            return {
                "weight_packed": Outline(np.dtype(np.uint8), (rows, inputs // 2)),
                "weight_scale": Outline(E4M3, (rows, encoding.groups(inputs))),
                "weight_global_scale": Outline(np.dtype(np.float32), (1,)),
            }
    return {
        "weight_packed": Outline(np.dtype(np.int32), (rows, inputs * encoding.format.bits // _WORD_BITS)),
        "weight_scale": Outline(BF16, (rows, encoding.groups(inputs))),
        "weight_shape": Outline(np.dtype(np.int64), (2,)),
    }


def quantization_config(encodings: Mapping[str, Encoding], ignored: Iterable[str]) -> dict[str, Any]:
    """`encodings` has the quantized modules, and `ignored` has patterns for all other linear ones."""
    targets: defaultdict[Encoding, set[str]] = defaultdict(set)
    for module, encoding in encodings.items():
        targets[encoding].add(pattern_of(module))
    groups = [_group(encoding, sorted(patterns)) for encoding, patterns in targets.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(set(ignored)),
        "kv_cache_scheme": None,
    }


def pattern_of(module: str) -> str:
    """Matches the module in every layer and every expert, and under any root: engines rename that as they load."""
    _, *within_layer = re.split(r"layers\.\d+\.", module, maxsplit=1)
    words = within_layer[0].split(".") if within_layer else module.split(".")[-1:]
    return "re:.*" + r"\.".join(r"\d+" if word.isdigit() else re.escape(word) for word in words) + "$"


def _group(encoding: Encoding, targets: list[str]) -> dict[str, Any]:
    weights: dict[str, Any] = {"num_bits": encoding.format.bits, "symmetric": True, "dynamic": False}
    match encoding.format:
        case Format.FP8:
            format = "float-quantized"
            weights |= {"type": "float", "strategy": "channel"}
        case Format.NVFP4:
            format = "nvfp4-pack-quantized"
            weights |= {"type": "float", "strategy": "tensor_group", "group_size": NVFP4_GROUP}
            weights |= {"scale_dtype": "torch.float8_e4m3fn"}
        case _:
            format = "pack-quantized"
            weights |= {"type": "int", "strategy": "group", "group_size": encoding.group}
    activations = {"input_activations": None, "output_activations": None}
    return {"format": format, "targets": targets, "weights": weights, **activations}
