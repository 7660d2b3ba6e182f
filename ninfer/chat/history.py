"""Puts checked messages into the order that templates expect. A well-formed conversation comes out as it went in."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import groupby

from .request import Message

NO_RESULT = "[no result]"


def arranged(messages: Sequence[Message]) -> list[Message]:
    """One system message at the head, one message for each of the assistant's turns, and its results right after."""
    ordered: list[Message] = []
    calls: Sequence[Message] = ()
    earlier_ids: set[str | None] = set()
    for is_turn, group in groupby(messages, lambda message: message["role"] == "assistant"):
        if is_turn:
            earlier_ids.update([call["id"] for call in calls if call.get("id")])
            ordered.append(turn := _one_turn(list(group)))
            calls = turn.get("tool_calls", ())
        else:
            ordered += _answers(calls, list(group), earlier_ids)
    if ordered[-1]["role"] == "assistant":
        ordered += _answers(calls, [], earlier_ids)
    leading = next((index for index, message in enumerate(ordered) if message["role"] != "system"), len(ordered))
    if leading > 1:
        ordered[:leading] = [{"role": "system", "content": _paragraphs(ordered[:leading], "content")}]
    return ordered


def _one_turn(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    optional = {
        "reasoning_content": _paragraphs(messages, "reasoning_content"),
        "tool_calls": [call for message in messages for call in message.get("tool_calls", ())],
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": "assistant", "content": _paragraphs(messages, "content"), **given}


def _answers(calls: Sequence[Message], messages: list[Message], earlier_ids: set[str | None]) -> list[Message]:
    """Templates write no ids, so the model can tell which result is whose only by their order.

    A result goes to the call with its id, or else to the first call that has none. Those left over follow.
    """
    if not calls or _are_in_order(calls, messages):
        return messages
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.get("id")].append(place)
    results: dict[int, Message] = {}
    strays: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            if waiting := places.get(message.get("tool_call_id")):
                results[waiting.popleft()] = message
            else:
                strays.append(message)
    free = deque(place for place in range(len(calls)) if place not in results)
    spare = []
    for message in strays:
        if free and message.get("tool_call_id") not in earlier_ids and message.get("tool_call_id") not in places:
            results[free.popleft()] = message
        else:
            spare.append(message)
    results |= {place: {"role": "tool", "content": NO_RESULT, "tool_call_id": calls[place].get("id")} for place in free}
    others = (message for message in messages if message["role"] != "tool")
    return [*(results[place] for place in range(len(calls))), *spare, *others]


def _are_in_order(calls: Sequence[Message], messages: list[Message]) -> bool:
    """The usual case, which a long history has hundreds of times."""
    answered = [message["role"] == "tool" and message.get("tool_call_id") for message in messages]
    return answered == [call.get("id") for call in calls]


def _paragraphs(messages: Iterable[Message], key: str) -> str:
    return "\n\n".join(message[key] for message in messages if message.get(key, "").strip())
