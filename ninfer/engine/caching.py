"""From the options and a workspace to a prefix cache with its tiers."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable
from copy import deepcopy

from ..cache.disk import DiskStore
from ..cache.host import HostBlocks
from ..cache.mover import Mover
from ..cache.pool import BlockPool, LanePages
from ..cache.prefixes import PrefixCache, Sizes
from ..cache.spans import DeviceBlocks
from ..cache.stats import CacheStats
from ..cache.tree import Tier
from ..weights.source import Source
from .options import EngineOptions
from .plan import Plan, report_line
from .reuse import Reuse
from .runner import Runner
from .speculation import open_drafter
from .workspace import Workspace

log = logging.getLogger("ninfer")

_STATE_VERSION = 1  # to be raised by any change to what the bytes of a page or of a slot mean


class Caching:
    def __init__(
        self,
        source: Source,
        options: EngineOptions,
        plan: Plan,
        workspace: Workspace,
        runner: Runner,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        limits = workspace.limits
        blocks = DeviceBlocks(workspace.pages.memory, workspace.slots.memory, workspace.settled_parts)
        self._block_bytes, stride = blocks.block_bytes, HostBlocks.stride(blocks.block_bytes)
        host_blocks = plan.host_cache // stride
        if host_blocks:
            log.info("%s", report_line("host", host_blocks * stride, "for checkpoints, taken as it fills"))
        self._store = store = None
        if options.disk_cache is not None:
            identity = _identity(source, options, workspace)
            self._store = store = DiskStore(options.disk_cache, options.disk_cache_capacity, identity, stride)
            note = f"in {os.fspath(options.disk_cache)}, with {len(store.checkpoints()):,} checkpoints for this model"
            log.info("%s", report_line("disk", store.capacity, note))

        self._mover = mover = Mover(workspace.device, blocks, host_blocks, store, runner.settle, post)
        self._pages = LanePages(BlockPool(limits.blocks), limits.pages)
        sizes = Sizes(blocks.state_blocks, host_blocks, has_disk=store is not None)
        cache = PrefixCache(self._pages, sizes, mover, mover.disk.paths() if mover.disk else ())
        self.tiers = cache.tiers
        self.reuse = Reuse(cache, _interval(options, plan), runner.is_sound, can_cross=workspace.marks is not None)

    def stats(self) -> CacheStats:
        """Any thread may ask."""
        stats = deepcopy(self.tiers.stats)
        for tier, pool in self.tiers.pools.items():
            stats.tiers[tier].capacity_bytes = pool.size * self._block_bytes
            stats.tiers[tier].used_bytes = (pool.size - pool.free) * self._block_bytes
        if self._store is not None:
            disk = stats.tiers[Tier.DISK]
            disk.capacity_bytes, disk.used_bytes = self._store.capacity, self._store.nbytes
        return stats

    def close(self) -> None:
        self._mover.close()


def _interval(options: EngineOptions, plan: Plan) -> int:
    """A checkpoint may end a chunk, and each chunk moves every absent expert. So the default yields to a longer one."""
    is_default = options.checkpoint_interval == EngineOptions.checkpoint_interval
    return max(options.checkpoint_interval, plan.limits.chunk if plan.experts and is_default else 0)


def _identity(source: Source, options: EngineOptions, workspace: Workspace) -> bytes:
    """Whatever shapes the bytes of a checkpoint, apart from its tokens."""
    drafter = workspace.speculation.drafter
    drafter_source = open_drafter(source, options) if drafter else None
    identity = {
        "version": _STATE_VERSION,
        "weights": source.fingerprint().hex(),
        "backend": "cuda" if workspace.device.is_gpu else "cpu",
        "quantize": options.quantize,
        "formats": dataclasses.asdict(workspace.model.formats),
        "yarn_factor": options.yarn_factor and float(options.yarn_factor),
        "drafter": drafter and [drafter.kind, options.draft_quantize],
        "drafter_weights": drafter_source and drafter_source.fingerprint().hex(),
        "page": workspace.pages.parts,
        "state": [size for _, size in workspace.settled_parts],
    }
    # Absent unless they are set, so that caches from before these options stay valid. A head may be the embedding too.
    tables = {"quantize_embedding": options.quantize_embedding, "quantize_head": options.quantize_head}
    identity |= {name: format for name, format in tables.items() if format}
    if narrowed := workspace.model.narrowed:  # what came of the option, which also depends on the card
        identity["activations"] = narrowed
    return json.dumps(identity).encode()
