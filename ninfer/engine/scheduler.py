"""Decides what each step does. It touches no device.

The scheduler runs ahead of the results: a lane's counts describe the device as it will be once every step handed out
so far has run. They assume that no draft in flight is accepted, and are corrected when a round completes. Pages are
taken as if every one were. The device takes work in order, so whatever a lane gives up can go to another in the very
next step.
"""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, Protocol

from ..cache.pool import PagePool, pages_for
from .job import Job
from .request import Odds, Update

_PRIORITY = attrgetter("priority")


class RoundKind(NamedTuple):
    width: int  # the rows of each lane: its last token, and the drafts
    drafts: int  # from the drafter: width - 1, or 0 if only copy drafts fill the rows


PLAIN = RoundKind(1, 0)


@dataclass(frozen=True)
class Limits:
    lanes: int
    context: int  # tokens in one sequence, prompt and output
    pages: int  # enough for one whole context and its drafts, so the oldest job can always finish
    chunk: int  # rows in a prefill step
    shared_chunk: int  # the same while other lanes wait to decode
    kinds: tuple[RoundKind, ...] = (PLAIN,)  # of decode rounds

    @property
    def width(self) -> int:
        return max(self.kinds).width


@dataclass(eq=False)
class Lane:
    """One stay of a job in a slot. A job that is paused comes back in a new lane."""

    job: Job
    slot: int
    known: int
    processed: int = 0
    unverified: int = 0  # drafts in flight: `known` and `processed` may be too low by this much
    decoding: bool = False  # from its first draw on; a drafter has nothing to go by before that
    copy_length: int = 0  # of the match that copy drafts would continue, when a step last completed
    pages: list[int] = field(default_factory=list)
    announced_pages: int = 0  # how many of them a step has put in the slot's page table

    @property
    def unread(self) -> int:
        """The rows to run before the next draw. There are none once the last draw is sure to be under way."""
        return self.known - self.processed if self.known < self.job.final_length else 0


@dataclass
class Step:
    """What to tell the device, what to run, and whose tokens to read afterwards."""

    decode: bool
    kind: RoundKind = PLAIN  # a prefill has no drafts either
    admissions: list[tuple[int, Job]] = field(default_factory=list)  # slot, and the job that starts in it
    new_pages: list[tuple[int, int, list[int]]] = field(default_factory=list)  # slot, index in its table, pages
    spans: list[tuple[int, int]] = field(default_factory=list)  # slot, and rows without the drafts
    draws: list[Lane] = field(default_factory=list)
    reports: list[tuple[Lane, int]] = field(default_factory=list)  # in mid-prompt, with how much of it is then read


class Draw(NamedTuple):
    """What a step gave a lane."""

    tokens: Sequence[int]  # the accepted drafts and one more
    drafted: int = 0
    copy_length: int = 0
    odds: Sequence[Odds] = ()


class Policy(Protocol):
    def choose(self, lanes: Sequence[Lane]) -> RoundKind: ...

    def learn(self, produced: Sequence[int], seconds: float) -> None:
        """How the oldest round in flight went: the tokens of each of its lanes, and its time on the device."""


class Scheduler:
    def __init__(self, limits: Limits, policy: Policy | None = None) -> None:
        """A policy is needed if the limits leave a choice among kinds of round."""
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Lane] = {}  # oldest first
        self._policy = policy
        self._most_drafts = limits.width - 1
        self._free_slots = list(reversed(range(limits.lanes)))
        self._decode_is_due = False

    def add(self, job: Job) -> None:
        insort_right(self.waiting, job, key=_PRIORITY)

    def remove(self, job: Job) -> None:
        if lane := self.running.pop(job, None):
            self._give_back_pages(lane)
            self._free_slots.append(lane.slot)
        else:
            self.waiting.remove(job)

    def next_step(self) -> Step | None:
        """None when nothing can run until a step completes or a job arrives."""
        self._grow()
        self._admit()
        decoding = [lane for lane in self.running.values() if lane.decoding and lane.unread]
        reading = [lane for lane in self.running.values() if not lane.decoding]
        if decoding and (self._decode_is_due or not reading):
            self._decode_is_due = False
            step = Step(decode=True, kind=self._policy.choose(decoding) if self._policy else self.limits.kinds[0])
            for lane in decoding:
                lane.unverified += step.kind.width - 1
                self._advance(step, lane, 1)
            return step
        if not reading:
            return None
        self._decode_is_due = True
        step = Step(decode=False)
        room = self.limits.shared_chunk if decoding else self.limits.chunk
        for lane in sorted(reading, key=lambda lane: lane.unread):  # a short prompt does not wait for a long one
            if rows := min(lane.unread, room):
                self._advance(step, lane, rows)
                room -= rows
        return step

    def complete(self, step: Step, draws: Sequence[Draw], seconds: float = 0.0) -> list[tuple[Job, Update]]:
        """Steps complete in the order in which they were handed out."""
        if self._policy and step.decode:
            self._policy.learn([len(draw.tokens) for draw in draws], seconds)
        updates = [
            (lane.job, lane.job.progress(read)) for lane, read in step.reports if self.running.get(lane.job) is lane
        ]
        for lane, draw in zip(step.draws, draws, strict=True):
            if self.running.get(lane.job) is not lane:  # it stopped, was cancelled or was paused meanwhile
                continue
            lane.copy_length = draw.copy_length
            lane.unverified -= step.kind.width - 1
            lane.known += len(draw.tokens) - 1
            lane.processed += len(draw.tokens) - 1
            update = lane.job.accept(draw.tokens, draw.drafted, draw.odds)
            updates.append((lane.job, update))
            if update.finish:
                self.remove(lane.job)
            elif not lane.unread:
                self._give_back_pages(lane)
        return updates

    def _pages_at(self, job: Job, known: int) -> int:
        """Enough for the widest round. The device stops a lane at its final length, but still runs its rows."""
        return pages_for(min(known, job.final_length) + self._most_drafts)

    def _will_grow(self, lane: Lane) -> bool:
        return lane.unread > 0 and len(lane.pages) < self._pages_at(lane.job, lane.job.final_length)

    def _grow(self) -> None:
        """Gives each lane the pages for its next rows, at the expense of the youngest if need be."""
        for lane in list(self.running.values()):
            wanted = self._pages_at(lane.job, lane.known + lane.unverified) if lane.unread else 0
            while len(lane.pages) < wanted and lane.job in self.running:
                if self.pool.free:
                    lane.pages += self.pool.take(1)
                else:
                    youngest = next(other.job for other in reversed(self.running.values()) if other.pages)
                    self.remove(youngest)
                    insort_left(self.waiting, youngest, key=_PRIORITY)

    def _admit(self) -> None:
        while self.waiting and self._free_slots:
            job = self.waiting[0]
            wanted = self._pages_at(job, job.length + 2 * self._most_drafts)  # its first rounds run unverified
            # A page is left for each lane that will want one, or a job that was just paused would be back at once.
            if wanted + sum(map(self._will_grow, self.running.values())) > self.pool.free:
                return
            pages = self.pool.take(wanted)
            self.running[self.waiting.popleft()] = Lane(job, self._free_slots.pop(), known=job.length, pages=pages)
            job.note_admission()

    def _advance(self, step: Step, lane: Lane, rows: int) -> None:
        if not lane.processed:
            step.admissions.append((lane.slot, lane.job))
        if fresh := lane.pages[lane.announced_pages :]:
            step.new_pages.append((lane.slot, lane.announced_pages, fresh))
            lane.announced_pages = len(lane.pages)
        step.spans.append((lane.slot, rows))
        lane.processed += rows
        if lane.processed == lane.known:
            step.draws.append(lane)
            lane.decoding = True
            lane.known += 1
        elif lane.job.reports_progress and not lane.job.output:
            step.reports.append((lane, lane.processed))
        if not lane.unread:
            self._give_back_pages(lane)  # but not the slot, whose next owner could overwrite the unread token

    def _give_back_pages(self, lane: Lane) -> None:
        self.pool.give_back(lane.pages)
        lane.pages = []
