"""How the experts' op finds experts that move about. Each class mirrors part of ninfer_experts.h."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .library import ffi
from .memory import BF16, Arena, Tensor
from .operands import Fields


@dataclass(frozen=True)
class Mailbox:
    plea: Tensor  # the bytes of a NinferPlea
    pairs: Tensor
    x: Tensor
    factors: Tensor
    results: Tensor
    timeout_seconds: float

    @classmethod
    def reserve(cls, mapped: Arena, rows: int, chosen: int, width: int, timeout_seconds: float) -> Self:
        pairs = rows * (chosen + 1)
        return cls(
            plea=mapped.reserve((ffi.sizeof("NinferPlea"),), np.uint8),
            pairs=mapped.reserve((pairs,), np.int32),
            x=mapped.reserve((rows, width), BF16),
            factors=mapped.reserve((rows,), np.float32),
            results=mapped.reserve((pairs, width), BF16),
            timeout_seconds=timeout_seconds,
        )

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    def holds(self, rows: int, chosen: int, width: int) -> bool:
        """Whether a batch has room for its misses. The op knows only the addresses."""
        return rows <= self.rows and rows * (chosen + 1) <= self.pairs.shape[0] and width == self.x.shape[1]

    def fields(self) -> Fields:
        pointers = {name: getattr(self, name).pointer for name in ("plea", "pairs", "x", "factors", "results")}
        return pointers | {"timeout_microseconds": round(self.timeout_seconds * 1e6)}


@dataclass(frozen=True)
class Whereabouts:
    """Of one layer's routed experts."""

    places: Tensor  # uint64 [experts]
    spoiled: Tensor  # mapped int32 [slots]
    layer: int = 0
    mailbox: Mailbox | None = None

    def fields(self) -> Fields:
        mailbox = self.mailbox.fields() if self.mailbox else {}
        return {"places": self.places.pointer, "spoiled": self.spoiled.pointer, "layer": self.layer, "mailbox": mailbox}
