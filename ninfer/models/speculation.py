"""How an engine guesses tokens ahead of its model."""

from dataclasses import dataclass

from .drafter import Drafter
from .proposal import ProposalHead


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter | None = None
    head: ProposalHead | None = None  # the drafter's
    width: int = 1  # the most rows of a sequence in a round: its last token and the drafts
    copies: bool = False  # whether drafts are also copied from earlier in the sequence


NO_SPECULATION = Speculation()
