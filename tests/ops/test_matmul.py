"""The matmul in every format, with every epilogue, at the edges of both backends' tiles."""

import itertools

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.memory import BF16
from ninfer.backend.operands import Format, Normed

from .compare import BF16_ROUNDING, FP32_ROUNDING, assert_poisoned, assert_same_bits, assert_within, poison
from .grouped import every_grouped_code, random_grouped
from .reference import assert_normed_follows, norm_weight, normal, silu
from .weights import EXACT_FORMATS, empty_matrix, every_code, random_weights

pytestmark = pytest.mark.matmul_devices

EPS = 0.01
ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 64, 65, 130, 300, 400, 700]
EPILOGUES = ["bf16", "fp32", "swiglu", "residual"]
MOST_DECODE_ROWS = 64


def cases(*columns):
    """Readable ids for rows of parameters."""
    return [pytest.param(*row, id="-".join(getattr(v, "name", str(v)) for v in row)) for row in columns]


def product(device, x, w):
    """x * W^T, and the error that the device's arithmetic may add to it."""
    x = x.astype(np.float64)
    y = x @ w.T
    # Tensor cores truncate their FP32 sum once for every 16 columns.
    allowed = (x.shape[1] / 16 + 16) * 2 * FP32_ROUNDING * (abs(x) @ abs(w).T)
    if device.cublaslt and len(x) > MOST_DECODE_ROWS:
        allowed += BF16_ROUNDING * (abs(y) + allowed)
    return y, allowed


def through_norm(rig, x, y, allowed):
    """Gives x sums of squares, which need not be its own, and divides y as they ask."""
    rows, inputs = x.shape
    rng = np.random.default_rng(2)
    squares = (rng.uniform(0, 1, (rows, -(-inputs // 128))) * rng.uniform(1, 500, (rows, 1))).astype(np.float32)
    divisor = np.sqrt(squares.sum(axis=1, keepdims=True, dtype=np.float64) / inputs + EPS)
    return Normed(x, rig.input(squares)), y / divisor, (allowed + 16 * FP32_ROUNDING * abs(y)) / divisor


def through_swiglu(y, allowed):
    def halves(values):
        return values.reshape(len(values), -1, 2, 8).transpose(2, 0, 1, 3).reshape(2, len(values), -1)

    (gate, up), (gate_error, up_error) = halves(y), halves(allowed)
    out = silu(gate) * up
    # The slope of silu is below 1.1. The last terms are for an approximate exponential.
    return out, 1.1 * gate_error * (abs(up) + up_error) + abs(silu(gate)) * up_error + 1e-5 * abs(out) + 1e-20


def check_residual(rig, x, matrix, y, allowed, *, replace, **options):
    rng = np.random.default_rng(3)
    before, weight = normal(rng, *y.shape, dtype=np.float32), norm_weight(rng, y.shape[1])
    residual, next_norm = rig.residual(poison(y.shape, np.float32) if replace else before), rig.input(weight)
    op, before = (ops.set_linear, 0) if replace else (ops.add_linear, before)
    allowed = allowed + 2 * FP32_ROUNDING * (abs(before) + abs(y))
    for _ in rig.runs(lambda program: op(program, x, matrix, residual, next_norm, **options)):
        assert_within("residual [row, column]", residual.values.download(), before + y, allowed)
        assert_normed_follows(residual, weight)


def check_epilogue(rig, epilogue, x, matrices, y, allowed, normed=True):
    x = rig.input(x)
    if epilogue in ("residual", "set-residual"):
        check_residual(rig, x, *matrices, y, allowed, replace=epilogue == "set-residual")
        return
    if normed:
        x, y, allowed = through_norm(rig, x, y, allowed)
    if epilogue == "swiglu":
        y, allowed = through_swiglu(y, allowed)
    if epilogue != "fp32":
        allowed = allowed + BF16_ROUNDING * (abs(y) + allowed)
    rows, columns = y.shape
    out = rig.output((rows, columns // 8 * 8 + 8), np.float32 if epilogue == "fp32" else BF16)
    op, weights = (ops.swiglu, matrices[0]) if epilogue == "swiglu" else (ops.linear, matrices)
    for _ in rig.runs(lambda program: op(program, x, weights, out, eps=EPS)):
        result = out.download()
        assert_within("out [row, column]", result[:, :columns], y, allowed)
        assert_poisoned("the columns past the matrix", result[:, columns:])


def check(rig, epilogue, x, parts, normed=True):
    y, allowed = product(rig.device, x, np.concatenate([part.values for part in parts]))
    check_epilogue(rig, epilogue, x, [part.pack(rig) for part in parts], y, allowed, normed)


# Epilogues take turns, so that each meets each format and each size of tile without the full product's cost.
@pytest.mark.parametrize(
    ("format", "rows", "epilogue"),
    cases(*((format, rows, EPILOGUES[(format + i) % 4]) for format in EXACT_FORMATS for i, rows in enumerate(ROWS))),
)
def test_rows_at_tile_edges(rig, rng, format, rows, epilogue):
    check(rig, epilogue, normal(rng, rows, 576), [random_weights(format, 208, 576)])


@pytest.mark.parametrize(
    ("format", "outputs", "inputs", "rows", "epilogue"),
    cases(
        (Format.NVFP4, 2320, 2064, 96, "swiglu"),
        (Format.FP8, 2312, 2064, 97, "bf16"),
        (Format.BF16, 2320, 2064, 128, "residual"),
        (Format.NVFP4, 1037, 2064, 129, "bf16"),
        (Format.FP8, 1040, 2064, 192, "fp32"),
        (Format.NVFP4, 1040, 2064, 193, "set-residual"),
        (Format.NVFP4, 2317, 2064, 100, "fp32"),
        (Format.BF16, 528, 272, 1537, "swiglu"),
        (Format.NVFP4, 528, 272, 1700, "residual"),
    ),
)
def test_bands_of_rows(rig, rng, format, outputs, inputs, rows, epilogue):
    """On 7 of Hopper's processors, blocks take whole pairs of panels and share the rest. The last two need passes."""
    check(rig, epilogue, normal(rng, rows, inputs), [random_weights(format, outputs, inputs)])


@pytest.mark.parametrize(
    ("format", "rows"), cases(*zip(itertools.cycle(EXACT_FORMATS), [1, 4, 8, 17, 64, 65, 130, 400, 700]))
)
def test_setting_the_residual_ignores_what_it_held(rig, rng, format, rows):
    check(rig, "set-residual", normal(rng, rows, 1040), [random_weights(format, 208, 1040)])


@pytest.mark.parametrize(("format", "epilogue", "rows"), cases(*itertools.product(EXACT_FORMATS, EPILOGUES, [6, 270])))
def test_activation_outliers(rig, rng, format, epilogue, rows):
    x = normal(rng, rows, 256)
    x[::2, 7], x[::3, 200] = 1e5, -1e5
    check(rig, epilogue, x, [random_weights(format, 144, 256)], normed=False)


@pytest.mark.parametrize("format", EXACT_FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize(
    ("outputs", "inputs", "rows", "epilogue"),
    [
        (1, 16, 1, "fp32"),
        (8, 16, 400, "bf16"),
        (16, 16, 9, "swiglu"),
        (16, 48, 3, "residual"),
        (96, 5120, 2, "bf16"),
        (96, 2064, 40, "residual"),
        (576, 1536, 1, "residual"),
        (4129, 144, 8, "fp32"),
        (4129, 80, 390, "bf16"),
    ],
)
def test_odd_shapes(rig, rng, format, outputs, inputs, rows, epilogue):
    check(rig, epilogue, normal(rng, rows, inputs), [random_weights(format, outputs, inputs)])


@pytest.mark.parametrize(("rows", "epilogue"), [(1, "bf16"), (20, "fp32"), (70, "bf16"), (390, "bf16"), (390, "fp32")])
@pytest.mark.parametrize("sizes", [(256, 128, 48, 48), (131, 6, 3, 77), (5, 200)], ids=str)
def test_joined_matrices_of_mixed_formats(rig, rng, sizes, rows, epilogue):
    formats = itertools.cycle([Format.NVFP4, Format.FP8, Format.BF16])
    parts = [random_weights(next(formats), size, 272, seed) for seed, size in enumerate(sizes)]
    check(rig, epilogue, normal(rng, rows, 272), parts)


@pytest.mark.parametrize(("format", "rows"), cases(*itertools.product([Format.FP8, Format.NVFP4], [4, 64, 512])))
def test_every_code_and_scale_multiplies_exactly(rig, format, rows):
    weights = every_code(format)
    x = np.eye(256, dtype=BF16)[np.arange(rows) * 5 % 256]
    check_epilogue(rig, "fp32", x, [weights.pack(rig)], x.astype(np.float64) @ weights.values.T, 0, normed=False)


@pytest.mark.parametrize(
    ("format", "rows"), cases(*itertools.product(EXACT_FORMATS, [2, 8, 17, MOST_DECODE_ROWS, 130]))
)
def test_a_row_ignores_the_other_rows(rig, rng, format, rows):
    check_row_among_nans(rig, rng, random_weights(format, 208, 2064).pack(rig), rows)


def check_row_among_nans(rig, rng, matrix, rows):
    x, alone = normal(rng, rows, 2064), poison((rows, 2064), BF16)
    alone[rows // 2] = x[rows // 2]
    pairs = [(rig.input(values), rig.output((rows, 208), np.float32)) for values in (x, alone)]
    for _ in rig.runs(lambda program: [ops.linear(program, source, [matrix], out) for source, out in pairs]):
        among_numbers, among_nans = (out.download()[rows // 2] for _, out in pairs)
        assert np.isfinite(among_numbers).all()
        assert_same_bits("the row among NaNs", among_nans, among_numbers)


# In each format: every size of tile, epilogue and group, with and without zeros. Most widths end in a short group.
@pytest.mark.parametrize(
    ("name", "rows", "inputs", "epilogue"),
    [
        ("FP8_GROUPS", 1, 4304, "swiglu"),
        ("FP8_GROUPS", 9, 80, "residual"),
        ("FP8_GROUPS", 33, 576, "bf16"),
        ("FP8_GROUPS", 64, 1040, "fp32"),
        ("FP8_GROUPS", 390, 576, "set-residual"),
        ("INT4-128z", 1, 576, "fp32"),
        ("INT4-32", 3, 16, "set-residual"),
        ("INT4-32z", 9, 4304, "swiglu"),
        ("INT4-64", 33, 80, "residual"),
        ("INT4-128", 64, 576, "bf16"),
        ("INT4-64z", 390, 1040, "fp32"),
        ("INT5-64", 1, 1040, "bf16"),
        ("INT5-128z", 9, 576, "fp32"),
        ("INT5-32", 33, 4304, "swiglu"),
        ("INT5-64z", 64, 80, "residual"),
        ("INT5-32z", 390, 592, "bf16"),
        ("INT6-32z", 1, 80, "residual"),
        ("INT6-64", 9, 1040, "bf16"),
        ("INT6-128z", 33, 576, "fp32"),
        ("INT6-32", 64, 4304, "swiglu"),
        ("INT6-128", 390, 80, "residual"),
        ("INT8-32", 1, 4304, "residual"),
        ("INT8-64z", 9, 592, "fp32"),
        ("INT8-128", 33, 1040, "residual"),
        ("INT8-32z", 64, 80, "bf16"),
        ("INT8-128z", 390, 576, "swiglu"),
    ],
)
def test_formats_in_groups(rig, rng, name, rows, inputs, epilogue):
    check(rig, epilogue, normal(rng, rows, inputs), [random_grouped(name, 208, inputs).on(rig.device, rows)])


@pytest.mark.parametrize(("name", "rows"), [("FP8_GROUPS", 17), ("INT4-32z", 2), ("INT5-64", 64), ("INT8-128z", 8)])
def test_a_long_inner_dimension_wraps_the_ring_of_stages(rig, rng, name, rows):
    """On 7 processors a block has 58 steps, for a ring of at most 16."""
    check(rig, "fp32", normal(rng, rows, 17424), [random_grouped(name, 264, 17424).on(rig.device, rows)])


@pytest.mark.parametrize(
    ("names", "rows", "epilogue"),
    [
        ("INT4-64 INT5-64 INT8-32 BF16", 1, "bf16"),
        ("INT4-128z INT4-32 FP8_GROUPS NVFP4", 20, "fp32"),
        ("FP8 INT6-64z FP8_GROUPS INT8-128z", 64, "bf16"),
        ("INT4-32z BF16 INT5-128 FP8_GROUPS", 390, "fp32"),
    ],
)
def test_joined_matrices_differ_in_groups_and_zeros(rig, rng, names, rows, epilogue):
    def part(name, size):
        if name in ("BF16", "FP8", "NVFP4"):
            return random_weights(Format[name], size, 1104)
        return random_grouped(name, size, 1104).on(rig.device, rows)

    check(rig, epilogue, normal(rng, rows, 1104), list(map(part, names.split(), (131, 256, 6, 77))))


@pytest.mark.parametrize(
    ("name", "rows"), [("FP8_GROUPS", 64), ("INT4-32z", 4), ("INT6-64z", 64), ("INT8-32", 64), ("INT8-64z", 512)]
)
def test_every_code_multiplies_under_awkward_scales_and_zeros(rig, name, rows):
    weights = every_grouped_code(name).on(rig.device, rows)
    columns = np.arange(rows) * 5 % 256
    expected = weights.values.T[columns]
    x = np.eye(256, dtype=BF16)[columns]
    check_epilogue(rig, "fp32", x, [weights.pack(rig)], expected, np.zeros_like(expected), normed=False)


def test_a_row_ignores_the_other_rows_under_a_short_group(rig, rng):
    check_row_among_nans(rig, rng, random_grouped("INT4-128z", 208, 2064).pack(rig), 17)


@pytest.mark.parametrize("name", ["FP8_GROUPS", "INT4-32z", "INT5-64", "INT8-128"])
def test_on_the_cpu_a_row_ignores_how_many_others_there_are(rig, rng, name):
    if rig.device.is_gpu:
        pytest.skip("a GPU's order of additions depends on the number of rows")
    matrix, x = random_grouped(name, 72, 592, bf16_scales=False).pack(rig), rig.input(normal(rng, 29, 592))
    outs = [rig.output((rows, 72), np.float32) for rows in (29, 1, 2, 3, 4, 5)]
    for _ in rig.runs(lambda program: [ops.linear(program, x[: out.shape[0]], [matrix], out) for out in outs]):
        whole, *parts = (out.download() for out in outs)
        for part in parts:
            assert_same_bits(f"the first {len(part)} rows", part, whole[: len(part)])


@pytest.mark.parametrize("rows", [1, 24, 400])
def test_each_matmul_of_a_chain_sees_the_last_ones_result(rig, rng, rows):
    """Ops share scratch, and the GPU starts one before the last has ended. Separate runs allow neither."""
    up, down = (random_weights(Format.NVFP4, *shape).pack(rig) for shape in [(1024, 256), (256, 512)])
    residual = rig.residual(normal(rng, rows, 256, dtype=np.float32))
    hidden, weight = rig.variable(normal(rng, rows, 512)), rig.input(norm_weight(rng, 256))
    steps = 4 * [
        lambda program: ops.add_linear(program, hidden, down, residual, weight),
        lambda program: ops.swiglu(program, residual.normed, up, hidden, eps=EPS),
    ]
    for step in steps:
        rig.program(step).run()
        rig.device.synchronize()
    expected = residual.values.download()
    assert np.isfinite(expected).all()
    for _ in rig.runs(lambda program: [step(program) for step in steps]):
        assert_same_bits("residual", residual.values.download(), expected)


@pytest.mark.large
@pytest.mark.parametrize(
    ("format", "outputs", "inputs", "epilogue", "rows"),
    cases(
        (Format.NVFP4, 34816, 5120, "swiglu", 1),
        (Format.NVFP4, 34816, 5120, "swiglu", 390),
        (Format.NVFP4, 34816, 5120, "swiglu", 128),
        (Format.NVFP4, 5120, 17408, "residual", 1000),
        (Format.NVFP4, 5120, 17408, "residual", 8),
        (Format.NVFP4, 5120, 17408, "residual", 64),
        (Format.NVFP4, 248320, 5120, "fp32", 2),
        (Format.FP8, 16480, 5120, "bf16", 32),
        (Format.FP8, 5120, 6144, "residual", 390),
        (Format.NVFP4, 5120, 25600, "set-residual", 8),
        (Format.BF16, 14336, 5120, "bf16", 4),
        ("INT4-128z", 34816, 5120, "swiglu", 4),
        ("INT5-64", 5120, 17408, "residual", 32),
        ("INT6-64", 248320, 5120, "fp32", 1),
        ("INT8-32", 16480, 5120, "bf16", 390),
        ("FP8_GROUPS", 5120, 17408, "residual", 64),
    ),
)
def test_shapes_of_the_27b(rig, rng, format, outputs, inputs, epilogue, rows):
    if not rig.device.is_gpu:
        pytest.skip("the CPU's tiles do not depend on the shape")
    # The matrix repeats a slab, which keeps the reference cheap. A prime height shares no period with any tile.
    exact = format in EXACT_FORMATS
    weights = random_weights(format, 251, inputs) if exact else random_grouped(format, 251, inputs).on(rig.device, rows)
    whole, rest = weights.slab(rig), weights[: outputs % 251].slab(rig)
    matrix = empty_matrix(rig, whole.encoding, outputs, inputs)

    def fill(program):
        for first in range(0, outputs, 251):
            ops.pack(program, whole if first + 251 <= outputs else rest, matrix, first)

    rig.program(fill).run()
    x = normal(rng, rows, inputs)
    y, allowed = (part[:, np.arange(outputs) % 251] for part in product(rig.device, x, weights.values))
    check_epilogue(rig, epilogue, x, [matrix], y, allowed)
