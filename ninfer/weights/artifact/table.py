"""An artifact's table of n-gram embeddings, and the constants of its hash."""

import numpy as np

from ...backend.stream_ops import NGRAM_TOKENS, RecordFormat
from ...errors import ModelError
from ..ngram_reader import check_shards
from ..ngram_table import HashConstants, Plane, Shard, StoredTable
from .container import Artifact, Payload
from .directory import Binding, Part
from .layouts import PAGE, PAGED_NF4, planes_of

_CONSTANTS = "ple_hash_controls"
_NF4_VALUES = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def hash_constants_of(artifact: Artifact, heads: int) -> HashConstants:
    """They cannot be derived, since an artifact's config leaves out the seed and the sizes' base."""
    content, count = artifact.read(_CONSTANTS), NGRAM_TOKENS + 2 * heads
    if content is None or len(content) != 8 * count:
        raise ModelError(f"{artifact.path} must have the resource {_CONSTANTS}, with {count} 64-bit integers")
    pieces = np.split(np.frombuffer(content, "<i8"), [NGRAM_TOKENS, NGRAM_TOKENS + heads])
    return HashConstants(*(tuple(piece.tolist()) for piece in pieces))


def table_of(payload: Payload, name: str, binding: Binding, entries: int, width: int) -> StoredTable:
    shards = tuple(_shard(payload, name, part, width) for part in binding.parts)
    table = StoredTable(RecordFormat.FOUR_BITS, width, shards, _NF4_VALUES)
    check_shards(table, entries, payload.artifact.place_of(name))
    return table


def _shard(payload: Payload, name: str, part: Part, width: int) -> Shard:
    tensor, place = part.object, payload.artifact.place_of(name)
    payload.require(tensor, name)
    if tensor.format != PAGED_NF4:
        raise ModelError(f"{place} has the format {tensor.format!r}, but must be {PAGED_NF4}")
    assert tensor.shape is not None
    if tensor.shape[1] != width or part.end - part.begin != tensor.elements:
        raise ModelError(f"{place} must be whole objects of {width} columns, unlike {tensor.id!r} {list(tensor.shape)}")
    paged_bytes = planes_of(tensor.format, tensor.layout, tensor.shape).divisors
    divisor = float(payload.bytes_at(tensor.offset + paged_bytes, 4).view(np.float32)[0])
    if not np.finfo(np.float32).tiny <= divisor < np.inf:
        raise ModelError(f"{place} has a divisor that is not a positive number")
    row_bytes = RecordFormat.FOUR_BITS.record_bytes(width)
    plane = Plane(payload.extents(tensor.offset, paged_bytes), row_bytes, PAGE // row_bytes, PAGE)
    return Shard(tensor.shape[0], 1 / divisor, (plane,))
