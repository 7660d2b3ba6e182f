"""Which experts host memory holds when the disk has the rest. It does no I/O and takes no lock."""

import numpy as np
from numpy.typing import NDArray

from .policy import ABSENT, Numbers, spread_over_layers


class HostCache:
    """A slot is *listed* as an expert's home, *held* by loans and reads, both, or free.

    At most `room` slots are listed and loans hold at most the others, so neither use ever waits for the other.
    """

    def __init__(self, layers: int, expert_count: int, slots: int, room: int) -> None:
        self.room = room
        self.slot_of = np.full(layers * expert_count, ABSENT)
        self._expert_in = np.full(slots, ABSENT)
        self._holds = np.zeros(slots, np.int32)
        self._worth = np.zeros(layers * expert_count, np.float32)
        self._use_worth = 1.0
        self._spread = spread_over_layers(layers, expert_count)

    def advise(self, scores: NDArray[np.float32], on_device: NDArray[np.bool_]) -> None:
        # What the device holds is not asked for, and the better it scores the longer that stays so.
        self._worth = np.where(on_device, -1 - scores, scores)
        self._use_worth = float(scores.mean()) / 2 or 1.0  # too little for a sweep of pleas to displace the popular

    def worthiest(self) -> NDArray[np.bool_]:
        """For each expert, whether it belongs in a cache that starts now."""
        chosen = np.zeros(len(self._worth), np.bool_)
        chosen[self._spread[np.argsort(-self._worth[self._spread], kind="stable")[: self.room]]] = True
        return chosen

    def make_room(self, count: int, in_use: Numbers) -> Numbers:
        """Drops enough experts for `count` more, and returns them."""
        self._worth[in_use] = np.maximum(self._worth[in_use], 0) + self._use_worth  # until advice counts it
        is_listed = self.slot_of != ABSENT
        excess = np.count_nonzero(is_listed) + count - self.room
        is_listed[in_use] = False
        others = np.flatnonzero(is_listed)
        victims = others[np.argpartition(self._worth[others], excess - 1)[:excess]] if excess > 0 else others[:0]
        self._expert_in[self.slot_of[victims]] = ABSENT
        self.slot_of[victims] = ABSENT
        return victims

    def hold(self, experts: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
        """A slot for each, and whether it has yet to be filled."""
        slots = self.slot_of[experts]
        is_empty = slots == ABSENT
        free = np.flatnonzero((self._expert_in == ABSENT) & (self._holds == 0))
        slots[is_empty] = free[: np.count_nonzero(is_empty)]
        np.add.at(self._holds, slots, 1)
        return slots, is_empty

    def release(self, slots: Numbers) -> None:
        np.subtract.at(self._holds, slots, 1)

    def enlist(self, experts: Numbers, slots: Numbers) -> None:
        self.slot_of[experts], self._expert_in[slots] = slots, experts
