"""The batch shapes that programs are recorded for. A step runs in the smallest one that holds it."""

from typing import NamedTuple

from ..models.layers import MOST_WIDE_ROWS, MOST_WIDE_ROWS_ON_HOPPER
from .scheduler import PLAIN, Limits, RoundKind

_EXACT_LANES = 8
_CHEAP_ROWS = 64  # up to about here, a step's time goes to reading the weights
# Kernels change strategy with the row count, so the largest prefill is not the most demanding in every respect.
_TYPICAL_ROWS = (8, 16, 32, 64, 96, MOST_WIDE_ROWS, MOST_WIDE_ROWS_ON_HOPPER, 512)
_SHORT_ROWS = 1024  # up to here, recording a program takes a tenth as long as a GPU's run of it, or more
PLEADING_ROWS = 256  # a longer prefill uses so many of the offloaded experts that it streams them all


class Shape(NamedTuple):
    rows: int
    sequences: int
    width: int  # as in Batch
    drafts: int = 0  # as in RoundKind


def decode_shape(limits: Limits, lanes: int, kind: RoundKind = PLAIN) -> Shape:
    if lanes > _EXACT_LANES:
        lanes = min(_round_up(lanes, _EXACT_LANES), limits.lanes)
    return Shape(lanes * kind.width, lanes, *kind)


def offered_kinds(limits: Limits, lanes: int) -> list[RoundKind]:
    """Each shape costs a graph. Once rows are no longer cheap, only a few narrow ones stand a chance of paying."""

    def is_offered(kind: RoundKind) -> bool:
        rows = decode_shape(limits, lanes, kind).rows
        return rows <= _CHEAP_ROWS or kind.width in (1, 2, 4) or (kind.width in (8, 16) and rows <= 2 * _CHEAP_ROWS)

    return list(filter(is_offered, limits.kinds) if len(limits.kinds) > 1 else limits.kinds)


def prefill_shape(limits: Limits, rows: int, sequences: int) -> Shape:
    """Padding is wasted work, so there are eight sizes to each doubling."""
    rows = _round_up(rows, max(8, (1 << rows.bit_length()) // 16))
    return Shape(min(rows, limits.chunk), min(1 << (sequences - 1).bit_length(), limits.lanes), 0)


def decode_shapes(limits: Limits) -> list[Shape]:
    counts = range(1, limits.lanes + 1)
    return sorted({decode_shape(limits, lanes, kind) for lanes in counts for kind in offered_kinds(limits, lanes)})


def typical_prefill_shapes(limits: Limits) -> list[Shape]:
    """Between them, these use every kernel, and the most scratch memory that any prefill does."""
    row_counts = (*_TYPICAL_ROWS, PLEADING_ROWS, limits.shared_chunk, limits.chunk)
    return sorted({prefill_shape(limits, rows, sequences) for rows in row_counts for sequences in (1, limits.lanes)})


def short_prefill_shapes(limits: Limits) -> list[Shape]:
    """Those of a short prompt that is read alone."""
    return sorted({prefill_shape(limits, rows, 1) for rows in range(1, _SHORT_ROWS + 1)})


def streams_experts(shape: Shape) -> bool:
    return shape.width == 0 and shape.rows > PLEADING_ROWS


def most_pleading_rows(limits: Limits) -> int:
    return max(min(PLEADING_ROWS, limits.chunk), *(shape.rows for shape in decode_shapes(limits)))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
