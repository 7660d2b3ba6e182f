"""The device memory that a model needs, worked out without a GPU and without allocating any."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend.device import Device
from ..backend.memory import BF16
from ..backend.operands import CONV_WIDTH, PAGE_TOKENS, Encoding, Format
from ..backend.stream_ops import RecordFormat
from ..cache.layout import Layout
from ..cache.pool import pages_for
from ..engine.offloading import lay_out_offload
from ..engine.options import CHOICES, EngineOptions
from ..engine.scheduler import Limits
from ..engine.speculation import NO_DRAFTS, Strategy, with_drafter
from ..engine.workspace import Workspace, lay_out_state
from ..errors import ModelError
from ..models import vision
from ..models.architectures import builder_for
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.formats import StateFormats
from ..models.layers import Attention
from ..weights.checkpoint import Checkpoint
from ..weights.loader import Loader, Tables
from ..weights.matrices import MatrixSource, Noise, Quantized
from ..weights.ngram_table import HashConstants, Shard, StoredTable
from ..weights.source import Source
from .listing import Entry

CHUNK = 1024  # the engine takes a larger one only from memory that it has to spare


@dataclass(frozen=True)
class Offloaded:
    """Bytes, with the routed experts off the device and no cache of them."""

    weights: int
    windows: int
    host: int  # the experts, of which the disk can hold most, and an embedding that is not also the head


@dataclass(frozen=True)
class Needs:
    """Bytes, for one lane. None is unknown."""

    weights: int | None
    state: int
    buffers: int | None
    kv_per_token: dict[str, int]  # by --kv-dtype
    drafter: str | None = None  # whose memory is included
    offloaded: Offloaded | None = None  # of a mixture
    tower: int | None = None  # what --vision adds to the weights


class Hollow:
    """Stands in for a checkpoint of which only the headers are known."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._formats = {entry.name: Format.__members__.get(entry.format, Format.BF16) for entry in entries}

    def __contains__(self, module: str) -> bool:
        return module in self._formats

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return np.zeros(shape, np.float32)

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource:
        if module not in self:
            raise ModelError(f"the checkpoint has no tensor {module}.weight")
        noise, format = Noise(inputs, 0, 0), self._formats[module]
        return noise if format is Format.BF16 else Quantized(noise, Encoding.of(format))

    def hash_constants(self, module: str, heads: int) -> HashConstants | None:
        return None

    def ngram_table(self, module: str, entries: int, width: int) -> StoredTable:
        """Its format has no bearing on the device's memory."""
        return StoredTable(RecordFormat.FP8, width, (Shard(entries, 1.0, ()),), seed=0)


def as_laid_out(config: Config, checkpoint: Checkpoint, options: EngineOptions, device: Device) -> Needs:
    """By the engine's own code, with the drafter that it would pick."""
    quantize, embedding, head = (
        Format[name.upper()] if name else None
        for name in (options.quantize, options.quantize_embedding, options.quantize_head)
    )

    def lay_out(loader: Loader) -> tuple[Decoder, Strategy]:
        model = builder_for(config)(config, loader, StateFormats.named("bf16", options.linear_state_dtype))
        return model, with_drafter(None, config, loader, model, options, model.head.outputs) or NO_DRAFTS

    loader = Loader(device, checkpoint, quantize, Tables(embedding, head))
    model, strategy = lay_out(loader)
    layout, drafter = lay_out_state(model, strategy.speculation), strategy.speculation.drafter
    parts = [*model.layers, *(drafter.stateful if drafter else ())]
    paged = [part for part in parts if isinstance(part, Attention) and part.paged_bytes]
    kv_per_token = {kv_dtype: _kv_per_token(paged, kv_dtype) for kv_dtype in CHOICES["kv_dtype"]}

    limits = Limits(1, CHUNK, pages_for(CHUNK + strategy.speculation.width), CHUNK, CHUNK, strategy.kinds)
    workspace = Workspace(device, model, limits, model.head.outputs, strategy.speculation)
    state = layout.slots.block_bytes
    buffers = workspace.arena.nbytes - state - limits.pages * layout.pages.block_bytes
    offloaded = None
    if model.mixtures:
        lean = loader.afresh(Tables(embedding, head, embedding_on_host=True), offloads=True)
        windows = lay_out_offload(device, lay_out(lean)[0], limits, options).layout.arena.nbytes
        experts = sum(len(layer.routed) * layer.routed.expert_bytes for layer in model.mixtures)
        offloaded = Offloaded(lean.arena.nbytes, windows, experts + lean.host_arena.nbytes)
    return Needs(loader.arena.nbytes, state, buffers, kv_per_token, drafter.kind if drafter else None, offloaded)


def tower_bytes(source: Source, checkpoint: Checkpoint, device: Device) -> int | None:
    """None if there is no tower that NInfer runs."""
    loader = Loader(device, checkpoint)
    try:
        vision.build(source, loader)
    except ModelError:
        return None
    return loader.arena.nbytes


def _kv_per_token(layers: Iterable[Attention], kv_dtype: str) -> int:
    formats = StateFormats.named(kv_dtype, "fp32")
    pages = (
        replace(layer, heads=replace(layer.heads, key_format=formats.keys, value_format=formats.values)).paged_bytes
        for layer in layers
    )
    return Layout(pages).block_bytes // PAGE_TOKENS


def as_estimated(config: Config, weights: int | None) -> Needs:
    """For a model that cannot be laid out: any stack of attention and delta-rule layers, by its config alone."""
    depth, interval = config.size("num_hidden_layers"), config.size("full_attention_interval", 1)
    kinds: Any = config.get("layer_types")
    recurrent = kinds.count("linear_attention") if isinstance(kinds, list) else depth - depth // interval
    query_heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", query_heads)
    head_size = config.size("head_dim", config.size("hidden_size") // query_heads)
    kv_per_token = {}
    for kv_dtype in CHOICES["kv_dtype"]:
        formats = StateFormats.named(kv_dtype, "fp32")
        page = PAGE_TOKENS * kv_heads * (formats.keys.vector_bytes(head_size) + formats.values.vector_bytes(head_size))
        kv_per_token[kv_dtype] = max(depth - recurrent, 0) * Layout([page]).block_bytes // PAGE_TOKENS
    return Needs(weights, recurrent * _delta_state(config) if recurrent else 0, None, kv_per_token)


def _delta_state(config: Config) -> int:
    key_size = config.size("linear_key_head_dim")
    values = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
    channels = 2 * config.size("linear_num_key_heads") * key_size + values
    return key_size * values * np.dtype(np.float32).itemsize + CONV_WIDTH * channels * int(BF16.itemsize)
