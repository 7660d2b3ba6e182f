"""How a page holds keys and values, written from the description of NinferKvFormat."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ninfer.backend.memory import BF16
from ninfer.backend.operands import PAGE_TOKENS, KvFormat

E4M3, E2M1, E8M0 = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu))

KV_DTYPES = {
    "bf16": (KvFormat.BF16, KvFormat.BF16),
    "int8": (KvFormat.INT8, KvFormat.INT8),
    "fp8": (KvFormat.FP8, KvFormat.FP8),
    "nvfp4": (KvFormat.NVFP4, KvFormat.NVFP4),
    "k8v4": (KvFormat.FP8, KvFormat.NVFP4),
}
# The types of the codes and of the scales, and the elements in a group.
_ENCODINGS = {
    KvFormat.BF16: (BF16, None, 256),
    KvFormat.INT8: (np.dtype(np.int8), np.dtype(np.float16), 64),
    KvFormat.FP8: (E4M3, E8M0, 128),
    KvFormat.NVFP4: (E2M1, E4M3, 16),
}


@functools.cache
def spreading(size):
    """The orthogonal matrix that a row vector is multiplied by."""
    index = np.arange(size)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index)
    return (-1.0) ** np.bitwise_count(index & index >> 1)[:, None] * hadamard / np.sqrt(size)


def rounded(values, dtype):
    """To nearest even, saturating."""
    if dtype == np.int8:
        return np.rint(values.clip(-127, 127))
    largest = float(ml_dtypes.finfo(dtype).max)
    return values.clip(-largest, largest).astype(dtype).astype(np.float64)


@dataclass(frozen=True)
class Codec:
    """One head's keys, or its values. Codes are [..., group, element] and scales [..., group, 1], as numbers."""

    format: KvFormat
    size: int
    spreads: bool

    @property
    def nbytes(self):
        _, scale_type, group = _ENCODINGS[self.format]
        return self._code_bytes + (PAGE_TOKENS * -(-self.size // group) * scale_type.itemsize if scale_type else 0)

    @property
    def _code_bytes(self):
        code_type = _ENCODINGS[self.format][0]
        return PAGE_TOKENS * self.size * (4 if code_type == E2M1 else 8 * code_type.itemsize) // 8

    def spread(self, vectors):
        return vectors @ spreading(self.size) if self.spreads else vectors

    def grouped(self, vectors):
        return vectors.reshape(*vectors.shape[:-1], -1, min(_ENCODINGS[self.format][2], self.size))

    def scales(self, magnitudes):
        largest = magnitudes.max(axis=-1, keepdims=True)
        if self.format is KvFormat.INT8:
            return rounded(largest / 127, np.float16)
        if self.format is KvFormat.FP8:
            return 2 ** np.ceil(np.log2((largest / 448).clip(2.0**-32, 2.0**32)))
        if self.format is KvFormat.NVFP4:
            return rounded(np.maximum(largest / 6, 2.0**-9), E4M3)
        return np.ones_like(largest)

    def codes(self, groups, scales):
        return rounded(groups / np.where(scales == 0, np.inf, scales), _ENCODINGS[self.format][0])

    def pack(self, vectors):
        """From [..., token, i] to [..., byte]. A token that is NaN gets every bit set."""
        code_type, scale_type, _ = _ENCODINGS[self.format]
        absent, groups = np.isnan(vectors[..., 0]), self.grouped(np.nan_to_num(vectors))
        scales = self.scales(abs(groups))
        codes = self.codes(groups, scales).astype(code_type).reshape(vectors.shape).view(np.uint8)
        if code_type == E2M1:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        codes[absent] = 0xFF
        parts = [codes]
        if scale_type:
            stored = scales[..., 0].astype(scale_type)
            stored.view(np.uint8)[absent] = 0xFF
            parts.append(np.ascontiguousarray(stored.mT).view(np.uint8))
        return np.concatenate([part.reshape(*vectors.shape[:-2], -1) for part in parts], axis=-1)

    def unpack(self, data):
        """From [..., byte] to the codes and the scales of [..., token]."""
        code_type, scale_type, _ = _ENCODINGS[self.format]
        codes, scales = map(np.ascontiguousarray, np.split(data, [self._code_bytes], axis=-1))
        if code_type == E2M1:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
        codes = self.grouped(codes.view(code_type).astype(np.float32).reshape(*data.shape[:-1], PAGE_TOKENS, self.size))
        if not scale_type:
            return codes, np.ones_like(codes[..., :1])
        return codes, scales.view(scale_type).astype(np.float32).reshape(*data.shape[:-1], -1, PAGE_TOKENS).mT[
            ..., None
        ]

    def owners(self):
        """The token that each byte belongs to."""
        scale_type, tokens = _ENCODINGS[self.format][1], np.arange(PAGE_TOKENS)
        of_scales = np.resize(tokens.repeat(scale_type.itemsize if scale_type else 1), self.nbytes - self._code_bytes)
        return np.r_[tokens.repeat(self._code_bytes // PAGE_TOKENS), of_scales]
