"""Matrices in checkpoint layout: made at random, decoded by ml_dtypes, and packed by the device."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ninfer.backend import ops
from ninfer.backend.memory import Arena
from ninfer.backend.operands import Encoding, Format, Matrix, Slab

from .compare import poison
from .layout import Layout
from .reference import assert_normed_follows, norm_weight, normal

EXACT_FORMATS = [Format.BF16, Format.FP8, Format.NVFP4]  # whose codes no kernel rounds; grouped.py has the others
E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = ml_dtypes.float4_e2m1fn
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float64)
E2M1_VALUES = np.arange(16, dtype=np.uint8).view(E2M1).astype(np.float64)
FINITE_E4M3_CODES = np.flatnonzero(np.isfinite(E4M3_VALUES)).astype(np.uint8)


def nibbles(codes):
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)


@dataclass(frozen=True)
class Weights:
    format: Format
    codes: np.ndarray
    row_scales: np.ndarray
    group_scales: np.ndarray | None = None

    @property
    def shape(self):
        rows, columns = self.codes.shape
        return rows, columns * 2 if self.format is Format.NVFP4 else columns

    def __getitem__(self, rows):
        groups = None if self.group_scales is None else self.group_scales[rows]
        return Weights(self.format, self.codes[rows], self.row_scales[rows], groups)

    @functools.cached_property
    def values(self):
        if self.format is Format.NVFP4:
            unscaled = E2M1_VALUES[nibbles(self.codes)] * E4M3_VALUES[self.group_scales].repeat(16, axis=1)
        else:
            unscaled = E4M3_VALUES[self.codes] if self.format is Format.FP8 else self.codes.astype(np.float64)
        return unscaled * self.row_scales[:, None]

    def slab(self, rig):
        groups = None if self.group_scales is None else rig.input(self.group_scales)
        return Slab(self.format, rig.input(self.codes), rig.input(self.row_scales), groups)

    def pack(self, rig):
        matrix = empty_matrix(rig, self.format, *self.shape)
        rig.program(lambda program: ops.pack(program, self.slab(rig), matrix)).run()
        return matrix


def empty_matrix(rig, kind, outputs, inputs, *, mapped=False):
    size = Matrix.reserve(Arena(rig.device), kind, outputs, inputs).data.nbytes
    return Matrix(rig.allocate((size,), np.uint8, mapped=mapped), Encoding.of(kind), outputs, inputs)


def embedded(rig, matrix, tokens, padding=0):
    """Yields the tokens' rows as the embedding reads them, after each run."""
    layout = Layout([(0, len(tokens))], padding=padding)
    batch = rig.batch(layout, tokens=np.pad(tokens, (0, padding)))
    residual = rig.residual(poison((layout.row_count, matrix.inputs), np.float32))
    weight = norm_weight(np.random.default_rng(1), matrix.inputs)
    next_norm = rig.input(weight)
    for _ in rig.runs(lambda program: ops.embed(program, batch, matrix, residual, next_norm)):
        used = residual[: len(tokens)]
        yield used.values.download()
        assert_normed_follows(used, weight)


@functools.lru_cache(maxsize=32)
def random_weights(format, outputs, inputs, seed=0):
    """Rows of about unit length, each with a scale of its own."""
    rng = np.random.default_rng([format, outputs, inputs, seed])
    scales = (rng.uniform(0.5, 2, outputs) / np.sqrt(inputs)).astype(np.float32)
    if format is Format.BF16:
        return Weights(format, normal(rng, outputs, inputs), scales)
    if format is Format.FP8:
        return Weights(format, rng.choice(FINITE_E4M3_CODES, (outputs, inputs)), scales / 100)
    codes = rng.integers(0, 256, (outputs, inputs // 2), np.uint8)
    return Weights(format, codes, scales / 500, rng.integers(0x60, 0x7F, (outputs, inputs // 16), np.uint8))


def every_code(format):
    """Each finite FP8 code, or each NVFP4 code under each finite group scale, in every place of a group."""
    rows = np.arange(len(FINITE_E4M3_CODES))[:, None]
    scales = np.float32(2) ** (rows[:, 0] % 5 - 2).astype(np.float32)
    if format is Format.FP8:
        return Weights(format, FINITE_E4M3_CODES[(rows + np.arange(256)) % len(rows)], scales)
    codes = ((np.arange(256) + np.arange(256) // 16 + 0 * rows) % 16).astype(np.uint8)
    groups = FINITE_E4M3_CODES[(rows + 7 * np.arange(16)) % len(rows)]
    return Weights(format, codes[:, 0::2] | codes[:, 1::2] << 4, scales, groups)
