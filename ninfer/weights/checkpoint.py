"""Finds a model's parameters among a checkpoint's tensors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError
from .matrices import MatrixSource, Stacked
from .ngram_reader import read_hash_constants, read_table
from .ngram_table import HashConstants, StoredTable
from .readers import FLOATS, Module, checked_tensor
from .scheme import Scheme
from .stored import Stored


class Checkpoint(Protocol):
    def __contains__(self, module: str) -> bool: ...

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """A small tensor, by its full name."""

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource | Stacked:
        """With its rows in the order that Hugging Face checkpoints have them. Fused experts count as one matrix.

        A bias must have been read first, as an `array`. Otherwise it would be lost, so the matrix may be refused.
        """


class StoredCheckpoint:
    def __init__(self, tensors: Mapping[str, NDArray[Any]], config: Mapping[str, Any] | None = None) -> None:
        """GPTQ's two versions can be told apart only by the model's `config`."""
        self._tensors = tensors
        self._scheme = Scheme.of(config or {})
        self._modules: defaultdict[str, set[str]] = defaultdict(set)
        for name in tensors:
            module, _, part = name.rpartition(".")
            self._modules[module].add(part)

    def __contains__(self, module: str) -> bool:
        return module in self._modules or module in self._tensors

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        values = checked_tensor(self._tensors, name, FLOATS, shape).astype(np.float32)
        if not np.isfinite(values).all():
            raise ModelError(f"{name} has a value that is not a finite number")
        if name.endswith(".bias"):
            self._modules[name.removesuffix(".bias")].discard("bias")
        return values

    def matrix(self, module: str, outputs: int, inputs: int) -> Stored:
        return Module(self._tensors, self._scheme, module, self._modules.get(module, ()), outputs, inputs).read()

    def hash_constants(self, module: str, heads: int) -> HashConstants | None:
        return read_hash_constants(self._tensors, module, heads)

    def ngram_table(self, module: str, entries: int, width: int) -> StoredTable:
        return read_table(self._tensors, f"{module}.ngram_embedding", entries, width)
