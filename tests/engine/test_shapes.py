from hypothesis import given
from hypothesis import strategies as st

from ninfer.engine.scheduler import Limits
from ninfer.engine.shapes import decode_shape, decode_shapes, prefill_shape

LIMITS = Limits(lanes=20, context=8192, pages=128, chunk=4000, shared_chunk=1000)


def test_decoding_is_exact_up_to_eight_lanes_and_in_buckets_above():
    assert [shape.rows for shape in decode_shapes(LIMITS)] == [1, 2, 3, 4, 5, 6, 7, 8, 16, 20]
    assert [decode_shape(LIMITS, lanes).rows for lanes in (9, 16, 17)] == [16, 16, 20]


@given(rows=st.integers(1, LIMITS.chunk), sequences=st.integers(1, LIMITS.lanes))
def test_a_prefill_shape_holds_its_step_with_little_padding(rows, sequences):
    shape = prefill_shape(LIMITS, rows, sequences)
    assert rows <= shape.rows <= min(max(rows + 7, rows * 9 / 8), LIMITS.chunk)
    assert sequences <= shape.sequences <= LIMITS.lanes
