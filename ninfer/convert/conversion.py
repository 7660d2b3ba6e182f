"""From a source to a compressed-tensors folder: what becomes of each tensor, and the files beside them."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..backend.device import Device
from ..backend.memory import BF16
from ..backend.operands import INTEGER_GROUPS, Encoding, Format
from ..errors import ModelError
from ..models import qwen4_exp
from ..models.config import Config
from ..models.vision_config import VisionConfig
from ..weights.files import map_tensors
from ..weights.matrices import NEVER_QUANTIZED, Stacked
from ..weights.source import Source
from .companions import companions
from .destination import new_folder
from .items import Copied, Encoded, Weights
from .listing import modules_of
from .rounding import Rounder
from .schemes import pattern_of, quantization_config
from .shards import Item, Outline, Shards
from .survey import Survey, survey

log = logging.getLogger("ninfer")

SHARD_BYTES = 4 << 30
USUAL_GROUPS = {Format.INT4: 64, Format.INT8: 128}
_HEAD = "lm_head"
_TOWER = "visual."
_LEFT_ALONE = ("re:^mtp.*", r"re:.*visual\..*")
_FUSED = re.compile(r"\.(?:([qkv]_proj)|(gate_proj|up_proj)|(in_proj_qkv|in_proj_z))$")
_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_CALIBRATION = re.compile(r"\.(input|output|activation|[qkv])_(global_)?(scale|zero_point)\w*$")  # of activations
_WRITTEN_AS = {Format.FP8_GROUPS: Format.FP8, Format.INT5: Format.INT8, Format.INT6: Format.INT8}


@dataclass(frozen=True)
class Recipe:
    format: Format
    head: Format | None = None  # as near to the source's as can be written, here and in the next
    embedding: Format | None = None
    group: int | None = None  # of integers
    search: bool = True
    shard_bytes: int = SHARD_BYTES


def convert(source: Source, recipe: Recipe, folder: Path, device: Device) -> int:
    """Returns the size of the weights."""
    if Config.of_text_model(source.config).get("model_type") in qwen4_exp.MODEL_TYPES:  # before any download
        raise ModelError(
            f"{source.name} cannot be converted, since compressed-tensors has no layout for its n-gram table; "
            "run an NVFP4 build of it, and round the dense matrices at load with --quantize fp8"
        )
    found = survey(source, device)
    rounder = Rounder(device, search=recipe.search)
    matrices = _matrices(found, recipe, rounder)
    others = [*_small_tensors(found), *_tower(source, found, rounder), *_other_tensors(source, found)]
    shards = Shards([*matrices, *others], recipe.shard_bytes)
    if drafters := source.drafters():
        log.info(
            "The checkpoint has no place for %s; --draft-model %s still finds that", ", ".join(drafters), source.path
        )
    files = companions(source) | {"config.json": _config(source, matrices)}

    with new_folder(folder, shards.nbytes + sum(map(len, files.values()))) as partial_folder:
        with tqdm(desc="Converting", total=shards.nbytes, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for written in shards.write(partial_folder):
                bar.update(written)
        for name, content in files.items():  # the config last, since nothing takes a folder without one for a model
            (partial_folder / name).write_bytes(content)
    return shards.nbytes


def _matrices(found: Survey, recipe: Recipe, rounder: Rounder) -> list[Encoded]:
    matrices = {module: matrix for module, matrix in _by_expert(found) if _TOWER not in module}
    embedding = next(module for module in matrices if module.endswith("embed_tokens"))
    tables = {embedding: recipe.embedding or _nearest(matrices[embedding][0])}
    if _HEAD in matrices:
        tables[_HEAD] = recipe.head or _nearest(matrices[_HEAD][0])
    elif untied := recipe.head or recipe.embedding:
        log.info("The head is no longer tied to the embedding, since other engines cannot tie quantized ones")
        matrices[_HEAD], tables[_HEAD] = matrices[embedding], untied
    else:
        tables[embedding] = Format.BF16

    fused: defaultdict[object, list[Weights]] = defaultdict(list)
    items = []
    for module, (matrix, inputs) in matrices.items():
        spared = module.startswith("mtp.") or module.endswith(NEVER_QUANTIZED)
        format = tables.get(module, Format.BF16 if spared else recipe.format)
        kind = _FUSED.search(module)
        family = fused[(module[: kind.start()], kind.lastindex) if kind else module]
        family.append(Weights(module, matrix, inputs, rounder))
        items.append(Encoded(family[-1], _encoding(format, inputs, recipe), family))

    stored = {encoding.format for item in items for encoding in item.weights.matrix.encodings}
    if stored != {Format.BF16}:
        log.warning("The source is quantized already, so errors add up; its BF16 original would convert better")
    return items


def _by_expert(found: Survey) -> Iterator[tuple[str, tuple[Stacked, int]]]:
    """compressed-tensors has a module for each expert, so fused ones are taken apart."""
    for module, (matrix, inputs) in found.matrices.items():
        mlp, fused, kind = module.partition(".experts.")
        if not fused or kind not in _FUSED_EXPERTS:
            yield module, (matrix, inputs)
            continue
        router, _ = found.matrices[f"{mlp}.gate"]
        names = [f"{mlp}.experts.{index}.{piece}" for index in range(router.rows) for piece in _FUSED_EXPERTS[kind]]
        rows = matrix.rows // len(names)
        for index, name in enumerate(names):
            yield name, (Stacked(tuple(matrix.between(index * rows, (index + 1) * rows))), inputs)


def _nearest(matrix: Stacked) -> Format:
    widest = max((encoding.format for encoding in matrix.encodings), key=lambda format: format.bits)
    return _WRITTEN_AS.get(widest, widest)


def _encoding(format: Format, inputs: int, recipe: Recipe) -> Encoding:
    """compressed-tensors has no short last group, so a width that the wish does not divide gets a smaller one."""
    if not format.has_integer_codes:
        return Encoding(format)
    wish = recipe.group or USUAL_GROUPS[format]
    groups = [group for group in INTEGER_GROUPS if group <= wish and inputs % group == 0]
    return Encoding(format, max(groups)) if groups else Encoding(Format.BF16)


def _small_tensors(found: Survey) -> Iterator[Item]:
    """In BF16 where that changes nothing."""
    for name, values in found.arrays.items():
        exact = np.array_equal(values.astype(BF16).astype(np.float32), values)
        yield _copied(name, values.astype(BF16) if exact else values)


def _tower(source: Source, found: Survey, rounder: Rounder) -> Iterator[Item]:
    """The vision tower's matrices, in BF16."""
    for module, (matrix, inputs) in found.matrices.items():
        if _TOWER in module:
            shape: tuple[int, ...] = matrix.rows, inputs
            if module.endswith("patch_embed.proj"):
                patching = VisionConfig.of(source).patching
                shape = matrix.rows, 3, patching.frames, patching.size, patching.size
            yield Copied(f"{module}.weight", Outline(BF16, shape), Weights(module, matrix, inputs, rounder).whole)


def _other_tensors(source: Source, found: Survey) -> Iterator[Item]:
    """What the engine did not ask for, such as a vision tower that it cannot run."""
    tensors = map_tensors(source.folder) if source.folder else {}
    shapes = source.tensor_shapes()
    for module, names in modules_of(shapes).items():
        if module in found.matrices or module == _HEAD:  # a tied head may be stored all the same
            continue
        for name in names:
            if name in found.arrays or name in found.matrices or _CALIBRATION.search(name):
                continue
            if source.folder is None:
                yield Copied(name, Outline(BF16, shapes[name]), partial(found.checkpoint.array, name, shapes[name]))
            elif name.endswith(("weight_scale", "weight_scale_inv", "qweight")):
                raise ModelError(f"{module} is quantized, and not a part that NInfer can convert")
            else:
                yield _copied(name, tensors[name])


def _copied(name: str, values: NDArray[Any]) -> Copied:
    return Copied(name, Outline(values.dtype, values.shape), lambda: values)


def _config(source: Source, matrices: list[Encoded]) -> bytes:
    encodings = {item.weights.module: item.encoding for item in matrices}
    quantized = {module: encoding for module, encoding in encodings.items() if encoding.format is not Format.BF16}
    if not quantized:
        raise ModelError(f"no matrix of {source.name} has a multiple of {INTEGER_GROUPS[0]} inputs, as integers need")
    plain = [module for module in {*encodings, _HEAD} - set(quantized) if not module.startswith("mtp.")]
    changes: dict[str, Any] = {"dtype": "bfloat16"}
    if Config.of_text_model(source.config).get("tie_word_embeddings"):
        changes["tie_word_embeddings"] = _HEAD not in encodings

    def changed(section: dict[str, Any]) -> dict[str, Any]:
        dropped = ("quantization_config", "compression_config", "torch_dtype")
        return {key: value for key, value in section.items() if key not in dropped} | changes

    config = changed(source.config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = changed(config["text_config"])
    config["quantization_config"] = quantization_config(quantized, [*map(pattern_of, plain), *_LEFT_ALONE])
    return json.dumps(config, indent=2).encode() + b"\n"
