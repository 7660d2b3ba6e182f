"""What offloaded experts add to the memory plan and to the start."""

from dataclasses import dataclass
from typing import Self

from ..backend.device import Device
from ..models.decoder import Decoder
from ..offload.layout import OffloadLayout
from ..offload.offload import Offload
from ..offload.store_plan import StorePlan, plan_store
from ..sizes import size_text
from .options import EngineOptions
from .scheduler import Limits
from .shapes import most_pleading_rows

_POOL_SHARE = 1 / 4  # of the spare memory, for a longer context and for checkpoints


@dataclass(frozen=True)
class ExpertPlan:
    """Sizes are in bytes."""

    device_bytes: int
    window_bytes: int  # of those
    cached: int  # experts, while the windows cache too
    cached_in_windows: int
    store: StorePlan | None = None  # planned last, once the device's share is settled

    @classmethod
    def of(cls, layout: OffloadLayout) -> Self:
        cached = layout.lasting_slots + layout.window_slots
        return cls(layout.arena.nbytes, layout.windows.nbytes, cached, layout.window_slots)

    def rows(self) -> list[tuple[str, int, str]]:
        """For the start-up report."""
        store = self.store
        assert store, "the store has not been planned"
        windows = f"{size_text(self.window_bytes)} are windows for prefill"
        if self.cached_in_windows:
            windows += f", which otherwise cache {self.cached_in_windows:,} of those"
        cached = f"{self.cached:,} of {store.experts:,} cached ({self.cached / store.experts:.0%})"
        rows = [("experts", self.device_bytes, f"offloaded, with {cached}; {windows}")]
        if not store.folder:
            return [*rows, ("", store.host_bytes, "in host memory: all of them")]
        in_memory = f"in host memory: {store.host_slots - store.transit_slots:,} of them, and room to read others"
        return [*rows, ("", store.host_bytes, in_memory), ("", store.disk_bytes, f"in {store.folder}: all of them")]


def is_offload_asked_for(options: EngineOptions) -> bool:
    return options.expert_cache is not None or options.host_expert_capacity is not None


def lay_out_offload(device: Device, model: Decoder, limits: Limits, options: EngineOptions) -> Offload:
    """With its cache, if the options give its size."""
    banks, chosen = [layer.routed for layer in model.mixtures], model.mixtures[0].chosen
    layout = OffloadLayout(device, banks, chosen, limits.lanes, most_pleading_rows(limits))
    if options.expert_cache is not None:
        layout.reserve_cache(options.expert_cache, in_windows=options.expert_cache > 0)
    return Offload(device, layout)


def left_for_pool(device: Device, layout: OffloadLayout, options: EngineOptions, spare: int) -> int:
    """The most of the spare memory that pages and checkpoints may have. Every token gains from the rest."""
    if options.expert_cache is not None and (device.is_gpu or options.vram_budget is not None):
        return spare
    return max(int(spare * _POOL_SHARE), spare - layout.experts * layout.slot_bytes)


def cache_experts_in(device: Device, layout: OffloadLayout, options: EngineOptions, spare: int) -> None:
    """Without a budget, a CPU's spare memory is the host's, where the store makes better use of it."""
    if options.expert_cache is None:
        layout.reserve_cache(spare if device.is_gpu or options.vram_budget is not None else 0, in_windows=True)


def plan_homes(layout: OffloadLayout, options: EngineOptions, reserved: int) -> StorePlan:
    """`reserved` is the host memory that the rest of the plan takes."""
    sizes, capacity = [bank.expert_bytes for bank in layout.banks], options.host_expert_capacity
    reserved += layout.mapped.nbytes + (options.host_cache_capacity or 0)
    return plan_store(sizes, layout.shape[1], capacity, options.expert_folder, reserved=reserved)
