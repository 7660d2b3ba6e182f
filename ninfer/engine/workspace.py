"""Everything on the device except the weights, and the step that works on it."""

import numpy as np

from ..backend import ops
from ..backend.device import Device
from ..backend.memory import Arena
from ..backend.operands import LANE, OUTPUT_RING, ROW, SEQUENCE, Batch, Lanes
from ..backend.program import Program
from ..cache.layout import Layout
from ..cache.pool import pages_for
from ..models.decoder import Decoder
from ..models.layers import State
from ..weights.loader import STAGING_BYTES
from .scheduler import Limits
from .shapes import Shape, decode_shapes, typical_prefill_shapes


class Workspace:
    """Making one allocates nothing, so the planner can try several."""

    def __init__(self, device: Device, model: Decoder, limits: Limits, token_count: int) -> None:
        self.device = device
        self.model = model
        self.limits = limits
        self.arena = arena = Arena(device)
        self._mapped = Arena(device, mapped=True)

        self.pages = Layout(layer.paged_bytes for layer in model.layers)
        self.slots = Layout(layer.fixed_bytes for layer in model.layers)
        paged, fixed = self.pages.reserve(arena, limits.pages), self.slots.reserve(arena, limits.lanes)
        self._states = list(map(State, paged, fixed))

        rows = max(limits.chunk, limits.lanes)
        self.activations = model.reserve_activations(arena, rows, limits.lanes)
        self.sequences = arena.reserve((limits.lanes,), SEQUENCE)
        self._rows = arena.reserve((rows,), ROW)
        self.page_tables = arena.reserve((limits.lanes, pages_for(limits.context)), np.int32)
        self.lanes = Lanes(
            lanes=arena.reserve((limits.lanes,), LANE),
            histories=arena.reserve((limits.lanes, limits.context), np.int32),
            counts=arena.reserve((limits.lanes, token_count), np.int32),
            outputs=self._mapped.reserve((limits.lanes, OUTPUT_RING), np.int32),
        )

        # Weights pass through the scratch memory before any step needs it.
        shapes = decode_shapes(limits) + typical_prefill_shapes(limits)
        scratch_bytes = max(STAGING_BYTES, *(self.record(shape).scratch_bytes for shape in shapes))
        self.scratch = arena.reserve((scratch_bytes,), np.uint8)

    def commit(self) -> None:
        self.arena.commit()
        self._mapped.commit()

    def record(self, shape: Shape) -> Program:
        program = Program(self.device)
        batch = Batch(self.sequences[: shape.sequences], self._rows[: shape.rows], self.page_tables, shape.width)
        ops.begin_step(program, batch, self.lanes)
        logits = self.model.record(program, batch, self.activations, self._states)
        ops.sample(program, batch, logits, self.lanes)
        return program
