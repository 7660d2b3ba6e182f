"""Queues steps on the device and collects their tokens.

Positions and tokens advance on the device. So while the same lanes decode, a step is one program run with no upload,
and can be queued before the tokens of the previous one are known.
"""

from collections import deque
from functools import lru_cache

import numpy as np

from ..backend.device import Event
from ..backend.library import ffi
from ..backend.operands import MARK, MAX_WIDTH, OUTPUT_RING, SEQUENCE
from ..backend.program import Program
from ..offload.offload import Offload
from .admission import admit, shortlist_prompt
from .guidance import Guidance
from .lane import Lane
from .request import Odds
from .scheduler import Crossing, Draw, Step
from .shapes import Shape, decode_shape, decode_shapes, prefill_shape, short_prefill_shapes, typical_prefill_shapes
from .workspace import Workspace

_KEPT_PREFILL_PROGRAMS = 128
_MOST_IN_FLIGHT = 3
_SHORTLIST_BATCH = 64  # generated tokens that the proposal head takes in at once

assert _MOST_IN_FLIGHT * MAX_WIDTH <= OUTPUT_RING, "a round would overwrite tokens that are still unread"


class Runner:
    def __init__(self, workspace: Workspace, *, capture: bool) -> None:
        """The workspace must be committed."""
        self._workspace = workspace
        self._decode = {shape: self._finished(shape, capture) for shape in decode_shapes(workspace.limits)}
        self._prefill = lru_cache(_KEPT_PREFILL_PROGRAMS)(self._finished)
        self._settling = workspace.record_settling().finish(workspace.scratch, capture=capture)
        self._outputs = workspace.lanes.outputs.host_array()
        self._rounds = workspace.lanes.rounds.host_array()
        self._copy_lengths = workspace.lanes.copy_lengths.host_array()
        self._odds = workspace.odds.host_array()
        self.guidance = Guidance(workspace)
        self._timed = len(workspace.limits.kinds) > 1  # only a choice needs costs
        self._idle_events = [(Event(workspace.device), Event(workspace.device)) for _ in range(_MOST_IN_FLIGHT)]
        self._in_flight: deque[tuple[Step, Event, Event]] = deque()
        self._encodings: deque[list[Program]] = deque()  # of the steps in flight
        self._unlisted: list[int] = []  # generated tokens that the proposal head has not been shown
        self._spans: list[tuple[int, int]] = []
        self._crossings: dict[int, Crossing] = {}

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def has_room(self) -> bool:
        """Queued steps hide Python's delays, but hold up newcomers. Only a GPU's decode rounds are worth a third."""
        short = self._workspace.device.is_gpu and all(step.decode for step, _, _ in self._in_flight)
        return not self.guidance.owes_masks and len(self._in_flight) < (_MOST_IN_FLIGHT if short else 2)

    def warm_up(self) -> None:
        """Runs batches of nothing but padding, so that a GPU has loaded its kernels before the first request."""
        device = self._workspace.device
        programs = [*self._decode.values(), *map(self._prefill, typical_prefill_shapes(self._workspace.limits))]
        run = Offload.rehearse if self._workspace.offload else Program.run
        for program in programs if device.is_gpu else programs[:1]:
            run(program)
        self._settling.run()
        if (encoder := self._workspace.encoder) and device.is_gpu:
            programs += encoder.warm_up()
        device.synchronize()

    def record_short_prefills(self) -> None:
        for shape in short_prefill_shapes(self._workspace.limits):
            self._prefill(shape)

    def measure_rounds(self) -> dict[Shape, float]:
        """The seconds of rounds of padding. A CPU is slow, so it runs only the extremes for one lane."""
        device, shapes = self._workspace.device, list(self._decode)
        if not device.is_gpu:
            alone = [shape for shape in shapes if shape.sequences == 1]
            drafting, copying = [s for s in alone if s.drafts], [s for s in alone if not s.drafts]
            shapes = [*copying[:1], *copying[1:][-1:], *drafting[:1]]
        marks = [Event(device).record()]
        for shape in shapes:
            self._decode[shape].run()
            marks.append(Event(device).record())
        marks[-1].wait()
        return dict(zip(shapes, map(Event.seconds_since, marks[1:], marks), strict=True))

    def launch(self, step: Step) -> None:
        start, end = self._idle_events.pop()
        if step.encoding:
            assert self._workspace.encoder, "there is no vision tower"
            start.record()
            self._encodings.append(self._workspace.encoder.run(*step.encoding))
        else:
            self._prepare(step)
            program = self._program_for(step)
            if self._timed:
                start.record()
            program.run()
        self._in_flight.append((step, start, end.record()))
        for _, job, position in step.admissions:
            shortlist_prompt(self._workspace, job, position)

    def settle(self, slot: int) -> None:
        """Stops the slot's lane, and brings its accepted drafts into its state."""
        workspace = self._workspace
        if workspace.limits.width > 1:
            sequence = np.zeros(1, SEQUENCE)
            sequence["slot"], sequence["rows"] = slot, 1
            workspace.settled_sequence.upload(sequence)
            workspace.lanes.lanes[slot].view((1,), np.int32, ffi.offsetof("NinferLane", "limit")).upload([0])
            self._settling.run()

    def is_sound(self, slot: int) -> bool:
        """Whether the slot's state will be right once the queued steps have run. It may have to wait for them."""
        if not self._workspace.can_lose:
            return True
        self._workspace.device.synchronize()
        return not self._workspace.loss(slot)

    def collect(self) -> tuple[Step, list[Draw], float]:
        """Waits for the oldest step, and returns it with its draws and, if steps are timed, its seconds.

        It queues nothing, since a later step may be waiting for its masks.
        """
        step, start, end = self._in_flight.popleft()
        end.wait()
        if step.encoding:
            self._encodings.popleft()
        self.guidance.check()
        self._workspace.check()
        for lane in [*step.draws, *(lane for lane, _ in step.partway)]:
            if loss := self._workspace.loss(lane.slot):
                lane.job.fail(loss)
        self._idle_events.append((start, end))
        draws = [self._read_draw(lane, wide=step.kind.width > 1) for lane in step.draws]
        if self._workspace.speculation.head:
            self._unlisted += (token for draw in draws for token in draw.tokens)
        return step, draws, end.seconds_since(start) if self._timed else 0.0

    def _read_draw(self, lane: Lane, *, wide: bool) -> Draw:
        """The job has had every earlier draw, so this one starts at its end. For a lane that has left, it is stale."""
        slot, first = lane.slot, lane.job.length
        produced, drafted, _ = self._rounds.item(slot, first % OUTPUT_RING) if wide else (1, 0, 0)
        places = [position % OUTPUT_RING for position in range(first, first + produced)]
        tokens = [self._outputs.item(slot, place) for place in places]
        listed = lane.job.top_logprobs
        odds = [] if listed is None else [self._read_odds(slot, place, listed) for place in places]
        return Draw(tokens, drafted, self._copy_lengths.item(slot), odds)

    def _read_odds(self, slot: int, place: int, listed: int) -> Odds:
        drawn, tokens, logprobs = self._odds.item(slot, place)
        count = min(listed, self._workspace.lanes.counts.shape[1])
        return Odds(drawn, list(zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True)))

    def _finished(self, shape: Shape, capture: bool = False) -> Program:
        return self._workspace.record(shape).finish(self._workspace.scratch, capture=capture)

    def _prepare(self, step: Step) -> None:
        if (head := self._workspace.speculation.head) and len(self._unlisted) >= _SHORTLIST_BATCH:
            head.include(self._unlisted, self._workspace.scratch)
            self._unlisted = []
        for admission in step.admissions:
            admit(self._workspace, *admission)
        for slot, first, pages in step.new_pages:
            self._workspace.page_tables[slot][first : first + len(pages)].upload(pages)
        for slot, job, positions in step.charts:
            assert job.pictures and self._workspace.lanes.charts, "there is no chart"
            self._workspace.lanes.charts[slot][positions].upload(job.pictures.chart.entries[positions])
        if step.spans != self._spans:
            self._upload_spans(step.spans)
        if not step.decode and step.crossings != self._crossings:
            self._upload_marks(step.crossings)
        if ngrams := self._workspace.ngrams:
            ngrams.expect(step.spans, step.kind.width if step.decode else 0)
        self.guidance.before_launch(step)

    def _program_for(self, step: Step) -> Program:
        limits = self._workspace.limits
        if step.decode:
            shape, tally = decode_shape(limits, len(step.spans), step.kind), self._workspace.tally
            if tally and (uses := tally.take(len(step.spans))):
                return self._workspace.record(shape, uses).finish(self._workspace.scratch)
            return self._decode[shape]
        return self._prefill(prefill_shape(limits, sum(rows for _, rows in step.spans), len(step.spans)))

    def _upload_spans(self, spans: list[tuple[int, int]]) -> None:
        sequences = np.zeros(self._workspace.limits.lanes, SEQUENCE)
        sequences["slot"][: len(spans)], sequences["rows"][: len(spans)] = zip(*spans, strict=True)
        sequences["first_row"] = np.cumsum(sequences["rows"]) - sequences["rows"]
        self._workspace.sequences.upload(sequences)
        self._spans = spans

    def _upload_marks(self, crossings: dict[int, Crossing]) -> None:
        assert self._workspace.marks, "a step of this model cannot cross a mark"
        marks = np.zeros(self._workspace.limits.lanes, MARK)
        for index, crossing in crossings.items():
            marks[index] = crossing.rows, crossing.spare_slot
        self._workspace.marks.upload(marks)
        self._crossings = crossings
