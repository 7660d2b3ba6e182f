"""The tensor formats, written element by element from the format's description. It shares nothing with the reader."""

import math

import ml_dtypes
import numpy as np

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
Q4, Q5, Q6, Q8 = "q4_g64_fp16", "q5_g64_fp16", "q6_g64_fp16", "q8_g32_fp16"
NVFP4, ROW_FP8, BLOCK_FP8 = "nvfp4", "fp8_e4m3fn_row_bf16", "fp8_e4m3fn_block128x128_bf16"
NF4 = "nf4_g16_e4m3fn"
PLAIN = {"bf16": BF16, "fp32": np.float32, "int32": np.int32}
INTEGERS = {Q4: (4, 64), Q5: (5, 64), Q6: (6, 64), Q8: (8, 32)}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
NF4_NEGATIVE = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004]
NF4_VALUES = np.float32(
    [*NF4_NEGATIVE, 0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
)


def up(value, multiple):
    return (value + multiple - 1) // multiple * multiple


def layout_of(format, shape):
    if format == NVFP4:
        return "batched_" * (len(shape) == 3) + "block_scale_k16_m128x4_v1"
    if format == NF4:
        return "row_paged_g16_4k_v1"
    if format in INTEGERS:
        return "row_split_k128_v1"
    return {ROW_FP8: "row_scale_v1", BLOCK_FP8: "block_scale_m128_k128_v1"}.get(format, "contiguous_le_v1")


def can_hold(format, shape):
    columns = {NVFP4: 64, BLOCK_FP8: 128}.get(format)
    return columns is None or shape[-2] % 128 == shape[-1] % columns == 0


def plane_sizes(format, shape):
    """With the padding that follows each."""
    count = math.prod(shape)
    if format in PLAIN:
        return [count * np.dtype(PLAIN[format]).itemsize]
    if format in INTEGERS:
        (bits, group), total = INTEGERS[format], shape[0] * up(shape[1], 128)
        base, high = total if bits == 8 else total // 2, {5: total // 8, 6: total // 4}.get(bits, 0)
        return [up(base, 256), up(high, 256), 2 * total // group]
    if format == NVFP4:
        return [up(count // 2, 256), count // 16, 4 * math.prod(shape[:-2])]
    if format == NF4:
        return [4096 * math.ceil(shape[0] / (4096 // (9 * shape[1] // 16))), 4]
    return [up(count, 256), 2 * (shape[0] if format == ROW_FP8 else count // 128 // 128)]


def encode(format, weight):
    """The object's bytes, and the values that they stand for."""
    if format in PLAIN:
        stored = weight.astype(PLAIN[format])
        return stored.tobytes(), stored if format == "int32" else stored.astype(np.float32)
    encoder = {NVFP4: _nvfp4, ROW_FP8: _row_fp8, BLOCK_FP8: _block_fp8, NF4: _nf4}.get(format)
    planes, values = encoder(weight) if encoder else _integers(weight, *INTEGERS[format])
    sizes = plane_sizes(format, weight.shape)
    return b"".join(plane.tobytes().ljust(size, b"\0") for plane, size in zip(planes, sizes, strict=True)), values


def _packed(fields, bits):
    """The first field is in the lowest bits."""
    fields = fields.astype(np.uint8).reshape(-1, 8 // bits)
    return sum(fields[:, place] << place * bits for place in range(8 // bits)).astype(np.uint8)


def _integers(weight, bits, group):
    """A group's extreme gets the lowest code, so half of the scales are negative and Q8 uses -128."""
    rows, columns = weight.shape
    groups = np.pad(weight, [(0, 0), (0, up(columns, 128) - columns)]).reshape(-1, group)
    lowest = -(2 ** (bits - 1))
    scales = (np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / lowest).astype(np.float16)
    wide = scales.astype(np.float32)
    codes = np.rint(groups / np.where(wide == 0, 1, wide)).clip(lowest, -lowest - 1).astype(np.int8)
    values, unsigned = (codes * wide).reshape(rows, -1)[:, :columns], codes.view(np.uint8) & (2**bits - 1)
    high = _packed(unsigned >> 4, bits - 4) if bits in (5, 6) else np.empty(0)
    return [codes if bits == 8 else _packed(unsigned & 15, 4), high, scales], values


def scale_position(n, g, columns):
    """Among one NVFP4 matrix's scales."""
    return 512 * ((n // 128) * (columns // 64) + g // 4) + 16 * (n % 32) + 4 * ((n % 128) // 32) + g % 4


def _nvfp4(weight):
    rows, columns = weight.shape[-2:]
    groups = weight.reshape(-1, rows, columns // 16, 16)
    divisors = (448 * 6 / np.abs(groups).max((1, 2, 3), keepdims=True)).astype(np.float32)
    scales = (np.abs(groups).max(3, keepdims=True) * divisors / 6).clip(2**-9, 448).astype(E4M3)
    wide = scales.astype(np.float32)
    magnitudes = np.searchsorted((E2M1[1:] + E2M1[:-1]) / 2, np.abs(groups) * divisors / wide)
    values = np.copysign(E2M1[magnitudes], groups) * wide / divisors
    swizzled = np.zeros((len(groups), rows * columns // 16), E4M3)
    swizzled[:, scale_position(*np.indices((rows, columns // 16)), columns)] = scales[..., 0]
    return [_packed(magnitudes + 8 * np.signbit(groups), 4), swizzled, divisors], values.reshape(weight.shape)


def _nf4(weight):
    rows, groups = len(weight), weight.reshape(len(weight), -1, 16)
    divisor = np.float32(448 / np.abs(weight).max())
    scales = (np.abs(groups).max(2, keepdims=True) * divisor).clip(2**-9, 448).astype(E4M3)
    codes = np.searchsorted((NF4_VALUES[1:] + NF4_VALUES[:-1]) / 2, groups * divisor / scales.astype(np.float32))
    records = np.concatenate([_packed(codes, 4).reshape(rows, -1), scales[..., 0].view(np.uint8)], 1)
    per_page = 4096 // records.shape[1]
    pages = [records[first : first + per_page].tobytes().ljust(4096, b"\0") for first in range(0, rows, per_page)]
    values = (NF4_VALUES[codes] * scales.astype(np.float32) / divisor).astype(BF16).astype(np.float32)
    return [np.frombuffer(b"".join(pages), np.uint8), divisor], values.reshape(weight.shape)


def _fp8(blocks, axes):
    scales = (np.abs(blocks).max(axes, keepdims=True) / 448).clip(1e-12).astype(BF16)
    codes = (blocks / scales.astype(np.float32)).clip(-448, 448).astype(E4M3)
    return [codes, scales], codes.astype(np.float32) * scales.astype(np.float32)


def _row_fp8(weight):
    return _fp8(weight, 1)


def _block_fp8(weight):
    planes, values = _fp8(weight.reshape(-1, 128, weight.shape[-1] // 128, 128), (1, 3))
    return planes, values.reshape(weight.shape)
