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
GPTQ = {"qweight": WORDS.T, "qzeros": WORDS[:1, :1], "scales": np.ones((1, 8), np.float16)}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "no tensor proj.weight"),
        ({"weight": WIDE.T}, r"proj.weight has the shape \[32, 8\], but the config asks for \[8, 32\]"),
        ({"weight": FP8}, "proj.weight has the type float8_e4m3fn"),
        ({"weight": WIDE, "bias": SCALE}, "a bias"),
        ({"weight": FP8, "weight_scale": np.ones((8, 3), np.float32)}, "proj.weight_scale has the shape"),
        ({"weight": FP8.view(np.uint8), "weight_scale": SCALE}, "uint8"),
        ({"weight": FP8, "weight_scale": NIBBLES[:, :1]}, "MXFP8"),
        ({"weight_packed": NIBBLES, "weight_scale": NIBBLES[:, :1]}, "MXFP4"),
        ({"weight": NIBBLES, "weight.absmax": SCALE}, "bitsandbytes"),
        ({"q_weight": WORDS}, "EXL2"),
        ({"weight": NIBBLES, "weight_scale": FP8[:, :1], "weight_scale_2": SCALE}, "weight_scale has the shape"),
        (
            {"weight": NIBBLES, "weight_scale": FP8[:, :2], "weight_scale_2": SCALE, "pre_quant_scale": SCALE},
            "pre_quant",
        ),
        (GPTQ | {"qweight": WORDS}, "qweight has the shape"),
        (GPTQ | {"qweight": WORDS.T[:3]}, "3-bit integers"),
        (GPTQ | {"qzeros": WORDS}, "qzeros has the shape"),
        (GPTQ | {"g_idx": np.arange(32) % 2}, "g_idx that permutes its columns"),
        (GPTQ | {"scales": np.full((1, 8), np.inf, np.float16)}, "proj has a scale that is not a finite"),
        (GPTQ | {"qweight": np.zeros((8, 8), np.int32), "qzeros": np.full((1, 2), -1, np.int32)}, "zero point outside"),
        ({"weight_packed": WORDS, "weight_scale": np.ones((8, 2), np.float32)}, "groups of 16"),
        ({"weight_packed": WORDS, "weight_scale": SCALE, "weight_shape": np.array([8, 30])}, r"is \[8, 30\]"),
        ({"weight": FP8, "weight_scale": SCALE * np.nan}, "not a finite"),
        ({"weight": FP8, "weight_scale": SCALE, "weight_zero_point": SCALE}, "zero points for FP8"),
        ({"weight_packed": NIBBLES, "weight_scale": FP8[:, :2], "weight_global_scale": SCALE * 0}, "not a finite"),
        ({"weight": NIBBLES, "weight_scale": np.full_like(FP8[:, :2], np.nan), "weight_scale_2": SCALE}, "a finite"),
    ],
)
def test_a_matrix_that_cannot_be_read_is_refused_by_name(parts, message):
    checkpoint = StoredCheckpoint({f"proj.{part}": tensor for part, tensor in parts.items()})
    with pytest.raises(ModelError, match=message):
        checkpoint.matrix("proj", 8, 32).excerpt(0, 8)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"quant_method": method}, f"quantized with {method}") for method in ("bitsandbytes", "mxfp4", "exl2")),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "compressed-tensors", "transform_config": {"apply": [{"location": "input"}]}}, "rotates"),
        ("int4", "must be an object"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(settings, cause):
    with pytest.raises(ModelError, match=cause):
        StoredCheckpoint({}, {"quantization_config": settings})


@pytest.mark.parametrize(
    ("settings", "zero"),
    [
        ({"quant_method": "gptq"}, 1),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, 0),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, 1),
        ({"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel"}, 0),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, 0),
    ],
)
def test_the_config_says_whether_gptq_zeros_are_stored_less_one(settings, zero):
    tensors = {f"proj.{part}": tensor for part, tensor in GPTQ.items()}
    matrix = StoredCheckpoint(tensors, {"quantization_config": settings}).matrix("proj", 8, 32)
    assert (matrix.decode(0, 8) == -zero).all()
