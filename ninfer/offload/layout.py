"""What offload keeps on the device and in mapped memory. Making one allocates nothing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..backend.device import Device
from ..backend.mailbox import Mailbox
from ..backend.memory import Arena
from ..backend.operands import ExpertBank
from . import link
from .usage import Usage

_WINDOWS = 2


class OffloadLayout:
    def __init__(
        self, device: Device, banks: Sequence[ExpertBank], chosen: int, lanes: int, pleading_rows: int
    ) -> None:
        self.banks = banks
        self.chosen = chosen
        self.arena, self.mapped = Arena(device), Arena(device, mapped=True)
        self.shape = layers, count = len(banks), len(banks[0])
        self.slot_bytes = max(bank.expert_bytes for bank in banks)
        self.places = self.arena.reserve(self.shape, np.uint64)
        self.streamed_places = self.arena.reserve(self.shape, np.uint64)
        self.usage = Usage(self.arena, layers, count)
        self.windows = self.arena.reserve((_WINDOWS, count * self.slot_bytes), np.uint8)
        self.spoiled = self.mapped.reserve((lanes,), np.int32)
        width = banks[0].first.gate_up.inputs
        self.mailbox = Mailbox.reserve(self.mapped, pleading_rows, chosen, width, link.TIMEOUT_SECONDS)
        self._cache = self.arena.reserve((0, self.slot_bytes), np.uint8)
        self.window_slots = 0  # that cache experts between prefills

    @property
    def experts(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def lasting_slots(self) -> int:
        return self._cache.shape[0]

    def slots_in(self, nbytes: int) -> int:
        return min(nbytes // self.slot_bytes, self.experts)

    def reserve_cache(self, nbytes: int, *, in_windows: bool) -> None:
        """Once, when the plan knows what is spare."""
        self._cache = self.arena.reserve((self.slots_in(nbytes), self.slot_bytes), np.uint8)
        self.window_slots = min(_WINDOWS * self.shape[1], self.experts - self.lasting_slots) if in_windows else 0

    def slot_addresses(self) -> NDArray[np.int64]:
        """The windows' come last."""
        parts = (self._cache, self.lasting_slots), (self.windows, self.window_slots)
        return np.concatenate([memory.address + np.arange(count) * self.slot_bytes for memory, count in parts])
