"""Cache hints: a client's marks on the content after which it expects to branch.

Every API takes both spellings, since gateways pass them on unchanged. A hint is never a reason to refuse a request, so
its value, which may ask for a lifetime, is not read.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from ninfer.chat.request import MAX_CACHE_HINTS


def is_marked(value: object) -> bool:
    return isinstance(value, dict) and bool(value.get("cache_control") or value.get("prompt_cache_breakpoint"))


def marked_messages(messages: Sequence[Any]) -> list[int]:
    """The indices of the last few that have a mark, on themselves or on a part. The messages are not checked yet."""
    marked = (index for index in reversed(range(len(messages))) if _has_mark(messages[index]))
    return sorted(islice(marked, MAX_CACHE_HINTS))


def _has_mark(message: object) -> bool:
    content = message.get("content") if isinstance(message, dict) else None
    return is_marked(message) or (isinstance(content, list) and any(map(is_marked, content)))
