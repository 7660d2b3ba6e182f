"""A job's stay in a slot."""

from dataclasses import dataclass, field

from ..cache.pool import PageTable
from ..cache.prefixes import Role
from .job import Job


@dataclass(eq=False)
class Lane:
    """A job that is paused comes back in a new lane."""

    job: Job
    slot: int
    known: int
    processed: int = 0
    start: int = 0  # the tokens that came from the cache
    unverified: int = 0  # drafts in flight: `known` and `processed` may be too low by this much
    decoding: bool = False  # from its first draw on; a drafter has nothing to go by before that
    copy_length: int = 0  # of the match that copy drafts would continue, when a step last completed
    is_pausing: bool = False  # it gets no more steps, and leaves once its draws are in
    table: PageTable = field(default_factory=PageTable)
    marks: dict[int, Role] = field(default_factory=dict)  # the checkpoints that it has yet to make

    @property
    def unread(self) -> int:
        """The rows to run before the next draw. There are none once the last draw is sure to be under way."""
        return self.known - self.processed if self.known < self.job.final_length else 0

    @property
    def is_active(self) -> bool:
        return self.unread > 0 and not self.is_pausing and not self.table.is_loading

    @property
    def is_at_rest(self) -> bool:
        """No draw or copy is under way, so the job knows all that the slot does."""
        return self.known == self.job.length and not self.table.is_loading
