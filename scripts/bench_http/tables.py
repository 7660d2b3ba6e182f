"""The report as text."""

import statistics
from typing import Any

from .figures import Row

# Each column's heading, its field of a row, and its format.
_TABLES = {
    "first_token": (
        "First token, one request at a time",
        [
            ("prompt", "prompt_tokens", "d"),
            ("requests", "requests", "d"),
            ("median ms", "median_ms", ".1f"),
            ("p90 ms", "p90_ms", ".1f"),
            ("longest ms", "max_ms", ".1f"),
        ],
    ),
    "results": (
        "Decoding",
        [
            ("lanes", "lanes", "d"),
            ("prompt", "prompt_tokens", "d"),
            ("tok/s a lane", "lane_tokens_per_second", ".1f"),
            ("tok/s in all", "tokens_per_second", ".1f"),
            ("median gap ms", "median_gap_ms", ".2f"),
            ("p99 gap ms", "p99_gap_ms", ".2f"),
            ("p99/median", "gap_ratio", ".2f"),
            ("1 MB counts", "count_requests", "d"),
            ("first token ms", "median_first_token_ms", ".1f"),
        ],
    ),
    "prefill_load": (
        "One stream, while another request's prompt is prefilled",
        [
            ("prompt", "prompt_tokens", "d"),
            ("its first token ms", "first_token_ms", ".1f"),
            ("median gap before ms", "median_gap_before_ms", ".2f"),
            ("gaps", "gaps", "d"),
            ("median gap ms", "median_gap_ms", ".2f"),
            ("longest pause ms", "longest_pause_ms", ".2f"),
        ],
    ),
}


def tables(model: str, sections: dict[str, list[Row]]) -> str:
    lines = [f"{model}, streamed over HTTP"]
    for name, (title, columns) in _TABLES.items():
        if rows := sections[name]:
            measured = [(heading, key, form) for heading, key, form in columns if key in rows[0]]
            cells = [[heading, *(_cell(row[key], form) for row in rows)] for heading, key, form in measured]
            aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
            lines += ["", title, *map("   ".join, zip(*aligned, strict=True))]
    return "\n".join(lines)


def _cell(value: Any, form: str) -> str:
    if value is None:
        return "?"
    return format(statistics.mean(value) if isinstance(value, list) else value, form)
