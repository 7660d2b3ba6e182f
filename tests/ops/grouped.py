"""Matrices in the formats that have a scale for each group, written from the description of NinferFormat."""

import functools
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from ninfer.backend import ops
from ninfer.backend.operands import Encoding, Format, Packing, Slab

from .weights import E4M3_VALUES, FINITE_E4M3_CODES, empty_matrix

BITS = {Format.FP8_GROUPS: 8, Format.INT4: 4, Format.INT5: 5, Format.INT6: 6, Format.INT8: 8}
MOST_STREAMED_ROWS = 192  # above which a GPU expands such a matrix to BF16
MOST_UNBANDED_ROWS = 32  # above which Hopper's own kernels decode it to BF16
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the row in each nibble of a word


def encoding(name):
    """From a name such as INT4-32z, where z stands for zeros."""
    format, _, group = name.partition("-")
    return Encoding(Format[format], int(group.rstrip("z") or 128), group.endswith("z"))


def joined_bits(fields, bits):
    """The last axis as bytes that fill from their lowest bits."""
    planes = np.unpackbits(fields[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(planes.reshape(*fields.shape[:-1], -1), axis=-1, bitorder="little")


def split_codes(codes, bits, packing=Packing.BY_ROWS):
    """A slab's `codes` and `high_bits`."""
    if packing is Packing.BY_ROWS_SIGNED:
        codes = ((codes.astype(int) - 2 ** (bits - 1)) % 2**bits).astype(np.uint8)
    if packing is Packing.AWQ:
        return joined_bits(codes.T.reshape(-1, len(codes) // 8, 8)[..., AWQ_ORDER], 4), None
    low = np.ascontiguousarray(codes if bits == 8 else joined_bits(codes, 4))
    if packing is Packing.GPTQ:
        return np.ascontiguousarray(low.view("<u4").T), None
    return low, joined_bits(codes >> 4, bits - 4) if bits in (5, 6) else None


def per_column(per_group, group, inputs):
    return per_group.repeat(group, axis=1)[:, :inputs]


def nearest_bf16(values):
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.rint(fractions * 256), exponents - 8)


@dataclass(frozen=True)
class GroupedWeights:
    encoding: Encoding
    codes: np.ndarray  # a byte for each
    row_scales: np.ndarray
    group_scales: np.ndarray
    zeros: np.ndarray | None
    rounded: bool = False

    @property
    def shape(self):
        return self.codes.shape

    def __getitem__(self, rows):
        zeros = None if self.zeros is None else self.zeros[rows]
        return GroupedWeights(
            self.encoding, self.codes[rows], self.row_scales[rows], self.group_scales[rows], zeros, self.rounded
        )

    def on(self, device, matmul_rows=None):
        """With the values that this device reads: in a matmul of so many rows, or else when it looks rows up."""
        most_exact = MOST_UNBANDED_ROWS if device.has_warpgroup_mma else MOST_STREAMED_ROWS if device.cublaslt else inf
        return replace(self, rounded=device.is_gpu and (matmul_rows is None or matmul_rows > most_exact))

    def _per_column(self, per_group):
        return per_column(per_group, self.encoding.group, self.shape[1])

    @functools.cached_property
    def _products(self):
        if self.encoding.format is Format.FP8_GROUPS:
            counts = E4M3_VALUES[self.codes]
        else:
            zeros = 2 ** (BITS[self.encoding.format] - 1) if self.zeros is None else self._per_column(self.zeros)
            counts = self.codes.astype(np.float64) - zeros
        return counts * self._per_column(self.group_scales.astype(np.float64))

    @property
    def values(self):
        """FP32 leaves an integer's code * scale as it is."""
        products = self._products.astype(np.float32).astype(np.float64)
        return (nearest_bf16(products) if self.rounded else products) * self.row_scales[:, None]

    def slab(self, rig, packing=Packing.BY_ROWS):
        format = self.encoding.format
        arrays = *split_codes(self.codes, BITS[format], packing), self.row_scales, self.group_scales, self.zeros
        codes, high_bits, row_scales, scales, zeros = (None if each is None else rig.input(each) for each in arrays)
        return Slab(format, codes, row_scales, scales, self.encoding.group, high_bits, zeros, packing)

    def pack(self, rig):
        matrix = empty_matrix(rig, self.encoding, *self.shape)
        rig.program(lambda program: ops.pack(program, self.slab(rig), matrix)).run()
        return matrix


def _scale_type(format):
    return np.float32 if format is Format.FP8_GROUPS else np.float16


def _all_codes(format):
    return FINITE_E4M3_CODES if format is Format.FP8_GROUPS else np.arange(2 ** BITS[format], dtype=np.uint8)


def _all_zeros(format):
    return np.arange(min(2 ** BITS[format], 255) + 1, dtype=np.uint8)


def random_grouped(name, outputs, inputs, seed=0, *, bf16_scales=True):
    """Rows of about unit length, under row scales that are powers of two. Group scales have either sign, and are BF16
    numbers everywhere, or else in a random half of the groups."""
    kind = encoding(name)
    rng = np.random.default_rng([kind.format, outputs, inputs, seed])
    groups = outputs, -(-inputs // kind.group)
    scales = rng.uniform(0.5, 2, groups) * rng.choice([-1, 1], groups) / 2 ** (BITS[kind.format] - 1)
    scales = np.where(bf16_scales | (rng.random(groups) < 0.5), nearest_bf16(scales), scales)
    return GroupedWeights(
        kind,
        rng.choice(_all_codes(kind.format), (outputs, inputs)),
        np.float32(2) ** (rng.integers(-1, 2, outputs) - inputs.bit_length() // 2).astype(np.float32),
        scales.astype(_scale_type(kind.format)),
        rng.choice(_all_zeros(kind.format), groups) if kind.has_zeros else None,
    )


def every_grouped_code(name):
    """Each row has every code under one scale and one zero. Each awkward scale meets the extreme zeros."""
    kind = encoding(name)
    awkward = [0, 1, -1, 3, -0.1, 1 / 3, 2**-24, -3 * 2**-24, 1023 * 2**-24, 2**-14, 255 / 128, 65504, -65280]
    if kind.format is Format.FP8_GROUPS:
        awkward += [1e-20, -1e12, 1 + 2**-23]
    codes, zeros = _all_codes(kind.format), _all_zeros(kind.format)
    middle = 2 ** (BITS[kind.format] - 1)
    zeros = zeros[[0, 1, middle - 1, middle, middle + 1, -2, -1]]
    rows, groups = np.arange(len(awkward) * len(zeros))[:, None], 256 // kind.group
    return GroupedWeights(
        kind,
        codes[(rows + np.arange(256)) % len(codes)],
        np.float32(2) ** (rows[:, 0] % 5 - 2).astype(np.float32),
        np.array(awkward, _scale_type(kind.format))[rows // len(zeros)].repeat(groups, axis=1),
        zeros[rows % len(zeros)].repeat(groups, axis=1) if kind.has_zeros else None,
    )
