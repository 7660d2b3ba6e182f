"""The matmul, and the other ops on weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...backend import ops
from ...backend.memory import BF16
from ...backend.operands import Encoding, Format, Matrix, Packing, Slab
from ..compare import FP32, Array, rounded, summed
from ..rig import EPS, Check, Rig
from ..weights import ENCODINGS, random_matrix, random_slab

# There are kernels for 8, 16, 32 and 64 rows. More take several passes of 32 or 64, and after six, cuBLASLt. Hopper
# takes them in bands of 64, 96 or 128, and leaves only the longest to cuBLASLt.
_EDGES = (1, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 192, 193, 384, 385)
_KERNEL_ROWS = (1, 9, 17, 64, 65, 97)
_MOST_STREAMED_ROWS = 64  # whatever the format
_MOST_UNBANDED_ROWS = 32  # of a format with groups
_NVFP4 = ENCODINGS["NVFP4"]


def _bound(rig: Rig, rows: int, inputs: int, *, has_groups: bool = False) -> float:
    """cuBLASLt and the bands take the weights in BF16, and cuBLASLt gives the products so."""
    is_expanded = rig.device.cublaslt and rows > _MOST_STREAMED_ROWS
    is_banded = has_groups and rig.device.has_warpgroup_mma and rows > _MOST_UNBANDED_ROWS
    return summed(inputs) + (rounded(2) if is_expanded or is_banded else 0)


def _store(rig: Rig, matrices: Sequence[Matrix], rows: int, dtype: str = "float32") -> None:
    inputs, outputs = matrices[0].inputs, sum(matrix.outputs for matrix in matrices)
    out = rig.blank(rows, outputs // 8 * 8 + 8, dtype=dtype)
    rig.run(ops.linear, rig.normed(rows, inputs), matrices, out, eps=EPS)
    has_groups = any(matrix.encoding.group for matrix in matrices)
    rig.expect(f"{rows} rows to {dtype}", out, _bound(rig, rows, inputs, has_groups=has_groups))


def matmul(encoding: Encoding, outputs: int, inputs: int, row_counts: Sequence[int], rig: Rig) -> None:
    matrix = random_matrix(rig, encoding, outputs, inputs)
    for rows in row_counts:
        _store(rig, [matrix], rows)


def joined(rig: Rig) -> None:
    parts = {"NVFP4": 400, "FP8": 136, "BF16": 24, "INT4": 43}
    matrices = [random_matrix(rig, ENCODINGS[name], outputs, 656) for name, outputs in parts.items()]
    for rows in (*_KERNEL_ROWS, 385):
        _store(rig, matrices, rows, "bfloat16")
        _store(rig, matrices[:2], rows, "bfloat16")


def swiglu(rig: Rig) -> None:
    matrix = random_matrix(rig, _NVFP4, 400, 656)
    for rows in (*_KERNEL_ROWS, 385):
        out = rig.blank(rows, 208)
        rig.run(ops.swiglu, rig.normed(rows, 656), matrix, out, eps=EPS)
        rig.expect(f"{rows} rows", out, 3 * _bound(rig, rows, 656))  # each factor magnifies the other's error


def into_residual(rig: Rig) -> None:
    matrix = random_matrix(rig, _NVFP4, 272, 656)
    for rows in (*_KERNEL_ROWS, 385, 1537):
        for op in (ops.add_linear, ops.set_linear):
            residual = rig.residual(rows, 272)
            rig.run(op, rig.normal(rows, 656), matrix, residual, rig.weights(272))
            rig.expect_residual(f"{op.__name__}, {rows} rows", residual, _bound(rig, rows, 656))


def chain(rig: Rig) -> None:
    """Several layers in one program, where each kernel may start before the last has ended."""
    layers = [[random_matrix(rig, _NVFP4, *shape) for shape in ((1024, 768), (768, 512))] for _ in range(3)]
    for rows in (1, 20):
        residual, hidden, weights = rig.residual(rows, 768), rig.blank(rows, 512), rig.weights(768)
        with rig.program() as program:
            for gate_up, down in layers:
                ops.swiglu(program, residual.normed, gate_up, hidden, eps=EPS)
                ops.add_linear(program, hidden, down, residual, weights)
        rig.expect_residual(f"{rows} rows", residual, rounded(2 * len(layers)))


def packings(rig: Rig) -> None:
    for packing in Packing:
        matrix = Matrix.reserve(rig.memory, Format.INT4, 144, 256)
        for first_row in (0, 8):
            slab = replace(random_slab(rig, matrix.encoding, 72, 256), packing=packing)
            rig.run(ops.pack, slab, matrix, first_row, interleaved=True)
        out = rig.blank(4, 144, dtype=np.float32)
        rig.run(ops.linear, rig.normal(4, 256), [matrix], out)
        rig.expect(packing.name, out, summed(256))


def embed(rig: Rig) -> None:
    for name, encoding in ENCODINGS.items():
        table, batch, residual = random_matrix(rig, encoding, 101, 656), rig.batch([(0, 20)]), rig.residual(23, 656)
        rig.run(ops.embed, batch, table, residual, rig.weights(656))
        rig.expect_residual(name, residual[:20], rounded(1) if encoding.group else FP32)


def quantize(format: Format, rig: Rig) -> None:
    values = rig.noise(40, 64).clip(-3, 3).astype(BF16)
    values[:, 5] = 3.5 if format is Format.FP8 else 5.25  # for a row scale that is a power of two, and divides exactly

    def round_trip(search: bool) -> Array:
        slab, matrix = Slab.empty(rig.memory.reserve, format, 40, 64), Matrix.reserve(rig.memory, format, 40, 64)
        decoded = rig.blank(64, 40, dtype=np.float32)
        rig.run(ops.quantize, rig.put(values), slab, search=search)
        rig.run(ops.pack, slab, matrix)
        for first in range(0, 64, _MOST_UNBANDED_ROWS):  # so that nothing rounds the weights again
            rows = slice(first, first + _MOST_UNBANDED_ROWS)
            rig.run(ops.linear, rig.put(np.eye(64)[rows], BF16), [matrix], decoded[rows])
        return decoded.download().T

    rig.expect("weights", round_trip(search=False), FP32)
    # Candidates may all but tie, so the search is judged by the error that it leaves.
    squared_errors = (round_trip(search=True) - values.astype(np.float32)) ** 2
    rig.expect("error after a search", squared_errors.sum(axis=1), 10 * FP32)


CHECKS = [
    *(Check(f"matmul {name}", partial(matmul, kind, 203, 656, _EDGES)) for name, kind in ENCODINGS.items()),
    # 350 steps, so that each of seven blocks goes round a ring of 16 stages three times.
    *(
        Check(f"matmul {format.name}, long", partial(matmul, Encoding.of(format), 1280, 4480, _KERNEL_ROWS), True)
        for format in Format
    ),
    Check("matmul on every multiprocessor", partial(matmul, _NVFP4, 3072, 5120, (1, 33))),
    Check("matmul of joined formats", joined, True),
    Check("matmul with SwiGLU", swiglu),
    Check("matmul into the residual", into_residual),
    Check("matmuls in a chain", chain),
    Check("checkpoint packings", packings),
    Check("embedding", embed),
    *(Check(f"quantize {format.name}", partial(quantize, format)) for format in Format if format is not Format.BF16),
]
