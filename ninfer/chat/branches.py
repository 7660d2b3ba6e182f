"""The places in a conversation's text from which later requests are likely to branch."""

import re
from collections.abc import Iterator, Mapping, Sequence

from .request import CacheHint, Message
from .template import Rendering

_REACH = 32  # characters; text is taken to have no say in the tokens that lie further before it


def usual_branches(messages: Sequence[Message], rendering: Rendering, *, has_tools: bool) -> Iterator[int]:
    has_system = bool(messages) and messages[0]["role"] == "system"
    if has_system or has_tools:
        yield rendering.starts[int(has_system)]
    if rendering.drops_reasoning:
        yield rendering.starts[_first_turn_after_query(messages)]


def hinted_branches(
    heads: Mapping[CacheHint, str],
    given: Sequence[Message],
    messages: Sequence[Message],
    rendering: Rendering,
    seam: re.Pattern[str],
) -> Iterator[int]:
    """`given` were arranged into `messages`. `heads` has the content of each hint's message, up to the hint."""
    index_of = {id(message): index for index, message in enumerate(messages)} if heads else {}
    for hint, head in heads.items():
        marked = given[hint.message]
        if id(marked) in index_of:
            count = index_of[id(marked)] + 1
        else:  # it was merged with others, which end where the next one that was not begins
            later = (index_of[id(message)] for message in given[hint.message + 1 :] if id(message) in index_of)
            count = min(later, default=len(messages))
        start, end = rendering.starts[count - 1] if count > 1 else 0, rendering.starts[count]
        content = messages[count - 1]["content"] if count else ""
        own = marked["content"]
        within = len(content) - len(own) if content.endswith(own) else content.find(own)
        shown = rendering.text.find(content.strip(), start, end)  # templates trim a message, but seldom do more
        length = len((content[:within] + head).strip())
        is_inside = shown >= 0 and within >= 0 and 0 < length < len(content.strip())
        yield _settled_before(rendering.text, shown + length, start, seam) if is_inside else end


def _settled_before(text: str, place: int, least: int, seam: re.Pattern[str]) -> int:
    """The last word before the place could join what follows. The tokens before a seam cannot."""
    first = max(place - _REACH, least)
    return max((match.start() for match in seam.finditer(text, first, place)), default=first)


def _first_turn_after_query(messages: Sequence[Message]) -> int:
    """If there is none yet, it is the reply."""
    first = len(messages)
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user":
            break
        if messages[index]["role"] == "assistant":
            first = index
    return first
