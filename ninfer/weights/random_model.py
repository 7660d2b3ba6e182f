"""Models of the real shapes with random weights. They say nothing, but take as long to say it as real ones."""

import re
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.operands import Format
from ..errors import ModelError
from .matrices import NEVER_QUANTIZED, MatrixSource, Noise, Quantized


class Shape(NamedTuple):
    hidden: int
    layers: int
    query_heads: int
    kv_heads: int
    value_heads: int
    mlp: int
    tied: bool


_27B = Shape(5120, 64, 24, 4, 48, 17408, tied=False)
SHAPES = {
    "tiny": Shape(64, 4, 2, 1, 16, 256, tied=False),  # no published model: for trying things out
    "qwen3.5-0.8b": Shape(1024, 24, 8, 2, 16, 3584, tied=True),
    "qwen3.5-2b": Shape(2048, 24, 8, 2, 16, 6144, tied=True),
    "qwen3.5-4b": Shape(2560, 32, 16, 4, 32, 9216, tied=True),
    "qwen3.5-9b": Shape(4096, 32, 16, 4, 32, 12288, tied=False),
    "qwen3.5-27b": _27B,
    "qwen3.6-27b": _27B,
    "qwen3.8-27b": _27B,
}
FORMATS = ("bf16", "fp8", "nvfp4", "mixed")


@dataclass(frozen=True)
class RandomCheckpoint:
    shape: Shape
    format: str

    @classmethod
    def named(cls, name: str) -> "RandomCheckpoint":
        """From SHAPE[:FORMAT]."""
        shape, _, format = name.lower().partition(":")
        if shape not in SHAPES:
            raise ModelError(f"there is no random shape '{shape}'; choose from {', '.join(SHAPES)}")
        if format and format not in FORMATS:
            raise ModelError(f"there is no random format '{format}'; choose from {', '.join(FORMATS)}")
        return cls(SHAPES[shape], format or "bf16")

    def config(self) -> dict[str, Any]:
        shape = self.shape
        text = {
            "model_type": "qwen3_5_text",
            "vocab_size": 248320,
            "eos_token_id": 248044,
            "max_position_embeddings": 262144,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.mlp,
            "num_hidden_layers": shape.layers,
            "full_attention_interval": 4,
            "num_attention_heads": shape.query_heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": shape.value_heads,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
        }
        return {"model_type": "qwen3_5", "tie_word_embeddings": shape.tied, "text_config": text}

    def __contains__(self, module: str) -> bool:
        return True

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        noise = noise_array(name, shape)
        if name.endswith("conv1d.weight"):
            return noise * np.float32(0.5)
        if name.endswith("dt_bias"):
            return noise - np.float32(3)  # memories of tens of tokens
        centre = name.endswith("linear_attn.norm.weight")  # the one norm that is not zero-centred
        return noise * np.float32(0.1) + np.float32(centre)

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource:
        noise = noise_matrix(module, inputs)
        format = self._format_of(module)
        return noise if format is Format.BF16 else Quantized(noise, format)

    def _format_of(self, module: str) -> Format:
        if module.endswith(NEVER_QUANTIZED) or (module.endswith("embed_tokens") and not self.shape.tied):
            return Format.BF16
        if module.startswith("mtp."):  # which the published quantized builds leave alone
            return Format.BF16
        if self.format != "mixed":
            return Format[self.format.upper()]
        # As in unsloth's 27B: NVFP4 for the MLPs, except in the last eighth of the layers.
        mlp = re.search(r"layers\.(\d+)\.mlp\.", module)
        return Format.NVFP4 if mlp and int(mlp[1]) < self.shape.layers * 7 // 8 else Format.FP8


def noise_array(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    return np.random.default_rng(_seed(name)).standard_normal(shape, np.float32)


def noise_matrix(module: str, inputs: int) -> Noise:
    return Noise(inputs, _seed(module), deviation=inputs**-0.5)  # outputs are as large as inputs


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())
