"""A GPU's layout of a matrix, written from the descriptions in native/cuda/matrix.cuh and formats.cuh."""

import numpy as np

from ninfer.backend.operands import Encoding, Format

from .grouped import BITS, GroupedWeights
from .weights import E4M3_VALUES, nibbles

PANEL_ROWS = STEP_COLUMNS = 128

# Where each bit of a code goes, from the lowest up, for each of a word's pairs. The pair's odd column is 16 bits on.
FP8_BITS = [[4, 5, 6, 7, 8, 9, 10, 15], [0, 1, 2, 3, 12, 13, 14, 11]]
NVFP4_BITS = [[6, 7, 8, 15], [0, 1, 2, 9], [12, 13, 14, 21], [10, 3, 4, 11]]
NVFP4_SCALE_BITS = [4, 20, 12, 28]  # the lowest of each, going round the word


def encoding_of(weights):
    return weights.encoding if isinstance(weights, GroupedWeights) else Encoding.of(weights.format)


def padded(array, columns):
    return np.pad(array, [(0, -len(array) % PANEL_ROWS), (0, -array.shape[1] % columns)])


def bit_places(format):
    """[pair, even or odd column, bit of the code]: where that is among the bits of a lane's words."""
    pair, odd, bit = np.indices((8, 2, BITS.get(format) or {Format.BF16: 16, Format.FP8: 8, Format.NVFP4: 4}[format]))
    if format in (Format.FP8, Format.FP8_GROUPS, Format.NVFP4):
        in_word = np.array(NVFP4_BITS if format is Format.NVFP4 else FP8_BITS)
        return pair // len(in_word) * 32 + (in_word[pair % len(in_word), bit] + 16 * odd) % 32
    in_halves = pair * bit.shape[2] + bit
    half_bits = np.where((format is Format.INT5) & (in_halves >= 32), 8, 16)
    return in_halves // 16 * 32 + half_bits * odd + in_halves % 16


def lane_bytes(codes, format):
    """[row, tile across, lane t, byte]"""
    places = bit_places(format)
    by_lane = codes.reshape(len(codes), -1, 8, 4, 2).transpose(0, 1, 3, 2, 4)
    bits = np.unpackbits(by_lane[..., None].copy().view(np.uint8), axis=-1, count=places.shape[2], bitorder="little")
    return np.packbits(bits.reshape(*by_lane.shape[:3], -1)[..., places.ravel().argsort()], axis=-1, bitorder="little")


def in_tile_order(array):
    """From [row, tile across, lane t, ...] to the bytes of [panel, step, tile across, tile down]."""
    split = array.reshape(-1, 8, 2, 8, array.shape[1] // 2, 2, array.shape[2], array[0, 0, 0].size)
    ordered = np.ascontiguousarray(split.transpose(0, 4, 5, 1, 3, 6, 2, 7))
    return ordered.reshape(*ordered.shape[:4], -1).view(np.uint8)


def in_step_order(per_group, group):
    """From [row, group] to the bytes of [panel, step]."""
    whole = padded(per_group, STEP_COLUMNS // group)
    split = whole.reshape(len(whole) // PANEL_ROWS, 8, 2, 8, -1, STEP_COLUMNS // group)
    ordered = np.ascontiguousarray(split.transpose(0, 4, 5, 1, 3, 2))
    return ordered.reshape(*ordered.shape[:2], -1).view(np.uint8)


def nvfp4_parts(weights):
    """The codes, with their scales' signs and zeros in them, and each tile's word of unsigned E5M3 scales."""
    scales = E4M3_VALUES[weights.group_scales]
    per_column = scales.repeat(16, axis=1)
    codes = np.where(per_column == 0, 0, nibbles(weights.codes) ^ np.where(per_column < 0, 8, 0)).astype(np.uint8)
    fractions, exponents = np.frexp(abs(scales))
    e5m3 = np.where(scales == 0, 0, (exponents - 1 + 9) * 8 + fractions * 16 - 8).astype(np.int64)
    fours = padded(e5m3, STEP_COLUMNS // 16)
    words = (fours.reshape(len(fours), -1, 4) << NVFP4_SCALE_BITS).sum(axis=2)
    return codes, (words % 2**32 + words // 2**32).astype("<u4")


def tiled(weights):
    """The bytes of the matrix."""
    kind, row_scales = encoding_of(weights), weights.row_scales
    codes, scale_words = weights.codes.view(f"<u{weights.codes.itemsize}"), None
    if kind.format is Format.NVFP4:
        (codes, scale_words), row_scales = nvfp4_parts(weights), row_scales * np.float32(2**20)

    lanes = lane_bytes(padded(codes, STEP_COLUMNS), kind.format)
    tile_parts = [in_tile_order(lanes[..., first : first + 8]) for first in range(0, lanes.shape[3], 8)]
    if scale_words is not None:
        tile_parts.append(in_tile_order(scale_words[..., None]))
    tiles = np.concatenate(tile_parts, axis=-1)

    step_parts = [tiles.reshape(*tiles.shape[:2], -1)]
    if kind.group:
        step_parts.append(in_step_order(weights.group_scales, kind.group))
    if kind.has_zeros:
        step_parts.append(in_step_order(weights.zeros, kind.group))
    steps = np.concatenate(step_parts, axis=-1)
    return np.concatenate([steps.ravel(), padded(row_scales[:, None], 1).ravel().view(np.uint8)])
