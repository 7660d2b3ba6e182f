from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from ninfer.engine.scheduler import PLAIN, Limits, RoundKind
from ninfer.engine.shapes import decode_shape, decode_shapes, prefill_shape

LIMITS = Limits(lanes=20, context=8192, pages=128, chunk=4000, shared_chunk=1000)


def test_decoding_is_exact_up_to_eight_lanes_and_in_buckets_above():
    assert [shape.rows for shape in decode_shapes(LIMITS)] == [1, 2, 3, 4, 5, 6, 7, 8, 16, 20]
    assert [decode_shape(LIMITS, lanes).rows for lanes in (9, 16, 17)] == [16, 16, 20]


def test_a_choice_of_widths_shrinks_with_many_lanes_but_a_fixed_width_stays():
    def widths(kinds, lanes):
        return [shape.width for shape in decode_shapes(replace(LIMITS, kinds=kinds)) if shape.sequences == lanes]

    choice = (PLAIN, *(RoundKind(width, width - 1) for width in (2, 3, 4, 6, 8, 12, 16)))
    assert widths(choice, 4) == [1, 2, 3, 4, 6, 8, 12, 16]
    assert widths(choice, 8) == [1, 2, 3, 4, 6, 8, 16]
    assert widths(choice, 20) == [1, 2, 3, 4]
    assert widths(choice[-1:], 20) == [16]


@given(rows=st.integers(1, LIMITS.chunk), sequences=st.integers(1, LIMITS.lanes))
def test_a_prefill_shape_holds_its_step_with_little_padding(rows, sequences):
    shape = prefill_shape(LIMITS, rows, sequences)
    assert rows <= shape.rows <= min(max(rows + 7, rows * 9 / 8), LIMITS.chunk)
    assert sequences <= shape.sequences <= LIMITS.lanes
