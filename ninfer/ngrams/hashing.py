"""NinferHashNgrams on the host, for prompts, whose rows can be read before the device asks for them."""

import numpy as np
from numpy.typing import NDArray

from ..backend.stream_ops import NGRAM_TOKENS, NgramHash


def entries_of(tokens: NDArray[np.int32], first: int, stop: int, hashing: NgramHash) -> NDArray[np.int64]:
    """[stop - first, heads]"""
    reach = NGRAM_TOKENS - 1
    before_start = np.full(max(reach - first, 0), hashing.separator)
    window = np.concatenate([before_start, tokens[max(first - reach, 0) : stop]], dtype=np.int64)
    earlier, last, own = window[:-2], window[1:-1], window[2:]
    earlier = np.where(last == hashing.separator, last, earlier)
    of_own, of_last, of_earlier = hashing.multipliers
    pairs = own * of_own ^ last * of_last
    hashes = np.where(
        np.arange(hashing.heads) < hashing.heads // 2, pairs[:, None], (pairs ^ earlier * of_earlier)[:, None]
    )
    return np.asarray(hashes % hashing.sizes + hashing.offsets, np.int64)
