"""What the cache has done since the engine started, and how full it is."""

from dataclasses import dataclass, field

from .tree import Tier


@dataclass
class TierStats:
    """A hit belongs to the tier that its checkpoint came from, wherever the pages were."""

    hits: int = 0
    hit_tokens: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    evictions: int = 0
    checkpoints: int = 0
    used_bytes: int = 0
    capacity_bytes: int = 0  # 0 if there is no such tier


@dataclass
class CacheStats:
    tiers: dict[Tier, TierStats] = field(default_factory=lambda: {tier: TierStats() for tier in Tier})
    misses: int = 0
    failed_loads: int = 0
    pauses: int = 0
    running_bytes: int = 0  # the pages of running requests, which count in the device's `used_bytes` too
