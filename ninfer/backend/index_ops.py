"""The indexer of sparse attention, with its operands. ninfer_index.h says what it computes."""

from dataclasses import dataclass

from .library import constants, ffi
from .memory import BF16, Tensor
from .operands import PAGE_TOKENS, Batch, Strided, pointer_or_null
from .program import Program

INDEX_HEADS: int = constants.NINFER_INDEX_HEADS
INDEX_HEAD_SIZE: int = constants.NINFER_INDEX_HEAD_SIZE
BLOCK_TOKENS: int = constants.NINFER_BLOCK_TOKENS
MOST_SELECTED: int = constants.NINFER_MOST_SELECTED
INDEX_PAGE_BYTES = PAGE_TOKENS // BLOCK_TOKENS * INDEX_HEAD_SIZE * BF16.itemsize
RAW_KEY_BYTES: int = ffi.sizeof("NinferRawKey")


@dataclass(frozen=True)
class IndexHeads:
    query_norm: Tensor  # float32 [INDEX_HEAD_SIZE], like the next
    key_norm: Tensor
    eps: float
    frequencies: Tensor  # these four are as in AttentionHeads
    rotary_scale: float = 1.0
    height_pairs: int = 0
    width_pairs: int = 0


def index(
    program: Program,
    batch: Batch,
    projected: Tensor,
    heads: IndexHeads,
    pages: Strided,
    ring: Strided,
    selected: Tensor | None,
    *,
    column: int = 0,
) -> None:
    """Reads the columns of `projected` from `column` on. `selected` is int32 [rows, budget].

    `pages` is INDEX_PAGE_BYTES of every page, and `ring` a multiple of RAW_KEY_BYTES in every slot.
    """
    columns = (INDEX_HEADS + 1 if selected else 1) * INDEX_HEAD_SIZE
    assert column % 8 == 0 and column + columns <= projected.shape[1], "the indexer's columns do not fit the projection"
    assert not selected or selected.shape[0] == batch.rows.shape[0], "the selection does not fit the batch"
    program.record(
        "NinferIndex",
        batch=batch.fields(),
        projected=projected[0][column:].pointer,
        projected_stride=projected.shape[1],
        query_norm=heads.query_norm.pointer,
        key_norm=heads.key_norm.pointer,
        eps=heads.eps,
        frequencies=heads.frequencies.pointer,
        rotary_pairs=heads.frequencies.shape[0],
        height_pairs=heads.height_pairs,
        width_pairs=heads.width_pairs,
        rotary_scale=heads.rotary_scale,
        pages=pages.first.pointer,
        page_bytes=pages.stride_bytes,
        ring=ring.first.pointer,
        ring_rows=ring.first.nbytes // RAW_KEY_BYTES,
        slot_bytes=ring.stride_bytes,
        budget=selected.shape[1] if selected else 0,
        selected=pointer_or_null(selected),
    )
