"""Logits agree with transformers' wherever the experts are, and whichever side computes them."""

import pytest

from ninfer.engine import shapes
from tests.models.test_mixture_logits import compare

from .restless import stir_the_cache

TWO_LANES = {"prompts": [1, 70], "chunks": [40, 5], "decoded": 6}  # both kinds of prefill, in turn
EIGHT_LANES = {"prompts": [1, 7, 20, 33, 40, 64, 65, 90], "chunks": [9, 3, 60, 5, 12, 2, 7, 4], "decoded": 16}
ROUTES = ("computed", "fetched", "streamed", "disk")


@pytest.fixture
def agree(mixture, backend, tmp_path, monkeypatch):
    """Returns the statistics."""
    monkeypatch.setattr(shapes, "PLEADING_ROWS", 32)

    def agree(lanes, **options):
        stats = []
        options |= {"expert_folder": tmp_path, "afterwards": lambda workspace: stats.append(workspace.offload.stats())}
        compare(mixture.folder, backend, mixture.oracles, mixture.tokens, lanes, **options)
        return stats[0]

    return agree


def routes_of(stats):
    return {route for route in ROUTES if getattr(stats, f"{route}_bytes")}


@pytest.mark.parametrize(("share", "routes"), [(0, {"fetched"}), (1, {"computed"}), (0.5, {"fetched", "computed"})])
def test_nothing_is_cached(agree, sizes, share, routes):
    stats = agree(TWO_LANES, expert_cache=0, host_expert_share=share)
    assert routes_of(stats) == routes | {"streamed"}
    assert stats.streamed_bytes == sizes.whole  # one of the three chunks has more than 32 rows
    assert stats.misses == stats.lookups == (5 + 26 + 2 * 6) * 4 * 3
    assert stats.promoted_bytes == 0


def test_some_are_cached(agree, sizes):
    stats = agree(TWO_LANES, expert_cache=15 * sizes.slot, host_expert_share=0.5)
    assert 0 < stats.hit_rate < 1
    assert 0 < stats.streamed_bytes < sizes.whole


def test_all_are_cached(agree):
    stats = agree(TWO_LANES, expert_cache=1 << 30)
    assert (stats.hit_rate, routes_of(stats)) == (1, set())


def test_most_are_on_disk(agree, sizes):
    stats = agree(TWO_LANES, expert_cache=0, host_expert_capacity=sizes.least_on_host, host_expert_share=0.5)
    assert routes_of(stats) >= {"computed", "streamed", "disk"}
    assert stats.disk_bytes > sizes.whole


@pytest.mark.parametrize("on_disk", [False, True], ids=["ram", "disk"])
def test_the_cache_changes_under_eight_lanes(agree, sizes, monkeypatch, on_disk):
    stir_the_cache(monkeypatch)
    capacity = sizes.least_on_host if on_disk else None
    stats = agree(EIGHT_LANES, expert_cache=8 * sizes.slot, host_expert_capacity=capacity, host_expert_share=0.5)
    assert stats.promoted_bytes > 8 * sizes.slot
    assert 0 < stats.hit_rate < 1
    assert bool(stats.disk_bytes) == on_disk
