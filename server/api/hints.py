"""Cache hints: a client's marks on the content after which it expects to branch.

Every API takes both spellings, since gateways pass them on unchanged. A hint is never a reason to refuse a request, so
its value, which may ask for a lifetime, is not read.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ninfer.chat.request import ALL_PARTS, MAX_CACHE_HINTS, CacheHint


def is_marked(value: object) -> bool:
    return isinstance(value, dict) and bool(value.get("cache_control") or value.get("prompt_cache_breakpoint"))


def marked_parts(content: object) -> list[int]:
    """For each of the last few marks, from the last back, how many parts it ends."""
    if not isinstance(content, list):
        return []
    counts = (count for count in range(len(content), 0, -1) if is_marked(content[count - 1]))
    return [count if count < len(content) else ALL_PARTS for count in islice(counts, MAX_CACHE_HINTS)]


def hints_in(messages: Sequence[Any]) -> list[CacheHint]:
    """The last few, from marks on the messages or on their parts. The messages are not checked yet."""
    return list(islice(_hints_backwards(messages), MAX_CACHE_HINTS))


def _hints_backwards(messages: Sequence[Any]) -> Iterator[CacheHint]:
    for index in reversed(range(len(messages))):
        if isinstance(message := messages[index], dict):
            counts = marked_parts(message.get("content"))
            if is_marked(message) and ALL_PARTS not in counts:
                yield CacheHint(index)
            yield from (CacheHint(index, count) for count in counts)
