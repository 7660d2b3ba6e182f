"""Compares the values of one setting. It does no I/O, and has a verdict whenever it is stopped."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..offload.stats import ExpertStats
from .clock import Deadline

Setting = Literal["threads", "host_expert_share", "prefill_chunk"]  # as in EngineOptions
Work = Literal["decode", "prefill", "request"]
Value = int | float | None

LEAST_RUNS = 3
_DECIDING_PASSES = 3  # more for the leader, since the best of several is also the luckiest
_LEAST_GAIN = 0.02  # a setting that is written no longer follows the machine, so it must be worth that
_STANDARD_ERRORS = 3
_HOPELESS = 0.8  # of the first value's worst run


class Run(NamedTuple):
    tokens_per_second: float
    tokens: int = 0  # that `experts` is about
    experts: ExpertStats | None = None


@dataclass
class Trial:
    value: Value
    runs: list[Run] = field(default_factory=list)
    visit_seconds: float = 0.0  # of the latest

    @property
    def rates(self) -> list[float]:
        return [run.tokens_per_second for run in self.runs]

    @property
    def rate(self) -> float:
        return statistics.fmean(self.rates)


class Sweep:
    """The first value is the one in force, which another has to beat."""

    def __init__(self, setting: Setting, work: Work, values: Sequence[Value]) -> None:
        self.setting = setting
        self.work = work
        self.trials = [Trial(value) for value in dict.fromkeys(values)]
        self.is_complete = False

    @property
    def most_visits(self) -> int:
        return LEAST_RUNS * len(self.trials) + 2 * _DECIDING_PASSES

    @property
    def winner(self) -> Trial | None:
        proven = [
            trial
            for trial in self.trials[1:]
            if (noise := self.noise(trial)) is not None and self.gain(trial) > max(noise, _LEAST_GAIN)
        ]
        return max(proven, key=self.gain, default=None)

    def gain(self, trial: Trial) -> float:
        """As a share of the first value's rate, like the noise."""
        return trial.rate / self.trials[0].rate - 1

    def noise(self, trial: Trial) -> float | None:
        """The gain that chance could explain. None while there are too few runs to say."""
        both = self.trials[0].rates, trial.rates
        if min(map(len, both)) < LEAST_RUNS:
            return None
        error = math.sqrt(sum(statistics.variance(rates) / len(rates) for rates in both))
        return _STANDARD_ERRORS * error / self.trials[0].rate

    def run(self, visit: Callable[[Value], Sequence[Run]], allowance: Deadline) -> None:
        """The values take turns, back and forth, so that a machine that drifts favours none.

        Each is visited once even if that exceeds the allowance. What `visit` raises ends the sweep.
        """
        for number in range(LEAST_RUNS + _DECIDING_PASSES):
            trials = self._contenders(number)
            for trial in reversed(trials) if number % 2 else trials:
                if trial.runs and allowance.left <= trial.visit_seconds:
                    return
                start = allowance.now()
                trial.runs += visit(trial.value)
                trial.visit_seconds = allowance.now() - start
        self.is_complete = True

    def _contenders(self, passes: int) -> list[Trial]:
        if not passes:
            return self.trials
        first, *others = self.trials
        others = [trial for trial in others if max(trial.rates) > _HOPELESS * min(first.rates)]
        if passes >= LEAST_RUNS:
            others = sorted((trial for trial in others if self.gain(trial) > _LEAST_GAIN), key=self.gain)[-1:]
        return [first, *others] if others else []
