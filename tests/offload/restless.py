"""A policy that never leaves the cache alone, so that tests meet swaps at every step."""

import numpy as np

from ninfer.offload import device_cache, offload
from ninfer.offload.policy import ABSENT, Swaps


class RestlessPolicy:
    def __init__(self, layers, expert_count, chosen, slots, window_slots):
        self._random = np.random.default_rng(0)
        self.scores = self._random.random(layers * expert_count, np.float32)
        self.expert_in = self._random.permutation(len(self.scores))[:slots]
        self._lasting, self._usable = slots - window_slots, slots

    @property
    def on_device(self):
        return np.isin(np.arange(len(self.scores)), self.expert_in)

    def observe(self, counts):
        pass

    def propose(self, limit):
        """Half of the slots get other experts, some of which only change slots."""
        slots = self._random.permutation(self._usable)[: min(limit, self._usable // 2)]
        victims = self.expert_in[slots]
        self.vacate(slots)
        self.expert_in[slots] = self._random.permutation(np.flatnonzero(~self.on_device))[: len(slots)]
        return Swaps(self.expert_in[slots], slots, victims)

    def vacate(self, slots):
        experts, self.expert_in[slots] = self.expert_in[slots], ABSENT
        return experts[experts != ABSENT]

    def withdraw_windows(self):
        self._usable = self._lasting
        return self.vacate(np.arange(self._lasting, len(self.expert_in)))

    def restore_windows(self):
        self._usable = len(self.expert_in)


def stir_the_cache(monkeypatch):
    monkeypatch.setattr(offload, "CachePolicy", RestlessPolicy)
    monkeypatch.setattr(device_cache, "_STEPS_BETWEEN_SURVEYS", 1)
    monkeypatch.setattr(device_cache, "_STEPS_BEFORE_WINDOWS_CACHE", 2)
