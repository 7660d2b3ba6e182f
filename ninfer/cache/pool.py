"""Who may use which page."""

from ..backend.operands import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """The page returned last is taken first, so a lightly used pool in host memory stays mostly untouched."""

    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += reversed(pages)
