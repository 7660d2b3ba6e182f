"""Decides what each step does. It touches no device.

The scheduler runs ahead of the results: a lane's counts describe the device as it will be once every step handed out
so far has run. That works because a step's effect on them is known beforehand; only the tokens are not. The device
takes work in order, so whatever a lane gives up can go to another in the very next step.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cache.pool import PagePool, pages_for
from .job import Job
from .request import Update


class RoundKind(NamedTuple):
    width: int  # the rows of each lane: its last token, and the drafts
    drafts: int  # from the drafter: width - 1, or 0 if only copy drafts fill the rows


PLAIN = RoundKind(1, 0)


@dataclass(frozen=True)
class Limits:
    lanes: int
    context: int  # tokens in one sequence, prompt and output
    pages: int  # enough for one whole context, so the oldest job can always finish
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
    pages: list[int] = field(default_factory=list)
    announced_pages: int = 0  # how many of them a step has put in the slot's page table

    @property
    def unread(self) -> int:
        """The rows to run before the next draw. There are none once the last draw is under way."""
        return self.known - self.processed if self.known < self.job.final_length else 0

    @property
    def will_grow(self) -> bool:
        return self.unread > 0 and len(self.pages) < pages_for(self.job.final_length - 1)


@dataclass
class Step:
    """What to tell the device, what to run, and which tokens to read afterwards."""

    decode: bool
    admissions: list[tuple[int, Job]] = field(default_factory=list)  # slot, and the job that starts in it
    new_pages: list[tuple[int, int, list[int]]] = field(default_factory=list)  # slot, index in its table, pages
    spans: list[tuple[int, int]] = field(default_factory=list)  # slot, rows
    draws: list[tuple[Lane, int]] = field(default_factory=list)  # lane, and the position of its new token


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Lane] = {}  # oldest first
        self._free_slots = list(reversed(range(limits.lanes)))
        self._decode_is_due = False

    def add(self, job: Job) -> None:
        self.waiting.append(job)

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
        decoding = [lane for lane in self.running.values() if lane.unread == 1]
        reading = [lane for lane in self.running.values() if lane.unread > 1]
        if not decoding and not reading:
            return None
        step = Step(decode=bool(decoding) and (self._decode_is_due or not reading))
        self._decode_is_due = not step.decode
        if step.decode:
            for lane in decoding:
                self._advance(step, lane, 1)
            return step
        room = self.limits.shared_chunk if decoding else self.limits.chunk
        for lane in sorted(reading, key=lambda lane: lane.unread):  # a short prompt does not wait for a long one
            if rows := min(lane.unread, room):
                self._advance(step, lane, rows)
                room -= rows
        return step

    def complete(self, step: Step, tokens: Sequence[int]) -> list[tuple[Job, Update]]:
        """Takes the tokens of the step's draws. Steps complete in the order in which they were handed out."""
        updates = []
        for (lane, _), token in zip(step.draws, tokens, strict=True):
            if self.running.get(lane.job) is lane:  # else it stopped, was cancelled or was paused meanwhile
                update = lane.job.accept(token)
                updates.append((lane.job, update))
                if update.finish:
                    self.remove(lane.job)
        return updates

    def _grow(self) -> None:
        """Gives each lane a page for its next row, at the expense of the youngest if need be."""
        for lane in list(self.running.values()):
            while lane.job in self.running and lane.unread and len(lane.pages) < pages_for(lane.known):
                if self.pool.free:
                    lane.pages += self.pool.take(1)
                else:
                    youngest = next(other.job for other in reversed(self.running.values()) if other.pages)
                    self.remove(youngest)
                    self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        while self.waiting and self._free_slots:
            job = self.waiting[0]
            # A page is left for each lane that will want one, or a job that was just paused would be back at once.
            if pages_for(job.length) + sum(lane.will_grow for lane in self.running.values()) > self.pool.free:
                return
            pages = self.pool.take(pages_for(job.length))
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
            step.draws.append((lane, lane.known))
            lane.known += 1
        if not lane.unread:
            self._give_back_pages(lane)  # but not the slot, whose next owner could overwrite the unread token

    def _give_back_pages(self, lane: Lane) -> None:
        self.pool.give_back(lane.pages)
        lane.pages = []
