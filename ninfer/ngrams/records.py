"""Where the host finds the records that the device cannot read by itself. For one thread at a time."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .row_cache import RowCache
from .table_files import Failure, TableFiles


class Records(Protocol):
    @property
    def foresight(self) -> int:
        """How many records it is worth reading before they are needed."""

    def get(self, entries: NDArray[np.int64], out: NDArray[np.uint8] | None) -> Failure | None:
        """At most MOST_GATHERED. Without `out`, it only gets ready for them."""

    def close(self) -> None: ...


class UnpinnedRecords:
    foresight = 0

    def __init__(self, records: NDArray[np.uint8]) -> None:
        self._records = records

    def get(self, entries: NDArray[np.int64], out: NDArray[np.uint8] | None) -> Failure | None:
        self._records.take(entries, axis=0, out=out, mode="clip")  # the default mode copies twice
        return None

    def close(self) -> None:
        self._records = np.empty((0, 0), np.uint8)


class DiskRecords:
    def __init__(self, files: TableFiles, cache: RowCache) -> None:
        self.files = files
        self.foresight = cache.capacity // 2
        self.lookups = self.misses = 0  # of the rows that steps needed. Any thread may read them
        self._cache = cache
        self._record_bytes = files.table.record_bytes

    def get(self, entries: NDArray[np.int64], out: NDArray[np.uint8] | None) -> Failure | None:
        missed = self._cache.get(entries, out)
        if out is not None:
            self.lookups += len(entries)
            self.misses += len(missed)
        if not len(missed):
            return None
        absent = entries[missed]
        wanted = np.sort(absent)
        wanted = wanted[np.append(True, wanted[1:] != wanted[:-1])]
        records, places = np.empty((len(wanted), self._record_bytes), np.uint8), wanted.searchsorted(absent)
        failure = self.files.gather(wanted, records)
        if failure:
            records[failure.lost] = 0  # and not some NaN
            self._cache.put(wanted[~failure.lost], records[~failure.lost])
        else:
            self._cache.put(wanted, records)
        if out is not None:
            out[missed] = records.take(places, axis=0)
        if not failure:
            return None
        lost = np.zeros(len(entries), np.bool_)
        lost[missed] = failure.lost[places]
        return Failure(lost, failure.error)

    def close(self) -> None:
        self.files.close()
