"""Refusals. What is accepted is checked through the logits, in tests/models."""

import ml_dtypes
import numpy as np
import pytest

from ninfer.errors import ModelError
from ninfer.weights.checkpoint import StoredCheckpoint

WIDE = np.zeros((8, 32), ml_dtypes.bfloat16)
FP8 = np.zeros((8, 32), ml_dtypes.float8_e4m3fn)
NIBBLES = np.zeros((8, 16), np.uint8)
WORDS = np.zeros((8, 4), np.int32)
SCALE = np.ones((), np.float32)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "no tensor proj.weight"),
        ({"weight": WIDE.T}, r"proj.weight has the shape \[32, 8\], but the config asks for \[8, 32\]"),
        ({"weight": FP8}, "proj.weight has the type float8_e4m3fn"),
        ({"weight": WIDE, "bias": SCALE}, "a bias"),
        ({"weight": FP8, "weight_scale": np.ones((8, 2), np.float32)}, "proj.weight_scale has the shape"),
        ({"weight": FP8.view(np.int8), "weight_scale": SCALE}, "int8"),
        ({"weight": FP8, "weight_scale_inv": SCALE}, "FP8 in blocks"),
        ({"weight": NIBBLES, "weight_scale": FP8[:, :1], "weight_scale_2": SCALE}, "weight_scale has the shape"),
        (
            {"weight": NIBBLES, "weight_scale": FP8[:, :2], "weight_scale_2": SCALE, "pre_quant_scale": SCALE},
            "pre_quant",
        ),
        ({"qweight": WORDS, "qzeros": WORDS, "scales": SCALE}, "GPTQ or AWQ"),
        ({"weight_packed": WORDS, "weight_scale": SCALE, "weight_shape": WORDS}, "packed integer"),
    ],
)
def test_a_matrix_that_cannot_be_read_is_refused_by_name(parts, message):
    checkpoint = StoredCheckpoint({f"proj.{part}": tensor for part, tensor in parts.items()})
    with pytest.raises(ModelError, match=message):
        checkpoint.matrix("proj", 8, 32)
