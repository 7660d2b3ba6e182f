"""Finds a table of n-gram embeddings among a checkpoint's tensors, whichever tool wrote it."""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend.memory import BF16
from ..backend.operands import NVFP4_GROUP
from ..backend.stream_ops import NGRAM_TOKENS, RecordFormat
from ..errors import ModelError
from .files import place_in_file
from .ngram_table import Extent, HashConstants, Plane, Shard, StoredTable
from .readers import FLOATS, checked_tensor
from .stored import E2M1_VALUES, E4M3

Tensors = Mapping[str, NDArray[Any]]

_FORMATS = {BF16: RecordFormat.BF16, E4M3: RecordFormat.FP8, np.dtype(np.uint8): RecordFormat.FOUR_BITS}
_CODES = ("weight", "weight_packed")  # the second is compressed-tensors'
_DIVISOR = "weight_global_scale"


def read_hash_constants(tensors: Tensors, module: str, heads: int) -> HashConstants | None:
    counts = {"layer_multipliers": NGRAM_TOKENS, "ngram_heads_vocab_sizes": heads, "ngram_heads_offsets": heads}
    if not any(f"{module}.{name}" in tensors for name in counts):
        return None
    found = (checked_tensor(tensors, f"{module}.{name}", (np.dtype(np.int64),), (n,)) for name, n in counts.items())
    return HashConstants(*(tuple(tensor.tolist()) for tensor in found))


def read_table(tensors: Tensors, module: str, entries: int, width: int) -> StoredTable:
    """From `module.shard_0` onwards, or from the module itself."""

    def codes_of(shard: str) -> str | None:
        return next((f"{shard}.{part}" for part in _CODES if f"{shard}.{part}" in tensors), None)

    numbered = (codes_of(f"{module}.shard_{index}") for index in count())
    names = list(filter(None, takewhile(bool, numbered))) or [codes_of(module) or f"{module}.shard_0.weight"]
    dtype = checked_tensor(tensors, names[0], tuple(_FORMATS)).dtype
    format = _FORMATS[dtype]
    shards = tuple(_shard(tensors, module, name, dtype, width) for name in names)
    table = StoredTable(format, width, shards, tuple(E2M1_VALUES.tolist()) if format is RecordFormat.FOUR_BITS else ())
    check_shards(table, entries, module)
    return table


def check_shards(table: StoredTable, entries: int, name: str) -> None:
    *whole, last = (shard.entries for shard in table.shards)
    if len(set(whole)) > 1 or last > table.shard_entries:
        raise ModelError(f"the shards of {name} must have equal numbers of rows, but for a shorter last one")
    if table.entries < entries:
        found = f"{name} has {table.entries:,} rows in {len(table.shards)} shards"
        raise ModelError(f"{found}, but its hash needs {entries:,}; a shard may be missing")


def _shard(tensors: Tensors, table: str, codes: str, dtype: np.dtype[Any], width: int) -> Shard:
    module, format = codes.rpartition(".")[0], _FORMATS[dtype]
    rows = max((*tensors[codes].shape, 1)[0], 1)
    if format is RecordFormat.FOUR_BITS:
        scales = checked_tensor(tensors, f"{module}.weight_scale", (E4M3,), (rows, width // NVFP4_GROUP))
        planes, factors = (
            [checked_tensor(tensors, codes, (dtype,), (rows, width // 2)), scales],
            ["weight_scale_2", _DIVISOR],
        )
    else:
        planes, factors = [checked_tensor(tensors, codes, (dtype,), (rows, width))], ["weight_scale", "weight_scale_2"]
    factor = 1.0 if format is RecordFormat.BF16 else _factor(tensors, [module, table], factors)
    return Shard(rows, factor, tuple(map(_plane, planes)))


def _factor(tensors: Tensors, owners: list[str], parts: list[str]) -> float:
    """The shard's own, or else the whole table's."""
    names = (f"{owner}.{part}" for owner in owners for part in parts)
    name = next((name for name in names if name in tensors), f"{owners[-1]}.{parts[0]}")
    value = checked_tensor(tensors, name, FLOATS, (1,), (), (1, 1)).astype(np.float32).item()
    if not np.finfo(np.float32).tiny <= value < np.inf:
        raise ModelError(f"{name} must be a positive number, not {value}")
    return float(1 / value if name.endswith(_DIVISOR) else value)


def _plane(tensor: NDArray[Any]) -> Plane:
    row_bytes = tensor.nbytes // len(tensor)
    return Plane((Extent(*place_in_file(tensor), tensor.nbytes),), row_bytes, 1, row_bytes)
