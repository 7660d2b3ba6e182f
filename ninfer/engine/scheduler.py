"""Decides what each step does. It touches no device.

The scheduler runs ahead of the results: a lane's counts describe the device as it will be once every step handed out
so far has run. They assume that no draft in flight is accepted, and are corrected when a round completes. Pages are
taken as if every one were. The device takes work in order, so whatever a lane gives up can go to another in the very
next step.

A step that crosses a mark borrows a free slot, which stays on the list: by the time that anyone can take it, the copy
out of it is in the queue, and a load from a lower tier waits for the queue too.
"""

from bisect import insort_left, insort_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Protocol

from ..cache.pool import BlockPool, LanePages, pages_for
from .job import Job
from .lane import Lane
from .request import Odds, Update
from .reuse import NoReuse
from .sight import Encoding, Sight

_PRIORITY = attrgetter("priority")


class RoundKind(NamedTuple):
    width: int  # the rows of each lane: its last token, and the drafts
    drafts: int  # from the drafter: width - 1, or 0 if only copy drafts fill the rows


PLAIN = RoundKind(1, 0)


@dataclass(frozen=True)
class Limits:
    lanes: int
    context: int  # tokens in one sequence, prompt and output
    pages: int  # that lanes may hold: enough for one whole context and its drafts, so a job alone can always finish
    chunk: int  # rows in a prefill step
    shared_chunk: int  # the same while other lanes wait to decode
    kinds: tuple[RoundKind, ...] = (PLAIN,)  # of decode rounds
    cache_blocks: int = 0  # more of the pool, for checkpoints alone. They also have the pages that no lane holds
    halving_depth: int | None = None  # the position from which a shared chunk has half its rows, if it shrinks at all

    def shared_rows(self, depth: int) -> int:
        """Attention makes deep rows slower, so fewer of them hold up the other lanes for as long. Few sizes occur."""
        if not self.halving_depth:
            return self.shared_chunk
        eighths = max(round(8 * self.halving_depth / (self.halving_depth + depth)), 1)
        return max(self.shared_chunk * eighths // 8, 1)

    @property
    def width(self) -> int:
        return max(self.kinds).width

    @property
    def blocks(self) -> int:
        return self.pages + self.cache_blocks


class Crossing(NamedTuple):
    """A mark in the middle of a lane's rows."""

    rows: int  # before it
    spare_slot: int  # where the step leaves the fixed state as it is there


@dataclass
class Step:
    """What to tell the device, what to run, and whose tokens to read afterwards."""

    decode: bool
    kind: RoundKind = PLAIN  # a prefill has no drafts either
    admissions: list[tuple[int, Job, int]] = field(default_factory=list)  # slot, its new job, and where that starts
    new_pages: list[tuple[int, int, list[int]]] = field(default_factory=list)  # slot, index in its table, pages
    spans: list[tuple[int, int]] = field(default_factory=list)  # slot, and rows without the drafts
    draws: list[Lane] = field(default_factory=list)
    partway: list[tuple[Lane, int]] = field(default_factory=list)  # in mid-prompt, with how much of it is then read
    marked: dict[int, Lane] = field(default_factory=dict)  # by index in `spans`, those that it takes to or past a mark
    crossings: dict[int, Crossing] = field(default_factory=dict)  # likewise
    charts: list[tuple[int, Job, slice]] = field(default_factory=list)  # slot, and the positions that its rows look at
    encoding: Encoding | None = None  # a step that has one runs the vision tower, and nothing else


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
    def __init__(
        self, limits: Limits, policy: Policy | None = None, reuse: NoReuse | None = None, sight: Sight | None = None
    ) -> None:
        """A policy is needed if the limits leave a choice among kinds of round, and sight if jobs have pictures."""
        self.limits = self._planned = limits
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Lane] = {}  # oldest first
        self.pauses = 0
        self._reuse = reuse or NoReuse(LanePages(BlockPool(limits.blocks), limits.pages))
        self.pages = self._reuse.pages
        self._policy = policy
        self._sight = sight
        self._most_drafts = limits.width - 1
        self._free_slots = list(reversed(range(limits.lanes)))
        self._decode_is_due = False
        self._leaving: list[Lane] | None = None  # a list while departures are held
        self._refused_at: int | None = None  # `copies_done` at the last try to admit, unless something else is new

    def limit_chunk(self, rows: int) -> None:
        most = self._planned
        self.limits = replace(most, chunk=min(rows, most.chunk), shared_chunk=min(rows, most.shared_chunk))

    def add(self, job: Job) -> None:
        insort_right(self.waiting, job, key=_PRIORITY)
        self._reuse.expect(self.running.values(), [job])
        self._refused_at = None

    def remove(self, job: Job) -> None:
        if lane := self.running.pop(job, None):
            if self._sight:
                self._sight.leave(lane)
            if not lane.table.is_loading:  # or else it is vacated when the copy into it is done
                self._vacate(lane)
        else:
            self.waiting.remove(job)
            self._refused_at = None

    def next_step(self) -> Step | None:
        """None when nothing can run until a step or a copy completes, or a job or its pixels arrive."""
        ready = self._grow()
        if self.waiting and self._free_slots and self._refused_at != self._reuse.copies_done:
            ready += self._admit()
        if self._sight:
            self._sight.look_ahead()
        decoding = [lane for lane in ready if lane.decoding]
        reading = [lane for lane in ready if not lane.decoding]
        if reading and not (decoding and self._decode_is_due):
            room = self.limits.shared_rows(max(lane.processed for lane in reading)) if decoding else self.limits.chunk
            step = self._reading_step(reading, room)
            if step.spans or step.encoding:
                self._decode_is_due = True
                return step
        if not decoding:
            return None
        self._decode_is_due = False
        step = Step(decode=True, kind=self._policy.choose(decoding) if self._policy else self.limits.kinds[0])
        for lane in decoding:
            lane.unverified += step.kind.width - 1
            self._advance(step, lane, 1)
        return step

    def launched(self, step: Step) -> None:
        """Must follow each step into the device's queue, before anything else is asked of the scheduler."""
        for index, lane in step.marked.items():
            crossing = step.crossings.get(index)
            self._reuse.pass_marks(lane, crossing.spare_slot if crossing else None)
            self._refused_at = None

    def complete(self, step: Step, draws: Sequence[Draw], seconds: float = 0.0) -> list[tuple[Job, Update]]:
        """Steps complete in the order in which they were handed out."""
        if self._policy and step.decode:
            self._policy.learn([len(draw.tokens) for draw in draws], seconds)
        updates = []
        for lane, read in step.partway:
            if self.running.get(lane.job) is lane and (news := lane.job.progress(read)):
                updates.append((lane.job, news))
                if news.finish:
                    self.remove(lane.job)
        for lane, draw in zip(step.draws, draws, strict=True):
            if self.running.get(lane.job) is not lane:  # it stopped or was cancelled meanwhile
                continue
            lane.copy_length = draw.copy_length
            lane.unverified -= step.kind.width - 1
            lane.known += len(draw.tokens) - 1
            lane.processed += len(draw.tokens) - 1
            update = lane.job.accept(draw.tokens, draw.drafted, draw.odds)
            updates.append((lane.job, update))
            if update.finish:
                self.remove(lane.job)
        return updates

    @contextmanager
    def holding_departures(self) -> Iterator[None]:
        """Lanes that end meanwhile leave only afterwards, so that completing a step queues nothing on the device."""
        leaving: list[Lane] = []
        self._leaving = leaving
        try:
            yield
        finally:
            self._leaving = None
        for lane in leaving:
            self._vacate(lane)

    def _reading_step(self, lanes: Sequence[Lane], room: int) -> Step:
        """Empty if they all wait for pixels."""
        step, sight = Step(decode=False), self._sight
        for lane in sorted(lanes, key=lambda lane: lane.unread):  # a short prompt does not wait for a long one
            spare_slots = self._free_slots[len(step.crossings) :]
            wanted = min(self._reuse.rows_at_once(lane, has_spare_slot=bool(spare_slots)), room)
            rows = sight.prepare(lane, wanted, may_encode=not step.spans) if sight and wanted else wanted
            if isinstance(rows, Encoding):
                return Step(decode=False, encoding=rows)
            if rows:
                index = len(step.spans)
                if (to_mark := self._reuse.rows_at_once(lane, has_spare_slot=False)) < rows:
                    step.crossings[index] = Crossing(to_mark, spare_slots[0])
                self._advance(step, lane, rows)
                room -= rows
                if sight:
                    sight.pass_pieces(lane)
                if any(position <= lane.processed for position in lane.marks):
                    step.marked[index] = lane
        return step

    def _pages_at(self, job: Job, known: int) -> int:
        """Enough for the widest round. The device stops a lane at its final length, but still runs its rows."""
        return pages_for(min(known, job.final_length) + self._most_drafts)

    def _will_grow(self, lane: Lane) -> bool:
        return lane.unread > 0 and len(lane.table.pages) < self._pages_at(lane.job, lane.job.final_length)

    def _grow(self) -> list[Lane]:
        """Gives each lane the pages for its next rows. Returns the lanes that can run them."""
        while True:
            for lane in [lane for lane in self.running.values() if lane.is_pausing and lane.is_at_rest]:
                if self._reuse.prepare_pause():
                    self._pause(lane)
            active = [lane for lane in self.running.values() if lane.is_active]
            ready = [lane for lane in active if self._extend(lane)]
            if len(ready) == len(active) or not self._choose_to_pause(active):
                return ready

    def _missing_pages(self, lane: Lane) -> int:
        return self._pages_at(lane.job, lane.known + lane.unverified) - len(lane.table.pages)

    def _extend(self, lane: Lane) -> bool:
        if (missing := self._missing_pages(lane)) <= 0:
            return True
        if missing > self.pages.spare or not self._reuse.make_room(missing):
            return False
        lane.table.pages += self.pages.take(missing)
        return True

    def _choose_to_pause(self, active: Sequence[Lane]) -> bool:
        """Picks the lowest in priority, and of equals the youngest, unless waiting will bring the pages anyway."""
        lanes = self.running.values()
        is_one_leaving = len(lanes) + len(self._free_slots) < self.limits.lanes or any(
            lane.is_pausing or not lane.unread for lane in lanes
        )
        if is_one_leaving or all(self._missing_pages(lane) <= self.pages.spare for lane in active):
            return False
        max(reversed(lanes), key=lambda lane: lane.job.priority).is_pausing = True
        return True

    def _pause(self, lane: Lane) -> None:
        self._send_back(lane.job)
        self.pauses += 1

    def _send_back(self, job: Job) -> None:
        self.remove(job)
        insort_left(self.waiting, job, key=_PRIORITY)

    def _vacate(self, lane: Lane) -> None:
        if self._leaving is not None:
            self._leaving.append(lane)
            return
        self._reuse.leave(lane)
        self._free_slots.append(lane.slot)
        self._refused_at = None

    def _admit(self) -> list[Lane]:
        """Returns the new lanes that can run at once."""
        admitted = []
        following = 0  # jobs that wait for a lane to compute their prefix. Each keeps a slot from those behind it
        while following < min(len(self.waiting), len(self._free_slots)):
            job = self.waiting[following]
            match = self._reuse.match(job)
            if self._reuse.should_follow(self.running.values(), job, match):
                following += 1
                continue
            lane = Lane(job, self._free_slots[-1], known=job.length, processed=match.position, start=match.position)
            wanted = self._pages_at(job, job.length + 2 * self._most_drafts)  # its first rounds run unverified
            # A page is left for each lane that will want one, or a job that was just paused would be back at once.
            reserved = sum(map(self._will_grow, self.running.values()))
            if not self._reuse.enter(lane, match, wanted, reserved, partial(self._loaded, lane)):
                break
            del self.waiting[following]
            self._free_slots.pop()
            self.running[job] = lane
            self._reuse.expect([lane], self.waiting)
            if self._sight:
                self._sight.enter(lane)
            job.note_admission()
            if lane.is_active:
                job.note_start(lane.start)
                admitted.append(lane)
        self._refused_at = self._reuse.copies_done
        return admitted

    def _loaded(self, lane: Lane, is_intact: bool) -> None:
        if is_intact:
            self._reuse.keep_loaded(lane)
        if self.running.get(lane.job) is not lane:
            self._vacate(lane)
        elif is_intact:
            lane.job.note_start(lane.start)
        else:
            self._send_back(lane.job)

    def _advance(self, step: Step, lane: Lane, rows: int) -> None:
        table = lane.table
        if lane.processed == lane.start:
            step.admissions.append((lane.slot, lane.job, lane.start))
        if table.announced < len(table.pages):
            step.new_pages.append((lane.slot, table.announced, table.pages[table.announced :]))
            table.announced = len(table.pages)
        step.spans.append((lane.slot, rows))
        if (pictures := lane.job.pictures) and lane.processed < (charted := len(pictures.chart.entries)):
            step.charts.append((lane.slot, lane.job, slice(lane.processed, min(lane.processed + rows + 1, charted))))
        lane.processed += rows
        if lane.processed == lane.known:
            step.draws.append(lane)
            lane.decoding = True
            lane.known += 1
        else:
            step.partway.append((lane, lane.processed))
