"""A mixture of experts in float64, written from the description of NinferExperts, and the same on a device."""

from dataclasses import dataclass, replace

import numpy as np

from ninfer.backend import ops
from ninfer.backend.memory import Arena
from ninfer.backend.operands import Expert, ExpertBank, Format, Normed, Residual

from .compare import BF16_ROUNDING, FP32_ROUNDING, poison
from .grouped import random_grouped
from .reference import norm_weight, normal, sigmoid, silu
from .weights import EXACT_FORMATS, random_weights

EPS = 0.01
SHIFT_ROWS = 8


def product(x, w):
    """x * W^T, and the error that summing in FP32 may add to it."""
    return x @ w.T, (x.shape[1] / 16 + 32) * 2 * FP32_ROUNDING * (abs(x) @ abs(w).T)


class Windows:
    """A matrix for each expert: overlapping runs of one tall matrix's rows, which all differ and are quick to make."""

    def __init__(self, format_name, count, outputs, inputs, seed):
        self.outputs = outputs
        shape = outputs + (count - 1) * SHIFT_ROWS, inputs
        if format_name in [format.name for format in EXACT_FORMATS]:
            self._tall, self.kind = random_weights(Format[format_name], *shape, seed), Format[format_name]
        else:
            self._tall = random_grouped(format_name, *shape, seed, bf16_scales=False)
            self.kind = self._tall.encoding
        self._values = self._tall.values

    def _rows(self, expert):
        return slice(expert * SHIFT_ROWS, expert * SHIFT_ROWS + self.outputs)

    def __getitem__(self, expert):
        return self._values[self._rows(expert)]

    def pack(self, rig, matrices):
        tall = self._tall.slab(rig)
        parts = [part for part in ("codes", "row_scales", "group_scales", "high_bits", "zeros") if getattr(tall, part)]

        def record(program):
            for expert, matrix in enumerate(matrices):
                rows = self._rows(expert)
                ops.pack(program, replace(tall, **{part: getattr(tall, part)[rows] for part in parts}), matrix)

        rig.program(record).run()


class Bank:
    def __init__(self, rig, count, width, hidden, formats, seed):
        """`formats` is one name for both matrices, or "gate_up/down"."""
        names = formats.split("/")
        self._gate_up = Windows(names[0], count, 2 * hidden, width, seed)
        self._down = Windows(names[-1], count, width, hidden, seed + 1)
        like = ExpertBank.reserve(Arena(rig.device), count, self._gate_up.kind, self._down.kind, width, hidden)
        data = rig.allocate(like.data.shape, np.uint8)
        gate_up, down = (
            replace(matrix, data=data.view(matrix.data.shape, byte_offset=matrix.data.offset))
            for matrix in (like.first.gate_up, like.first.down)
        )
        self.on_device = ExpertBank(Expert(gate_up, down), data)
        self._gate_up.pack(rig, [expert.gate_up for expert in self.on_device])
        self._down.pack(rig, [expert.down for expert in self.on_device])

    def apply(self, expert, x):
        """One expert's results, and the error that each may have."""
        (gate, up), (gate_error, up_error) = (
            values.reshape(len(x), -1, 2, 8).transpose(2, 0, 1, 3).reshape(2, len(x), -1)
            for values in product(x, self._gate_up[expert])
        )
        hidden, down = silu(gate) * up, self._down[expert]
        # The slope of silu is below 1.1, and its exponential is approximate.
        hidden_error = 1.1 * gate_error * abs(up) + abs(silu(gate)) * up_error + (BF16_ROUNDING + 1e-5) * abs(hidden)
        y, error = product(hidden, down)
        # The worst case would hide real faults. For independent roundings, this is at least 6.9 standard deviations.
        error += 4 * np.sqrt(hidden_error**2 @ (down**2).T)
        return y, error + BF16_ROUNDING * (abs(y) + error)


@dataclass(frozen=True)
class Rows:
    """What the op reads of each row. The norm need not be the residual's own."""

    residual: np.ndarray
    normed: np.ndarray
    squares: np.ndarray
    logits: np.ndarray

    @classmethod
    def random(cls, rng, rows, width, experts):
        sizes = rng.uniform(0.2, 5, (rows, 1))
        spans = -(-width // 128)
        squares = (rng.uniform(0.5, 1.5, (rows, spans)) * sizes**2 * width / spans).astype(np.float32)
        residual = normal(rng, rows, width, dtype=np.float32)
        logits = normal(rng, rows, experts + 1, dtype=np.float32)
        return cls(residual, normal(rng, rows, width, deviation=sizes), squares, logits)

    @classmethod
    def download(cls, residual, logits):
        tensors = residual.values, residual.normed.values, residual.normed.squares
        return cls(*(tensor.download()[: len(logits)] for tensor in tensors), logits)

    def upload(self, rig, layout):
        """As a Residual, with NaN in the padding rows."""

        def variable(values):
            padding = poison((layout.row_count - len(values), values.shape[1]), values.dtype)
            return rig.variable(np.concatenate([values, padding]))

        return Residual(variable(self.residual), Normed(variable(self.normed), variable(self.squares)))


class Mixture:
    def __init__(
        self, rig, *, experts=8, chosen=2, width=128, hidden=64, formats="NVFP4", shared_hidden=None, shared=None
    ):
        self.rig, self.experts, self.chosen, self.width = rig, experts, chosen, width
        self.routed = Bank(rig, experts, width, hidden, formats, seed=0)
        self.shared = Bank(rig, 1, width, shared_hidden or hidden, shared or formats, seed=2)
        self.next_norm = norm_weight(np.random.default_rng(1), width)

    def random_rows(self, rng, count):
        return Rows.random(rng, count, self.width, self.experts)

    def recorder(self, layout, logits, residual, uses=None):
        rig = self.rig
        banks = self.routed.on_device, self.shared.on_device[0]
        operands = rig.batch(layout), rig.input(layout.padded(logits)), *banks, residual, rig.input(self.next_norm)
        return lambda program: ops.experts(program, *operands, chosen=self.chosen, eps=EPS, uses=uses)

    def route(self, logits):
        """Each row's experts by rank, and their weights."""
        scores = np.nan_to_num(logits[:, : self.experts].astype(np.float64), nan=-1e30).clip(-1e30, 1e30)
        choices = np.argsort(-scores, axis=1, kind="stable")[:, : self.chosen]
        best = np.take_along_axis(scores, choices, axis=1)
        odds = np.exp(best - best[:, :1])
        return choices, odds / odds.sum(axis=1, keepdims=True)

    def expected(self, rows):
        """The new residual stream, and the error that each element may have."""
        mean_squares = rows.squares.sum(axis=1, keepdims=True, dtype=np.float64) / self.width
        x = rows.normed.astype(np.float64) / np.sqrt(mean_squares + EPS)
        total = rows.residual.astype(np.float64)
        allowed = 32 * FP32_ROUNDING * abs(total)

        def add(bank, expert, members, weights):
            y, error = bank.apply(expert, x[members])
            total[members] += weights[:, None] * y
            allowed[members] += weights[:, None] * (error + 1e-5 * abs(y))

        choices, weights = self.route(rows.logits)
        for expert in np.unique(choices):
            members, ranks = np.nonzero(choices == expert)
            add(self.routed, expert, members, weights[members, ranks])
        add(self.shared, 0, np.arange(len(x)), sigmoid(rows.logits[:, -1].astype(np.float64)))
        return total, allowed
