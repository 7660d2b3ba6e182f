"""How an engine guesses tokens ahead of its model."""

from dataclasses import dataclass

from .drafter import Drafter
from .proposal import ProposalHead

# The matches that are worth copying from. One that displaces a drafter's guesses must be long, or begin as they do.
LEAST_MATCH_ALONE = 3
LEAST_MATCH_BESIDE_DRAFTER = 8
LEAST_AGREED_MATCH = 4


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter | None = None
    head: ProposalHead | None = None  # the drafter's
    width: int = 1  # the most rows of a sequence in a round: its last token and the drafts
    copies: bool = False  # whether drafts are also copied from earlier in the sequence


NO_SPECULATION = Speculation()
