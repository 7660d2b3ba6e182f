"""A stored response's input items, a page at a time."""

from collections.abc import Mapping
from typing import Any

from ...fields import Fields
from .store import Item, item_id

_LIMITS = {str(limit): limit for limit in range(1, 101)}


def page(response_id: str, items: list[Item], query: Mapping[str, str]) -> dict[str, Any]:
    parameters = Fields(dict(query))
    if (limit := _LIMITS.get(query.get("limit", "20"))) is None:
        raise parameters.must_be("limit", f"an integer from 1 to {len(_LIMITS)}")
    listed = list(_identified(response_id, items).items())
    if parameters.one_of("order", ("asc", "desc"), "desc") == "desc":
        listed.reverse()
    if "after" in query:
        ids = [identity for identity, _ in listed]
        if query["after"] not in ids:
            raise parameters.must_be("after", "the id of one of the response's input items")
        del listed[: ids.index(query["after"]) + 1]
    data = [_in_full(item) | {"id": identity} for identity, item in listed[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(listed) > limit}


def _identified(response_id: str, items: list[Item]) -> dict[str, Item]:
    """Paging needs an id of its own for each item, which clients need not give."""
    identified: dict[str, Item] = {}
    for index, item in enumerate(items):
        given = item.get("id")
        usable = isinstance(given, str) and given and given not in identified
        identified[str(given) if usable else item_id("item", response_id, index)] = item
    return identified


def _in_full(item: Item) -> Item:
    """Requests may use short forms, which a list does not have."""
    item = item | {"type": item.get("type") or "message", "status": item.get("status") or "completed"}
    if item["type"] == "message" and not isinstance(item.get("content"), list):
        kind = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [kind | {"text": item.get("content") or ""}]
    elif item["type"] == "message":
        item["content"] = [_with_detail(part) for part in item["content"]]
    return item


def _with_detail(part: Item) -> Item:
    return part | {"detail": part.get("detail") or "auto"} if part["type"] == "input_image" else part
