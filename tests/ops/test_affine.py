"""A matmul with a bias, in each of a vision tower's activations."""

import itertools
import math

import numpy as np
import pytest

from ninfer.backend import vision_ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import Format
from ninfer.backend.vision_ops import Activation, Affine, LayerNorm
from ninfer.errors import DeviceError

from .compare import BF16_ROUNDING, FP32_ROUNDING, assert_within
from .grouped import random_grouped
from .reference import norm_weight, normal, root_mean_square
from .weights import random_weights

pytestmark = pytest.mark.matmul_devices

EPS = 0.01
FUNCTIONS = {
    "identity": lambda y: y,
    "gelu": lambda y: y * np.frompyfunc(math.erfc, 1, 1)(-y / math.sqrt(2)).astype(np.float64) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y))) / 2,
}
ACTIVATIONS = [*FUNCTIONS, "layer_norm"]
activations = pytest.mark.parametrize("activation", ACTIVATIONS)


def weights_of(kind, outputs, inputs):
    if kind in ("BF16", "FP8", "NVFP4"):
        return random_weights(Format[kind], outputs, inputs)
    return random_grouped(kind, outputs, inputs)


def product(device, x, weights):
    """x * W^T, and the error that the device's arithmetic may add to it."""
    x, w = x.astype(np.float64), weights.values
    y = x @ w.T
    allowed = (x.shape[1] / 16 + 16) * 2 * FP32_ROUNDING * (abs(x) @ abs(w).T)
    if device.is_gpu:
        if hasattr(weights, "on"):  # it may round the weights as it expands them
            allowed += abs(x @ (weights.on(device).values - w).T)
        allowed += BF16_ROUNDING * (abs(y) + allowed)
    return y, allowed


def check_function(rig, activation, x, layer, out, y, allowed):
    expected = FUNCTIONS[activation](y)
    # The slope of GELU is below 1.13. The second term is for an approximate exponential.
    allowed = 1.13 * allowed + 2e-5 * abs(y)
    allowed += BF16_ROUNDING * (abs(expected) + allowed)
    for _ in rig.runs(lambda program: vision_ops.affine(program, x, layer, out, Activation[activation.upper()])):
        assert_within("out [row, column]", out.download(), expected, allowed)


def check_layer_norm(rig, x, layer, out, y, allowed, before):
    rng = np.random.default_rng(3)
    weight, bias = norm_weight(rng, y.shape[1]), normal(rng, y.shape[1], dtype=np.float32)
    residual, norm = rig.variable(before), LayerNorm(rig.input(weight), rig.input(bias), EPS)
    allowed = allowed + 2 * FP32_ROUNDING * (abs(before) + abs(y))
    for _ in rig.runs(lambda program: vision_ops.add_affine(program, x, layer, residual, norm, out)):
        after = residual.download().astype(np.float64)
        assert_within("residual [row, column]", after, before + y, allowed)
        centred = after - after.mean(axis=1, keepdims=True)
        deviation = root_mean_square(centred, EPS)
        expected = centred / deviation * weight + bias
        mean_error = 32 * FP32_ROUNDING * abs(after).mean(axis=1, keepdims=True) / deviation
        bound = BF16_ROUNDING * abs(expected) + 1e-5 * (1 + abs(expected)) + mean_error
        assert_within("its norm [row, column]", out.download(), expected, bound)


def check(rig, activation, x, weights, *, out="apart", bias=None, before=None):
    rng, (rows, _), (outputs, _) = np.random.default_rng(2), x.shape, weights.shape
    bias = normal(rng, outputs, dtype=np.float32) if bias is None else bias
    y, allowed = product(rig.device, x, weights)
    y, allowed = y + bias, allowed + 2 * FP32_ROUNDING * (abs(y) + abs(bias))
    layer = Affine(weights.pack(rig), rig.input(bias))
    if out == "over-x":
        x = rig.variable(x)
        out = x.view((rows, outputs))
    else:
        x, out = rig.input(x), rig.output((rows, outputs), BF16, mapped=out == "mapped")
    if activation == "layer_norm":
        before = normal(rng, rows, outputs, dtype=np.float32) if before is None else before
        check_layer_norm(rig, x, layer, out, y, allowed, before)
    else:
        check_function(rig, activation, x, layer, out, y, allowed)


@activations
@pytest.mark.parametrize("rows", [1, 4, 17, 64, 65, 200, 1030])
def test_rows_at_tile_edges(rig, rng, activation, rows):
    check(rig, activation, normal(rng, rows, 144), weights_of("BF16", 104, 144))


# Activations take turns, so that each meets each path without the full product's cost.
@pytest.mark.parametrize(
    ("kind", "rows", "activation"),
    [
        (kind, rows, ACTIVATIONS[(i + j) % 4])
        for i, kind in enumerate(["FP8", "NVFP4", "FP8_GROUPS", "INT4-64", "INT5-64", "INT6-64", "INT8-32", "INT4-32z"])
        for j, rows in enumerate([4, 100, 260])
    ],
)
def test_quantized_weights(rig, rng, kind, rows, activation):
    """The last group of columns is short, as in the published towers."""
    check(rig, activation, normal(rng, rows, 208), weights_of(kind, 144, 208))


@pytest.mark.parametrize(
    ("outputs", "inputs", "activation"),
    [
        *((8, 16, activation) for activation in ACTIVATIONS),
        (3456, 16, "identity"),
        (4304, 48, "gelu_tanh"),
        (4608, 32, "gelu"),
        (16, 4304, "layer_norm"),
        *((width, 64, "layer_norm") for width in (768, 1024, 1152, 2056)),
    ],
)
@pytest.mark.parametrize("rows", [3, 70])
def test_real_and_odd_widths(rig, rng, outputs, inputs, activation, rows):
    check(rig, activation, normal(rng, rows, inputs), weights_of("BF16", outputs, inputs))


@activations
@pytest.mark.parametrize(("out", "rows"), list(itertools.product(["over-x", "mapped"], [4, 420])))
def test_where_the_output_may_be(rig, rng, activation, out, rows):
    check(rig, activation, normal(rng, rows, 272), weights_of("BF16", 272, 272), out=out)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
@pytest.mark.parametrize("rows", [2, 70])
def test_each_gelu_is_its_own_curve(rig, activation, rows):
    """Without a product to round, the error allowed is far less than the two curves' distance."""
    bias = np.r_[np.linspace(-8, 8, 504), -1e4, -300, -40, -12, 12, 40, 300, 1e4].astype(np.float32)
    check(rig, activation, np.zeros((rows, 16), BF16), weights_of("BF16", 512, 16), bias=bias)


@pytest.mark.parametrize("rows", [6, 70])
def test_layer_norm_of_rows_with_outliers_or_far_from_zero(rig, rng, rows):
    before = normal(rng, rows, 144, dtype=np.float32)
    before[0::3, 77] = 2e4
    before[1::3] += 1000
    check(rig, "layer_norm", normal(rng, rows, 32), weights_of("BF16", 144, 32), before=before)


def test_outputs_must_be_a_multiple_of_eight(rig, rng):
    with pytest.raises(DeviceError, match="multiple of 8 outputs"):
        check(rig, "identity", normal(rng, 2, 16), weights_of("BF16", 12, 16))
