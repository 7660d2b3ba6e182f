"""Which experts the device's cache should hold. It does no I/O, takes no lock, and counts time in tokens.

An expert's *number* is layer * expert_count + its index in the layer.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]
ABSENT = -1


class Swaps(NamedTuple):
    """Each expert replaces its slot's victim, which is ABSENT in an empty slot.

    An expert that changes slots is also one of the victims, so take all of those away before placing any.
    """

    experts: Numbers
    slots: Numbers
    victims: Numbers


def spread_over_layers(layers: int, expert_count: int) -> Numbers:
    """All the numbers, so that any first few are shared evenly by the layers."""
    return np.arange(layers * expert_count).reshape(layers, expert_count).T.reshape(-1)


class CachePolicy:
    """The cache starts full. Its last `window_slots` can be withdrawn for a while, so they get the least useful."""

    def __init__(self, layers: int, expert_count: int, chosen: int, slots: int, window_slots: int = 0) -> None:
        first = spread_over_layers(layers, expert_count)[:slots]
        self.expert_in = np.full(slots, ABSENT)  # by slot
        self.slot_of = np.full(layers * expert_count, ABSENT)  # by number
        self.scores = np.zeros(layers * expert_count, np.float32)
        self.expert_in[: len(first)], self.slot_of[first] = first, np.arange(len(first))
        self._lasting = slots - window_slots
        self._usable = slots
        self._uses_in_a_token = layers * chosen

    @property
    def on_device(self) -> NDArray[np.bool_]:
        held: NDArray[np.bool_] = self.slot_of != ABSENT
        return held

    def observe(self, counts: ArrayLike) -> None:
        """How many rows chose each expert since the last call, from decoding and prefill alike."""
        uses = np.asarray(counts, np.float32).reshape(-1)
        self.scores *= 0.5 ** (uses.sum() / self._uses_in_a_token / 128)
        self.scores += uses

    def propose(self, limit: int) -> Swaps:
        """At most `limit` swaps, which count as made from now on."""
        held, absent = self.expert_in[: self._usable], np.flatnonzero(self.slot_of == ABSENT)
        worth = np.where(held == ABSENT, -np.inf, self.scores[held])
        limit = min(limit, len(held), len(absent))
        slots, experts = np.argsort(worth)[:limit], absent[np.argsort(-self.scores[absent])[:limit]]
        pays = self.scores[experts] > worth[slots] + 2
        slots, experts = slots[pays], experts[pays]
        victims = self.expert_in[slots]
        self.vacate(slots)
        self.expert_in[slots], self.slot_of[experts] = experts, slots
        return Swaps(experts, slots, victims)

    def vacate(self, slots: ArrayLike) -> Numbers:
        """Empties slots, as when their copies failed, and returns the experts that were in them."""
        indices = np.asarray(slots, np.int64)
        experts: Numbers = self.expert_in[indices]
        experts = experts[experts != ABSENT]
        self.slot_of[experts] = self.expert_in[indices] = ABSENT
        return experts

    def withdraw_windows(self) -> Numbers:
        """Returns the experts that were in them. Nothing is proposed for them until they are restored."""
        self._usable = self._lasting
        return self.vacate(np.arange(self._lasting, len(self.expert_in)))

    def restore_windows(self) -> None:
        self._usable = len(self.expert_in)
