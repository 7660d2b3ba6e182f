"""Which checkpoints to lose first. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

# Added to every age, so that a request is not worth more than a long conversation merely for having just ended.
_PATIENCE_SECONDS = 600


class Candidate(NamedTuple):
    tokens: int
    idle_seconds: float
    files: Sequence[bytes]


def least_valuable_first(candidates: Sequence[Candidate]) -> list[int]:
    """Indices. A checkpoint is worth its tokens over its age, times the share of its blocks that no better one needs.

    Without that share, the earlier turns of one long conversation would crowd out every other conversation.
    """
    worth = [candidate.tokens / (max(candidate.idle_seconds, 0) + _PATIENCE_SECONDS) for candidate in candidates]
    claimed: set[bytes] = set()
    for index in sorted(range(len(candidates)), key=worth.__getitem__, reverse=True):
        before, files = len(claimed), candidates[index].files
        claimed.update(files)
        worth[index] *= (len(claimed) - before) / max(len(files), 1)
    return sorted(range(len(candidates)), key=worth.__getitem__)
