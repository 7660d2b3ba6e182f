"""Device memory for one slab on its way into a matrix, and the program that takes it there."""

from typing import Any

from numpy.typing import DTypeLike, NDArray

from ..backend.memory import ALIGNMENT, Tensor
from ..backend.program import Program


class Staging:
    def __init__(self, memory: Tensor) -> None:
        self.program = Program(memory.arena.device)
        self._memory = memory
        self._used = 0

    @staticmethod
    def rows_within(nbytes: int, inputs: int, bits: int = 64) -> int:
        """With `bits` for each weight. The worst case is rows gathered in FP32 and BF16, beside their 8-bit form."""
        return (nbytes - 14 * ALIGNMENT) // (bits * inputs // 8 + 32)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        tensor = self._memory.view(shape, dtype, self._used)
        self._used += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        return tensor

    def upload(self, values: NDArray[Any], dtype: DTypeLike | None = None) -> Tensor:
        tensor = self.take(values.shape, dtype or values.dtype)
        tensor.upload(values)
        return tensor
