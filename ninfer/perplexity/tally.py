"""Sums over scored tokens, and the figures that follow from them."""

import math
import sys
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_LARGEST_EXPONENT = math.floor(math.log(sys.float_info.max))  # JSON has no infinity


@dataclass(frozen=True)
class Tally:
    """Losses and divergences are in nats. The last three fields mean something only in a comparison."""

    tokens: int = 0
    nll: float = 0.0
    reference_nll: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    @classmethod
    def of(cls, scores: NDArray[Any]) -> Self:
        """From an array of TOKEN_SCORE."""
        return cls(
            tokens=len(scores),
            nll=-float(scores["logprob"].sum(dtype=np.float64)),
            reference_nll=-float(scores["reference_logprob"].sum(dtype=np.float64)),
            divergence=float(scores["divergence"].sum(dtype=np.float64)),
            agreements=int(np.count_nonzero(scores["best"] == scores["reference_best"])),
        )

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def perplexity(self) -> float:
        return self._exp_mean(self.nll)

    def figures(self, *, compared: bool) -> dict[str, float]:
        alone = {
            "perplexity": self.perplexity,
            "tokens": self.tokens,
            "total_nll": self.nll,
            "mean_nll": self.nll / self.tokens,
        }
        comparison = {
            "reference_perplexity": self._exp_mean(self.reference_nll),
            "perplexity_rise": self._exp_mean(self.nll - self.reference_nll) - 1,
            "kl_divergence": max(0.0, self.divergence / self.tokens),  # rounding can leave it just below
            "top1_agreement": self.agreements / self.tokens,
        }
        return alone | comparison if compared else alone

    def _exp_mean(self, total: float) -> float:
        return math.exp(min(total / self.tokens, _LARGEST_EXPONENT))
