"""Tables of random bytes, written in each of the layouts that checkpoints have."""

from itertools import pairwise

import numpy as np

from ninfer.backend.stream_ops import RecordFormat
from ninfer.weights.ngram_table import Extent, Plane, Shard, StoredTable

PAGE = 4096
# The format, the width, the bytes of each plane's rows, and whether they are in pages.
LAYOUTS = {
    "fp8": (RecordFormat.FP8, 160, [160], False),
    "planes": (RecordFormat.FOUR_BITS, 160, [80, 10], False),
    "paged": (RecordFormat.FOUR_BITS, 160, [90], True),
    "vast": (RecordFormat.BF16, 4400, [8800], False),
}


def write_table(folder, layout, shard_entries=(700, 700, 333), cuts=(0.3, 0.3001, 0.8)):
    """Returns the table and its records. Files end at those shares of the whole, in the middle of anything."""
    format, width, row_sizes, paged = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    records = rng.integers(256, size=(sum(shard_entries), sum(row_sizes)), dtype=np.uint8)
    whole, places = bytearray(), []
    for rows in np.split(records, np.cumsum(shard_entries)[:-1]):
        places.append([])
        for part in np.split(rows, np.cumsum(row_sizes)[:-1], axis=1):
            whole += rng.bytes(37)
            row_bytes, start = part.shape[1], len(whole)
            page_rows, page_bytes = (PAGE // row_bytes, PAGE) if paged else (1, row_bytes)
            for first in range(0, len(part), page_rows):
                whole += part[first : first + page_rows].tobytes().ljust(page_bytes, b"?")
            places[-1].append((start, len(whole), row_bytes, page_rows, page_bytes))

    files = {
        folder / f"part{n}": span
        for n, span in enumerate(pairwise([0, *(int(c * len(whole)) for c in cuts), len(whole)]))
    }
    for path, (first, stop) in files.items():
        path.write_bytes(b"header" + whole[first:stop])

    def plane(start, end, *geometry):
        shared = ((path, first, max(start, first), min(end, stop)) for path, (first, stop) in files.items())
        return Plane(tuple(Extent(path, 6 + a - first, b - a) for path, first, a, b in shared if a < b), *geometry)

    shards = (Shard(n, 1.0, tuple(plane(*p) for p in each)) for n, each in zip(shard_entries, places, strict=True))
    return StoredTable(format, width, tuple(shards)), records
