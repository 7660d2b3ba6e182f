"""What DFlash2 adds to DFlash: convolutions around every layer, and a selector that makes the drafts fit together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..backend import ops
from ..backend.memory import BF16, Arena, Tensor
from ..backend.operands import BLOCK_CONV_GROUP, SELECTOR_CANDIDATES, Lanes, Logits, Matrix
from ..errors import ModelError
from .layers import DenseLayer, Pass, State, row_stride
from .parts import Parts

_SIDES, _TAPS = 2, 2


@dataclass(frozen=True)
class _Convolution:
    base: Tensor  # [side, tap, channel]
    project: Matrix  # from a row to its own share of the taps


@dataclass(frozen=True)
class Additions:
    convolutions: Sequence[_Convolution]  # one for each layer
    project: Matrix  # from a row to the selector's rank
    predecessors: Matrix
    successors: Matrix

    @classmethod
    def build(cls, parts: Parts) -> Self:
        config, loader, hidden = parts.config, parts.loader, parts.hidden
        config.choice("conv_kernel_size", _TAPS)
        config.choice("conv_group_size", BLOCK_CONV_GROUP)
        config.choice("selector_top_k", SELECTOR_CANDIDATES)
        tokens, rank = config.size("vocab_size"), config.size("selector_rank")

        modules = [f"layers.{index}.{name}_conv" for index in range(parts.depth) for name in ("attention", "mlp")]
        convolutions = [
            _Convolution(
                loader.constant(loader.checkpoint.array(f"{module}.base_kernel", (_SIDES, _TAPS, hidden))),
                loader.linear(f"{module}.kernel_projection", _SIDES * _TAPS * hidden // BLOCK_CONV_GROUP, hidden),
            )
            for module in modules
        ]
        project = loader.table("candidate_selector.hidden_projection", rank, hidden)
        predecessors = loader.table("candidate_selector.predecessor_codebook", tokens, rank)
        successors = loader.table("candidate_selector.successor_codebook", tokens, rank)
        if predecessors.encoding != successors.encoding:
            raise ModelError("the selector's two codebooks must have the same format")
        return cls(convolutions, project, predecessors, successors)

    def reserve(self, arena: Arena, rows: int) -> "ReservedAdditions":
        return ReservedAdditions(self, arena, rows)


class ReservedAdditions:
    """With buffers for `rows` rows."""

    def __init__(self, weights: Additions, arena: Arena, rows: int) -> None:
        self._weights = weights
        self._dynamic = arena.reserve((rows, row_stride(weights.convolutions[0].project.outputs)), np.float32)
        self._between = arena.reserve((rows, weights.project.inputs), BF16)
        self._projected = arena.reserve((rows, weights.project.outputs), np.float32)

    def record_convolved(self, index: int, layer: DenseLayer, step: Pass, state: State, next_norm: Tensor) -> None:
        """In place of `layer.record`, for the drafter's layer of this index."""
        convolution, program, rows = self._weights.convolutions[index], step.program, step.batch.rows.shape[0]
        dynamic, between = self._dynamic[:rows], self._between[:rows]
        ops.linear(program, step.residual.normed, [convolution.project], dynamic, eps=layer.eps)
        ops.block_conv(program, step.batch, step.residual.normed, convolution.base, dynamic, between, eps=layer.eps)
        mixed = layer.mix(step, state, between)
        ops.linear(program, mixed, [layer.out], between)
        ops.add_block_conv(program, step.batch, between, convolution.base, dynamic, step.residual, next_norm)

    def select(self, step: Pass, logits: Logits, lanes: Lanes, eps: float) -> None:
        weights, projected = self._weights, self._projected[: step.batch.rows.shape[0]]
        ops.linear(step.program, step.residual.normed, [weights.project], projected, eps=eps)
        ops.select_drafts(step.program, step.batch, logits, lanes, projected, weights.predecessors, weights.successors)
