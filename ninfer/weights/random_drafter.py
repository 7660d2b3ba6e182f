"""DFlash and DFlash2 drafters with random weights. They cost what real ones do, and their drafts are all wrong."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .matrices import MatrixSource
from .random_model import noise_array, noise_matrix


class _Shape(NamedTuple):
    taps: list[int]
    sliding_layers: int
    full_layers: int
    window: int
    query_heads: int = 32
    kv_heads: int = 8


def _shape(kind: str, target_layers: int) -> _Shape:
    second = kind == "dflash2"
    if target_layers == 64:  # the 27B's
        return _Shape([5, 19, 33, 47, 61], 5, 0, 2048) if second else _Shape([1, 16, 31, 46, 61], 4, 1, 2048)
    if target_layers < 12:  # for trying things out
        return _Shape([0, target_layers - 2], 1 + second, 1 - second, 128, query_heads=2, kv_heads=1)
    # Otherwise as the 35B's DFlash2 and the 4B's DFlash are.
    taps = [round(tap) for tap in np.linspace(1, target_layers - 3, 8)]
    return _Shape(taps, 6, 0, 2048) if second else _Shape(taps, 5, 1, 4096)


def drafter_config(kind: str, target: Mapping[str, Any]) -> dict[str, Any]:
    """`target` is the text model's config."""
    shape = _shape(kind, target["num_hidden_layers"])
    layer_types = ["sliding_attention"] * shape.sliding_layers + ["full_attention"] * shape.full_layers
    config = {key: target[key] for key in ("hidden_size", "vocab_size")} | {
        "intermediate_size": target.get("intermediate_size", 3 * target["hidden_size"]),  # dense, whatever the target
        "num_target_layers": target["num_hidden_layers"],
        "target_layer_ids": shape.taps,
        "mask_token_id": min(248070, target["vocab_size"] - 1),
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "sliding_window": shape.window,
        "num_attention_heads": shape.query_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": 128,
        "rope_theta": 10_000_000,
    }
    if kind == "dflash2":
        config |= {"is_causal": False, "selector_rank": 256}
        return config | {"architectures": ["DFlash2DraftModel"], "block_size": 8}
    return config | {"architectures": ["DFlashDraftModel"], "block_size": 16}


class RandomDrafterCheckpoint:
    def __contains__(self, module: str) -> bool:
        return True

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Norms and convolutions, which both scale by about 1."""
        return noise_array(name, shape) * np.float32(0.1) + np.float32(0.5 if name.endswith("base_kernel") else 1)

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource:
        return noise_matrix(module, inputs)
