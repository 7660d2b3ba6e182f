from ninfer.perplexity.windows import windows_of

from .oracle import spans_by_token


def test_each_token_but_the_first_is_scored_once_in_its_window():
    for length in range(2, 30):
        for context in range(2, 14):
            for stride in range(1, context):
                windows = windows_of(length, context, stride)
                scored = [(token, (start, end)) for start, first, end in windows for token in range(first, end)]
                assert scored == list(spans_by_token(length, context, stride).items())
                assert all(start < first < end for start, first, end in windows)


def test_the_last_window_keeps_the_whole_context():
    assert windows_of(7000, 4096, 2048) == [(0, 1, 4096), (2048, 4096, 6144), (2904, 6144, 7000)]
