"""Who may use which block. A block holds a page, or as much of a checkpoint's fixed state."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..backend.operands import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class BlockPool:
    """A block is free once every hold on it is released. If it has a key, it can still be found until it is reused.

    Blocks without a key are reused first, the latest first, so a lightly used pool in host memory stays mostly
    untouched. Then come those that have been idle for longest, and of one sequence's pages, the last.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holds = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._keys: dict[int, bytes] = {}
        self._blocks: dict[bytes, int] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._forget_oldest() for _ in range(count)]
        for block in blocks:
            self.holds[block] = 1
        return blocks

    def hold(self, blocks: list[int]) -> None:
        holds = self.holds
        for block in blocks:
            if not holds[block]:
                del self._idle[block]
            holds[block] += 1

    def release(self, blocks: list[int]) -> None:
        holds = self.holds
        for block in reversed(blocks):
            holds[block] -= 1
            if holds[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def fewest_to_release(self, holdings: Iterable[list[int]], count: int) -> int | None:
        """How many of these, from the first, must be released to have `count` blocks free. None if all are too few."""
        holds, free = self.holds.copy(), self.free
        for released, blocks in enumerate(holdings, 1):
            for block in blocks:
                holds[block] -= 1
                free += not holds[block]
            if free >= count:
                return released
        return None

    def name(self, block: int, key: bytes) -> int:
        """Returns the block that has the key: this one, unless another came first."""
        named = self._blocks.setdefault(key, block)
        self._keys[named] = key
        return named

    def find(self, keys: list[bytes], count: int) -> tuple[list[int], list[int]]:
        """`count` pages that begin with these keys, with -1 for each that is missing; and the indexes of those."""
        find = self._blocks.get
        pages = [find(key, -1) for key in keys] + [-1] * (count - len(keys))
        return pages, [index for index, page in enumerate(pages) if page < 0]

    def forget_idle(self) -> None:
        while self._idle:
            self._blank.append(self._forget_oldest())

    def _forget_oldest(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._blocks[self._keys.pop(block)]
        return block


@dataclass
class PageTable:
    """A lane's pages."""

    pages: list[int] = field(default_factory=list)
    shared: int = 0  # the first so many have keys, and are no longer written
    announced: int = 0  # the device knows the first so many
    is_loading: bool = False


class LanePages:
    """The lanes' share of the device's pool: up to `most` distinct pages, for which any checkpoint must make way."""

    def __init__(self, pool: BlockPool, most: int) -> None:
        self.pool = pool
        self.most = most
        self.spare = most
        self._users = [0] * pool.size

    def take(self, count: int) -> list[int]:
        pages = self.pool.take(count)
        self._add_user(pages)
        return pages

    def use(self, pages: list[int]) -> None:
        self.pool.hold(pages)
        self._add_user(pages)

    def leave(self, pages: list[int]) -> None:
        users = self._users
        for page in pages:
            users[page] -= 1
            self.spare += not users[page]
        self.pool.release(pages)

    def share(self, table: PageTable, keys: list[bytes]) -> None:
        """Names the table's first pages. Where another page has the key already, the lane moves over to that one."""
        for index in range(table.shared, len(keys)):
            own = table.pages[index]
            if (page := self.pool.name(own, keys[index])) != own:
                self.use([page])
                self.leave([own])
                table.pages[index] = page
                table.announced = min(table.announced, index)
        table.shared = max(table.shared, len(keys))

    def _add_user(self, pages: list[int]) -> None:
        users = self._users
        for page in pages:
            self.spare -= not users[page]
            users[page] += 1
