"""What offload has done since the start. The difference of two snapshots is what it did between them."""

from dataclasses import astuple, dataclass
from operator import add, sub


@dataclass(frozen=True)
class ExpertStats:
    lookups: int = 0  # choices of a routed expert by the rows of small batches; a streamed prefill makes none
    misses: int = 0  # those whose expert was not on the device
    computed_bytes: int = 0  # of the missed experts that the CPU computed
    fetched_bytes: int = 0  # of those that the device read from host memory
    streamed_bytes: int = 0  # copied to the device for large prefills
    promoted_bytes: int = 0  # copied into its cache
    disk_bytes: int = 0  # read for any of these
    failed_reads: int = 0

    @property
    def hit_rate(self) -> float | None:
        # The two counts are not read at the same instant.
        return max(1 - self.misses / self.lookups, 0.0) if self.lookups else None

    def __add__(self, other: "ExpertStats") -> "ExpertStats":
        return ExpertStats(*map(add, astuple(self), astuple(other)))

    def __sub__(self, earlier: "ExpertStats") -> "ExpertStats":
        return ExpertStats(*map(sub, astuple(self), astuple(earlier)))
