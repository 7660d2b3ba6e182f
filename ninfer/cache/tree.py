"""The checkpoints that exist, and which of them lie on a prompt's way. There is no I/O here."""

import enum
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .path import Path


class Tier(enum.StrEnum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


class Place(NamedTuple):
    """A checkpoint's blocks in one tier."""

    pages: list[int]  # the full ones, which are shared, and then its own copy of any partial one
    state: list[int]

    @staticmethod
    def on_disk(pages: int, state_blocks: int) -> "Place":
        return Place(list(range(pages)), list(range(pages, pages + state_blocks)))


@dataclass(eq=False)
class Checkpoint:
    """Everything needed to go on from the end of `path`."""

    path: Path
    value: int = 0  # the least is evicted first
    is_junction: bool = False  # different prompts are known to branch here
    ends_prompt: bool = False  # what follows it is a reply
    places: dict[Tier, Place] = field(default_factory=dict)
    parent: "Checkpoint | None" = None
    children: set["Checkpoint"] = field(default_factory=set)

    @property
    def position(self) -> int:
        return len(self.path)

    @property
    def advance(self) -> int:
        """The tokens since its parent."""
        return self.position - (self.parent.position if self.parent else 0)

    def lineage(self) -> Iterator["Checkpoint"]:
        """Itself, and then its ancestors from the nearest on."""
        checkpoint: Checkpoint | None = self
        while checkpoint:
            yield checkpoint
            checkpoint = checkpoint.parent

    def descendants(self) -> Iterator["Checkpoint"]:
        unvisited = list(self.children)
        while unvisited:
            yield (checkpoint := unvisited.pop())
            unvisited += checkpoint.children


class Tree:
    """A checkpoint's parent is the longest other one that it begins with.

    They are also sorted by their text, so the one that shares most with any path is next to that path's place, and a
    checkpoint's descendants follow it directly. A search therefore takes no step for each page.
    """

    def __init__(self) -> None:
        self._sorted: list[Checkpoint] = []

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._sorted)

    def __len__(self) -> int:
        return len(self._sorted)

    def nearest(self, path: Path) -> tuple[Checkpoint | None, int]:
        """The checkpoint that has most tokens in common with `path`, and how many. Of two, the one on the device."""
        index = self._after(path)
        sides = [(other, other.path.common_length(path)) for other in self._sorted[max(index - 1, 0) : index + 1]]
        best = max(sides, key=lambda side: (side[1], Tier.DEVICE in side[0].places), default=(None, 0))
        return best if best[1] else (None, 0)

    def deepest(self, path: Path) -> Checkpoint | None:
        """The longest checkpoint that `path` begins with, or equals."""
        if not (index := self._after(path)):
            return None
        before = self._sorted[index - 1]
        common = before.path.common_length(path)
        return next((checkpoint for checkpoint in before.lineage() if checkpoint.position <= common), None)

    def ensure(self, path: Path) -> Checkpoint:
        """The checkpoint at the end of `path`. A new one has no places yet."""
        parent = self.deepest(path)
        if parent and parent.position == len(path):
            return parent
        checkpoint, index = Checkpoint(path), self._after(path)
        self._sorted.insert(index, checkpoint)
        for later in self._sorted[index + 1 :]:
            if not later.path.text.startswith(path.text):
                break
            if later.parent is parent:
                _move(later, checkpoint)
        _move(checkpoint, parent)
        return checkpoint

    def remove(self, checkpoint: Checkpoint) -> None:
        del self._sorted[self._after(checkpoint.path) - 1]
        for child in list(checkpoint.children):
            _move(child, checkpoint.parent)
        _move(checkpoint, None)

    def _after(self, path: Path) -> int:
        return bisect_right(self._sorted, path.text, key=lambda checkpoint: checkpoint.path.text)


def _move(checkpoint: Checkpoint, parent: Checkpoint | None) -> None:
    if checkpoint.parent:
        checkpoint.parent.children.remove(checkpoint)
    checkpoint.parent = parent
    if parent:
        parent.children.add(checkpoint)
