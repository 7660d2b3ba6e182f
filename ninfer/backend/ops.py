"""One function for each op. Each appends to a program; ninfer_ops.h says what it computes."""

from collections.abc import Sequence

from .library import constants
from .mailbox import Whereabouts
from .memory import BF16, Tensor
from .narrowing import Narrowing
from .operands import (
    AttentionHeads,
    Batch,
    DeltaHeads,
    DeltaState,
    Expert,
    ExpertBank,
    Fields,
    Lanes,
    Logits,
    Masks,
    Matrix,
    Narrowed,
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


def quantize(
    program: Program, source: Tensor, target: Slab, *, search: bool = False, row_scales_given: bool = False
) -> None:
    program.record(
        "NinferQuantize",
        source=source.pointer,
        target=target.fields(),
        row_scales_given=row_scales_given,
        search=search,
    )


def random_fill(program: Program, target: Tensor, *, seed: int, deviation: float, first: int = 0) -> None:
    count = target.nbytes // BF16.itemsize
    program.record("NinferRandomFill", target=target.pointer, count=count, first=first, seed=seed, deviation=deviation)


def read_memory(program: Program, source: Tensor) -> None:
    program.record("NinferReadMemory", source=source.pointer, bytes=source.nbytes)


def begin_step(
    program: Program,
    batch: Batch,
    lanes: Lanes,
    *,
    members: Tensor | None = None,
    keep_sequences: bool = False,
    position_shift: int = 0,
    token_shift: int = 0,
    mask_token: int = -1,
    shown_rows: Tensor | None = None,
) -> None:
    assert not lanes.charts or lanes.charts.shape == lanes.histories.shape, "the charts do not fit the histories"
    program.record(
        "NinferBeginStep",
        **lanes.fields() | {"lanes": pointer_or_null(None if keep_sequences else lanes.lanes)},
        batch=batch.fields(),
        members=pointer_or_null(members),
        position_shift=position_shift,
        token_shift=token_shift,
        mask_token=mask_token,
        shown_rows=pointer_or_null(shown_rows),
        charts=pointer_or_null(lanes.charts),
        charted_lanes=lanes.lanes.pointer,
    )


def embed(program: Program, batch: Batch, table: Matrix, residual: Residual, next_norm: Tensor) -> None:
    assert not batch.features or batch.features.shape[1] == table.inputs, "the features do not fit the embedding"
    program.record(
        "NinferEmbed",
        batch=batch.fields(),
        table=table.fields(),
        residual=residual.fields(next_norm),
        features=pointer_or_null(batch.features),
    )


def narrow(
    program: Program, x: Tensor, weights: Matrix, narrowing: Narrowing, narrow_x: Narrowed, narrow_weights: Narrowed
) -> None:
    assert x.shape[1] == weights.inputs, "the activations do not fit the matrix"
    program.record(
        "NinferNarrow",
        x=x.pointer,
        rows=x.shape[0],
        weights=weights.fields(),
        narrowing=narrowing,
        narrow_x=narrow_x.fields(),
        narrow_weights=narrow_weights.fields(),
    )


def _matmul(
    program: Program, x: Tensor | Normed, weights: Sequence[Matrix], narrow: bool = False, **fields: object
) -> None:
    values, squares = (x.values, x.squares) if isinstance(x, Normed) else (x, None)
    assert values.shape[1] == weights[0].inputs, "the activations do not fit the matrix"
    program.record(
        "NinferMatmul",
        x=values.pointer,
        squares=pointer_or_null(squares),
        rows=values.shape[0],
        weights=[matrix.fields() for matrix in weights],
        weight_count=len(weights),
        narrowing=weights[0].narrowing if narrow else Narrowing.WIDE,
        **fields,
    )


def linear(
    program: Program,
    x: Tensor | Normed,
    weights: Sequence[Matrix],
    out: Tensor,
    *,
    eps: float = 0.0,
    narrow: bool = False,
) -> None:
    """`out` is BF16 or FP32, and may be wider than the stacked matrices. `eps` completes the norm of a Normed x.

    With `narrow`, here and below, each matrix is multiplied in its own `narrowing`. That takes an op for each, so all
    but the last must then have a multiple of 8 rows.
    """
    epilogue = constants.NINFER_STORE_BF16 if out.dtype == BF16 else constants.NINFER_STORE_FP32
    apart = narrow and any(matrix.narrowing for matrix in weights)
    column = 0
    for group in [[matrix] for matrix in weights] if apart else [weights]:
        assert column % 8 == 0, "a matrix's results must start on a 16-byte boundary"
        first = out.view((0,), byte_offset=column * out.dtype.itemsize)
        _matmul(program, x, group, narrow, eps=eps, epilogue=epilogue, out=first.pointer, out_stride=out.shape[1])
        column += group[0].outputs


def swiglu(
    program: Program, x: Tensor | Normed, gate_up: Matrix, out: Tensor, *, eps: float = 0.0, narrow: bool = False
) -> None:
    epilogue = constants.NINFER_SWIGLU
    _matmul(program, x, [gate_up], narrow, eps=eps, epilogue=epilogue, out=out.pointer, out_stride=out.shape[1])


def add_linear(
    program: Program, x: Tensor, weight: Matrix, residual: Residual, next_norm: Tensor, *, narrow: bool = False
) -> None:
    _matmul(program, x, [weight], narrow, epilogue=constants.NINFER_ADD_RESIDUAL, residual=residual.fields(next_norm))


def set_linear(program: Program, x: Tensor, weight: Matrix, residual: Residual, next_norm: Tensor) -> None:
    _matmul(program, x, [weight], epilogue=constants.NINFER_SET_RESIDUAL, residual=residual.fields(next_norm))


def experts(
    program: Program,
    batch: Batch,
    logits: Tensor,
    routed: ExpertBank,
    shared: Expert,
    residual: Residual,
    next_norm: Tensor,
    *,
    chosen: int,
    eps: float,
    uses: Tensor | None = None,
    whereabouts: Whereabouts | None = None,
) -> None:
    """A row of FP32 `logits` has one for each routed expert, and then the shared one's. `uses` is int32 [experts]."""
    assert residual.values.shape[1] == shared.gate_up.inputs, "the residual stream does not fit the experts"
    if whereabouts and whereabouts.mailbox:
        assert whereabouts.mailbox.holds(batch.rows.shape[0], chosen, shared.gate_up.inputs), (
            "the batch overflows the mailbox"
        )
    program.record(
        "NinferExperts",
        batch=batch.fields(),
        logits=logits.pointer,
        logits_stride=logits.shape[1],
        eps=eps,
        expert_count=len(routed),
        chosen=chosen,
        first=routed.first.fields(),
        expert_bytes=routed.expert_bytes,
        shared=shared.fields(),
        residual=residual.fields(next_norm),
        uses=pointer_or_null(uses),
        **(whereabouts.fields() if whereabouts else {}),
    )


def norm(
    program: Program, x: Tensor, weights: Sequence[Tensor], out: Tensor, *, column: int = 0, eps: float = 0.0
) -> None:
    """Applies up to two norms to FP32 `x`, and writes the columns of `out` from `column` on."""
    first, second, *_ = *weights, None, None
    program.record(
        "NinferNorm",
        x=x.pointer,
        rows=x.shape[0],
        width=x.shape[1],
        first_weight=pointer_or_null(first),
        second_weight=pointer_or_null(second),
        eps=eps,
        out=out[0][column:].pointer,
        out_stride=out.shape[1],
    )


def keep_row(
    program: Program, batch: Batch, lanes: Lanes, rows: Tensor, kept: Strided, *, save: bool, column: int = 0
) -> None:
    """Moves the columns of `rows` from `column` on."""
    program.record(
        "NinferKeepRow",
        batch=batch.fields(),
        lanes=lanes.lanes.pointer,
        save=save,
        rows=rows[0][column:].pointer,
        stride=rows.shape[1],
        width=rows.shape[1] - column,
        kept=kept.first.pointer,
        slot_bytes=kept.stride_bytes,
        marks=pointer_or_null(batch.marks if save else None),
    )


def last_rows(program: Program, batch: Batch, source: Normed, target: Normed) -> None:
    width = source.values.shape[1]
    program.record("NinferLastRows", batch=batch.fields(), source=source.fields(), target=target.fields(), width=width)


def attention(
    program: Program,
    batch: Batch,
    projected: Tensor,
    heads: AttentionHeads,
    pages: Strided,
    out: Tensor,
    selected: Tensor | None = None,
) -> None:
    """`pages` is the layer's part of every page, or for a ring its part of every slot.

    `selected` is int32 [rows, budget], and makes the attention sparse.
    """
    program.record(
        "NinferAttention",
        batch=batch.fields(),
        projected=projected.pointer,
        projected_stride=projected.shape[1],
        query_heads=heads.query_heads,
        kv_heads=heads.kv_heads,
        head_size=heads.head_size,
        gated=constants.NINFER_GATES_APART if heads.gated and heads.gates_apart else heads.gated,
        query_norm=pointer_or_null(heads.query_norm),
        key_norm=pointer_or_null(heads.key_norm),
        eps=heads.eps,
        frequencies=heads.frequencies.pointer,
        rotary_pairs=heads.frequencies.shape[0],
        height_pairs=heads.height_pairs,
        width_pairs=heads.width_pairs,
        rotary_scale=heads.rotary_scale,
        scale=heads.scale,
        key_format=heads.key_format,
        value_format=heads.value_format,
        pages=pages.first.pointer,
        page_bytes=heads.page_bytes if heads.ring_pages else pages.stride_bytes,
        window=heads.window,
        bidirectional=heads.bidirectional,
        ring_pages=heads.ring_pages,
        slot_bytes=pages.stride_bytes,
        out=out.pointer,
        selected=pointer_or_null(selected),
        budget=selected.shape[1] if selected else 0,
    )


def delta_rule(
    program: Program, batch: Batch, projected: Tensor, heads: DeltaHeads, state: DeltaState, out: Tensor
) -> None:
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
        state_format=heads.state_format,
        state=state.recurrent.pointer,
        conv_ring=state.conv_ring.pointer,
        conv_ring_rows=state.conv_ring.shape[0],
        updates=pointer_or_null(state.updates),
        slot_bytes=state.slot_bytes,
        out=out.pointer,
        sigmoid_gate=heads.sigmoid_gate,
        marks=pointer_or_null(batch.marks),
    )


def _block_conv(
    program: Program, batch: Batch, x: Tensor, base: Tensor, dynamic: Tensor, side: int, **fields: object
) -> None:
    program.record(
        "NinferBlockConv",
        batch=batch.fields(),
        x=x.pointer,
        width=x.shape[1],
        base=base[side].pointer,
        dynamic=dynamic[0][side * 2 * x.shape[1] // constants.NINFER_BLOCK_CONV_GROUP :].pointer,
        dynamic_stride=dynamic.shape[1],
        **fields,
    )


def block_conv(
    program: Program, batch: Batch, x: Normed, base: Tensor, dynamic: Tensor, out: Tensor, *, eps: float
) -> None:
    """The side before a sublayer. `base` is [side, tap, width], and a row of FP32 `dynamic` is [side, tap, group]."""
    _block_conv(program, batch, x.values, base, dynamic, 0, squares=x.squares.pointer, eps=eps, out=out.pointer)


def add_block_conv(
    program: Program, batch: Batch, x: Tensor, base: Tensor, dynamic: Tensor, residual: Residual, next_norm: Tensor
) -> None:
    """The side after it, with the same `base` and `dynamic`."""
    _block_conv(program, batch, x, base, dynamic, 1, residual=residual.fields(next_norm))


def _draws(batch: Batch, logits: Logits, lanes: Lanes) -> Fields:
    token_count = lanes.counts.shape[1]
    return lanes.fields() | {
        "batch": batch.fields(),
        "logits": logits.values.pointer,
        "logits_stride": logits.values.shape[1],
        "columns": logits.column_tokens.shape[0] if logits.column_tokens else token_count,
        "column_tokens": pointer_or_null(logits.column_tokens),
        "token_count": token_count,
        "counts": lanes.counts.pointer,
        "biases": lanes.biases.pointer,
    }


def mask(program: Program, batch: Batch, logits: Tensor, masks: Masks, token_count: int) -> None:
    program.record(
        "NinferMask",
        batch=batch.fields(),
        logits=logits.pointer,
        logits_stride=logits.shape[1],
        token_count=token_count,
        enabled=masks.enabled.pointer,
        masked_rows=masks.rows.pointer,
        masks=masks.bits.pointer,
        slot_rows=masks.bits.shape[1],
    )


def sample(program: Program, batch: Batch, logits: Tensor, lanes: Lanes) -> None:
    draws = _draws(batch, Logits(logits), lanes)
    program.record("NinferSample", draws=draws, outputs=lanes.outputs.pointer, rounds=lanes.rounds.pointer)


def find_odds(program: Program, batch: Batch, logits: Tensor, lanes: Lanes, odds: Tensor) -> None:
    program.record("NinferFindOdds", draws=_draws(batch, Logits(logits), lanes), odds=odds.pointer)


def draft(
    program: Program, batch: Batch, logits: Logits, lanes: Lanes, *, first_draft: int = 0, skipped_rows: int = 0
) -> None:
    program.record(
        "NinferDraft", draws=_draws(batch, logits, lanes), first_draft=first_draft, skipped_rows=skipped_rows
    )


def select_drafts(
    program: Program,
    batch: Batch,
    logits: Logits,
    lanes: Lanes,
    hidden: Tensor,
    predecessors: Matrix,
    successors: Matrix,
) -> None:
    program.record(
        "NinferSelectDrafts",
        draws=_draws(batch, logits, lanes),
        hidden=hidden.pointer,
        predecessors=predecessors.fields(),
        successors=successors.fields(),
    )


def find_copy(program: Program, batch: Batch, lanes: Lanes) -> None:
    program.record("NinferFindCopy", **lanes.fields(), batch=batch.fields(), lengths=lanes.copy_lengths.pointer)


def copy_draft(program: Program, batch: Batch, lanes: Lanes, *, least_length: int, least_agreed_length: int) -> None:
    program.record(
        "NinferCopyDraft",
        **lanes.fields(),
        batch=batch.fields(),
        least_length=least_length,
        least_agreed_length=least_agreed_length,
    )


def post(program: Program, signal: Tensor, enabled: Tensor | None = None) -> None:
    program.record("NinferPost", signal=signal.pointer, enabled=pointer_or_null(enabled))


def wait(program: Program, signal: Tensor, timeout_seconds: float, enabled: Tensor | None = None) -> None:
    timeout = round(timeout_seconds * 1e6)
    program.record("NinferWait", signal=signal.pointer, enabled=pointer_or_null(enabled), timeout_microseconds=timeout)


def score(
    program: Program, logits: Tensor, tokens: Tensor, scores: Tensor, token_count: int, reference: Tensor | None = None
) -> None:
    """`scores` is of TOKEN_SCORE, and `reference` is logits of the same shape."""
    program.record(
        "NinferScore",
        logits=logits.pointer,
        reference_logits=pointer_or_null(reference),
        rows=logits.shape[0],
        logits_stride=logits.shape[1],
        token_count=token_count,
        tokens=tokens.pointer,
        scores=scores.pointer,
    )
