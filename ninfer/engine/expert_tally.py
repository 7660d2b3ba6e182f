"""Counts the experts that rounds touch. Those rounds get programs of their own, so that no other pays for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.device import Device
from ..backend.memory import Arena, Tensor
from ..models.layers import Mixture


class Touched(NamedTuple):
    """Means over the rounds. A drafter's experts are left out."""

    experts: float  # the distinct routed ones of a layer
    nbytes: int  # of those, in all layers


class ExpertTally:
    """Of the next `rounds` rounds in which `lanes` lanes decode."""

    def __init__(self, device: Device, mixtures: Sequence[Mixture], lanes: int, rounds: int) -> None:
        arena = Arena(device)
        self._uses = arena.reserve((rounds, len(mixtures), len(mixtures[0].routed)), np.int32)
        arena.commit()
        self._expert_bytes = [layer.routed.expert_bytes for layer in mixtures]
        self._lanes = lanes
        self._taken = 0

    def take(self, lanes: int) -> Tensor | None:
        """Where a round is to count, if it is."""
        if lanes != self._lanes or self._taken == self._uses.shape[0]:
            return None
        self._taken += 1
        return self._uses[self._taken - 1]

    def uses(self) -> NDArray[np.int32]:
        """The rows that chose each expert, by round and layer."""
        return self._uses.download()[: self._taken]

    def close(self) -> Touched | None:
        """None if there was no such round."""
        uses = self.uses()
        self._uses.arena.release()
        if not self._taken:
            return None
        by_layer = np.count_nonzero(uses, axis=2).mean(axis=0)
        return Touched(float(by_layer.mean()), round(by_layer @ self._expert_bytes))
