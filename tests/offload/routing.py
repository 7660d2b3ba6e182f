"""Routing traces, and caches that replay them. `python -m tests.offload.routing` prints the table in docs/offload.md.

A trace is [tokens, layers, chosen] of experts' numbers. Each generator gives every token logits, to which the router
adds Gumbel noise, so popularity is log-normal: the best third of the experts get about 85% of the uses.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from ninfer.offload.policy import CachePolicy

SKEW = 1.6  # the logits' standard deviation


class Shape(NamedTuple):
    layers: int
    experts: int
    chosen: int

    @property
    def total(self):
        return self.layers * self.experts


def wandering(rng, size, tokens):
    """Unit normals that keep a correlation of 1/e after so many tokens."""
    keep, values = np.exp(-1 / tokens), rng.standard_normal(size)
    while True:
        yield values
        values = keep * values + np.sqrt(1 - keep**2) * rng.standard_normal(size)


def uniform(rng, size):
    while True:
        yield np.zeros(size)


def steady(rng, size):
    logits = SKEW * rng.standard_normal(size)
    while True:
        yield logits


def drifting(rng, size):
    return (SKEW * values for values in wandering(rng, size, 1000))


def topics(rng, size, tokens=400):
    """A third of the variance is the model's own, and the rest changes at once."""
    own = rng.standard_normal(size)
    while True:
        logits = SKEW * (np.sqrt(1 / 3) * own + np.sqrt(2 / 3) * rng.standard_normal(size))
        for _ in range(rng.integers(tokens // 2, tokens * 3 // 2)):
            yield logits


def lanes(rng, size):
    """Eight requests in turn, each with topics of its own."""
    own = rng.standard_normal(size)
    each = [topics(rng, size, 200) for _ in range(8)]
    while True:
        for lane in each:
            yield np.sqrt(1 / 3) * SKEW * own + np.sqrt(2 / 3) * next(lane)


def bursts(rng, size):
    """Topics, where half of the variance lasts for only a few tokens. This is what LRU is made for."""
    for topic, burst in zip(topics(rng, size), wandering(rng, size, 8), strict=True):
        yield np.sqrt(1 / 2) * (topic + SKEW * burst)


def trace_of(generator, shape, tokens, seed=0):
    rng = np.random.default_rng(seed)
    logits, firsts = generator(rng, (shape.layers, shape.experts)), np.arange(shape.layers)[:, None] * shape.experts
    noisy = (next(logits) + rng.gumbel(size=(shape.layers, shape.experts)) for _ in range(tokens))
    return np.array([firsts + np.argpartition(-each, shape.chosen)[:, : shape.chosen] for each in noisy])


def counts_of(trace, shape):
    return np.bincount(trace.reshape(-1), minlength=shape.total)


def fixed_misses(trace, shape, slots, warm_up):
    """Of the best set in hindsight."""
    return int(np.sort(counts_of(trace[warm_up:], shape))[: shape.total - slots].sum())


def lru_misses(trace, slots, warm_up):
    """Every miss enters at once, so it also makes as many swaps."""
    cache, misses = OrderedDict(), 0
    for token, layers in enumerate(trace.tolist()):
        for experts in layers:
            misses += (token >= warm_up) * sum(expert not in cache for expert in experts)
            for expert in experts:
                cache[expert] = cache.pop(expert, None)
            while len(cache) > slots:
                cache.popitem(last=False)
    return misses


def replay(policy, trace, shape, warm_up=0, every=4):
    """Misses and swaps. The policy is asked every few tokens, for as many swaps as a token has uses.

    Its victims go at once, and its newcomers arrive only when it is next asked.
    """
    places, misses, swaps = policy.on_device.copy(), 0, 0
    arriving = []
    for first in range(0, len(trace), every):
        tokens = trace[first : first + every]
        misses += (first >= warm_up) * int((~places[tokens]).sum())
        places[arriving] = True
        policy.observe(counts_of(tokens, shape))
        arriving, _, victims = policy.propose(shape.layers * shape.chosen)
        places[victims[victims >= 0]] = False
        swaps += (first >= warm_up) * len(arriving)
    return misses, swaps


def main():
    shape, tokens, warm_up = Shape(8, 512, 10), 4400, 400
    uses = (tokens - warm_up) * shape.layers * shape.chosen
    print("| Routing | Cached | Hits | LRU | Best fixed set | Swaps for 100 uses | LRU's |\n" + "|---" * 7 + "|")
    for generator in (drifting, topics, lanes, bursts, steady, uniform):
        trace = trace_of(generator, shape, tokens)
        for part in (0.1, 0.33, 0.6):
            slots = round(part * shape.total)
            misses, swaps = replay(CachePolicy(*shape, slots), trace, shape, warm_up)
            lru, fixed = lru_misses(trace, slots, warm_up), fixed_misses(trace, shape, slots, warm_up)
            hits = " | ".join(f"{1 - each / uses:.1%}" for each in (misses, lru, fixed))
            print(f"| {generator.__name__} | {part:.0%} | {hits} | {100 * swaps / uses:.1f} | {100 * lru / uses:.1f} |")


if __name__ == "__main__":
    main()
