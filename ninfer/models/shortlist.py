"""Which tokens a shortlist head has. It touches no device."""

import numpy as np
from numpy.typing import ArrayLike

_MOST_COLUMNS = 1 << 16
_MOST_SPECIAL_TOKENS = 512


class Shortlist:
    """The special tokens that end the vocabulary, the lowest ids, and a ring of places for the prompts' own tokens.

    `tokens` has the id of each column. BPE numbers tokens in the order of their merges, so the lowest ids are about
    the most frequent in English and code.
    """

    SMALLEST_VOCABULARY = 256

    def __init__(self, token_count: int) -> None:
        columns = min(_MOST_COLUMNS, token_count * 3 // 4 // 64 * 64)
        special = min(_MOST_SPECIAL_TOKENS, columns // 32)
        self._ring_start = columns - columns // 8
        self._guests = range(self._ring_start - special, token_count - special)  # the tokens with no lasting place
        first_guests = self._guests[: columns // 8][::-1]  # so that the rarest make way first
        self.tokens = np.r_[: self._guests.start, self._guests.stop : token_count, first_guests].astype(np.int32)
        self._ring = self.tokens[self._ring_start :]
        self._oldest = 0
        self._held = np.zeros(token_count, np.bool_)
        self._held[self.tokens] = True

    def include(self, tokens: ArrayLike) -> list[slice]:
        """Takes in as many of the most frequent as the ring holds. Returns the runs of columns that have changed."""
        ids, size = np.asarray(tokens, np.int32), len(self._ring)
        guests = ids[(ids >= self._guests.start) & (ids < self._guests.stop)]
        if self._held[guests].all():
            return []
        distinct, counts = np.unique(guests, return_counts=True)
        wanted = distinct[np.argsort(-counts, kind="stable")[:size]]
        missing = wanted[~self._held[wanted]]
        if not len(missing):
            return []

        # The oldest make way, but those that are wanted again keep their places.
        spare = np.flatnonzero(~np.isin(np.roll(self._ring, -self._oldest), wanted))[: len(missing)] + self._oldest
        self._held[self._ring[spare % size]] = False
        self._ring[spare % size] = missing
        self._held[missing] = True
        first, end = int(spare[0]), int(spare[-1]) + 1
        self._oldest = end % size
        runs = [(first, min(end, size)), (max(first, size) - size, end - size)]  # before and after the ring's seam
        return [slice(self._ring_start + start, self._ring_start + stop) for start, stop in runs if start < stop]
