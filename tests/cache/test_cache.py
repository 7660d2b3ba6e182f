import numpy as np
import pytest

from ninfer.backend.device import Device
from ninfer.backend.memory import Arena
from ninfer.cache.host import HostBlocks, Pinner
from ninfer.cache.layout import Layout
from ninfer.cache.pool import BlockPool, pages_for
from ninfer.cache.spans import joined


def test_a_block_holds_every_layers_part_aligned_and_apart():
    with Device("cpu") as device:
        arena = Arena(device)
        parts = Layout([300, 0, 512, 1]).reserve(arena, blocks=5)
    assert [(part.first.offset, part.first.nbytes) for part in parts] == [(0, 300), (512, 0), (512, 512), (1024, 1)]
    assert {part.stride_bytes for part in parts} == {1280}
    assert arena.nbytes == 5 * 1280


def test_spans_are_joined_only_where_both_ends_go_on():
    spans = np.array([[0, 500, 10], [10, 510, 5], [15, 515, 1], [16, 600, 4], [30, 604, 2], [32, 606, 3]])
    assert joined(spans).tolist() == [[0, 500, 16], [16, 600, 4], [30, 604, 5]]
    assert joined(spans[:1]).tolist() == [[0, 500, 10]]
    assert joined(spans[:0]).shape == (0, 3)


def test_the_pool_reuses_pages_before_it_touches_new_ones():
    pool = BlockPool(8)
    first, second = pool.take(2), pool.take(3)
    pool.release(first)
    assert (first, second, pool.take(3), pool.free) == ([0, 1], [2, 3, 4], [0, 1, 5], 2)


def test_a_free_page_is_found_by_its_key_until_it_is_reused_and_the_last_of_a_sequence_goes_first():
    pool, keys = BlockPool(4), [b"a", b"b", b"c"]
    pages = [pool.name(page, key) for page, key in zip(pool.take(3), keys, strict=True)]
    pool.release(pages)
    assert (pool.free, pool.find(keys, 4)) == (4, ([0, 1, 2, -1], [3]))
    assert pool.take(2) == [3, 2]
    assert pool.find(keys, 3) == ([0, 1, -1], [2])
    assert pool.name(3, b"a") == 0


def test_host_memory_is_taken_a_slab_at_a_time_and_aligned():
    with Device("cpu") as device:
        pinner = Pinner(device)
        blocks = HostBlocks(10, 5000, 4, pinner)
        addresses = blocks.addresses([9, 0, 1]).tolist()
        assert sorted(slab.nbytes for slab in pinner._pinned) == [2 * 8192, 4 * 8192]
    assert [address % 4096 for address in addresses] == [0, 0, 0]
    assert [buffer.ctypes.data for buffer in blocks.buffers([9, 0, 1])] == addresses


@pytest.mark.parametrize(("tokens", "pages"), [(0, 0), (1, 1), (64, 1), (65, 2)])
def test_pages_for(tokens, pages):
    assert pages_for(tokens) == pages
