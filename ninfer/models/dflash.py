"""DFlash and DFlash2: small models that guess a whole block of tokens in one pass.

The block is the last known token followed by masks, and each mask's row predicts the token at its own position. The
rows attend to one another and to a context, whose keys and values are made from some of the target's hidden states.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..backend import ops
from ..backend.memory import BF16, Tensor
from ..backend.operands import MAX_WIDTH, PAGE_TOKENS, Batch, Format, Matrix
from ..backend.program import Program
from ..errors import ModelError
from ..weights.loader import Loader
from ..weights.source import Source
from .config import Config
from .decoder import Decoder
from .dflash2 import Additions
from .drafter import Drafter, Drafting, Room, narrowed
from .layers import Attention, DenseLayer, State
from .parts import Parts
from .streams import StreamDecoder

Kind = Literal["dflash", "dflash2"]

_KINDS: dict[str, Kind] = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2"}


def kind_of(source: Source) -> Kind:
    for name, kind in _KINDS.items():
        if source.config.get("architectures") == [name]:
            return kind
    raise ModelError(f"{source.name} is not a drafter: the architecture in its config must be {' or '.join(_KINDS)}")


def build(source: Source, loader: Loader, target: Decoder, quantize: Format | None) -> Drafter:
    kind = kind_of(source)
    try:
        config = Config(source.config).overlaid("dflash_config").with_defaults(head_dim=128)
        _check_fit(config, target)  # before the weights are downloaded
        return _build(kind, Parts(config, loader.reading(source.open_checkpoint(), quantize), target.formats), target)
    except ModelError as error:
        raise ModelError(f"the drafter {source.name}: {error}") from error


def _check_fit(config: Config, target: Decoder) -> None:
    def refuse(key: str, reason: str) -> ModelError:
        return ModelError(f"it was made for another model: its {key} is {config.get(key, 'missing')}, but {reason}")

    def is_below(value: object, limit: int) -> bool:
        return type(value) is int and 0 <= value < limit

    if isinstance(target, StreamDecoder):
        raise ModelError("it reads one residual stream, but this model has several; use --spec mtp")
    tokens, hidden = target.embedding.outputs, target.embedding.inputs
    for key, size in {"hidden_size": hidden, "vocab_size": tokens, "num_target_layers": target.blocks}.items():
        if config.size(key) != size:
            raise refuse(key, f"this model needs {size}")
    # Not the last block: transformers, which drafters are trained with, has that one only after the final norm.
    taps = config.get("target_layer_ids")
    if not isinstance(taps, list) or not taps or not all(is_below(tap, target.blocks - 1) for tap in taps):
        raise refuse("target_layer_ids", f"must list layers from 0 to {target.blocks - 2}")
    if not is_below(config.get("mask_token_id"), tokens):
        raise refuse("mask_token_id", f"must be from 0 to {tokens - 1}")


def _build(kind: Kind, parts: Parts, target: Decoder) -> "DFlash":
    config = parts.config
    config.choice("input_embedding_scale", 1)
    config.choice("output_multiplier", 1)
    config.choice("final_logit_softcapping", 0)
    if config.size("block_size", MAX_WIDTH) < 2:
        raise ModelError("config.json: block_size must be at least 2")
    if config.get("layer_types") is None:
        config.choice("use_sliding_window", False)

    layers: list[DenseLayer] = []
    for index, layer_type in enumerate(parts.layer_types("full_attention", "sliding_attention")):
        block = f"layers.{index}"
        layers += [_attention(parts, block, target, sliding=layer_type == "sliding_attention"), parts.mlp(block)]
    taps = config.get("target_layer_ids")
    return DFlash(
        kind,
        usual_drafts=min(config.size("block_size", MAX_WIDTH), MAX_WIDTH) - 1,
        embedding=target.embedding,
        mask_token=config.get("mask_token_id"),
        taps=taps,
        fc=parts.loader.linear("fc", parts.hidden, len(taps) * parts.hidden),
        hidden_norm=parts.norm("hidden_norm", parts.hidden),
        layers=layers,
        norm=parts.norm("norm", parts.hidden),
        eps=parts.eps,
        additions=Additions.build(parts) if kind == "dflash2" else None,
    )


def _attention(parts: Parts, block: str, target: Decoder, *, sliding: bool) -> Attention:
    layer = parts.attention(block, head_norms=True, queries_apart=True)
    # Unless the config says otherwise, sliding layers are causal and full ones are not, as in the authors' package.
    heads = replace(layer.heads, bidirectional=not parts.config.choice("is_causal", sliding, not sliding))
    if sliding:
        parts.config.choice("use_sliding_window", True)
        window = min(parts.config.size("sliding_window"), target.max_positions + MAX_WIDTH)
        heads = replace(heads, window=window, ring_pages=-(-(window + 2 * MAX_WIDTH) // PAGE_TOKENS))
    return replace(layer, heads=heads)


@dataclass(frozen=True)
class DFlash:
    kind: Kind
    usual_drafts: int
    embedding: Matrix  # the target's
    mask_token: int
    taps: Sequence[int]  # the target's blocks, in the order of fc's inputs
    fc: Matrix
    hidden_norm: Tensor
    layers: Sequence[DenseLayer]
    norm: Tensor
    eps: float
    additions: Additions | None

    most_drafts = MAX_WIDTH - 1

    @property
    def stateful(self) -> Sequence[DenseLayer]:
        return self.layers

    def reserve(self, room: Room, states: Sequence[State]) -> Drafting:
        return _Drafting(self, room, states)


class _Drafting:
    def __init__(self, model: DFlash, room: Room, states: Sequence[State]) -> None:
        self._model = model
        self._room = room
        self._states = states
        self._buffers = room.activations_for(model.layers)
        self._batch = room.reserve_batch(room.width)
        self._tapped = room.arena.reserve((room.rows, model.fc.inputs), BF16)
        self._additions = model.additions.reserve(room.arena, self._batch.rows.shape[0]) if model.additions else None

    def tap(self, program: Program, block: int, residual: Tensor) -> None:
        for index, tapped_block in enumerate(self._model.taps):
            if tapped_block == block:
                ops.norm(program, residual, [], self._tapped, column=index * residual.shape[1])

    def observe(self, program: Program, batch: Batch) -> None:
        """Rejected rows are cached too. They lie where the next block will, which overwrites them or ends earlier."""
        model, step = self._model, self._buffers.pass_of(program, batch)
        ops.set_linear(program, self._tapped[: batch.rows.shape[0]], model.fc, step.residual, model.hidden_norm)
        for layer, state in zip(model.layers, self._states, strict=True):
            if isinstance(layer, Attention):
                layer.append(step, state)

    def draft(self, program: Program, members: Tensor, count: int) -> None:
        model, room, batch = self._model, self._room, narrowed(self._batch, members.shape[0], count + 1)
        step = self._buffers.pass_of(program, batch)
        first_norm, *next_norms = [*(layer.norm for layer in model.layers), model.norm]

        ops.begin_step(program, batch, room.lanes, members=members, mask_token=model.mask_token)
        ops.embed(program, batch, model.embedding, step.residual, first_norm)
        for index, (layer, state, next_norm) in enumerate(zip(model.layers, self._states, next_norms, strict=True)):
            if self._additions:
                self._additions.record_convolved(index, layer, step, state, next_norm)
            else:
                layer.record(step, state, next_norm)
        logits = room.head.record(program, step.residual.normed, self._buffers.logits, model.eps)
        if self._additions:
            self._additions.select(step, logits, room.lanes, model.eps)
        else:
            ops.draft(program, batch, logits, room.lanes, skipped_rows=1)
