"""The sampler: what it draws, and what it does to the lanes."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import LANE, OUTPUT_RING, Lanes

from .compare import assert_same_bits, poison
from .layout import Layout
from .reference import normal, random_bits

HISTORY = 200
vocabularies = pytest.mark.parametrize("tokens", [1000, pytest.param(248_077, marks=pytest.mark.large)])


class Case:
    """One sequence for each row of logits. Options are one value for all of them, or one each."""

    def __init__(self, logits, layout=None, counts=0, ahead=0, **options):
        self.layout = layout or Layout.decode([60 + index % 9 for index in range(len(logits))], unused=1)
        self.slots, self.tokens = self.layout.slots, logits.shape[1]
        # The head's padding would win if it were read.
        self.logits = np.full((self.layout.sequence_count, self.tokens // 8 * 8 + 16), 1e30, np.float32)
        self.logits[: len(logits), : self.tokens] = logits
        self.logits[len(logits) :] = np.nan
        self.counts = np.zeros((self.layout.slot_count, self.tokens), np.int32)
        self.counts[self.slots] = counts
        self.lanes = np.zeros(self.layout.slot_count, LANE)
        starts, self.rows = np.array(self.layout.spans).T
        defaults = {"temperature": 1, "top_p": 1, "seed": np.arange(len(logits))}
        for name, value in (defaults | options | {"processed": starts, "known": starts + self.rows + ahead}).items():
            self.lanes[name][self.slots] = value

    def on_device(self, rig):
        lanes = Lanes(
            rig.variable(self.lanes),
            rig.output((self.layout.slot_count, HISTORY), np.int32),
            rig.variable(self.counts),
            rig.output((self.layout.slot_count, OUTPUT_RING), np.int32, mapped=True),
        )
        batch, logits = rig.batch(self.layout), rig.variable(self.logits)
        return lanes, lambda program: ops.sample(program, batch, logits, lanes)

    def draws(self, rig):
        """Yields each sequence's token, or -1 for none, having checked the bookkeeping."""
        lanes, record = self.on_device(rig)
        expected = self.lanes.copy()
        expected["processed"][self.slots] += self.rows
        (slots,) = np.nonzero((expected["processed"] == expected["known"]) & (expected["known"] > 0))
        positions = self.lanes["known"][slots]
        expected["known"][slots] += 1
        for _ in rig.runs(record):
            assert lanes.lanes.download().tolist() == expected.tolist()
            drawn = lanes.histories.download()[slots, positions]
            assert ((drawn >= 0) & (drawn < self.tokens)).all(), f"drew {drawn}"
            histories, outputs = poison(lanes.histories.shape, np.int32), poison(lanes.outputs.shape, np.int32)
            counts = self.counts.copy()
            histories[slots, positions] = outputs[slots, positions % OUTPUT_RING] = drawn
            counts[slots, drawn] += 1
            assert_same_bits("histories", lanes.histories.download(), histories)
            assert_same_bits("outputs", lanes.outputs.host_array(), outputs)
            assert_same_bits("counts", lanes.counts.download(), counts)
            yield histories[self.slots, self.lanes["known"][self.slots]].tolist()

    def scores(self, index):
        """The sequence's logits over its temperature, with -inf for the tokens that its filters drop."""
        lane, counts = self.lanes[self.slots[index]], self.counts[self.slots[index]]
        scores = self.logits[index, : self.tokens].astype(np.float64)
        scores -= (counts > 0) * lane["presence_penalty"] + counts * lane["frequency_penalty"]
        scores = (scores - scores.max()) / lane["temperature"]
        ranked = np.sort(scores)[::-1][: lane["top_k"] or None]
        ranked = np.sort(scores[scores >= ranked[-1]])[::-1]
        mass = np.cumsum(np.exp(ranked))
        cut = ranked[np.searchsorted(mass, lane["top_p"] * mass[-1])] if lane["top_p"] < 1 else ranked[-1]
        return np.where((scores >= cut) & (np.exp(scores) >= lane["min_p"]), scores, -np.inf)

    def predicted(self, index):
        lane = self.lanes[self.slots[index]]
        bits = random_bits(lane["seed"], (int(lane["known"]) << 32) + np.arange(self.tokens))
        gumbel = -np.log(-np.log1p(-((bits >> 1) + 1.0) / 2**63))
        return int(np.argmax(self.scores(index) + gumbel))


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
    options = [
        (1.0, 0, 1.0, 0.0, 0.0, 0.0),
        (0.6, 20, 0.95, 0.0, 0.0, 0.0),
        (0.7, 20, 0.8, 0.0, 1.5, 0.0),
        (1.3, 0, 0.3, 0.0, 0.0, 0.4),
        (2.0, 700, 1.0, 0.0, -0.5, -0.2),
        (1.0, 0, 1.0, 0.4, 0.0, 0.0),
        (1.0, tokens + 5, 0.9, 0.01, 0.3, 0.3),
        (1e-4, 0, 1.0, 0.0, 0.0, 0.0),
        (1.0, tokens // 3, 0.5, 0.0, 0.0, 0.0),
    ]
    names = ["temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"]
    case = Case(
        normal(rng, len(options), tokens, deviation=deviation, dtype=np.float32),
        counts=rng.integers(0, 3, (len(options), tokens)),
        seed=rng.integers(0, 2**64, len(options), np.uint64),
        **dict(zip(names, zip(*options, strict=True), strict=True)),
    )
    for drawn in case.draws(rig):
        assert drawn == [case.predicted(index) for index in range(len(options))]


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
    seen, weights = lanes.counts.download().sum(axis=0), np.exp(case.scores(0))
    expected, kept = 64 * steps * weights / weights.sum(), weights > 0
    assert seen[kept].sum() == 64 * steps
    chi_square, freedom = np.sum((seen - expected)[kept] ** 2 / expected[kept]), kept.sum() - 1
    assert chi_square < freedom + 4 * np.sqrt(2 * freedom)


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


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9, "min_p": 0.1}], ids=str)
def test_logits_that_are_not_finite_still_give_a_token(rig, rng, options):
    logits = normal(rng, 6, 1000, dtype=np.float32)
    logits[0], logits[1], logits[2, ::2], logits[3, 5:9], logits[4, ::3] = np.nan, -np.inf, np.nan, np.inf, 3e38
    logits[5] = np.where(np.arange(1000) == 777, -5, -np.inf)
    for drawn in Case(logits, **options).draws(rig):
        assert drawn[5] == 777
