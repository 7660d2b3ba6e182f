"""Divides a stream of tokens into overlapping windows, which between them score every token but the first once."""

from typing import NamedTuple


class Window(NamedTuple):
    """It reads [start, end) from empty state, and scores [first_scored, end)."""

    start: int
    first_scored: int
    end: int


def windows_of(length: int, context: int, stride: int) -> list[Window]:
    assert length > 1 and 1 <= stride < context, "a scored token needs one before it"
    windows = [Window(0, 1, min(context, length))]
    while (previous_end := windows[-1].end) < length:
        end = min(length, previous_end + stride)
        windows.append(Window(end - context, previous_end, end))
    return windows
