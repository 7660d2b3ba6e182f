import numpy as np
import pytest

from ninfer.tune.clock import Deadline, OutOfTimeError
from ninfer.tune.sweep import Run, Sweep


class Machine:
    """Each visit takes a second of its own time."""

    def __init__(self, rates, noise=0.0, drift=0.0, seed=0):
        self.rates, self.noise, self.drift = rates, noise, drift
        self.random = np.random.default_rng(seed)
        self.visits = []

    def visit(self, value):
        self.visits.append(value)
        return [Run(self.rates[value] * (1 + self.noise * self.random.normal() + self.drift * len(self.visits)))]

    def sweep(self, seconds=1000):
        sweep = Sweep("threads", "decode", list(self.rates))
        sweep.run(self.visit, Deadline(seconds, lambda: len(self.visits)))
        return sweep


def winners(rates, **options):
    sweeps = [Machine(rates, seed=seed, **options).sweep() for seed in range(200)]
    return [sweep.winner.value if sweep.winner else None for sweep in sweeps]


def test_the_fastest_of_the_better_values_wins():
    assert winners({8: 100, 6: 110, 4: 130, 2: 70}, noise=0.02) == [4] * 200


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.15])
def test_chance_alone_seldom_wins(noise):
    assert winners(dict.fromkeys([8, 6, 4, 2], 100), noise=noise).count(None) >= 190


def test_a_machine_that_speeds_up_favours_nobody():
    assert Machine(dict.fromkeys([8, 6, 4, 2], 100), drift=0.02).sweep().winner is None


def test_a_sure_but_tiny_gain_is_not_worth_a_setting():
    sweep = Machine({8: 100, 4: 101}).sweep()
    assert sweep.is_complete and sweep.winner is None


def test_a_hopeless_value_is_tried_once_and_the_leader_most():
    machine = Machine({8: 100, 6: 105, 4: 120, 1: 20})
    machine.sweep()
    assert [machine.visits.count(value) for value in machine.rates] == [6, 3, 6, 1]


def test_no_visit_is_repeated_past_the_allowance():
    machine = Machine({8: 100, 4: 200})
    sweep = machine.sweep(seconds=4.5)
    assert len(machine.visits) == 4
    assert not sweep.is_complete and sweep.winner is None  # two runs say too little about the noise


def test_a_sweep_that_is_cut_short_keeps_its_verdict():
    machine, sweep = Machine({8: 100, 4: 200}), Sweep("threads", "decode", [8, 4, 8])

    def visit(value):
        if len(machine.visits) == 7:
            raise OutOfTimeError
        return machine.visit(value)

    with pytest.raises(OutOfTimeError):
        sweep.run(visit, Deadline(1000, lambda: 0))
    assert [trial.value for trial in sweep.trials] == [8, 4]
    assert sweep.winner.value == 4 and not sweep.is_complete
