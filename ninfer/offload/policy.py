"""Which experts the device's cache should hold. It does no I/O, takes no lock, and counts time in tokens.

An expert's *number* is layer * expert_count + its index in the layer.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .forecast import Forecast

Numbers = NDArray[np.int64]
ABSENT = -1

# A swap moves as many bytes as a miss. So a newcomer must be better by a factor, which noise seldom is, and by enough
# uses for each token to repay that soon.
_SWAP_FACTOR, _SWAP_MARGIN = 1.25, 1 / 128
_EXCHANGE_FACTOR, _EXCHANGE_MARGIN = 2.0, 1 / 32  # leaving a window takes two copies, and saves no miss yet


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
        self.expert_in[: len(first)], self.slot_of[first] = first, np.arange(len(first))
        self._lasting = slots - window_slots
        self._usable = slots
        self._forecast = Forecast(layers, expert_count, chosen)

    @property
    def scores(self) -> NDArray[np.float32]:
        """The uses that each expert is expected to have for each token."""
        return self._forecast.rates

    @property
    def on_device(self) -> NDArray[np.bool_]:
        held: NDArray[np.bool_] = self.slot_of != ABSENT
        return held

    def observe(self, counts: ArrayLike) -> None:
        """How many rows chose each expert since the last call, from decoding and prefill alike."""
        self._forecast.observe(counts)

    def propose(self, limit: int) -> Swaps:
        """At most `limit` swaps, which count as made from now on."""
        scores, held = self.scores, self.expert_in[: self._usable]
        worth = np.where(held == ABSENT, -np.inf, scores[held])
        absent = np.flatnonzero(self.slot_of == ABSENT)
        best, slots = _pair(scores[absent], worth * _SWAP_FACTOR + _SWAP_MARGIN, limit)
        slots = slots[np.argsort(slots >= self._lasting, kind="stable")]  # the best newcomers avoid the windows
        experts = absent[best]

        if self._usable > self._lasting:  # experts that have risen in a window trade places with the least useful
            worth[slots] = np.nan
            bars = worth[: self._lasting] * _EXCHANGE_FACTOR + _EXCHANGE_MARGIN
            bars[~np.isfinite(bars)] = np.inf  # taken just now, or empty
            risen, fallen = _pair(worth[self._lasting :], bars, (limit - len(slots)) // 2)
            risen += self._lasting
            experts = np.concatenate([experts, held[risen], held[fallen]])
            slots = np.concatenate([slots, fallen, risen])

        victims = self.expert_in[slots]
        self.vacate(slots)
        self.expert_in[slots], self.slot_of[experts] = experts, slots
        return Swaps(experts, slots, victims)

    def vacate(self, slots: ArrayLike) -> Numbers:
        """Empties slots, as when their copies failed, and returns the experts that were in them."""
        indices = np.asarray(slots, np.int64)
        held = self.expert_in[indices]
        experts: Numbers = held[held != ABSENT]
        self.slot_of[experts] = self.expert_in[indices] = ABSENT
        return experts

    def withdraw_windows(self) -> Numbers:
        """Returns the experts that were in them. Nothing is proposed for them until they are restored."""
        self._usable = self._lasting
        return self.vacate(np.arange(self._lasting, len(self.expert_in)))

    def restore_windows(self) -> None:
        self._usable = len(self.expert_in)


def _pair(offers: NDArray[np.floating], bars: NDArray[np.floating], limit: int) -> tuple[Numbers, Numbers]:
    """The highest offers with the lowest bars, by index and in that order, as long as each offer clears its bar."""
    high = np.flatnonzero(offers > bars.min(initial=np.inf))
    low = np.flatnonzero(bars < offers[high].max(initial=-np.inf))
    count = min(limit, len(high), len(low))
    high, low = high[_least(-offers[high], count)], low[_least(bars[low], count)]
    clears = offers[high] > bars[low]
    return high[clears], low[clears]


def _least(values: NDArray[np.floating], count: int) -> Numbers:
    """Their indices, in order."""
    some = np.argpartition(values, count - 1)[:count] if count > 0 else np.arange(0)
    return some[np.argsort(values[some], kind="stable")]
