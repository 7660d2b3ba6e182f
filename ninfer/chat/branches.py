"""The places in a conversation from which later requests are likely to branch."""

from collections.abc import Iterator, Sequence

from .request import MAX_CACHE_HINTS, ChatRequest, Message


def branch_points(
    request: ChatRequest, given: Sequence[Message], rendered: Sequence[Message], *, drops_reasoning: bool
) -> set[int]:
    """Each is the number of `rendered` messages before it. `given` are the request's, before they were arranged."""
    points = set(_hinted(sorted(set(request.cache_hints))[-MAX_CACHE_HINTS:], given, rendered))
    has_system = bool(rendered) and rendered[0]["role"] == "system"
    if has_system or request.tools:
        points.add(int(has_system))
    if drops_reasoning:
        points.add(_first_turn_after_query(rendered))
    return points


def _hinted(hints: Sequence[int], given: Sequence[Message], rendered: Sequence[Message]) -> Iterator[int]:
    """A message that was merged with others ends where the next one that was not begins."""
    index_of = {id(message): index for index, message in enumerate(rendered)} if hints else {}
    for hint in hints:
        if 0 <= hint < len(given):
            own = index_of.get(id(given[hint]))
            later = (index_of[id(message)] for message in given[hint + 1 :] if id(message) in index_of)
            yield min(later, default=len(rendered)) if own is None else own + 1


def _first_turn_after_query(messages: Sequence[Message]) -> int:
    """If there is none yet, it is the reply."""
    first = len(messages)
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user":
            break
        if messages[index]["role"] == "assistant":
            first = index
    return first
