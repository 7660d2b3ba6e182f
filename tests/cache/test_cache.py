import pytest

from ninfer.backend.device import Device
from ninfer.backend.memory import Arena
from ninfer.cache.layout import Layout
from ninfer.cache.pool import BlockPool, pages_for


def test_a_block_holds_every_layers_part_aligned_and_apart():
    with Device("cpu") as device:
        arena = Arena(device)
        parts = Layout([300, 0, 512, 1]).reserve(arena, blocks=5)
    assert [(part.first.offset, part.first.nbytes) for part in parts] == [(0, 300), (512, 0), (512, 512), (1024, 1)]
    assert {part.stride_bytes for part in parts} == {1280}
    assert arena.nbytes == 5 * 1280


def test_the_pool_reuses_pages_before_it_touches_new_ones():
    pool = BlockPool(8)
    first, second = pool.take(2), pool.take(3)
    pool.release(first)
    assert (first, second, pool.take(3), pool.free) == ([0, 1], [2, 3, 4], [0, 1, 5], 2)


@pytest.mark.parametrize(("tokens", "pages"), [(0, 0), (1, 1), (64, 1), (65, 2)])
def test_pages_for(tokens, pages):
    assert pages_for(tokens) == pages
