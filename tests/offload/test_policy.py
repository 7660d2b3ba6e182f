import functools

import numpy as np
import pytest

from ninfer.offload.policy import ABSENT, CachePolicy

from . import routing
from .routing import Shape, counts_of, fixed_misses, lru_misses, replay

SHAPE = Shape(layers=4, experts=256, chosen=8)
THIRD = SHAPE.total // 3
WARM_UP = 400


@functools.cache
def trace_of(generator, seed=0, tokens=2400):
    return routing.trace_of(generator, SHAPE, tokens, seed)


def hit_rate(held, trace):
    return held[trace].mean()


def settle(policy):
    while len(policy.propose(64).experts):
        pass


@pytest.mark.parametrize("part", [0.1, 0.2, 0.33, 0.5])
@pytest.mark.parametrize("generator", [routing.drifting, routing.topics])
def test_on_skewed_routing_that_drifts_it_misses_less_than_the_best_fixed_set_and_than_lru(generator, part):
    trace, slots = trace_of(generator), round(part * SHAPE.total)
    misses, swaps = replay(CachePolicy(*SHAPE, slots), trace, SHAPE, WARM_UP)
    lru = lru_misses(trace, slots, WARM_UP)
    assert misses < fixed_misses(trace, SHAPE, slots, WARM_UP)
    assert misses < lru and swaps < lru


def test_the_rivals_on_a_trace_counted_by_hand():
    trace = np.array([0, 1, 0, 2, 0, 1, 1]).reshape(-1, 1, 1)
    assert (lru_misses(trace, 2, 0), lru_misses(trace, 2, 2)) == (4, 2)
    assert fixed_misses(trace, Shape(1, 4, 1), 2, 0) == 1


@pytest.mark.parametrize("every", [1, 4, 32, 400])
@pytest.mark.parametrize("part", [0.1, 0.5])
def test_uniform_routing_causes_almost_no_swaps(part, every):
    trace = trace_of(routing.uniform)
    _, swaps = replay(CachePolicy(*SHAPE, round(part * SHAPE.total)), trace, SHAPE, every=every)
    assert swaps < trace.size / 200


@pytest.mark.parametrize("before", [routing.steady, routing.uniform])
def test_a_new_topic_is_followed_within_a_hundred_tokens(before):
    policy, topic = CachePolicy(*SHAPE, THIRD), trace_of(routing.steady, seed=1, tokens=600)
    replay(policy, trace_of(before), SHAPE)
    assert hit_rate(policy.on_device, topic) < 0.45
    replay(policy, topic[:100], SHAPE)
    best = 1 - fixed_misses(topic, SHAPE, THIRD, 100) / topic[100:].size
    assert hit_rate(policy.on_device, topic[100:]) > 0.9 * best


def test_a_prefill_warms_the_cache_and_leaves_what_decoding_uses():
    decoding, prompt = trace_of(routing.steady), trace_of(routing.steady, seed=1, tokens=600)
    policy = CachePolicy(*SHAPE, THIRD)
    replay(policy, decoding, SHAPE)
    before = hit_rate(policy.on_device, decoding), hit_rate(policy.on_device, prompt)
    policy.observe(counts_of(prompt, SHAPE) * 100)
    settle(policy)
    assert hit_rate(policy.on_device, decoding) > 0.9 * before[0]
    assert hit_rate(policy.on_device, prompt) > before[1] + 0.15


def test_the_first_prefill_alone_fills_the_cache_with_its_experts():
    policy, prompt = CachePolicy(*SHAPE, THIRD), trace_of(routing.steady, seed=1, tokens=600)
    policy.observe(counts_of(prompt, SHAPE))
    settle(policy)
    assert hit_rate(policy.on_device, prompt) > 0.9 * (1 - fixed_misses(prompt, SHAPE, THIRD, 0) / prompt.size)


def test_counts_that_are_read_in_the_middle_of_a_step_favour_no_layer():
    whole, halves = CachePolicy(*SHAPE, THIRD), CachePolicy(*SHAPE, THIRD)
    for policy in (whole, halves):
        policy.observe(counts_of(trace_of(routing.steady), SHAPE))
    counts, is_early = counts_of(trace_of(routing.steady)[:6], SHAPE), np.arange(SHAPE.total) < SHAPE.experts
    whole.observe(counts)
    for part in (counts * is_early, counts * 0, counts * ~is_early):
        halves.observe(part)
    np.testing.assert_array_equal(halves.scores, whole.scores)


def test_the_cache_starts_full_and_even_and_stays_so_without_evidence():
    policy = CachePolicy(*SHAPE, 402, window_slots=100)
    assert policy.on_device.reshape(SHAPE.layers, -1).sum(axis=1).tolist() == [101, 101, 100, 100]
    assert not len(policy.propose(100).experts)


def test_the_windows_hold_the_least_useful_experts_and_fill_again_when_restored():
    policy, trace = CachePolicy(*SHAPE, 400, window_slots=150), trace_of(routing.steady)
    replay(policy, trace, SHAPE)
    full, in_windows = hit_rate(policy.on_device, trace), set(policy.expert_in[250:].tolist())
    assert set(policy.withdraw_windows().tolist()) == in_windows
    assert hit_rate(policy.on_device, trace) > 0.95 * (1 - fixed_misses(trace, SHAPE, 250, 0) / trace.size)
    replay(policy, trace[:100], SHAPE)
    assert (policy.expert_in[250:] == ABSENT).all()
    policy.restore_windows()
    settle(policy)
    assert (policy.expert_in != ABSENT).all() and hit_rate(policy.on_device, trace) > full - 0.01


@pytest.mark.parametrize(("slots", "window_slots"), [(0, 0), (1, 0), (9, 9), (20, 8), (47, 16), (48, 16), (60, 32)])
def test_swaps_keep_a_copy_of_the_cache_exact(slots, window_slots):
    shape, rng = Shape(3, 16, 2), np.random.default_rng(slots)
    policy = CachePolicy(*shape, slots, window_slots)
    copy, usable = policy.expert_in.copy(), slots
    for tokens in routing.trace_of(routing.bursts, shape, 1200).reshape(-1, 4, 3, 2):
        match rng.integers(20):
            case 0:
                policy.withdraw_windows()
                usable = slots - window_slots
                copy[usable:] = ABSENT
            case 1 | 2:
                policy.restore_windows()
                usable = slots
        policy.observe(counts_of(tokens, shape))
        swaps = policy.propose(limit := rng.integers(8))
        assert len(set(swaps.slots.tolist())) == len(swaps.slots) <= limit and (swaps.slots < usable).all()
        assert (copy[swaps.slots] == swaps.victims).all() and (swaps.experts != ABSENT).all()
        copy[swaps.slots] = swaps.experts
        failed = swaps.slots[rng.random(len(swaps.slots)) < 0.1]
        policy.vacate(failed)
        copy[failed] = ABSENT
        assert (copy == policy.expert_in).all()
        assert sorted(copy[copy != ABSENT]) == np.flatnonzero(policy.on_device).tolist()
        assert (copy[policy.slot_of[policy.on_device]] == np.flatnonzero(policy.on_device)).all()
