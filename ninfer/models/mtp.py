"""Multi-token prediction: one more attention block, which guesses a token at a time.

Its row at position t joins the embedding of token t + 1 with the hidden state at t, and predicts token t + 2. That
hidden state is the target's as far as the target has come, and from there on the block's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..backend import ops
from ..backend.memory import BF16, Tensor
from ..backend.operands import Batch, Format
from ..backend.program import Program
from ..errors import ModelError
from ..weights.loader import Loader
from . import qwen3_5, qwen3_5_moe, qwen4_exp
from .config import Config
from .decoder import Decoder
from .drafter import Drafter, Drafting, Room, Stateful, narrowed
from .layers import Pass, State
from .mtp_blocks import Block, PlainBlock, StreamBlock

_BLOCKS: dict[str, type[Block]] = {
    **dict.fromkeys(qwen3_5.MODEL_TYPES + qwen3_5_moe.MODEL_TYPES, PlainBlock),
    **dict.fromkeys(qwen4_exp.MODEL_TYPES, StreamBlock),
}


def has_mtp(config: Config, loader: Loader) -> bool:
    """Configs announce the layer even where a re-save has dropped it, so only its weights count."""
    block = _BLOCKS.get(str(config.get("model_type")))
    return block is not None and block.FC in loader.checkpoint


def build(config: Config, loader: Loader, target: Decoder, quantize: Format | None) -> Drafter:
    if not has_mtp(config, loader):
        raise ModelError("the checkpoint has no MTP weights: it needs the mtp.* tensors of a Qwen3.5-family model")
    config.choice("mtp_num_hidden_layers", 1)
    config.choice("mtp_use_dedicated_embeddings", False)
    return Mtp(_BLOCKS[config.get("model_type")].build(config, loader.reading(loader.checkpoint, quantize), target))


@dataclass(frozen=True)
class _LastHidden:
    """The target's hidden state at the last processed position, from which the next round's drafts start."""

    size: int
    paged_bytes = 0
    heeds_marks = True

    def fixed_bytes(self, width: int) -> int:
        return self.size * int(BF16.itemsize)

    settled_bytes = fixed_bytes


@dataclass(frozen=True)
class Mtp:
    block: Block

    kind = "mtp"
    most_drafts = 7
    usual_drafts = 3

    @property
    def stateful(self) -> Sequence[Stateful]:
        return self.block.attention, self.block.mlp, _LastHidden(self.block.hidden_norm.shape[0])

    def reserve(self, room: Room, states: Sequence[State]) -> Drafting:
        return _Drafting(self.block, room, states)


class _Drafting:
    def __init__(self, block: Block, room: Room, states: Sequence[State]) -> None:
        self._block = block
        self._room = room
        self._attention_state, self._mlp_state, self._last_hidden = states
        self._buffers = room.activations_for([block.attention, block.mlp], block.input_width)
        self._batch = room.reserve_batch(1)

    def tap(self, program: Program, block: int, residual: Tensor) -> None:
        """Only the last block's is needed, and `observe` finds that in place."""

    def observe(self, program: Program, batch: Batch) -> None:
        """A row's key and value depend on its input alone, so neither attention nor the MLP has to run."""
        block, step = self._block, self._buffers.pass_of(program, batch)
        ops.begin_step(program, batch, self._room.lanes, keep_sequences=True, token_shift=1)
        block.take_hidden(step, own=False)
        self._keep_hidden(step, save=True)
        block.append(step, self._attention_state)

    def draft(self, program: Program, members: Tensor, count: int) -> None:
        block, room, batch = self._block, self._room, narrowed(self._batch, members.shape[0], 1)
        step = self._buffers.pass_of(program, batch)
        for index in range(count):
            ops.begin_step(program, batch, room.lanes, members=members, position_shift=index - 1, token_shift=1)
            if index == 0:
                self._keep_hidden(step, save=False)
            else:
                block.take_hidden(step, own=True)
            block.record(step, self._attention_state, self._mlp_state)
            logits = room.head.record(program, step.residual.normed, self._buffers.logits, block.target.eps)
            ops.draft(program, batch, logits, room.lanes, first_draft=index)

    def _keep_hidden(self, step: Pass, *, save: bool) -> None:
        block, kept = self._block, self._last_hidden.fixed
        lanes, inputs = self._room.lanes, block.inputs(step)
        ops.keep_row(step.program, step.batch, lanes, inputs, kept, save=save, column=block.hidden_column)
