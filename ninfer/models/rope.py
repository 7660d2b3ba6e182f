"""Rotary position embeddings. Every kind that is supported comes down to a table of frequencies and a scale."""

import json
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError, RequestError
from .config import Config

_MOST_POSITIONS = 1 << 24  # angles are made from FP32 positions, which run together beyond this
_MOST_PAIRS = 128


@dataclass(frozen=True)
class Rope:
    frequencies: NDArray[np.float32]  # radians per position, for each pair of dimensions
    scale: float = 1.0  # of the dimensions that turn


def rope_of(config: Config, head_size: int) -> Rope:
    rope, kind = _settings(config)
    dimensions = int(head_size * rope.number("partial_rotary_factor", 1.0))
    if dimensions % 2 or not 0 < dimensions <= head_size:
        raise ModelError(f"config.json: partial_rotary_factor rotates {dimensions} of {head_size} dimensions")
    # In FP32, as the models were trained: far into a context, the last bit of a frequency is a visible angle.
    periods = np.float32(rope.number("rope_theta", 10_000)) ** (
        np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    )
    frequencies = 1 / periods
    match kind:
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            # Pairs that turn often within the original context are kept, slow ones are stretched, the rest blended.
            turns = frequencies * rope.size("original_max_position_embeddings") / (2 * np.pi)
            kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
            frequencies *= kept + (1 - kept) / rope.number("factor")
        case "yarn":
            shares = _yarn_kept_shares(rope, len(periods))
            frequencies = 1 / (_yarn_factor(rope) * periods) * (1 - shares) + frequencies * shares
    return Rope(frequencies.astype(np.float32), _yarn_scale(rope) if kind == "yarn" else 1.0)


def axis_pairs(config: Config, usual_section: list[int]) -> tuple[int, int]:
    """How many pairs turn with a picture's height, and with its width. They take turns with the time's."""
    section = _settings(config)[0].get("mrope_section", usual_section)
    counts = section if isinstance(section, list) else []
    if len(counts) != 3 or not all(type(count) is int and 0 < count <= _MOST_PAIRS for count in counts):
        wanted = f"three integers from 1 to {_MOST_PAIRS}"
        raise ModelError(f"config.json: mrope_section must list {wanted}, not {json.dumps(section)}")
    return counts[1], counts[2]


def max_positions(config: Config) -> int:
    rope, kind = _settings(config)
    # Configs with YaRN give either the original length or the stretched one as their limit.
    stretched = _original_positions(rope) * _yarn_factor(rope) if kind == "yarn" else 0
    return int(min(max(config.size("max_position_embeddings"), stretched), _MOST_POSITIONS))


def with_yarn(config: Config, factor: float) -> Config:
    """The config of the model with `factor` times its original context, in place of any YaRN that it has."""
    rope, kind = _settings(config)
    if kind not in ("default", "yarn"):
        raise RequestError(f"--yarn-factor cannot be combined with this model's {kind} RoPE scaling", "yarn_factor")
    original = _original_positions(rope) if kind == "yarn" else config.size("max_position_embeddings")
    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    unscaled = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor", "mrope_section")}
    return config.replacing(rope_parameters=unscaled | yarn, rope_scaling=None, max_position_embeddings=original)


def _settings(config: Config) -> tuple[Config, str]:
    rope = config.overlaid("rope_parameters", "rope_scaling")
    return rope, rope.choice("rope_type" if rope.get("rope_type") else "type", "default", "linear", "llama3", "yarn")


def _original_positions(rope: Config) -> int:
    return rope.size("original_max_position_embeddings", rope.get("max_position_embeddings"))


def _yarn_factor(rope: Config) -> float:
    implied = rope.get("original_max_position_embeddings") and not rope.get("factor")
    return rope.number("factor", rope.size("max_position_embeddings") / _original_positions(rope) if implied else None)


def _yarn_kept_shares(rope: Config, pairs: int) -> NDArray[np.float32]:
    """1 for the pairs that turn often within the original context, falling to 0 for those that hardly turn."""
    if (theta := rope.number("rope_theta", 10_000)) <= 1:
        raise ModelError("config.json: YaRN needs a rope_theta above 1")
    fast, slow = (
        pairs * math.log(_original_positions(rope) / (turns * 2 * math.pi)) / math.log(theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.choice("truncate", True, False):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - fast) / (slow - fast or 0.001)
    return np.asarray(1 - ramp.clip(0, 1), np.float32)


def _yarn_scale(rope: Config) -> float:
    growth = 0.1 * max(math.log(_yarn_factor(rope)), 0)
    usual = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return rope.number("attention_factor", usual)
