"""Takes rows from their sources into matrices, through the staging area and as many at once as that holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..backend import ops
from ..backend.memory import Tensor
from ..backend.operands import INTERLEAVE_ROWS, ExpertBank, Matrix, Packing, Slab
from ..errors import ModelError
from .matrices import Gathered, MatrixSource, Quantized, Run
from .staging import Staging
from .stored import OnHost

_GATHERED_BITS = 55  # in FP32 and in BF16, with sums of squares


@dataclass(frozen=True)
class Target:
    """A matrix, or several of its shape that are `stride` bytes apart. Its rows are counted as checkpoints have them:
    one matrix after another, and in an `interleaved` one the gate's before the up's.
    """

    matrix: Matrix
    interleaved: bool = False
    stride: int = 0

    def pack(self, staging: Staging, slab: Slab, first_row: int) -> None:
        matrix, data, rows = self.matrix, self.matrix.data, slab.shape[0]
        piece_rows, done = matrix.outputs // 2 if self.interleaved else matrix.outputs, 0
        while done < rows:
            index, row = divmod(first_row + done, matrix.outputs)
            half, row = divmod(row, piece_rows)
            count = min(piece_rows - row, rows - done)
            moved = Tensor(data.arena, data.offset + index * self.stride, data.shape, data.dtype)
            ops.pack(
                staging.program,
                slab if count == rows else _rows_of(slab, rows, done, count),
                Matrix(moved, matrix.encoding, matrix.outputs, matrix.inputs),
                2 * row + half * INTERLEAVE_ROWS if self.interleaved else row,
                interleaved=self.interleaved,
            )
            done += count


class Part(NamedTuple):
    """A run, and the rows that it fills."""

    run: Run
    target: Target
    first_row: int

    @property
    def weights(self) -> int:
        return self.run.rows * self.target.matrix.inputs


def parts_of(runs: Iterable[Run], target: Target) -> Iterator[Part]:
    first_row = 0
    for run in runs:
        yield Part(run, target, first_row)
        first_row += run.rows


class BankRuns(NamedTuple):
    """A layer's routed experts, and the rows that fill them."""

    bank: ExpertBank
    gate_up: Sequence[Run]
    down: Sequence[Run]

    @property
    def weights(self) -> int:
        return len(self.bank) * sum(each.outputs * each.inputs for each in vars(self.bank.first).values())

    def parts_in(self, memory: Tensor) -> Iterator[Part]:
        """`memory` takes the place of the bank's own."""
        bank = self.bank
        for runs, matrix in ((self.gate_up, bank.first.gate_up), (self.down, bank.first.down)):
            data = memory.view(matrix.data.shape, matrix.data.dtype, matrix.data.offset - bank.data.offset)
            yield from parts_of(runs, Target(replace(matrix, data=data), runs is self.gate_up, bank.expert_bytes))


def loads(parts: Iterable[Part], room: int) -> Iterator[list[Part]]:
    """The parts, cut and grouped so that each group fits a staging area of `room` bytes."""
    load: list[Part] = []
    used = 0
    for (source, first, last), target, first_row in parts:
        inputs, bits = target.matrix.inputs, _staged_bits(source)
        most = Staging.rows_within(room, inputs, bits) // INTERLEAVE_ROWS * INTERLEAVE_ROWS
        if most <= 0:
            raise ModelError(f"a matrix has {inputs:,} inputs, which is more than NInfer can load")
        for start in range(first, last, most):
            run = Run(source, start, min(start + most, last))
            nbytes = Staging.bytes_for(run.rows, inputs, bits)
            if used + nbytes > room:
                yield load
                load, used = [], 0
            load.append(Part(run, target, first_row + start - first))
            used += nbytes
    if load:
        yield load


def prepared(load: list[Part]) -> list[Part]:
    """With the host's work done, which any thread may do."""
    return [Part(_excerpted(run), target, first_row) for run, target, first_row in load]


def fill(load: list[Part], memory: Tensor) -> None:
    """Queues one program."""
    staging = Staging(memory)
    for (source, first, last), target, first_row in load:
        target.pack(staging, source.stage(staging, first, last), first_row)
    staging.program.finish().run()


def _staged_bits(source: MatrixSource) -> int:
    """For each weight. Scales and zeros take less than one."""
    if isinstance(source, Gathered):
        return _GATHERED_BITS
    return source.encoding.format.bits + 1 + (_staged_bits(source.source) if isinstance(source, Quantized) else 0)


def _excerpted(run: Run) -> Run:
    source, first, last = run
    if isinstance(source, OnHost):
        return Run(source.excerpt(first, last), 0, run.rows)
    if isinstance(source, Quantized) and isinstance(source.source, OnHost):
        return Run(replace(source, source=source.source.excerpt(first, last)), 0, run.rows)
    return run


def _rows_of(slab: Slab, rows: int, first: int, count: int) -> Slab:
    assert slab.packing in (Packing.BY_ROWS, Packing.BY_ROWS_SIGNED), "other packings never span matrices"

    def cut(whole: Tensor) -> Tensor:
        return Tensor(whole.arena, whole.offset + whole.nbytes // rows * first, (count, *whole.shape[1:]), whole.dtype)

    scales, high_bits, zeros = (each and cut(each) for each in (slab.group_scales, slab.high_bits, slab.zeros))
    return Slab(slab.format, cut(slab.codes), cut(slab.row_scales), scales, slab.group, high_bits, zeros, slab.packing)
