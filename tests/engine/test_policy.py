"""The adaptive policy against a simulated device, with the costs of a 27B on an H100 unless a test says otherwise."""

import random
from collections import Counter, deque

import pytest

from ninfer.engine.lane import Lane
from ninfer.engine.policy import AdaptivePolicy
from ninfer.engine.scheduler import PLAIN, Limits, RoundKind
from ninfer.engine.shapes import decode_shape, decode_shapes

DRAFTING = [RoundKind(count + 1, count) for count in (1, 2, 3, 5, 7)]
COPYING = [RoundKind(count + 1, 0) for count in (1, 3, 7, 15)]


def mtp(shape):
    return 5.9 + 0.06 * (shape.rows - 1) + 0.22 * shape.drafts


def dflash(shape):
    return 5.9 + 0.06 * (shape.rows - 1) + 0.8 * bool(shape.drafts)


def cpu(shape):
    return 5.9 + 2.5 * (shape.rows - 1) + 0.5 * shape.drafts


class Simulation:
    def __init__(self, cost, lanes=1, kinds=DRAFTING + COPYING, seed_cost=None, fickle=False):
        self.cost, self.random = cost, random.Random(0)
        self.limits = Limits(lanes, 1000, 100, 100, 100, (PLAIN, *kinds))
        seeds = {shape: (seed_cost or cost)(shape) for shape in decode_shapes(self.limits)}
        self.policy = AdaptivePolicy(self.limits, seeds, fickle=fickle)
        self.lanes = [Lane(None, slot, known=1) for slot in range(lanes)]
        self.in_flight = deque()

    def seconds(self, kind):
        return self.cost(decode_shape(self.limits, len(self.lanes), kind))

    def run(self, rounds, acceptance, copy_acceptance=None, stalls=0.0):
        """The speed-up over plain steps. Choices are made three rounds ahead, as on a GPU."""
        tokens, seconds, self.chosen = 0, 0.0, Counter()
        for lane in self.lanes:
            lane.copy_length = 0 if copy_acceptance is None else 20
        for _ in range(rounds):
            while len(self.in_flight) < 3:
                self.in_flight.append(self.policy.choose(list(self.lanes)))
            kind = self.in_flight.popleft()
            chance = copy_acceptance if copy_acceptance is not None else acceptance * bool(kind.drafts)
            produced = [self.produce(kind.width, chance) for _ in self.lanes]
            noise = self.random.uniform(0.99, 1.01) * (3 if self.random.random() < stalls else 1)
            self.policy.learn(produced, self.seconds(kind) * noise)
            tokens, seconds = tokens + sum(produced), seconds + self.seconds(kind)
            self.chosen[kind] += 1
        return tokens / len(self.lanes) / seconds * self.seconds(PLAIN)

    def produce(self, width, chance):
        return next(count for count in range(1, width + 1) if count == width or self.random.random() >= chance)

    def best_fixed(self, chance):
        rates = [sum(chance**i for i in range(kind.width)) / self.seconds(kind) for kind in [PLAIN, *DRAFTING]]
        return max(rates) * self.seconds(PLAIN)


@pytest.mark.parametrize("cost", [mtp, dflash, cpu])
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.76, 0.95])
def test_it_comes_close_to_the_best_fixed_width(cost, lanes, acceptance):
    simulation = Simulation(cost, lanes)
    assert simulation.run(2000, acceptance) > 0.92 * simulation.best_fixed(acceptance)


@pytest.mark.parametrize("cost", [mtp, dflash, cpu])
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("copy_acceptance", [None, 0.0])
def test_when_every_draft_is_rejected_it_costs_little_and_still_recovers(cost, lanes, copy_acceptance):
    simulation = Simulation(cost, lanes)
    assert 1 / simulation.run(1000, 0.0, copy_acceptance) < 1.035
    assert 1 / simulation.run(1000, 0.0, copy_acceptance) < 1.01
    easy = None if copy_acceptance is None else 1.0
    simulation.run(300 if cost is cpu else 60, 1.0, easy)
    assert simulation.run(100, 1.0, easy) > 0.95 * simulation.best_fixed(1.0)


def test_a_quoting_lane_gets_wide_copies_without_the_drafter():
    simulation = Simulation(mtp)
    simulation.run(100, 0.7, copy_acceptance=0.99)
    assert simulation.chosen.most_common(1)[0][0] == RoundKind(16, 0)
    simulation.run(100, 0.7)
    assert sum(simulation.chosen[kind] for kind in COPYING) <= 2  # those that were already queued


def test_copies_alone_never_widen_a_round_without_a_match():
    simulation = Simulation(mtp, kinds=COPYING)
    simulation.run(300, 0.0)
    assert list(simulation.chosen) == [PLAIN]


def test_rounds_narrow_as_lanes_fill():
    widths = []
    for lanes in (1, 48):
        simulation = Simulation(mtp, lanes)
        simulation.run(200, 0.76)
        widths.append(simulation.chosen.most_common(1)[0][0].width)
    assert widths[0] >= 6 > 4 >= widths[1]


@pytest.mark.parametrize("acceptance", [0.0, 0.5])
def test_it_corrects_seeds_that_make_drafts_look_free(acceptance):
    simulation = Simulation(cpu, seed_cost=lambda shape: 5.9 - 0.1 * shape.drafts)
    simulation.run(200, acceptance)
    assert simulation.run(1000, acceptance) > 0.92 * simulation.best_fixed(acceptance)


def test_it_follows_costs_that_change_and_ignores_stalls():
    simulation = Simulation(mtp)
    assert simulation.run(1000, 0.76, stalls=0.03) > 0.92 * simulation.best_fixed(0.76)
    simulation.cost = lambda shape: 20 + cpu(shape) * shape.width
    simulation.run(1500, 0.76)
    assert simulation.run(1000, 0.76) > 0.92 * simulation.best_fixed(0.76)


def test_unmeasured_shapes_are_estimated_from_the_measured():
    simulation = Simulation(cpu, lanes=4)
    few = [decode_shape(simulation.limits, 1, kind) for kind in (PLAIN, DRAFTING[0], COPYING[-1])]
    simulation.policy = AdaptivePolicy(simulation.limits, {shape: cpu(shape) for shape in few})
    simulation.run(3, 0.5)
    assert list(simulation.chosen) == [PLAIN]


def with_misses(each_row):
    return lambda shape: mtp(shape) + each_row * shape.rows


def test_rounds_of_padding_miss_no_expert_so_real_timings_take_over():
    simulation = Simulation(with_misses(12), seed_cost=mtp, fickle=True)
    simulation.run(100, 0.76)
    assert simulation.run(5000, 0.76) > 0.95 * simulation.best_fixed(0.76)


def test_what_a_cold_expert_cache_made_dear_is_tried_again():
    simulation = Simulation(with_misses(12), seed_cost=mtp, fickle=True)
    simulation.run(300, 0.9)
    simulation.cost = with_misses(0.1)
    simulation.run(4000, 0.9)
    assert simulation.run(500, 0.9) > 0.92 * simulation.best_fixed(0.9)
