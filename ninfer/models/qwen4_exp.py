"""Qwen3.8-Flash-Next: Qwen3.5's mixture of experts on four streams, with sparse attention and an n-gram embedding."""

import json

from ..backend.stream_ops import STREAMS, WIDEST_STREAM
from ..errors import ModelError
from ..weights.loader import Loader
from . import qwen3_5, qwen3_5_moe
from .config import Config
from .formats import UNQUANTIZED, StateFormats
from .layers import Layer
from .ngram_parts import ngram_layer
from .rope import max_positions
from .sparse_attention import sparse_attention
from .streams import Connection, StreamDecoder, StreamParts

MODEL_TYPES = ("qwen4_exp", "qwen4_exp_text")

_SPARSE = ("full_attention", "qwen_sparse_attention", "indexed_attention")  # in the release, re-saves and artifacts


def parts_of(config: Config, loader: Loader, formats: StateFormats) -> StreamParts:
    config.choice("hc_count", STREAMS)
    config.at_most("hidden_size", WIDEST_STREAM)
    config.choice("output_gate_type", "silu", "swish", "sigmoid")
    return qwen3_5.family_parts(StreamParts, config, loader, formats)


def build(config: Config, loader: Loader, formats: StateFormats = UNQUANTIZED) -> StreamDecoder:
    parts = parts_of(config, loader, formats)
    kinds = parts.layer_types("linear_attention", *_SPARSE, default=qwen3_5.usual_layer_types(parts))
    ngram_blocks = _ngram_blocks(config, parts.depth)
    layers: list[Layer] = []
    connections: list[Connection] = []
    for index, kind in enumerate(kinds):
        block = f"{parts.root}.layers.{index}"
        if index in ngram_blocks:
            layers.append(ngram_layer(parts, block))
        mixer = sparse_attention if kind in _SPARSE else qwen3_5.delta_net
        connections += parts.connections(block)
        layers += [mixer(parts, block), qwen3_5_moe.mixture(parts, block)]
    connections.append(parts.final_connection(parts.root))
    embedding, head = parts.embedding_and_head()
    return StreamDecoder(embedding, layers, *parts.no_norm, head, max_positions(parts.config), formats, connections)


def _ngram_blocks(config: Config, depth: int) -> list[int]:
    """Counted from 0, where the config counts from 1."""
    ids = config.get("ple_layer_ids", [])
    if not isinstance(ids, list) or len(ids) > 1 or not all(type(id) is int and 1 <= id <= depth for id in ids):
        wanted = f"at most one layer, from 1 to {depth}"
        raise ModelError(f"config.json: ple_layer_ids = {json.dumps(ids)} is not supported; it must list {wanted}")
    return [id - 1 for id in ids]
