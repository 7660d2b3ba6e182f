"""Finds a model's parameters among a checkpoint's tensors, whichever tool wrote them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..backend.memory import BF16
from ..backend.operands import NVFP4_GROUP, Format
from ..errors import ModelError
from .matrices import MatrixSource, Stacked
from .stored import E4M3, Stored

_FLOATS = (BF16, np.dtype(np.float16), np.dtype(np.float32))
_BYTES = np.dtype(np.uint8)
# They matter only to engines that quantize activations or the KV cache by the checkpoint's calibration.
_ACTIVATION_SCALES = {"input_scale", "input_global_scale", "output_scale", "k_scale", "v_scale"}
_UNSUPPORTED = {
    "bias": "a bias",
    "qweight": "GPTQ or AWQ integer weights",
    "weight_shape": "packed integer weights",
    "weight_scale_inv": "FP8 in blocks",
}


class Checkpoint(Protocol):
    def __contains__(self, module: str) -> bool: ...

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """A small tensor, by its full name."""

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource | Stacked:
        """With its rows in the order that Hugging Face checkpoints have them."""


class StoredCheckpoint:
    """A module's format follows from the tensors that it has, because the lists in configs mislead."""

    def __init__(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        self._tensors = tensors
        self._modules: defaultdict[str, set[str]] = defaultdict(set)
        for name in tensors:
            module, _, part = name.rpartition(".")
            self._modules[module].add(part)

    def __contains__(self, module: str) -> bool:
        return module in self._modules

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._tensor(name, _FLOATS, shape).astype(np.float32)

    def matrix(self, module: str, outputs: int, inputs: int) -> Stored:
        def row_scales(part: str) -> NDArray[np.float32]:
            scales = self._tensor(f"{module}.{part}", _FLOATS, (outputs, 1), (outputs,), (1,), ())
            return np.broadcast_to(scales.astype(np.float32).reshape(-1), outputs)

        def nvfp4(codes: str, scales: NDArray[np.float32]) -> Stored:
            groups = self._tensor(f"{module}.weight_scale", (E4M3,), (outputs, inputs // NVFP4_GROUP))
            packed = self._tensor(f"{module}.{codes}", (_BYTES,), (outputs, inputs // 2))
            return Stored(Format.NVFP4, packed, scales, groups)

        parts = sorted(self._modules.get(module, set()) - _ACTIVATION_SCALES)
        match parts:
            case [] | ["weight"]:
                bare = module in self._tensors  # as DFlash2's codebooks are
                codes = self._tensor(module if bare else f"{module}.weight", _FLOATS, (outputs, inputs))
                return Stored(Format.BF16, codes, np.ones(outputs, np.float32))
            case ["weight", "weight_scale"]:
                codes = self._tensor(f"{module}.weight", (E4M3,), (outputs, inputs))
                return Stored(Format.FP8, codes, row_scales("weight_scale"))
            case ["weight", "weight_scale", "weight_scale_2"]:  # ModelOpt
                return nvfp4("weight", row_scales("weight_scale_2"))
            case ["weight_global_scale", "weight_packed", "weight_scale"]:  # compressed-tensors
                return nvfp4("weight_packed", np.reciprocal(row_scales("weight_global_scale")))
        found = next((_UNSUPPORTED[part] for part in parts if part in _UNSUPPORTED), "an unknown layout")
        raise ModelError(f"{module} has {found} ({', '.join(parts)}); NInfer reads BF16, FP8 and NVFP4 without biases")

    def _tensor(self, name: str, dtypes: tuple[np.dtype[Any], ...], *shapes: tuple[int, ...]) -> NDArray[Any]:
        if name not in self._tensors:
            raise ModelError(f"the checkpoint has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.dtype not in dtypes:
            raise ModelError(f"{name} has the type {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if tensor.shape not in shapes:
            raise ModelError(f"{name} has the shape {list(tensor.shape)}, but the config asks for {list(shapes[0])}")
        return tensor
