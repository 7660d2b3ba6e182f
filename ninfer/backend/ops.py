"""One function for each op. Each appends to a program; ninfer_ops.h says what it computes."""

from collections.abc import Sequence

from .library import constants
from .memory import BF16, Tensor
from .operands import (
    AttentionHeads,
    Batch,
    DeltaHeads,
    Lanes,
    Matrix,
    Normed,
    Residual,
    Slab,
    Strided,
    pointer_or_null,
)
from .program import Program


def pack(program: Program, source: Slab, target: Matrix, first_row: int = 0, *, interleaved: bool = False) -> None:
    program.record(
        "NinferPack", source=source.fields(), target=target.fields(), first_row=first_row, interleaved=interleaved
    )


def quantize(program: Program, source: Tensor, target: Slab) -> None:
    program.record("NinferQuantize", source=source.pointer, target=target.fields())


def random_fill(program: Program, target: Tensor, *, seed: int, deviation: float, first: int = 0) -> None:
    count = target.nbytes // BF16.itemsize
    program.record("NinferRandomFill", target=target.pointer, count=count, first=first, seed=seed, deviation=deviation)


def read_memory(program: Program, source: Tensor) -> None:
    program.record("NinferReadMemory", source=source.pointer, bytes=source.nbytes)


def begin_step(program: Program, batch: Batch, lanes: Lanes) -> None:
    program.record(
        "NinferBeginStep",
        batch=batch.fields(),
        lanes=lanes.lanes.pointer,
        histories=lanes.histories.pointer,
        history_stride=lanes.histories.shape[1],
    )


def embed(program: Program, batch: Batch, table: Matrix, residual: Residual, next_norm: Tensor) -> None:
    program.record("NinferEmbed", batch=batch.fields(), table=table.fields(), residual=residual.fields(next_norm))


def _matmul(program: Program, x: Tensor | Normed, weights: Sequence[Matrix], **fields: object) -> None:
    values, squares = (x.values, x.squares) if isinstance(x, Normed) else (x, None)
    assert values.shape[1] == weights[0].inputs, "the activations do not fit the matrix"
    program.record(
        "NinferMatmul",
        x=values.pointer,
        squares=pointer_or_null(squares),
        rows=values.shape[0],
        weights=[matrix.fields() for matrix in weights],
        weight_count=len(weights),
        **fields,
    )


def linear(program: Program, x: Tensor | Normed, weights: Sequence[Matrix], out: Tensor, *, eps: float = 0.0) -> None:
    """`out` is BF16 or FP32, and may be wider than the stacked matrices. `eps` completes the norm of a Normed x."""
    epilogue = constants.NINFER_STORE_BF16 if out.dtype == BF16 else constants.NINFER_STORE_FP32
    _matmul(program, x, weights, eps=eps, epilogue=epilogue, out=out.pointer, out_stride=out.shape[1])


def swiglu(program: Program, x: Tensor | Normed, gate_up: Matrix, out: Tensor, *, eps: float = 0.0) -> None:
    _matmul(program, x, [gate_up], eps=eps, epilogue=constants.NINFER_SWIGLU, out=out.pointer, out_stride=out.shape[1])


def add_linear(program: Program, x: Tensor, weight: Matrix, residual: Residual, next_norm: Tensor) -> None:
    _matmul(program, x, [weight], epilogue=constants.NINFER_ADD_RESIDUAL, residual=residual.fields(next_norm))


def last_rows(program: Program, batch: Batch, source: Normed, target: Normed) -> None:
    width = source.values.shape[1]
    program.record("NinferLastRows", batch=batch.fields(), source=source.fields(), target=target.fields(), width=width)


def attention(
    program: Program, batch: Batch, projected: Tensor, heads: AttentionHeads, pages: Strided, out: Tensor
) -> None:
    program.record(
        "NinferAttention",
        batch=batch.fields(),
        projected=projected.pointer,
        projected_stride=projected.shape[1],
        query_heads=heads.query_heads,
        kv_heads=heads.kv_heads,
        head_size=heads.head_size,
        gated=heads.gated,
        query_norm=pointer_or_null(heads.query_norm),
        key_norm=pointer_or_null(heads.key_norm),
        eps=heads.eps,
        frequencies=heads.frequencies.pointer,
        rotary_pairs=heads.frequencies.shape[0],
        scale=heads.scale,
        pages=pages.first.pointer,
        page_bytes=pages.stride_bytes,
        out=out.pointer,
    )


def delta_rule(
    program: Program,
    batch: Batch,
    projected: Tensor,
    heads: DeltaHeads,
    state: Strided,
    conv_ring: Strided,
    out: Tensor,
) -> None:
    assert state.stride_bytes == conv_ring.stride_bytes, "both belong to the same slots"
    program.record(
        "NinferDeltaRule",
        batch=batch.fields(),
        projected=projected.pointer,
        projected_stride=projected.shape[1],
        key_heads=heads.key_heads,
        value_heads=heads.value_heads,
        conv_weight=heads.conv_weight.pointer,
        decay_rate=heads.decay_rate.pointer,
        dt_bias=heads.dt_bias.pointer,
        norm_weight=heads.norm_weight.pointer,
        eps=heads.eps,
        state=state.first.pointer,
        conv_ring=conv_ring.first.pointer,
        conv_ring_rows=conv_ring.first.shape[0],
        slot_bytes=state.stride_bytes,
        out=out.pointer,
    )


def sample(program: Program, batch: Batch, logits: Tensor, lanes: Lanes) -> None:
    program.record(
        "NinferSample",
        batch=batch.fields(),
        logits=logits.pointer,
        logits_stride=logits.shape[1],
        token_count=lanes.counts.shape[1],
        lanes=lanes.lanes.pointer,
        histories=lanes.histories.pointer,
        history_stride=lanes.histories.shape[1],
        counts=lanes.counts.pointer,
        outputs=lanes.outputs.pointer,
    )


def post(program: Program, signal: Tensor) -> None:
    program.record("NinferPost", signal=signal.pointer)


def wait(program: Program, signal: Tensor, timeout_seconds: float) -> None:
    program.record("NinferWait", signal=signal.pointer, timeout_microseconds=round(timeout_seconds * 1e6))
