"""The sampler without drafts: what it draws, and what it does to the lanes."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import OUTPUT_RING

from .lanes import FILTERS, Slots, fits, padded_logits, probabilities, vocabularies
from .layout import Layout
from .reference import normal


class Case:
    """One sequence for each row of logits. Options are one value for all of them, or one each."""

    def __init__(self, logits, layout=None, ahead=0, **options):
        self.layout = layout or Layout.decode([60 + index % 9 for index in range(len(logits))], unused=1)
        self.logits, self.tokens = logits.astype(np.float32), logits.shape[1]
        self.slots = Slots(self.layout, self.tokens, **options)
        self.slots.lanes["known"][self.layout.slots] += ahead

    def on_device(self, rig):
        lanes, batch = self.slots.on_device(rig), rig.batch(self.layout)
        logits = rig.input(padded_logits(self.layout, self.logits))
        return lanes, lambda program: ops.sample(program, batch, logits, lanes)

    def draws(self, rig):
        """Yields each sequence's token, or -1 for none, having checked the bookkeeping."""
        lanes, record = self.on_device(rig)
        for _ in rig.runs(record):
            expected, outputs, drawn = self.slots.copy(), lanes.outputs.download(), []
            for slot, start, rows in self.layout:
                lane = expected.lanes[slot]
                lane["processed"] = start + rows.stop - rows.start
                drawn.append(int(outputs[slot, lane["known"] % OUTPUT_RING]))
                if lane["processed"] == lane["known"] < lane["limit"]:
                    assert 0 <= drawn[-1] < self.tokens, f"drew {drawn}"
                    expected.publish(slot, drawn[-1:], verified=0)
                    if drawn[-1] in lane["stops"][: lane["stop_count"]]:
                        lane["limit"] = lane["known"]
            expected.check(lanes)
            yield drawn


def spread_out(tokens, count):
    """Ids from the first to the last, in no order."""
    return np.random.default_rng(count).permutation(np.linspace(0, tokens - 1, count).astype(int))


@vocabularies
def test_greedy_takes_the_lowest_of_the_best_ids(rig, rng, tokens):
    logits = normal(rng, 5, tokens, dtype=np.float32)
    logits[0, 0] = logits[1, -1] = logits[2, [tokens // 2, tokens // 2 + 1, -1]] = 9
    logits[3] -= 100
    logits[4] = 0
    for drawn in Case(logits, temperature=0, top_k=20, top_p=0.5).draws(rig):
        assert drawn == logits.argmax(axis=1).tolist()


def test_a_prefill_may_draw_a_stop_token(rig):
    case = Case(np.eye(2, 100, 7), Layout([(0, 5), (9, 30)]), temperature=0, stops=[3, 7, 8, 0], stop_count=2)
    for drawn in case.draws(rig):
        assert drawn == [7, 8]


# The best tokens' weights, of which each filter must keep so many. All other tokens together weigh 1.
SUPPORTS = {
    "top-k": ([10, 9.9, 9.8, 9.7], {"top_k": 3}, 3),
    "top-k-1": ([10, 9.99], {"top_k": 1}, 1),
    "top-k-tie": ([10, 9, 9, 8.9], {"top_k": 2}, 3),
    "top-p-just-over": ([10, 9.9, 9.8, 9.3], {"top_p": 0.50}, 3),
    "top-p-just-under": ([10, 9.9, 9.8, 9.3], {"top_p": 0.49}, 2),
    "top-p-tie": ([10, 9, 9, 8.9], {"top_p": 0.3}, 3),
    "top-p-tiny": ([10, 9.99], {"top_p": 1e-9}, 1),
    "top-p-after-top-k": ([10, 9.9, 9.8, 9.7, 9.6], {"top_k": 3, "top_p": 0.6}, 2),
    "top-p-after-temperature": ([10, 8, 6, 6], {"temperature": 0.5, "top_p": 0.65}, 2),
    "min-p": ([10, 9, 8.01, 7.99], {"min_p": 0.8}, 3),
    "min-p-1": ([10, 10, 9.99], {"min_p": 1}, 2),
    "min-p-after-top-p": ([10, 9.9, 8, 8], {"top_p": 0.4, "min_p": 0.9}, 2),
}


@pytest.mark.parametrize(("weights", "options", "kept"), SUPPORTS.values(), ids=SUPPORTS)
def test_each_filter_keeps_exactly_its_tokens(rig, weights, options, kept):
    best = spread_out(1000, len(weights))
    logits = np.full((64, 1000), -np.log(1000))
    logits[:, best] = np.log(weights)
    for drawn in Case(logits, **options).draws(rig):
        assert set(drawn) == set(best[:kept].tolist())


@vocabularies
@pytest.mark.parametrize("deviation", [0.3, 4], ids=["flat", "peaked"])
def test_draws_follow_seed_position_and_options(rig, rng, tokens, deviation):
    count = len(FILTERS["temperature"])
    case = Case(
        normal(rng, count, tokens, deviation=deviation, dtype=np.float32),
        counts=rng.integers(0, 3, (count, tokens)),
        seed=rng.integers(0, 2**64, count, np.uint64),
        **FILTERS | {"top_k": [0, 20, 20, 0, 700, 0, tokens + 5, 0, tokens // 3, 0]},
    )
    expected = [case.slots.draw(slot, row) for slot, row in zip(case.layout.slots, case.logits, strict=True)]
    for drawn in case.draws(rig):
        assert drawn == expected


@pytest.mark.large
@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.975}], ids=str)
def test_filters_reach_across_a_large_vocabulary(rig, options):
    best = spread_out(248_077, 4)
    logits = np.full((20, 248_077), -np.log(248_077), np.float32)
    logits[:, best] = np.log([10, 9.9, 9.8, 9.7])
    for drawn in Case(logits, **options).draws(rig):
        assert set(drawn) == set(best[:3].tolist())


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_k": 30, "top_p": 0.9}], ids=["plain", "filtered"])
def test_draws_have_the_softmax_distribution(rig, rng, options):
    steps = 100
    case = Case(normal(rng, 1, 40, dtype=np.float32).repeat(64, axis=0), Layout.decode([0] * 64), **options)
    lanes, record = case.on_device(rig)
    program = rig.program(record, capture=True)
    for _ in range(steps):
        program.run()
    seen = lanes.counts.download().sum(axis=0)
    assert seen.sum() == 64 * steps
    assert fits(seen, probabilities(case.slots.scores(case.layout.slots[0], case.logits[0])))


def test_penalties_apply_to_greedy_too(rig):
    logits, counts = np.zeros((4, 1000)), np.zeros((4, 1000), int)
    logits[:, [5, 6, 7]], counts[:, [5, 6]] = [10, 9, 8], [3, 1]
    penalties = {"presence_penalty": [1.9, 2.1, 0, 0.5], "frequency_penalty": [0, 0, 0.6, 0.6]}
    for drawn in Case(logits, counts=counts, temperature=0, **penalties).draws(rig):
        assert drawn == [5, 7, 6, 7]


def test_a_sequence_in_mid_prefill_advances_without_drawing(rig):
    layout = Layout([(0, 30), (10, 5), (64, 64), (3, 1)], unused=2, padding=4)
    for drawn in Case(np.eye(4, 1000), layout, ahead=[1, 0, 50, 0], temperature=0).draws(rig):
        assert drawn == [-1, 1, -1, 3]


def test_a_prefill_that_ends_at_the_limit_draws_nothing(rig):
    for drawn in Case(np.eye(2, 1000), Layout([(0, 30), (10, 5)]), limit=[30, 16], temperature=0).draws(rig):
        assert drawn == [-1, 1]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9, "min_p": 0.1}], ids=str)
def test_logits_that_are_not_finite_still_give_a_token(rig, rng, options):
    logits = normal(rng, 6, 1000, dtype=np.float32)
    logits[0], logits[1], logits[2, ::2], logits[3, 5:9], logits[4, ::3] = np.nan, -np.inf, np.nan, np.inf, 3e38
    logits[5] = np.where(np.arange(1000) == 777, -5, -np.inf)
    for drawn in Case(logits, **options).draws(rig):
        assert drawn[5] == 777
