"""Stored responses, in memory. When there are too many or they are too large, the least recently used go."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import orjson

from ninfer.chat.request import ChatOptions
from ninfer.errors import RequestError

Item = dict[str, Any]
_Place = tuple[int, str, int, str]  # an item, its list of parts, one of those, and its key

_PAYLOAD_KEYS = ("image_url", "video_url", "file_data")
_LEAST_PAYLOAD = 1024  # characters
_BYTES_PER_PLACE = 200


@dataclass(frozen=True)
class Record:
    """It has the whole conversation, so it stays usable whatever becomes of the responses before it.

    Encoded JSON is small, and its size is known. Media stays outside it, so that the turns of a conversation share it.
    """

    response: bytes
    input: bytes
    options: ChatOptions  # those that the next response inherits
    payloads: Mapping[_Place, str] = field(default_factory=dict)  # which `input` lacks

    @classmethod
    def of(cls, response: Item, items: list[Item], options: ChatOptions) -> Self:
        payloads: dict[_Place, str] = {}
        light = [_without_payloads(item, index, payloads) for index, item in enumerate(items)]
        return cls(orjson.dumps(response), orjson.dumps(light), options, payloads)

    @property
    def size(self) -> int:
        """Without the payloads themselves."""
        return len(self.response) + len(self.input) + _BYTES_PER_PLACE * len(self.payloads)

    def input_items(self) -> list[Item]:
        items: list[Item] = orjson.loads(self.input)
        for (item, name, part, key), payload in self.payloads.items():
            items[item][name][part][key] = payload
        return items

    def output_items(self) -> list[Item]:
        return list(orjson.loads(self.response)["output"])

    def conversation(self) -> list[Item]:
        return self.input_items() + self.output_items()


def _without_payloads(item: Item, index: int, payloads: dict[_Place, str]) -> Item:
    """Adds them to `payloads`."""
    name = "output" if "output" in item else "content"
    if not isinstance(item.get(name), list):
        return item
    parts = list(item[name])
    for place, part in enumerate(parts):
        for key in _PAYLOAD_KEYS if isinstance(part, dict) else ():
            if isinstance(value := part.get(key), str) and len(value) >= _LEAST_PAYLOAD and value.isascii():
                payloads[index, name, place, key] = value
                parts[place] = parts[place] | {key: None}
    return item | {name: parts}


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that the store finds an item without a second table."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    def __init__(self, max_records: int, max_size: int) -> None:
        self._max_records = max_records
        self._max_size = max_size
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._payloads: dict[str, str] = {}  # the one copy of each
        self._uses: Counter[str] = Counter()
        self._size = 0

    def put(self, response_id: str, record: Record) -> bool:
        """Returns whether it was kept. One that could never fit does not push the others out."""
        if record.size + sum(map(len, set(record.payloads.values()))) > self._max_size or not self._max_records:
            return False
        shared = {place: self._share(payload) for place, payload in record.payloads.items()}
        self._records[response_id] = replace(record, payloads=shared)
        self._size += record.size
        while len(self._records) > self._max_records or self._size > self._max_size:
            self._release(self._records.popitem(last=False)[1])
        return True

    def get(self, response_id: str, field: str = "response_id") -> Record:
        if response_id not in self._records:
            raise _missing(field, response_id, "response_not_found")
        self._records.move_to_end(response_id)
        return self._records[response_id]

    def delete(self, response_id: str) -> None:
        self._release(self.get(response_id))
        del self._records[response_id]

    def output_item(self, identity: str, field: str) -> Item:
        response_id = f"resp_{identity.partition('_')[2].partition('_')[0]}"
        for item in self.get(response_id).output_items() if response_id in self._records else ():
            if item["id"] == identity:
                return item
        raise _missing(field, identity, "item_not_found")

    def _share(self, payload: str) -> str:
        if payload not in self._payloads:
            self._size += len(payload)
        payload = self._payloads.setdefault(payload, payload)
        self._uses[payload] += 1
        return payload

    def _release(self, record: Record) -> None:
        self._size -= record.size
        for payload in record.payloads.values():
            self._uses[payload] -= 1
            if not self._uses[payload]:
                del self._uses[payload], self._payloads[payload]
                self._size -= len(payload)


def _missing(field: str, identity: str, code: str) -> RequestError:
    message = f"{field} {identity!r:.200} was not found: it was never stored, or has been deleted or evicted"
    return RequestError(message, field, code)
