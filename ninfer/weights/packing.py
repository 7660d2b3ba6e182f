"""Small fields in bytes and words, which fill from their lowest bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's 8 values


def unpack_fields(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Each row's fields of 1, 2, 4 or 8 bits, one to a byte."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    fields = np.empty((*packed.shape, 8 // bits), np.uint8)
    for place in range(8 // bits):
        fields[..., place] = packed >> place * bits & (1 << bits) - 1
    return fields.reshape(len(packed), -1)
