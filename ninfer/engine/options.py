"""The settings that are fixed when an engine starts."""

from dataclasses import dataclass
from typing import Literal

from ..errors import RequestError


@dataclass(frozen=True)
class EngineOptions:
    """Sizes are in bytes. None leaves the choice to the engine."""

    device: Literal["auto", "cpu"] | int = "auto"
    quantize: Literal["nvfp4", "fp8"] | None = None
    max_context: int | None = None  # the longest that fits
    kv_capacity: int | None = None  # tokens in the page pool, which all lanes share
    max_concurrency: int = 1
    max_pending_requests: int | None = None  # no limit
    prefill_chunk: int | None = None
    vram_budget: int | None = None  # all the free memory
    memory_headroom: int = 512 << 20
    cuda_graph: bool = True
    portable_kernels: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_context", "kv_capacity", "max_concurrency", "prefill_chunk", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise RequestError(f"{name} must be at least 1", name)
