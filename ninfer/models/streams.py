"""A residual of several streams. Each layer reads a gated mean of them, and what it adds is shared out among them.

The layers themselves are those of any other model. They are handed a narrow residual that is zero and whose norm is
complete, so afterwards it holds just what they added.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..backend import ops, stream_ops
from ..backend.memory import Arena, Tensor
from ..backend.operands import Matrix
from ..backend.stream_ops import STREAMS, Streams
from .decoder import Activations, Decoder, Tap
from .layers import Mixture, Pass, State, row_stride
from .ngram_layer import NgramLayer
from .parts import Parts


@dataclass(frozen=True)
class Connection:
    """A hyper-connection. `lower` gives the inputs of `up` and then, if a layer follows, a gate for each stream."""

    norm: Tensor
    eps: float
    lower: list[Matrix]
    up: Matrix

    @property
    def lowered_width(self) -> int:
        return row_stride(self.up.inputs + STREAMS)

    @property
    def streamed(self) -> list[Matrix]:
        return [*self.lower, self.up]


class Flow:
    """The streams in one pass. What the narrow residual holds is added only by the op that next norms them."""

    def __init__(self, step: Pass, *, starts: bool) -> None:
        """It is first added to every stream alike or, if it `starts` them, takes their place."""
        assert step.streams and step.lowered, "the activations have no streams"
        self._step, self._streams, self._lowered = step, step.streams, step.lowered
        self._starts = starts
        self._sum: Tensor | None = step.residual.values
        self._gates_column: int | None = None

    def gather(self, norm: Tensor | None = None, eps: float = 0.0) -> None:
        """Brings the streams up to date."""
        stream_ops.inject(
            self._step.program,
            self._streams,
            self._sum,
            norm,
            gates=None if self._gates_column is None else self._lowered,
            gates_column=self._gates_column or 0,
            starts=self._starts,
            eps=eps,
        )
        self._starts, self._sum, self._gates_column = False, None, None

    def enter(self, connection: Connection) -> None:
        """Fills the narrow residual for a layer, or for the head."""
        program, residual = self._step.program, self._step.residual
        self.gather(connection.norm, connection.eps)
        ops.linear(program, self._streams.normed, connection.lower, self._lowered)
        stream_ops.mix(program, self._streams, self._lowered, connection.up, residual)
        self._sum, self._gates_column = residual.values, connection.up.inputs


class StreamParts(Parts):
    """Its layers have no norms of their own."""

    def layer_norm(self, module: str) -> tuple[Tensor, float]:
        return self.no_norm

    @cached_property
    def no_norm(self) -> tuple[Tensor, float]:
        """NinferMix leaves sums of squares of 0, so this divides by 1."""
        return self.loader.constant(np.ones(self.hidden)), 1.0

    def connections(self, block: str) -> list[Connection]:
        """Of the block's mixer and of its MLP."""
        return [self._connection(f"{block}.{side}_hyper_connection", gated=True) for side in ("attn", "mlp")]

    def final_connection(self, root: str) -> Connection:
        return self._connection(f"{root}.hyper_connection_mixer", gated=False)

    def _connection(self, module: str, *, gated: bool) -> Connection:
        wide, rank = STREAMS * self.hidden, self.config.size("hc_lowrank", 320)
        outputs = {f"{module}.input_mix_weight_down": rank} | (
            {f"{module}.block_inject_weight": STREAMS} if gated else {}
        )
        return Connection(
            norm=self.norm(f"{module}.hc_norm", wide),
            eps=self.eps,
            lower=self.loader.joined(outputs, wide),
            up=self.loader.linear(f"{module}.input_mix_weight_up", wide, rank),
        )


@dataclass(frozen=True)
class StreamDecoder(Decoder):
    """`layers` may have an NgramLayer between two blocks. A pass leaves the streams up to date."""

    connections: Sequence[Connection]  # one for each of the other layers, and the last for the head

    @property
    def blocks(self) -> int:
        return len(self.connections) // 2

    @property
    def streamed(self) -> list[Matrix]:
        return [*super().streamed, *(matrix for connection in self.connections for matrix in connection.streamed)]

    @property
    def inner_width(self) -> int:
        return max(super().inner_width, STREAMS * self.embedding.inputs)

    def reserve_activations(self, arena: Arena, rows: int, sequences: int, width: int) -> Activations:
        """The streams' norms are needed only between layers, so they borrow the buffer that is needed only within."""
        narrow, shape = (
            super().reserve_activations(arena, rows, sequences, width),
            (rows, STREAMS * self.embedding.inputs),
        )
        streams = Streams(arena.reserve(shape, np.float32), narrow.inner.view(shape))
        lowered = arena.reserve((rows, self.connections[0].lowered_width), np.float32)
        return replace(narrow, streams=streams, lowered=lowered)

    def _record_layers(
        self, step: Pass, states: Sequence[State], tap: Tap | None, routed: Callable[[int], Pass]
    ) -> None:
        """Nothing is tapped, since no drafter takes one stream's width from between the blocks."""
        ops.embed(step.program, step.batch, self.embedding, step.residual, self.norm)
        flow, entered = Flow(step, starts=True), 0
        for layer, state in zip(self.layers, states, strict=True):
            if isinstance(layer, NgramLayer):
                flow.gather()
            else:
                flow.enter(self.connections[entered])
                entered += 1
            layer.record(routed(entered // 2 - 1) if isinstance(layer, Mixture) else step, state, self.norm)
        flow.enter(self.connections[-1])
