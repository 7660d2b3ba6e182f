"""The records that were used last. Every method takes a whole array of entries, and does no I/O."""

import numpy as np
from numpy.typing import NDArray

from ..host.pinning import map_slab

WAYS = 8
_BOOKKEEPING = 16  # bytes for each record: its entry, and when it was used


def capacity_of(nbytes: int, record_bytes: int) -> int:
    return nbytes // (WAYS * (record_bytes + _BOOKKEEPING)) * WAYS


def bytes_for(records: int, record_bytes: int) -> int:
    return -(-records // WAYS) * WAYS * (record_bytes + _BOOKKEEPING)


class RowCache:
    """Set-associative, and LRU within a set. Entries are hashes already, so their remainders choose the sets."""

    def __init__(self, nbytes: int, record_bytes: int) -> None:
        self.capacity = capacity_of(nbytes, record_bytes)
        self._sets = self.capacity // WAYS
        self._records = map_slab(self.capacity * record_bytes).reshape(self.capacity, record_bytes)
        self._entries = np.full((self._sets, WAYS), -1, np.int64)
        self._used = np.zeros((self._sets, WAYS), np.int64)
        self._clock = 0

    def get(self, entries: NDArray[np.int64], out: NDArray[np.uint8] | None) -> NDArray[np.intp]:
        """Fills the rows of `out` that it can, and returns the indices of the others."""
        if not self._sets:
            return np.arange(len(entries))
        self._clock += 1
        sets = entries % self._sets
        hits, ways = np.divmod(np.flatnonzero(self._entries.take(sets, axis=0) == entries[:, None]), WAYS)
        places = sets[hits] * WAYS + ways
        self._used.put(places, self._clock)
        if out is not None:
            out[hits] = self._records.take(places, axis=0)
        missed = np.ones(len(entries), np.bool_)
        missed[hits] = False
        return missed.nonzero()[0]

    def put(self, entries: NDArray[np.int64], records: NDArray[np.uint8]) -> None:
        """The entries must be absent, and all different. Of too many for one set, some are dropped."""
        if not self._sets:
            return
        self._clock += 1
        sets = entries % self._sets
        order = sets.argsort()
        sets = sets[order]
        ranks = np.arange(len(sets)) - sets.searchsorted(sets)  # the nth newcomer to a set takes its nth oldest way
        kept = (ranks < WAYS).nonzero()[0]
        sets, order = sets[kept], order[kept]
        ways = self._used.take(sets, axis=0).argsort(kind="stable")[np.arange(len(sets)), ranks[kept]]
        places = sets * WAYS + ways
        self._entries.put(places, entries[order])
        self._used.put(places, self._clock)
        self._records[places] = records.take(order, axis=0)
