import numpy as np

from ninfer.ngrams.row_cache import WAYS, RowCache, bytes_for


def records_of(entries):
    return np.asarray(entries, np.int64)[:, None].view(np.uint8)


def keep(cache, entries):
    cache.put(np.asarray(entries), records_of(entries))


def kept(cache, entries):
    entries, out = np.asarray(entries), np.zeros((len(entries), 8), np.uint8)
    hits = np.delete(np.arange(len(entries)), cache.get(entries, out))
    assert np.array_equal(out[hits], records_of(entries[hits]))
    return entries[hits].tolist()


def test_the_least_recently_used_leave_first():
    cache = RowCache(bytes_for(WAYS, 8), 8)
    for entry in range(WAYS):
        keep(cache, [entry])
    assert kept(cache, [0, 2]) == [0, 2]
    keep(cache, [100, 101, 102])
    assert kept(cache, [*range(WAYS), 100, 101, 102]) == [0, 2, *range(5, WAYS), 100, 101, 102]


def test_more_than_a_set_holds_fill_it_and_leave_the_others_alone():
    cache = RowCache(bytes_for(2 * WAYS, 8), 8)
    keep(cache, [1, 3])
    keep(cache, range(0, 100, 2))
    assert len(kept(cache, range(0, 100, 2))) == WAYS and kept(cache, [1, 3, 5]) == [1, 3]


def test_half_its_capacity_survives_nearly_whole_in_a_full_cache():
    """That is how far a prompt is read ahead."""
    cache = RowCache(bytes_for(20_000, 8), 8)
    old, new = np.split(np.random.default_rng(0).choice(320_000_000, 70_000, replace=False), [60_000])
    for entries in (*np.split(old, 20), *np.split(new, 5)):
        keep(cache, entries)
    assert len(kept(cache, new)) > 0.98 * len(new)


def test_it_stays_within_its_size():
    for nbytes in (0, 100, 5000, 1 << 20):
        cache = RowCache(nbytes, 90)
        assert nbytes - 900 < sum(a.nbytes for a in vars(cache).values() if isinstance(a, np.ndarray)) <= nbytes
