"""Stored responses, in memory. When there are too many or they are too large, the least recently used go."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import orjson

from ninfer.chat.request import ChatOptions
from ninfer.errors import RequestError

Item = dict[str, Any]


@dataclass(frozen=True)
class Record:
    """It has the whole conversation, so it stays usable whatever becomes of the responses before it.

    Encoded JSON is small, and its size is known.
    """

    response: bytes
    input: bytes
    options: ChatOptions  # those that the next response inherits

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input)

    def input_items(self) -> list[Item]:
        return list(orjson.loads(self.input))

    def output_items(self) -> list[Item]:
        return list(orjson.loads(self.response)["output"])

    def conversation(self) -> list[Item]:
        return self.input_items() + self.output_items()


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that the store finds an item without a second table."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    def __init__(self, max_records: int, max_size: int) -> None:
        self._max_records = max_records
        self._max_size = max_size
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._size = 0

    def put(self, response_id: str, record: Record) -> bool:
        """Returns whether it was kept. One that could never fit does not push the others out."""
        if record.size > self._max_size or not self._max_records:
            return False
        self._records[response_id] = record
        self._size += record.size
        while len(self._records) > self._max_records or self._size > self._max_size:
            self._size -= self._records.popitem(last=False)[1].size
        return True

    def get(self, response_id: str, field: str = "response_id") -> Record:
        if response_id not in self._records:
            raise _missing(field, response_id, "response_not_found")
        self._records.move_to_end(response_id)
        return self._records[response_id]

    def delete(self, response_id: str) -> None:
        self._size -= self.get(response_id).size
        del self._records[response_id]

    def output_item(self, identity: str, field: str) -> Item:
        response_id = f"resp_{identity.partition('_')[2].partition('_')[0]}"
        for item in self.get(response_id).output_items() if response_id in self._records else ():
            if item["id"] == identity:
                return item
        raise _missing(field, identity, "item_not_found")


def _missing(field: str, identity: str, code: str) -> RequestError:
    message = f"{field} {identity!r:.200} was not found: it was never stored, or has been deleted or evicted"
    return RequestError(message, field, code)
