"""Compiles grammars, and keeps the latest, because agents send the same tools with every turn."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from llguidance import LLMatcher

from . import lark
from .trial import LIMITS
from .vocabulary import Vocabulary

_KEPT = 64


class Matchers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._kept: OrderedDict[Hashable, LLMatcher] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, rules: Callable[[], str]) -> LLMatcher:
        """A matcher of the caller's own, at the start of its grammar. `rules` is only called for a new key."""
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key].deep_copy()
        matcher = self._compile(rules())  # outside the lock, so that a large grammar holds up no other
        with self._lock:
            self._kept[key] = matcher
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
            return matcher.deep_copy()

    def _compile(self, rules: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary.for_matchers, lark.grammar(rules), log_level=0, limits=LIMITS)
        copy = matcher.deep_copy()
        copy.compute_bitmask()  # a grammar that matches nothing fails only now
        if copy.is_error():
            raise lark.UnusableError.from_complaint(copy.get_error())
        return matcher
