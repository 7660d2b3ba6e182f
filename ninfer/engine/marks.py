"""Chooses where in a prompt checkpoints are made.

Each one costs a copy of the fixed state, and ends a prefill step unless the step can cross it. So they are few.
"""

from bisect import bisect_right
from collections.abc import Sequence

from ..cache.prefixes import NEAR, Match, Role
from .job import Job

LEAST_SHARED = 64  # tokens in common with another prompt, from which a checkpoint for them is worth its cost
_LONGEST_OPENING = 64  # of a reply: the tokens that a template adds after the last message


def retry_point(job: Job) -> int:
    """Serves the same prompt again, whose last token must be read anew, and a next turn that renders the reply's
    opening differently."""
    last = len(job.prompt) - 1
    return _boundary_before(job.boundaries, last, _LONGEST_OPENING)


def choose_marks(job: Job, match: Match, interval: int, *, has_state: bool) -> dict[int, Role]:
    """By position. Without fixed state, the last checkpoint serves every position before it."""
    end = len(job.prompt)
    marks: dict[int, Role] = {}
    if has_state:
        wishes = [(position, Role.EXPECTED) for position in (*job.hints, *job.boundaries[-1:]) if position < end]
        wishes.append((retry_point(job), Role.EXPECTED | Role.ENDS_PROMPT))
        if match.known - match.position >= LEAST_SHARED:
            wishes.append((_boundary_before(job.boundaries, match.known, LEAST_SHARED // 2), Role.JUNCTION))
        previous = match.position
        for position, role in sorted(wishes, key=lambda wish: wish[0]):
            if position >= previous + NEAR:
                marks[previous := position] = role
            elif previous in marks:
                marks[previous] |= role
    if end > match.position and (end in job.hints or end - 1 not in marks):
        marks[end] = Role.EXPECTED if end in job.hints else Role.SPARE

    # Chunks start anew at a mark that ends a step, so an interval that is counted from there tends to end with one.
    previous = match.position
    for following in [*sorted(marks), job.length]:
        while following - previous > interval + interval // 4:
            previous = _boundary_before(job.boundaries, previous + interval, interval // 4)
            marks[previous] = Role.INTERVAL
        previous = following
    return marks


def _boundary_before(boundaries: Sequence[int], position: int, reach: int) -> int:
    """The last one that is at most `reach` before `position`, or else that position."""
    index = bisect_right(boundaries, position)
    return boundaries[index - 1] if index and position - boundaries[index - 1] <= reach else position
