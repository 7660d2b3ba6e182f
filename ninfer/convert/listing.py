"""What a model's files hold, from their headers alone, whether or not NInfer runs its architecture."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.operands import Format
from ..errors import ModelError
from ..weights.artifact import layouts
from ..weights.artifact.directory import Directory
from ..weights.files import DTYPES
from ..weights.stored import E4M3
from .schemes import outlines
from .survey import Survey

# The first match counts. Each covers the names of both Hugging Face checkpoints and artifacts.
_PARTS = {
    "vision": r"(^|\.)visual\.|^vision",
    "MTP": r"^mtp\b",
    "DFlash drafter": r"^dflash/",
    "DFlash2 drafter": r"^dflash2/",
    "proposal head": r"^proposal/",
    "embedding": r"embed_tokens|token_embedding",
    "head": r"lm_head|output_head",
    "n-gram table": r"ple_embedding|ple/table",
    "connections": r"hyper_connection|_hc/",
    "experts": r"\bexperts\b",
    "delta rule": r"linear_attn|/gdn/",
    "attention": r"self_attn|/attention/",
    "MLP": r"\b(mlp|moe)\b",
    "other": r"",
}
_TYPE_NAMES = {"bfloat16": "BF16", "float16": "FP16", "float32": "FP32", "float8_e4m3fn": "FP8"}
_ARTIFACT_FORMATS = {
    layouts.ROW_FP8: Format.FP8.name,
    layouts.BLOCK_FP8: Format.FP8_GROUPS.name,
    layouts.PAGED_NF4: "NF4",
    **{name: f"INT{bits}" for name, (bits, _) in layouts.INTEGERS.items()},
}
_WORD_BITS = 32


class Entry(NamedTuple):
    """A matrix with its scales, or any other tensor."""

    name: str
    format: str
    nbytes: int

    @property
    def part(self) -> str:
        return next(part for part, pattern in _PARTS.items() if re.search(pattern, self.name))


def modules_of(names: Iterable[str]) -> dict[str, list[str]]:
    modules = defaultdict(list)
    for name in names:
        modules[name.rpartition(".")[0]].append(name)
    return modules


def of_tensors(tensors: Mapping[str, NDArray[Any]], config: Mapping[str, Any]) -> Iterator[Entry]:
    for module, names in modules_of(tensors).items():
        parts = {name.rpartition(".")[2]: tensors[name] for name in names}
        if format := _quantized_format(parts, config):
            yield Entry(module, format, sum(tensor.nbytes for tensor in parts.values()))
            continue
        for name in names:
            type_name = tensors[name].dtype.name
            yield Entry(
                name.removesuffix(".weight"), _TYPE_NAMES.get(type_name, type_name.upper()), tensors[name].nbytes
            )


def of_artifact(directory: Directory) -> Iterator[Entry]:
    """Bytes that several parameters share count for the first."""
    seen = set()
    for name, binding in directory.bindings.items():
        for part in binding.parts:
            stored = part.object
            if (stored.id, part.begin) not in seen:
                seen.add((stored.id, part.begin))
                nbytes = stored.nbytes * (part.end - part.begin) // max(stored.elements, 1)
                yield Entry(name, _ARTIFACT_FORMATS.get(stored.format, stored.format.upper()), nbytes)


def of_survey(found: Survey) -> Iterator[Entry]:
    """A random model has no files, so these are the sizes that they would have."""
    for module, (matrix, inputs) in found.matrices.items():
        for source, first, last in matrix.runs:
            tensors = outlines(source.encoding, last - first, inputs).values()
            yield Entry(module, source.encoding.format.name, sum(tensor.nbytes for tensor in tensors))
    yield from (Entry(module, table.format.name, table.nbytes) for module, table in found.tables.items())
    yield from (Entry(name, "FP32", values.nbytes) for name, values in found.arrays.items())


def hub_tensors(repository: str, revision: str) -> dict[str, NDArray[Any]]:
    """Zeros of the right types and shapes, which take no memory. Only the files' headers are downloaded."""
    from huggingface_hub import get_safetensors_metadata  # slow to import

    try:
        files = get_safetensors_metadata(repository, revision=revision).files_metadata.values()
        return {
            name: np.broadcast_to(np.zeros((), DTYPES[tensor.dtype]), tensor.shape)
            for file in files
            for name, tensor in file.tensors.items()
        }
    except Exception as error:  # the client passes on the errors of several HTTP libraries
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot fetch the headers of {repository}: {reason}") from error


def _quantized_format(parts: Mapping[str, NDArray[Any]], config: Mapping[str, Any]) -> str | None:
    """Anything that is not understood is listed as its bare tensors."""
    codes = parts.get("weight_packed", parts.get("weight", parts.get("qweight")))
    scales = parts.get("weight_scale", parts.get("weight_scale_inv", parts.get("scales")))
    if codes is None or scales is None or codes.ndim < 2 or not codes.size or not scales.size:
        return None
    if codes.dtype == E4M3:
        return (Format.FP8 if scales.ndim < 2 or scales.shape[1:] == (1,) else Format.FP8_GROUPS).name
    if codes.dtype == np.uint8 and scales.dtype == E4M3:
        return Format.NVFP4.name
    if codes.dtype == np.int8:
        return Format.INT8.name
    if "qzeros" in parts:
        return f"INT{parts['qzeros'].size * _WORD_BITS // scales.size}"
    shape = parts.get("weight_shape")
    if codes.dtype != np.int32 or shape is None or shape.shape != (2,) or shape.dtype.kind != "i":
        return None
    if shape[1] > 0:
        return f"INT{codes.shape[-1] * _WORD_BITS // int(shape[1])}"
    return _declared_integers(config, codes.size * _WORD_BITS // scales.size)


def _declared_integers(config: Mapping[str, Any], bits_in_group: int) -> str | None:
    """A header leaves open whether a group is of many narrow codes or of fewer wide ones."""
    try:
        declared = [group["weights"] for group in config["quantization_config"]["config_groups"].values()]
        for weights in (weights for weights in declared if weights["type"] == "int"):
            if weights.get("group_size") in (None, -1, bits_in_group // weights["num_bits"]):
                return f"INT{weights['num_bits']}"
    except (LookupError, TypeError, AttributeError, ZeroDivisionError):
        pass
    return None
