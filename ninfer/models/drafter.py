"""What the engine needs of a model that guesses the target's next tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..backend.memory import BF16, Arena, Tensor
from ..backend.operands import ROW, SEQUENCE, Batch, Lanes
from ..backend.program import Program
from .decoder import Activations
from .layers import Layer, State
from .proposal import ProposalHead


class Stateful(Protocol):
    @property
    def paged_bytes(self) -> int: ...

    def fixed_bytes(self, width: int) -> int:
        """`width` is the most rows that a sequence decodes at once."""

    def settled_bytes(self, width: int) -> int:
        """The leading part of `fixed_bytes` that a checkpoint needs."""

    @property
    def heeds_marks(self) -> bool:
        """Whether a prefill leaves those bytes in each mark's spare slot."""


class Drafting(Protocol):
    """A drafter with its buffers and state. It may overwrite the target's activations, and any batch's rows."""

    def tap(self, program: Program, block: int, residual: Tensor) -> None:
        """Shown the target's FP32 residual stream after each of its blocks."""

    def observe(self, program: Program, batch: Batch) -> None:
        """Takes in the rows of any step of the target, right after their sampling."""

    def draft(self, program: Program, members: Tensor, count: int) -> None:
        """Puts `count` drafts in the history of each slot of `members`, which must all have drawn a token."""


@dataclass(frozen=True)
class Room:
    """What a drafter shares with the target."""

    arena: Arena
    rows: int  # of the largest batch
    width: int  # the most rows of a sequence in a round
    activations: Activations  # with logits for `width` rows of every lane
    lanes: Lanes
    page_tables: Tensor
    head: ProposalHead

    def activations_for(self, layers: Sequence[Layer], least_inner_width: int = 0) -> Activations:
        """The target's, but with new buffers in place of any that are too narrow for these layers."""

        def at_least(buffer: Tensor, width: int) -> Tensor:
            return buffer if buffer.shape[1] >= width else self.arena.reserve((self.rows, width), BF16)

        return replace(
            self.activations,
            inner=at_least(self.activations.inner, max(least_inner_width, *(layer.inner_width for layer in layers))),
            mixed=at_least(self.activations.mixed, max(layer.mixed_width for layer in layers)),
        )

    def reserve_batch(self, width: int) -> Batch:
        """For every lane, with `width` rows each."""
        lanes = self.page_tables.shape[0]
        sequences, rows = self.arena.reserve((lanes,), SEQUENCE), self.arena.reserve((lanes * width,), ROW)
        return Batch(sequences, rows, self.page_tables, width)


def narrowed(batch: Batch, sequences: int, width: int) -> Batch:
    """A smaller decoding batch in the same memory."""
    return Batch(batch.sequences[:sequences], batch.rows[: sequences * width], batch.page_tables, width)


class Drafter(Protocol):
    @property
    def kind(self) -> str:
        """As `--spec` names it."""

    @property
    def most_drafts(self) -> int: ...

    @property
    def usual_drafts(self) -> int: ...

    @property
    def stateful(self) -> Sequence[Stateful]: ...

    def reserve(self, room: Room, states: Sequence[State]) -> Drafting:
        """`states` has an entry for each of `stateful`."""
