"""Reads a model folder's JSON and safetensors files, trusting nothing in them."""

import json
import math
import mmap
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"U{bits}": f"u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100 << 20  # the format's own limit


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return value


def shard_names(folder: Path) -> list[str]:
    """The files that hold the folder's weights."""
    if not (folder / INDEX).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(f"{folder / INDEX} has no valid weight_map")
    names = sorted(set(shards.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{folder / INDEX} names {name}, which is outside the model's folder")
    return names


def map_tensors(folder: Path) -> dict[str, NDArray[Any]]:
    """Every tensor of every shard, as a view of its file."""
    return {name: tensor for shard in shard_names(folder) for name, tensor in _map_file(folder / shard).items()}


def _map_file(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path} is empty") from error

    header_bytes = int.from_bytes(content[:_LENGTH_BYTES], "little")
    if header_bytes > _LONGEST_HEADER:
        raise ModelError(f"{path} is not a safetensors file")
    start = _LENGTH_BYTES + header_bytes

    def require_length(needed: int) -> None:
        if len(content) < needed:
            raise ModelError(f"{path} is truncated: it has {len(content):,} bytes and needs at least {needed:,}")

    require_length(start)
    try:
        header = json.loads(content[_LENGTH_BYTES:start])
        header.pop("__metadata__", None)
        require_length(start + max((entry["data_offsets"][1] for entry in header.values()), default=0))
        data = np.frombuffer(content, np.uint8)[start:]
        return {name: _view(data, name, entry) for name, entry in header.items()}
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ModelError(f"{path} has a damaged header: {error}") from error


def _view(data: NDArray[np.uint8], name: str, entry: dict[str, Any]) -> NDArray[Any]:
    if entry["dtype"] not in DTYPES:
        raise ModelError(f"the tensor {name} has the unsupported type {entry['dtype']}")
    dtype, shape, (begin, end) = np.dtype(DTYPES[entry["dtype"]]), entry["shape"], entry["data_offsets"]
    if min(begin, *shape, 0) < 0 or end - begin != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the offsets of {name} do not match its shape")
    return np.ndarray(shape, dtype, data, begin)
