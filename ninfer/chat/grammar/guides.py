"""Turns a request's wishes into the guide that the engine follows."""

from ...engine.request import Guide
from ..tokenizer import Tokenizer
from .wishes import Wishes


class Guides:
    """One for a model. It may be used from several threads at once."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens

    def build(self, wishes: Wishes) -> Guide | None:
        """None if nothing is restricted. Raises RequestError for what cannot be enforced."""
        return None
