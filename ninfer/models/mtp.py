"""Qwen3.5's multi-token prediction: one more attention block, which guesses a token at a time.

Its row at position t joins the embedding of token t + 1 with the hidden state at t, and predicts token t + 2. That
hidden state is the target's as far as the target has come, and from there on the block's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..backend import ops
from ..backend.memory import BF16, Tensor
from ..backend.operands import Batch, Format, Matrix
from ..backend.program import Program
from ..errors import ModelError
from ..weights.loader import Loader
from . import qwen3_5, qwen3_5_moe
from .config import Config
from .decoder import Decoder
from .drafter import Drafter, Drafting, Room, Stateful, narrowed
from .layers import Attention, Layer, Pass, State


def has_mtp(config: Config, loader: Loader) -> bool:
    """Configs announce the layer even where a re-save has dropped it, so only its weights count."""
    return config.get("model_type") in qwen3_5.MODEL_TYPES + qwen3_5_moe.MODEL_TYPES and "mtp.fc" in loader.checkpoint


def build(config: Config, loader: Loader, target: Decoder, quantize: Format | None) -> Drafter:
    if not has_mtp(config, loader):
        raise ModelError("the checkpoint has no MTP weights: it needs the mtp.* tensors of a Qwen3.5-family model")
    config.choice("mtp_num_hidden_layers", 1)
    config.choice("mtp_use_dedicated_embeddings", False)
    parts = qwen3_5.parts_of(config, loader.reading(loader.checkpoint, quantize), target.formats)
    sparse = config.get("model_type") in qwen3_5_moe.MODEL_TYPES
    return Mtp(
        target,
        embedding_norm=parts.norm("mtp.pre_fc_norm_embedding", parts.hidden),
        hidden_norm=parts.norm("mtp.pre_fc_norm_hidden", parts.hidden),
        fc=parts.loader.linear("mtp.fc", parts.hidden, 2 * parts.hidden),
        attention=parts.attention("mtp.layers.0", head_norms=True, gated=True, queries_apart=True),
        mlp=qwen3_5_moe.mixture(parts, "mtp.layers.0") if sparse else parts.mlp("mtp.layers.0"),
        norm=parts.norm("mtp.norm", parts.hidden),
    )


@dataclass(frozen=True)
class _LastHidden:
    """The target's hidden state at the last processed position, from which the next round's drafts start."""

    size: int
    paged_bytes = 0

    def fixed_bytes(self, width: int) -> int:
        return self.size * int(BF16.itemsize)

    settled_bytes = fixed_bytes


@dataclass(frozen=True)
class Mtp:
    target: Decoder
    embedding_norm: Tensor
    hidden_norm: Tensor
    fc: Matrix
    attention: Attention
    mlp: Layer
    norm: Tensor

    kind = "mtp"
    most_drafts = 7
    usual_drafts = 3

    @property
    def stateful(self) -> Sequence[Stateful]:
        return self.attention, self.mlp, _LastHidden(self.fc.outputs)

    def reserve(self, room: Room, states: Sequence[State]) -> Drafting:
        return _Drafting(self, room, states)


class _Drafting:
    def __init__(self, model: Mtp, room: Room, states: Sequence[State]) -> None:
        self._model = model
        self._room = room
        self._attention_state, self._mlp_state, self._last_hidden = states
        self._buffers = room.activations_for([model.attention, model.mlp], model.fc.inputs)
        self._batch = room.reserve_batch(1)

    def tap(self, program: Program, block: int, residual: Tensor) -> None:
        """Only the last block's is needed, and `observe` finds that in place."""

    def observe(self, program: Program, batch: Batch) -> None:
        """A row's key and value depend on its input alone, so neither attention nor the MLP has to run."""
        model, step = self._model, self._buffers.pass_of(program, batch)
        ops.begin_step(program, batch, self._room.lanes, keep_sequences=True, token_shift=1)
        self._take_hidden(step, model.target.norm)
        self._keep_hidden(step, save=True)
        self._join_embedding(step)
        model.attention.append(step, self._attention_state)

    def draft(self, program: Program, members: Tensor, count: int) -> None:
        model, room, batch = self._model, self._room, narrowed(self._batch, members.shape[0], 1)
        step = self._buffers.pass_of(program, batch)
        for index in range(count):
            ops.begin_step(program, batch, room.lanes, members=members, position_shift=index - 1, token_shift=1)
            if index == 0:
                self._keep_hidden(step, save=False)
            else:
                self._take_hidden(step, model.norm)
            self._join_embedding(step)
            model.attention.record(step, self._attention_state, model.mlp.norm)
            model.mlp.record(step, self._mlp_state, model.norm)
            logits = room.head.record(program, step.residual.normed, self._buffers.logits, model.target.eps)
            ops.draft(program, batch, logits, room.lanes, first_draft=index)

    def _inputs(self, step: Pass) -> Tensor:
        """A row is the embedding, then the hidden state."""
        return step.inner.view((step.batch.rows.shape[0], self._model.fc.inputs))

    def _take_hidden(self, step: Pass, final_norm: Tensor) -> None:
        model, inputs = self._model, self._inputs(step)
        norms = [final_norm, model.hidden_norm]
        ops.norm(step.program, step.residual.values, norms, inputs, column=model.fc.outputs, eps=model.target.eps)

    def _keep_hidden(self, step: Pass, *, save: bool) -> None:
        inputs, kept, half = self._inputs(step), self._last_hidden.fixed, self._model.fc.outputs
        ops.keep_row(step.program, step.batch, self._room.lanes, inputs, kept, save=save, column=half)

    def _join_embedding(self, step: Pass) -> None:
        """Starts the residual stream anew, so the hidden half must have been taken from it."""
        model, inputs = self._model, self._inputs(step)
        ops.embed(step.program, step.batch, model.target.embedding, step.residual, model.embedding_norm)
        ops.norm(step.program, step.residual.values, [model.embedding_norm], inputs, eps=model.target.eps)
        ops.set_linear(step.program, inputs, model.fc, step.residual, model.attention.norm)
