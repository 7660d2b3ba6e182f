"""Reads a reply's reasoning, in which a model may also write its calls."""

from collections.abc import Mapping

from .calls.splitter import CallSplitter, Piece
from .reply import CallDelta
from .schema import ArgumentTypes


class Thoughts:
    """A call here is real only if the turn ends with nothing more said. Otherwise it was just a thought.

    So it is held back until that is known, and comes out once, as the one or the other.
    """

    def __init__(self, tools: Mapping[str, ArgumentTypes]) -> None:
        self._tools = tools
        self._begun = False
        self._newlines = ""  # the end of the reasoning so far, which </think> would make framing
        self._trial: CallSplitter | None = None
        self._held_text: list[str] = []
        self._held_pieces: list[Piece] = []

    def feed(self, text: str, *, opens_call: bool = False) -> str:
        """The reasoning that is now safe to show."""
        if opens_call and not self._trial:
            self._trial = CallSplitter(self._tools)
        if not self._trial:
            return self._framed(text)
        pieces = self._trial.feed(text, opens=opens_call)
        self._held_text.append(text)
        self._held_pieces += pieces
        return self.release() if any(isinstance(piece, str) for piece in pieces) else ""

    def release(self) -> str:
        """What was held back, as reasoning after all."""
        text = "".join(self._held_text)
        self._trial, self._held_text, self._held_pieces = None, [], []
        return self._framed(text)

    def final_calls(self) -> list[Piece]:
        """The turn has ended. Gives up what was held back if that is complete calls, and nothing else."""
        pieces = self._held_pieces + self._trial.finish(cut=False) if self._trial else []
        if not pieces or not all(isinstance(piece, CallDelta) for piece in pieces):
            return []
        if not (isinstance(last := pieces[-1], CallDelta) and last.closes):
            return []
        self._held_text = []
        return pieces

    def _framed(self, text: str) -> str:
        text = self._newlines + text if self._begun else text.lstrip("\n")
        self._begun = self._begun or bool(text)
        body = text.rstrip("\n")
        self._newlines = text[len(body) :]
        return body
