"""Models of the real shapes with random weights. They say nothing, but take as long to say it as real ones."""

import re
import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.operands import DELTA_HEAD_SIZE, Encoding, Format
from ..backend.stream_ops import RecordFormat
from ..errors import ModelError
from .matrices import NEVER_QUANTIZED, MatrixSource, Noise, Quantized, Run, Stacked
from .ngram_table import HashConstants, Shard, StoredTable


class TowerShape(NamedTuple):
    """The fields are keys of a vision_config."""

    depth: int
    hidden_size: int
    num_heads: int
    intermediate_size: int


_TINY_TOWER = TowerShape(2, 144, 2, 208)
_SMALL_TOWER = TowerShape(12, 768, 12, 3072)
_MEDIUM_TOWER = TowerShape(24, 1024, 16, 4096)
_LARGE_TOWER = TowerShape(27, 1152, 16, 4304)


class StreamShape(NamedTuple):
    """What sets Qwen4Exp apart. The fields are keys of its config."""

    hc_lowrank: int
    indexer_budget: int
    ple_embed_dim: int
    ngram_vocab_size_base: int
    num_experts_per_tok: int = 10


class Shape(NamedTuple):
    hidden: int
    layers: int
    query_heads: int
    kv_heads: int
    value_heads: int
    mlp: int  # or each expert's width
    tied: bool
    experts: int = 0
    tower: TowerShape = _LARGE_TOWER
    streams: StreamShape | None = None


_27B = Shape(5120, 64, 24, 4, 48, 17408, tied=False)
_35B = Shape(2048, 40, 16, 2, 32, 512, tied=False, experts=256)
SHAPES = {
    "tiny": Shape(64, 4, 2, 1, 16, 256, tied=False, tower=_TINY_TOWER),  # no published model: for trying things out
    "tiny-moe": Shape(64, 4, 2, 1, 16, 32, tied=False, experts=32, tower=_TINY_TOWER),
    "tiny-flash": Shape(64, 4, 2, 1, 16, 32, False, 32, _TINY_TOWER, StreamShape(32, 32, 256, 1000)),
    "qwen3.5-0.8b": Shape(1024, 24, 8, 2, 16, 3584, tied=True, tower=_SMALL_TOWER),
    "qwen3.5-2b": Shape(2048, 24, 8, 2, 16, 6144, tied=True, tower=_MEDIUM_TOWER),
    "qwen3.5-4b": Shape(2560, 32, 16, 4, 32, 9216, tied=True, tower=_MEDIUM_TOWER),
    "qwen3.5-9b": Shape(4096, 32, 16, 4, 32, 12288, tied=False),
    "qwen3.5-27b": _27B,
    "qwen3.6-27b": _27B,
    "qwen3.8-27b": _27B,
    "qwen3.5-35b-a3b": _35B,
    "qwen3.6-35b-a3b": _35B,
    "qwen3.8-flash-next": Shape(2560, 48, 24, 2, 48, 640, False, 512, streams=StreamShape(320, 2048, 2560, 20_000_000)),
}
_UNIFORM = {
    "bf16": Encoding(Format.BF16),
    "fp8": Encoding(Format.FP8),
    "fp8-block": Encoding(Format.FP8_GROUPS, 128),
    "nvfp4": Encoding(Format.NVFP4),
    "int4": Encoding(Format.INT4, 64),
    "int4-zeros": Encoding(Format.INT4, 128, has_zeros=True),
    "int8": Encoding(Format.INT8, 128),
}
FORMATS = (*_UNIFORM, "mixed", "q4q5")
_Q4, _Q5, _Q6 = (Encoding(format, 64) for format in (Format.INT4, Format.INT5, Format.INT6))
_Q8 = Encoding(Format.INT8, 32)
_HEAD_SIZE = 256
_DELTA_KEY_HEADS = 16
_CHOSEN_EXPERTS = 8
_QWEN4_SETTINGS = {
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_compress_ratio": 4,
}
_TABLE_SHARDS = 128
_TABLE_UNITS = {"mb": 10**6, "gb": 10**9}
_PLAIN_NORMS = re.compile(r"(linear_attn\.norm|\.visual\..*norm\d?)\.weight$")  # the others are zero-centred
# Random layers add much the same to every token. Unless the embedding outweighs that, all choose the same few experts.
_ROUTING_EMBEDDING_DEVIATION = 32.0


@dataclass(frozen=True)
class RandomCheckpoint:
    shape: Shape
    format: str

    @classmethod
    def named(cls, name: str) -> "RandomCheckpoint":
        """From SHAPE[:FORMAT[:TABLE]], where TABLE is the size of an n-gram table, such as 4gb."""
        shape, _, rest = name.lower().partition(":")
        format, _, table = rest.partition(":")
        if shape not in SHAPES:
            raise ModelError(f"there is no random shape '{shape}'; choose from {', '.join(SHAPES)}")
        if format and format not in FORMATS:
            raise ModelError(f"there is no random format '{format}'; choose from {', '.join(FORMATS)}")
        return cls(_with_table(SHAPES[shape], table) if table else SHAPES[shape], format or "bf16")

    def config(self) -> dict[str, Any]:
        shape = self.shape
        mlp: dict[str, Any]
        family, mlp = "qwen3_5", {"intermediate_size": shape.mlp}
        if shape.experts:
            family, mlp = "qwen3_5_moe", {"num_experts": shape.experts, "num_experts_per_tok": _CHOSEN_EXPERTS}
            mlp |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), shape.mlp)
        if shape.streams:
            family, mlp = "qwen4_exp", mlp | _QWEN4_SETTINGS | shape.streams._asdict()
        text = {
            "model_type": f"{family}_text",
            "vocab_size": 248320,
            "eos_token_id": 248044,
            "max_position_embeddings": 262144,
            "hidden_size": shape.hidden,
            **mlp,
            "num_hidden_layers": shape.layers,
            "full_attention_interval": 4,
            "num_attention_heads": shape.query_heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": _HEAD_SIZE,
            "linear_num_key_heads": _DELTA_KEY_HEADS,
            "linear_num_value_heads": shape.value_heads,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
        }
        vision = shape.tower._asdict() | {
            "out_hidden_size": shape.hidden,
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "num_position_embeddings": 2304,
        }
        return {"model_type": family, "tie_word_embeddings": shape.tied, "text_config": text, "vision_config": vision}

    def __contains__(self, module: str) -> bool:
        return True

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        noise = noise_array(name, shape)
        if name.endswith("conv1d.weight"):
            return noise * np.float32(0.5)
        if name.endswith("dt_bias"):
            return noise - np.float32(3)  # memories of tens of tokens
        centre = bool(_PLAIN_NORMS.search(name))
        return noise * np.float32(0.1) + np.float32(centre)

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource | Stacked:
        noise = noise_matrix(module, inputs)
        if module.endswith(NEVER_QUANTIZED):
            return noise
        if ".visual." in module:  # only artifacts quantize their towers
            return Quantized(noise, _as_in_the_artifacts_tower(module)) if self.format == "q4q5" else noise
        if self.shape.experts and module.endswith("embed_tokens"):
            noise = replace(noise, deviation=_ROUTING_EMBEDDING_DEVIATION)
        if self.format == "q4q5" and self.shape.experts:
            return Quantized(noise, _as_in_the_35b_artifact(module))
        if self.format == "q4q5":
            return _as_in_artifacts(module, noise, outputs)
        encoding = self._encoding_of(module)
        return noise if encoding.format is Format.BF16 else Quantized(noise, encoding)

    def hash_constants(self, module: str, heads: int) -> HashConstants | None:
        return None

    def ngram_table(self, module: str, entries: int, width: int) -> StoredTable:
        shard = Shard(-(-entries // _TABLE_SHARDS), 1.0, ())
        return StoredTable(RecordFormat.FP8, width, (shard,) * _TABLE_SHARDS, seed=_seed(module))

    def _encoding_of(self, module: str) -> Encoding:
        if self.shape.streams and self.format in ("nvfp4", "mixed") and not module.endswith("embed_tokens"):
            # As NVIDIA's Flash-Next with --quantize fp8 --quantize-head fp8, which leave the drafter alone.
            routed, dense = ("fp8-block", "bf16") if module.startswith("mtp.") else ("nvfp4", "fp8")
            return _UNIFORM[routed if ".experts." in module else dense]
        # The published quantized builds leave these alone.
        if module.startswith("mtp.") or (module.endswith("embed_tokens") and not self.shape.tied):
            return _UNIFORM["bf16"]
        if self.format != "mixed":
            return _UNIFORM[self.format]
        if self.shape.experts:  # as in NVIDIA's 35B-A3B
            return _UNIFORM["nvfp4" if ".mlp." in module or module == "lm_head" else "fp8"]
        # As in unsloth's 27B: NVFP4 for the MLPs, except in the last eighth of the layers.
        mlp = re.search(r"layers\.(\d+)\.mlp\.", module)
        return _UNIFORM["nvfp4" if mlp and int(mlp[1]) < self.shape.layers * 7 // 8 else "fp8"]


def _with_table(shape: Shape, size: str) -> Shape:
    if not shape.streams:
        raise ModelError(f"this random shape has no n-gram table, so it takes no size such as '{size}'")
    if not (parsed := re.fullmatch(r"([1-9][0-9]{0,3})([mg]b)", size)):
        raise ModelError(f"'{size}' is not a size for a random n-gram table; give one such as 4gb or 500mb")
    # Each of the heads has this many records, and together they have a byte for each of the embedding's values.
    base = -(-int(parsed[1]) * _TABLE_UNITS[parsed[2]] // shape.streams.ple_embed_dim)
    return shape._replace(streams=shape.streams._replace(ngram_vocab_size_base=base))


def _as_in_artifacts(module: str, noise: Noise, outputs: int) -> MatrixSource | Stacked:
    """The mixture of the official artifact of Qwen3.6-27B."""
    q4, q5 = Quantized(noise, _Q4), Quantized(noise, _Q5)
    if module.startswith("mtp."):
        return Quantized(noise, _Q8)
    match module.rpartition(".")[2]:
        case "embed_tokens" | "lm_head":
            return Quantized(noise, _Q6)
        case "q_proj":  # each query is followed by its gate
            heads = enumerate(range(0, outputs, _HEAD_SIZE))
            return Stacked(tuple(Run(q5 if index % 2 else q4, row, row + _HEAD_SIZE) for index, row in heads))
        case "in_proj_qkv":
            values = 2 * _DELTA_KEY_HEADS * DELTA_HEAD_SIZE
            return Stacked((Run(q4, 0, values), Run(q5, values, outputs)))
        case "k_proj" | "gate_proj" | "up_proj":
            return q4
    return q5


def _as_in_the_35b_artifact(module: str) -> Encoding:
    if module.startswith("mtp.") or ".experts." not in module:
        return _Q6 if module == "lm_head" else _Q8
    if module.endswith("gate_up_proj"):
        return _Q4
    return _Q6 if re.search(r"layers\.(34|38|39)\.", module) else _Q5


def _as_in_the_artifacts_tower(module: str) -> Encoding:
    if ".blocks." in module:
        return _Q4 if module.endswith(("qkv", "linear_fc1")) else _Q5
    return _Q8 if ".merger." in module else _Q6


def noise_array(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    return np.random.default_rng(_seed(name)).standard_normal(shape, np.float32)


def noise_matrix(module: str, inputs: int) -> Noise:
    return Noise(inputs, _seed(module), deviation=inputs**-0.5)  # outputs are as large as inputs


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())
