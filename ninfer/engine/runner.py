"""Queues steps on the device and collects their tokens.

Positions and tokens advance on the device. So while the same lanes decode, a step is one program run with no upload,
and can be queued before the tokens of the previous one are known.
"""

from collections import deque
from functools import lru_cache

import numpy as np

from ..backend.device import Event
from ..backend.operands import LANE, OUTPUT_RING, SEQUENCE
from ..backend.program import Program
from .job import Job
from .scheduler import Step
from .shapes import Shape, decode_shape, decode_shapes, prefill_shape, typical_prefill_shapes
from .workspace import Workspace

_KEPT_PREFILL_PROGRAMS = 64
_MOST_IN_FLIGHT = 3


class Runner:
    def __init__(self, workspace: Workspace, *, capture: bool) -> None:
        """The workspace must be committed."""
        self._workspace = workspace
        self._decode = {shape: self._finished(shape, capture) for shape in decode_shapes(workspace.limits)}
        self._prefill = lru_cache(_KEPT_PREFILL_PROGRAMS)(self._finished)
        self._outputs = workspace.lanes.outputs.host_array()
        self._idle_events = [Event(workspace.device) for _ in range(_MOST_IN_FLIGHT)]
        self._in_flight: deque[tuple[Step, Event]] = deque()
        self._spans: list[tuple[int, int]] = []

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def has_room(self) -> bool:
        """Queued steps hide Python's delays, but hold up newcomers. Only a GPU's decode rounds are worth a third."""
        short = self._workspace.device.is_gpu and all(step.decode for step, _ in self._in_flight)
        return len(self._in_flight) < (_MOST_IN_FLIGHT if short else 2)

    def warm_up(self) -> None:
        """Runs batches of nothing but padding, so that a GPU has loaded its kernels before the first request."""
        device = self._workspace.device
        programs = [*self._decode.values(), *map(self._prefill, typical_prefill_shapes(self._workspace.limits))]
        for program in programs if device.is_gpu else programs[:1]:
            program.run()
        device.synchronize()

    def launch(self, step: Step) -> None:
        for slot, job in step.admissions:
            self._admit(slot, job)
        for slot, first, pages in step.new_pages:
            self._workspace.page_tables[slot][first : first + len(pages)].upload(pages)
        if step.spans != self._spans:
            self._upload_spans(step.spans)
        self._program_for(step).run()
        self._in_flight.append((step, self._idle_events.pop().record()))

    def collect(self) -> tuple[Step, list[int]]:
        """Waits for the oldest step, and returns it with the tokens of its draws."""
        step, event = self._in_flight.popleft()
        event.wait()
        self._idle_events.append(event)
        return step, [self._outputs.item(lane.slot, position % OUTPUT_RING) for lane, position in step.draws]

    def _finished(self, shape: Shape, capture: bool = False) -> Program:
        return self._workspace.record(shape).finish(self._workspace.scratch, capture=capture)

    def _program_for(self, step: Step) -> Program:
        limits = self._workspace.limits
        if step.decode:
            return self._decode[decode_shape(limits, len(step.spans))]
        return self._prefill(prefill_shape(limits, sum(rows for _, rows in step.spans), len(step.spans)))

    def _admit(self, slot: int, job: Job) -> None:
        lanes, sampling = self._workspace.lanes, job.sampling
        token_count = lanes.counts.shape[1]
        output = np.array(job.output, np.int32)  # a job that was paused has some
        lanes.histories[slot][: job.length].upload(np.concatenate([job.prompt, output]))
        if job.output:
            lanes.counts[slot].upload(np.bincount(output, minlength=token_count))
        else:
            lanes.counts[slot].fill_bytes(0)
        fields = vars(sampling) | {
            "processed": 0,
            "known": job.length,
            "seed": sampling.seed % 2**64,
            "top_k": sampling.top_k if 0 < sampling.top_k < token_count else 0,
        }
        lanes.lanes[slot].upload(np.array(tuple(fields[name] for name in LANE.names or ()), LANE))

    def _upload_spans(self, spans: list[tuple[int, int]]) -> None:
        sequences = np.zeros(self._workspace.limits.lanes, SEQUENCE)
        sequences["slot"][: len(spans)], sequences["rows"][: len(spans)] = zip(*spans, strict=True)
        sequences["first_row"] = np.cumsum(sequences["rows"]) - sequences["rows"]
        self._workspace.sequences.upload(sequences)
        self._spans = spans
