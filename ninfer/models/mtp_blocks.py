"""The block that multi-token prediction runs, on one residual stream or on several."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from ..backend import ops
from ..backend.memory import Tensor
from ..backend.operands import Matrix
from ..backend.stream_ops import STREAMS
from ..weights.loader import Loader
from . import qwen3_5, qwen3_5_moe, qwen4_exp
from .config import Config
from .decoder import Decoder
from .layers import Attention, Layer, Pass, State
from .sparse_attention import sparse_attention
from .streams import Connection, Flow

_BLOCK = "mtp.layers.0"


@dataclass(frozen=True)
class Block(ABC):
    FC: ClassVar[str]  # a module that a checkpoint has if it has the block

    target: Decoder
    embedding_norm: Tensor
    hidden_norm: Tensor
    attention: Attention
    mlp: Layer

    @classmethod
    @abstractmethod
    def build(cls, config: Config, loader: Loader, target: Decoder) -> Self: ...

    @property
    def hidden_column(self) -> int:
        """Where the normed hidden state starts in a row of `inputs`, which it ends."""
        return 0

    @property
    def input_width(self) -> int:
        return self.hidden_column + self.hidden_norm.shape[0]

    def inputs(self, step: Pass) -> Tensor:
        return step.inner.view((step.batch.rows.shape[0], self.input_width))

    @abstractmethod
    def take_hidden(self, step: Pass, *, own: bool) -> None:
        """Puts in `inputs` the hidden state that the target left, or that `record` did."""

    @abstractmethod
    def append(self, step: Pass, attention_state: State) -> None:
        """From `inputs` and the rows' tokens, only as far as their keys and values."""

    @abstractmethod
    def record(self, step: Pass, attention_state: State, mlp_state: State) -> None:
        """From the same to what the head reads."""


@dataclass(frozen=True)
class PlainBlock(Block):
    """Qwen3.5's. A row of its inputs is the embedding, then the hidden state after the final norm."""

    FC = "mtp.fc"

    fc: Matrix
    norm: Tensor

    @classmethod
    def build(cls, config: Config, loader: Loader, target: Decoder) -> Self:
        parts = qwen3_5.parts_of(config, loader, target.formats)
        sparse = config.get("model_type") in qwen3_5_moe.MODEL_TYPES
        return cls(
            target,
            embedding_norm=parts.norm("mtp.pre_fc_norm_embedding", parts.hidden),
            hidden_norm=parts.norm("mtp.pre_fc_norm_hidden", parts.hidden),
            fc=loader.linear(cls.FC, parts.hidden, 2 * parts.hidden),
            attention=parts.attention(_BLOCK, head_norms=True, gated=True, queries_apart=True),
            mlp=qwen3_5_moe.mixture(parts, _BLOCK) if sparse else parts.mlp(_BLOCK),
            norm=parts.norm("mtp.norm", parts.hidden),
        )

    @property
    def hidden_column(self) -> int:
        return self.fc.outputs

    def take_hidden(self, step: Pass, *, own: bool) -> None:
        norms, inputs = [self.norm if own else self.target.norm, self.hidden_norm], self.inputs(step)
        ops.norm(step.program, step.residual.values, norms, inputs, column=self.hidden_column, eps=self.target.eps)

    def append(self, step: Pass, attention_state: State) -> None:
        self._join_embedding(step)
        self.attention.append(step, attention_state)

    def record(self, step: Pass, attention_state: State, mlp_state: State) -> None:
        self._join_embedding(step)
        self.attention.record(step, attention_state, self.mlp.norm)
        self.mlp.record(step, mlp_state, self.norm)

    def _join_embedding(self, step: Pass) -> None:
        inputs = self.inputs(step)
        ops.embed(step.program, step.batch, self.target.embedding, step.residual, self.embedding_norm)
        ops.norm(step.program, step.residual.values, [self.embedding_norm], inputs, eps=self.target.eps)
        ops.set_linear(step.program, inputs, self.fc, step.residual, self.attention.norm)


@dataclass(frozen=True)
class StreamBlock(Block):
    """Qwen4Exp's. Its hidden state is all the streams, under one norm, from before the head's connection."""

    FC = "mtp.fc_hidden"

    fc_hidden: Matrix  # of each stream
    fc_embedding: Matrix
    connections: list[Connection]  # of the attention, the MLP and the head
    eps: float

    @classmethod
    def build(cls, config: Config, loader: Loader, target: Decoder) -> Self:
        parts = qwen4_exp.parts_of(config, loader, target.formats)
        config.overlaid("mtp").choice("mtp_use_hidden_state_from_layer", None)
        return cls(
            target,
            embedding_norm=parts.norm("mtp.pre_fc_norm_embedding", parts.hidden),
            hidden_norm=parts.norm("mtp.pre_fc_norm_hidden", STREAMS * parts.hidden),
            fc_hidden=loader.linear(cls.FC, parts.hidden, parts.hidden),
            fc_embedding=loader.linear("mtp.fc_embedding", parts.hidden, parts.hidden),
            attention=sparse_attention(parts, _BLOCK, queries_apart=True),
            mlp=qwen3_5_moe.mixture(parts, _BLOCK),
            connections=[*parts.connections(_BLOCK), parts.final_connection("mtp")],
            eps=parts.eps,
        )

    def take_hidden(self, step: Pass, *, own: bool) -> None:
        assert step.streams
        ops.norm(step.program, step.streams.values, [self.hidden_norm], self.inputs(step), eps=self.eps)

    def append(self, step: Pass, attention_state: State) -> None:
        self._join_embedding(step)
        self.attention.append(step, attention_state)

    def record(self, step: Pass, attention_state: State, mlp_state: State) -> None:
        flow, (_, to_mlp, to_head) = self._join_embedding(step), self.connections
        self.attention.record(step, attention_state, self.mlp.norm)
        flow.enter(to_mlp)
        self.mlp.record(step, mlp_state, self.target.norm)
        flow.enter(to_head)

    def _join_embedding(self, step: Pass) -> Flow:
        """Starts the streams anew, and enters the attention."""
        assert step.streams
        program, residual, by_stream = step.program, step.residual, (STREAMS * step.streams.rows, step.streams.width)
        ops.linear(program, self.inputs(step).view(by_stream), [self.fc_hidden], step.streams.values.view(by_stream))
        ops.embed(program, step.batch, self.target.embedding, residual, self.embedding_norm)
        ops.linear(program, residual.normed, [self.fc_embedding], residual.values, eps=self.eps)
        flow = Flow(step, starts=False)
        flow.enter(self.connections[0])
        return flow
