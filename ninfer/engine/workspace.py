"""Everything on the device except the weights, and the step that works on it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..backend import ops
from ..backend.device import Device
from ..backend.memory import Arena, Tensor
from ..backend.operands import CHARTED, LANE, MARK, ODDS, OUTPUT_RING, ROUND, ROW, SEQUENCE, SIGNAL, Batch, Lanes, Masks
from ..backend.program import Program
from ..cache.layout import Layout
from ..cache.pool import pages_for
from ..errors import DeviceError
from ..models.decoder import Decoder
from ..models.drafter import Drafting, Room, Stateful
from ..models.layers import State
from ..models.speculation import (
    LEAST_AGREED_MATCH,
    LEAST_MATCH_ALONE,
    LEAST_MATCH_BESIDE_DRAFTER,
    NO_SPECULATION,
    Speculation,
)
from ..models.vision import Tower
from ..ngrams.provider import TableProvider
from ..offload.offload import Offload
from ..weights.loader import STAGING_BYTES
from .encoder import Encoder, least_scratch_bytes, reserve_features
from .expert_tally import ExpertTally
from .scheduler import Limits
from .shapes import Shape, decode_shapes, streams_experts, typical_prefill_shapes

MASK_TIMEOUT_SECONDS = 60.0


class StateLayout(NamedTuple):
    pages: Layout
    slots: Layout
    settled_parts: list[tuple[int, int]]  # the offset and the size of each part of a slot that a checkpoint needs
    heeds_marks: bool  # every part does


def lay_out_state(model: Decoder, speculation: Speculation) -> StateLayout:
    drafter, width = speculation.drafter, speculation.width
    stateful: list[Stateful] = [*model.layers, *(drafter.stateful if drafter else ())]
    slots = Layout(part.fixed_bytes(width) for part in stateful)
    settled = [(offset, part.settled_bytes(width)) for (offset, _), part in zip(slots.parts, stateful, strict=True)]
    pages = Layout(part.paged_bytes for part in stateful)
    return StateLayout(pages, slots, settled, all(part.heeds_marks for part in stateful))


class Workspace:
    """Making one allocates nothing, so the planner can try several."""

    def __init__(
        self,
        device: Device,
        model: Decoder,
        limits: Limits,
        token_count: int,
        speculation: Speculation = NO_SPECULATION,
        offload: Offload | None = None,
        tower: Tower | None = None,
    ) -> None:
        self.device = device
        self.model = model
        self.limits = limits
        self.speculation = speculation
        self.offload = offload
        self.arena = arena = Arena(device)
        self._mapped = Arena(device, mapped=True)
        drafter, width = speculation.drafter, speculation.width

        self.pages, self.slots, self.settled_parts, heeds_marks = lay_out_state(model, speculation)
        paged, fixed = self.pages.reserve(arena, limits.blocks), self.slots.reserve(arena, limits.lanes)
        states = [State(*parts, width) for parts in zip(paged, fixed, strict=True)]
        self._states, drafter_states = states[: len(model.layers)], states[len(model.layers) :]

        rows = max(limits.chunk, limits.lanes * width)
        start = arena.nbytes
        self.activations = model.reserve_activations(arena, rows, limits.lanes, width)
        all_activations = Tensor(arena, start, (arena.nbytes - start,), np.dtype(np.uint8))
        self.sequences = arena.reserve((limits.lanes,), SEQUENCE)  # the host's; a round takes only their slots
        self.marks = arena.reserve((limits.lanes,), MARK) if heeds_marks and limits.lanes > 1 else None
        self._round_sequences = arena.reserve((limits.lanes,), SEQUENCE)
        self.settled_sequence = arena.reserve((1,), SEQUENCE)
        self._rows = arena.reserve((rows,), ROW)
        # A round's drafts may run past the context, and MTP reads the token after each row's.
        self.page_tables = arena.reserve((limits.lanes, pages_for(limits.context + width - 1)), np.int32)
        self.lanes = Lanes(
            lanes=arena.reserve((limits.lanes,), LANE),
            histories=arena.reserve((limits.lanes, limits.context + width), np.int32),
            counts=arena.reserve((limits.lanes, token_count), np.int32),
            outputs=self._mapped.reserve((limits.lanes, OUTPUT_RING), np.int32),
            rounds=self._mapped.reserve((limits.lanes, OUTPUT_RING), ROUND),
            copy_lengths=self._mapped.reserve((limits.lanes,), np.int32),
            biases=arena.reserve((limits.lanes, token_count), np.float32),
            charts=arena.reserve((limits.lanes, limits.context + width), CHARTED) if tower else None,
        )
        self.odds = self._mapped.reserve((limits.lanes, OUTPUT_RING), ODDS)
        self.shown_rows = self._mapped.reserve((limits.lanes * width,), ROW)
        self.signal = self._mapped.reserve((1,), SIGNAL)
        self.masks = Masks(
            enabled=arena.reserve((1,), np.int32),
            rows=self._mapped.reserve((limits.lanes,), np.uint32),
            bits=self._mapped.reserve((limits.lanes, width, -(-token_count // 32)), np.uint32),
        )
        self._features = reserve_features(tower, self._mapped) if tower else None

        layer = model.ngrams
        self.ngrams = TableProvider(arena, layer.table, layer.hashing, self.lanes.histories, rows) if layer else None
        self.tally: ExpertTally | None = None  # while a benchmark counts experts
        self.drafting: Drafting | None = None
        if drafter:
            assert speculation.head, "a drafter needs a head"
            room = Room(arena, rows, width, self.activations, self.lanes, self.page_tables, speculation.head)
            self.drafting = drafter.reserve(room, drafter_states)

        # Weights pass through the scratch memory before any step needs it.
        shapes = decode_shapes(limits) + typical_prefill_shapes(limits)
        scratch_bytes = max(
            STAGING_BYTES, self.record_settling().scratch_bytes, *(self.record(shape).scratch_bytes for shape in shapes)
        )
        if tower:
            scratch_bytes = max(scratch_bytes, least_scratch_bytes(tower, all_activations))
        self.scratch = arena.reserve((scratch_bytes,), np.uint8)
        lent = [all_activations, self.scratch]
        self.encoder = Encoder(tower, self._features, lent) if tower and self._features else None

    def commit(self) -> None:
        self.arena.commit()
        self._mapped.commit()

    def close(self) -> None:
        """Must come before the device's, which frees the memory."""
        if self.ngrams:
            self.ngrams.abort()  # closing either waits for the queue, where a step may be waiting for the other
        if self.offload:
            self.offload.close()
        if self.ngrams:
            self.ngrams.close()

    @property
    def can_lose(self) -> bool:
        """Whether a step may lack weights that it needs, because the host hands them over."""
        return bool(self.offload or (self.ngrams and self.ngrams.can_lose))

    def check(self) -> None:
        """For after each step. Raises if the device has given up waiting for weights."""
        if self.offload:
            self.offload.check()
        if self.ngrams:
            self.ngrams.check()

    def loss(self, slot: int) -> DeviceError | None:
        """If a step that has run gave the slot's sequence a wrong result, why."""
        if self.offload and (loss := self.offload.loss(slot)):
            return loss
        return self.ngrams.loss(slot) if self.ngrams else None

    def record(self, shape: Shape, uses: Tensor | None = None) -> Program:
        """`uses` is as in `Decoder.record`."""
        if self.offload:
            recording = self.offload.begin(streams=streams_experts(shape))
            program, locate, uses = recording.program, recording.locate, uses or recording.uses
        else:
            program, locate = Program(self.device), None
        drafting = self.drafting
        batch = self._open(program, shape)
        tap = drafting.tap if drafting else None
        logits = self.model.record(program, batch, self.activations, self._states, tap, uses, locate, self.ngrams)
        if shape.width:
            ops.wait(program, self.signal, MASK_TIMEOUT_SECONDS, self.masks.enabled)
        ops.mask(program, batch, logits, self.masks, self.lanes.counts.shape[1])
        ops.sample(program, batch, logits, self.lanes)
        ops.find_odds(program, batch, logits, self.lanes, self.odds)
        if self.speculation.copies:
            ops.find_copy(program, batch, self.lanes)
        if drafting:
            drafting.observe(program, batch)
        return program

    def record_settling(self) -> Program:
        """For `settled_sequence`, whose lane must be at its limit."""
        program, batch = Program(self.device), Batch(self.settled_sequence, self._rows[:1], self.page_tables, 1)
        ops.begin_step(program, batch, self.lanes)
        self.model.settle(program, batch, self.activations, self._states)
        return program

    def _open(self, program: Program, shape: Shape) -> Batch:
        """Makes a round's drafts, and gives the target its rows."""
        members, rows = self.sequences[: shape.sequences], self._rows[: shape.rows]
        batch = Batch(members, rows, self.page_tables, shape.width)
        if shape.width == 0:
            ops.begin_step(program, batch, self.lanes)
            return replace(batch, features=self._features, marks=self.marks and self.marks[: shape.sequences])

        if shape.drafts:
            assert self.drafting, "there is no drafter"
            self.drafting.draft(program, members, shape.drafts)
        if self.speculation.copies and shape.width > 1:
            least = LEAST_MATCH_BESIDE_DRAFTER if self.drafting else LEAST_MATCH_ALONE
            ops.copy_draft(program, batch, self.lanes, least_length=least, least_agreed_length=LEAST_AGREED_MATCH)
        batch = Batch(self._round_sequences[: shape.sequences], rows, self.page_tables, shape.width)
        ops.begin_step(
            program, batch, self.lanes, members=members, shown_rows=self.shown_rows if shape.width > 1 else None
        )
        ops.post(program, self.signal, self.masks.enabled)
        return batch
