"""Runs of steps over the same slots, for ops that keep their last inputs in a ring."""

from .layout import LaggingLayout as Layout

# The first step finds a made-up past. One that starts before the end of the last has had its drafts rejected.
STEPS = {
    "decode": [Layout.decode([0, 1, 2, 3, 8, 9, 63, 64, 1003], unused=2)],
    "decode-from-the-start": [Layout.decode([start, start + 62]) for start in range(5)],
    "width-16": [Layout.decode([0, 5, 250, 51], width=16, unused=1)],
    "rejected-drafts": [
        Layout.decode([0, 61, 130, 7], width=4),
        Layout.decode([1, 63, 133, 11], width=4),
        Layout.decode([4, 64, 134, 13], width=4),
        Layout.decode([5, 65, 136, 14]),
    ],
    "prefill-then-drafts": [
        Layout([(0, 70), (0, 3)]),
        Layout.decode([70, 3], width=7),
        Layout.decode([71, 9], width=2),
    ],
    "prefill-several": [Layout([(0, 33), (1, 1), (50, 70), (2, 2), (0, 1), (7, 64), (131, 5)], unused=2, padding=21)],
    "prefill-split-at-every-offset": [
        Layout([(0, 41), (0, 42), (0, 43), (0, 44)]),
        Layout([(41, 30), (42, 1), (43, 10), (44, 3)], padding=4),
        Layout([(71, 2), (43, 11), (53, 4), (47, 25)], unused=1),
    ],
    "slot-used-again": [Layout([(0, 30)]), Layout([(0, 2)], padding=1), Layout([(2, 14)])],
    "prefill-600": [Layout([(77, 600)])],
}


def widest(steps):
    """The rows that a ring needs besides those that it looks back on."""
    return max(1, *(layout.width for layout in steps))
