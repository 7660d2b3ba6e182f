"""What the prefix cache means for lanes as they enter, read their prompts and leave. There is no I/O here."""

from collections.abc import Callable, Collection, Iterable

from ..cache.pool import LanePages
from ..cache.prefixes import NEAR, Match, PrefixCache, Role
from .job import Job
from .lane import Lane
from .marks import LEAST_SHARED, choose_marks, retry_point


class NoReuse:
    """Every lane starts from nothing and leaves nothing."""

    def __init__(self, pages: LanePages) -> None:
        self.pages = pages

    @property
    def copies_done(self) -> int:
        """When this changes, what was refused may succeed."""
        return 0

    def match(self, job: Job) -> Match:
        return Match()

    def expect(self, lanes: Collection[Lane], jobs: Iterable[Job]) -> None:
        """Has the lanes make a checkpoint where the waiting jobs' prompts part from theirs."""

    def should_follow(self, lanes: Iterable[Lane], job: Job, match: Match) -> bool:
        """Whether one of the lanes is about to make a much better match for the job."""
        return False

    def enter(self, lane: Lane, match: Match, count: int, reserved: int, loaded: Callable[[bool], None]) -> bool:
        """As `PrefixCache.claim`."""
        if count + reserved > self.pages.spare:
            return False
        lane.table.pages = self.pages.take(count)
        return True

    def keep_loaded(self, lane: Lane) -> None:
        """Its state has just come from a lower tier."""

    def make_room(self, count: int) -> bool:
        """For some of the lanes' spare pages. False means to ask again once a copy is done."""
        return True

    def rows_at_once(self, lane: Lane, *, has_spare_slot: bool) -> int:
        return lane.unread

    def pass_marks(self, lane: Lane, spare_slot: int | None) -> None:
        """The latest step has taken it to or past one or more. A spare slot has its fixed state at the first."""

    def prepare_pause(self) -> bool:
        """Makes room for a checkpoint, if there can be any. False means to ask again once a copy is done."""
        return True

    def leave(self, lane: Lane) -> None:
        self.pages.leave(lane.table.pages)


class Reuse(NoReuse):
    def __init__(
        self,
        cache: PrefixCache,
        interval: int,
        is_sound: Callable[[int], bool] = lambda slot: True,
        *,
        can_cross: bool = False,
    ) -> None:
        """No checkpoint is made of a lane whose slot is not sound. Steps can cross marks if the model heeds them."""
        super().__init__(cache.pages)
        self._cache = cache
        self._interval = interval
        self._is_sound = is_sound
        self._can_cross = can_cross

    @property
    def copies_done(self) -> int:
        return self._cache.tiers.copies_done

    def match(self, job: Job) -> Match:
        return self._cache.match(job.path_to(job.length))

    def expect(self, lanes: Collection[Lane], jobs: Iterable[Job]) -> None:
        for job in jobs:
            for lane in lanes:
                shared = _shared_length(lane, job)
                is_past = self._cache.has_state and shared <= lane.processed
                if shared >= lane.start + LEAST_SHARED and not is_past:
                    position = next((mark for mark in lane.marks if 0 <= shared - mark < NEAR), shared)
                    lane.marks[position] = lane.marks.get(position, Role.JUNCTION) | Role.JUNCTION

    def should_follow(self, lanes: Iterable[Lane], job: Job, match: Match) -> bool:
        for lane in lanes:
            if lane.marks and not lane.is_pausing:
                better = range(match.position + LEAST_SHARED - NEAR, _shared_length(lane, job) + 1)
                if any(mark in better for mark in lane.marks):
                    return True
        return False

    def enter(self, lane: Lane, match: Match, count: int, reserved: int, loaded: Callable[[bool], None]) -> bool:
        cache, job = self._cache, lane.job
        if (table := cache.claim(job.path_to(job.length), match, lane.slot, count, reserved, loaded)) is None:
            return False
        lane.table = table
        lane.marks = choose_marks(job, match, self._interval, has_state=cache.has_state)
        retry = retry_point(job)
        # What is much longer than this prompt is likely another conversation that began in the same way.
        rewrites = 2 * len(job.prompt) if retry >= match.position + NEAR else 0
        cache.review(match, [*job.hints, retry], rewrites=rewrites)
        return True

    def keep_loaded(self, lane: Lane) -> None:
        if self._cache.has_state:
            self._save(lane, lane.start, Role.EXPECTED)

    def make_room(self, count: int) -> bool:
        return self._cache.tiers.make_room(count)

    def rows_at_once(self, lane: Lane, *, has_spare_slot: bool) -> int:
        """A step leaves fixed state as it is at its end, and in a spare slot as it is at one mark on the way."""
        if not self._cache.has_state:
            return lane.unread
        stops = sorted({lane.known, *lane.marks})
        return stops[1 if self._can_cross and has_spare_slot and len(stops) > 1 else 0] - lane.processed

    def pass_marks(self, lane: Lane, spare_slot: int | None) -> None:
        crossed = reached = Role(0)
        if spare_slot is not None:
            position = min(lane.marks)
            crossed = lane.marks.pop(position)
            self._save(lane, position, crossed, spare_slot=spare_slot)
        for position in [position for position in lane.marks if position <= lane.processed]:
            reached |= lane.marks.pop(position)
        if reached:
            self._save(lane, lane.processed, reached)
        if Role.INTERVAL in crossed | reached:  # the others are near the first token, which nothing should delay
            self._cache.tiers.write_behind()

    def prepare_pause(self) -> bool:
        pages, needed = self.pages, self._cache.state_blocks + 1
        return needed > pages.pool.size - pages.most + pages.spare or self.make_room(needed)

    def leave(self, lane: Lane) -> None:
        job = lane.job
        if not lane.decoding:
            if lane.processed > lane.start:
                self._save(lane, lane.processed, Role.EXPECTED | Role.INTERRUPTED)
        elif lane.is_at_rest or job.has_ended_on_device or not self._cache.has_state:
            # The last token was drawn but not read. Rounds still in flight leave an ended lane's state alone.
            self._save(lane, max(job.length - 1, len(job.prompt)), Role.EXPECTED, settle=True)
        super().leave(lane)
        self._cache.tiers.write_behind()

    def _save(
        self, lane: Lane, position: int, role: Role, *, settle: bool = False, spare_slot: int | None = None
    ) -> None:
        if lane.processed == lane.start or self._is_sound(lane.slot):  # until its first step, it has the cache's state
            slot = lane.slot if spare_slot is None else spare_slot
            self._cache.save(lane.job.path_to(position), slot, lane.table, role, settle=settle)


def _shared_length(lane: Lane, job: Job) -> int:
    """What the job could take of the prompt that the lane is reading."""
    if lane.decoding:
        return 0
    return min(lane.job.path_to(lane.job.length).common_length(job.path_to(job.length)), job.length - 1)
