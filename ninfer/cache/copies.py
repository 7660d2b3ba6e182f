"""What the cache asks of whoever moves its bytes."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .path import Path
from .tree import Tier

Done = Callable[[int | None], None]  # is told the bytes that were moved, or None after a failure


class End(NamedTuple):
    """The source or the target of a copy. On the disk, a block's number is its index among its checkpoint's."""

    tier: Tier
    pages: list[int]
    state: list[int] | int  # blocks, or a slot


class Copier(Protocol):
    """Copies see everything that the device was told to do before them."""

    def settle(self, slot: int) -> None:
        """Stops the slot's lane, and brings its accepted drafts into its state."""

    def copy(self, source: End, target: End) -> None:
        """Within the device, and ahead of all later work there. The state is read before any page is written."""

    def start(self, path: Path, source: End, target: End, done: Done) -> None:
        """Between two tiers, in the background, for the checkpoint at the end of `path`."""

    def is_on_disk(self, path: Path) -> bool:
        """The disk evicts by itself."""

    def note_use(self, path: Path) -> None:
        """Of a checkpoint on the disk."""
