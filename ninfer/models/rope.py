"""Rotary position embeddings. Every kind that is supported comes down to a table of frequencies."""

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError
from .config import Config


def rope_frequencies(config: Config, head_size: int) -> NDArray[np.float32]:
    """Radians per position, for each pair of dimensions."""
    rope = config.overlaid("rope_parameters", "rope_scaling")
    dimensions = int(head_size * rope.number("partial_rotary_factor", 1.0))
    if dimensions % 2 or not 0 < dimensions <= head_size:
        raise ModelError(f"config.json: partial_rotary_factor rotates {dimensions} of {head_size} dimensions")
    # In FP32, as the models were trained: far into a context, the last bit of a frequency is a visible angle.
    frequencies = 1 / np.float32(rope.number("rope_theta", 10_000)) ** (
        np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    )
    match rope.choice("rope_type" if rope.get("rope_type") else "type", "default", "linear", "llama3"):
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            # Pairs that turn often within the original context are kept, slow ones are stretched, the rest blended.
            turns = frequencies * rope.size("original_max_position_embeddings") / (2 * np.pi)
            kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
            frequencies *= kept + (1 - kept) / rope.number("factor")
    return frequencies.astype(np.float32)
