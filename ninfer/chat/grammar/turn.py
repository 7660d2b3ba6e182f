"""Follows one reply through its reasoning, its answer and its calls, and says which tokens may come next.

The tags are tokens, and this state machine acts on them as the reply's parser does. Only a constrained answer and the
inside of a call go through llguidance, so reasoning and free text cost no mask unless something there is banned.
"""

import enum
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from ...errors import RequestError
from .endings import is_begun, tail_of
from .lark import UnusableError
from .vocabulary import Mask, Vocabulary
from .wishes import Wishes
from .xml_calls import END_OF_CALL

_FRAMING_NEWLINES = 2
_END_OF_CALL = END_OF_CALL.encode()


class Phase(enum.Enum):
    THINKING = enum.auto()
    WRAPPING_UP = enum.auto()  # the budget is spent
    TEXT = enum.auto()  # a free answer, in which calls may begin
    GAP = enum.auto()  # before a constrained answer or a forced call, or after a call that no text may follow
    ANSWER = enum.auto()
    CALL = enum.auto()
    OVER = enum.auto()  # only a stop token is left


class _State(NamedTuple):
    phase: Phase
    thinking: bool  # no </think> has come, although the phase may be that of a call
    tokens: int = 0
    calls: int = 0
    newlines: int | None = None  # that a gap still has room for; None if it follows no tag
    missing_bytes: int = 0  # of the reasoning's last character
    wrapped: int = 0  # tokens of the wrap-up
    tail: bytes = b""  # of a call in the XML form
    latest: bytes = b""  # the same, as long as _END_OF_CALL
    matcher: LLMatcher | None = None  # the one part that changes in place


class TurnGuide:
    def __init__(
        self, vocabulary: Vocabulary, wishes: Wishes, answer: LLMatcher | None, call: LLMatcher | None
    ) -> None:
        """`call` is None if no tool can be called. Both matchers become the guide's own."""
        self._vocabulary = vocabulary
        self._call = call
        self._lock = threading.Lock()  # a round that was queued ahead may ask for masks after the reply has ended
        self._calls_in_xml = wishes.call_format == "xml"
        self._call_required = wishes.tool_choice.mode == "required"
        self._answer = None if self._call_required else answer
        self._bound = self._call_required or answer is not None  # there is no free text
        self._parallel = wishes.tool_choice.parallel
        self._bans_calls = call is None and bool(wishes.tools) and vocabulary.call is not None
        self._budget = wishes.thinking_budget
        self._min_tokens = math.inf if wishes.ignore_eos else wishes.min_tokens or 0
        self._answer_field = wishes.constraint.field if wishes.constraint else None
        thinks = vocabulary.end_think is not None
        self._may_open_reasoning = thinks and wishes.reasoning is None and vocabulary.think is not None
        if thinks and wishes.reasoning == "open":
            self._state = _State(Phase.THINKING, thinking=True)
        else:
            self._state = _State(Phase.GAP if self._bound else Phase.TEXT, thinking=False)

    def fill_masks(self, drafts: Sequence[int], masks: Mask) -> int:
        with self._lock:
            return self._fill_masks(drafts, masks)

    def advance(self, tokens: Sequence[int]) -> None:
        with self._lock:
            for token in tokens:
                self._state = self._after(self._state, token, {})

    def answer_is_whole(self, output: Sequence[int]) -> bool:
        """Whether a constrained answer could have ended where a limit cut it. `output` is all that was drawn."""
        try:
            self.advance(output[self._state.tokens :])  # the engine keeps the last tokens to itself
        except RequestError:
            return False
        with self._lock:
            is_answer = self._state.phase in (Phase.ANSWER, Phase.GAP)
            return is_answer and self._answer is not None and self._answer.is_accepting()

    def _fill_masks(self, drafts: Sequence[int], masks: Mask) -> int:
        state, written, words = self._state, 0, len(self._vocabulary.everything)
        consumed: dict[LLMatcher, int] = {}
        for row, draft in enumerate([*drafts, None]):
            mask = self._mask(state)
            if mask is not None:
                masks[row, :words] = mask
                masks[row, words:] = 0
                written |= 1 << row
            if draft is None or draft in self._vocabulary.stop_tokens or not 0 <= draft < self._vocabulary.size:
                break
            if mask is not None and not _allows(mask, draft):
                break
            state = self._after(state, draft, consumed)
        for matcher, count in consumed.items():
            matcher.rollback(count)
            self._check(matcher)
        return written

    def _mask(self, state: _State) -> Mask | None:
        """None allows everything."""
        vocabulary = self._vocabulary
        if state.phase is Phase.OVER:
            return vocabulary.stops
        if self._wraps_up(state):
            return self._only(vocabulary.wrap_up[state.wrapped])
        if state.phase is Phase.THINKING and self._budget_spent(state):
            return vocabulary.continuations[state.missing_bytes]
        if state.phase in (Phase.THINKING, Phase.TEXT):
            return self._free_mask(state)
        if state.phase is Phase.GAP:
            return self._gap_mask(state)
        assert state.matcher is not None
        if state.phase is Phase.ANSWER:
            mask = self._matching(state.matcher) & vocabulary.untagged
            return self._with_stops(mask, state) if state.matcher.is_accepting() else mask
        if _call_is_whole(state):
            return self._only(vocabulary.end_call)
        mask = self._matching(state.matcher)
        if is_begun(state.tail) and not (mask & vocabulary.newlines[1]).any():  # a raw value could take a newline
            mask &= ~vocabulary.endings.completing(state.tail)
        # A value may hold any tag, but this one would end the reasoning and the call with it.
        return mask & ~self._only(vocabulary.end_think) if state.thinking else mask

    def _free_mask(self, state: _State) -> Mask | None:
        owes_answer = state.thinking and not state.calls and (self._bound or self._budget is not None)
        bans_stops = owes_answer or state.tokens < self._min_tokens
        if not bans_stops and not self._bans_calls:
            return None
        mask = self._vocabulary.everything
        if bans_stops:
            mask = mask & ~self._vocabulary.stops
        return mask & ~self._only(self._vocabulary.call) if self._bans_calls else mask

    def _gap_mask(self, state: _State) -> Mask:
        vocabulary = self._vocabulary
        mask = vocabulary.newlines[state.newlines or 0].copy()
        if self._call:
            mask |= self._only(vocabulary.call)
        if self._may_open_reasoning and not state.tokens:
            mask |= self._only(vocabulary.think)
        if state.calls or not self._answer:
            return self._with_stops(mask, state) if state.calls else mask
        first = self._matching(self._answer) & vocabulary.untagged
        # The parser takes any newline after </think> for framing, so an answer begins with one only if it must.
        if state.newlines is not None and (others := first & ~vocabulary.newline_first).any():
            first = others
        mask |= first
        return self._with_stops(mask, state) if self._answer.is_accepting() else mask

    def _with_stops(self, mask: Mask, state: _State) -> Mask:
        return mask if state.tokens < self._min_tokens and mask.any() else mask | self._vocabulary.stops

    def _only(self, token: int | None) -> Mask:
        assert token is not None
        mask = np.zeros_like(self._vocabulary.everything)
        mask[token >> 5] = 1 << (token & 31)
        return mask

    def _matching(self, matcher: LLMatcher) -> Mask:
        everything = self._vocabulary.everything
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(everything)) & everything
        self._check(matcher)
        return mask

    def _budget_spent(self, state: _State) -> bool:
        return self._budget is not None and state.tokens >= self._budget

    def _wraps_up(self, state: _State) -> bool:
        if state.phase is Phase.THINKING:
            return self._budget_spent(state) and not state.missing_bytes
        return state.phase is Phase.WRAPPING_UP

    def _after(self, state: _State, token: int, consumed: dict[LLMatcher, int]) -> _State:
        """The state after a token that is allowed. `consumed` counts what each matcher is given."""
        vocabulary, phase = self._vocabulary, state.phase
        wraps_up, first = self._wraps_up(state), not state.tokens
        state = state._replace(tokens=state.tokens + 1)
        if token in vocabulary.stop_tokens or phase is Phase.OVER:
            return state._replace(phase=Phase.OVER)
        if state.matcher:
            if phase is Phase.CALL and _call_is_whole(state):
                return self._after_call(state)
            if phase is Phase.CALL and self._calls_in_xml:
                text = vocabulary.texts[token]
                latest = (state.latest + text)[-len(_END_OF_CALL) :]
                state = state._replace(tail=tail_of(state.tail + text), latest=latest)
            return self._feed(state, token, consumed)
        if first and self._may_open_reasoning and token == vocabulary.think:
            return state._replace(phase=Phase.THINKING, thinking=True)
        if state.thinking and token == vocabulary.end_think:
            phase = Phase.GAP if self._bound else Phase.TEXT
            return state._replace(phase=phase, thinking=False, newlines=_FRAMING_NEWLINES)
        if wraps_up:
            return state._replace(phase=Phase.WRAPPING_UP, wrapped=state.wrapped + 1)
        if self._call and token == vocabulary.call:
            return state._replace(phase=Phase.CALL, matcher=self._call.deep_copy(), missing_bytes=0)
        if phase is Phase.GAP:
            if state.newlines and _allows(vocabulary.newlines[state.newlines], token):
                return state._replace(newlines=state.newlines - len(vocabulary.texts[token]))
            return self._feed(state._replace(phase=Phase.ANSWER, matcher=self._answer), token, consumed)
        if state.thinking and self._budget is not None:
            return state._replace(missing_bytes=_missing_bytes(state.missing_bytes, vocabulary.texts[token]))
        return state

    def _after_call(self, state: _State) -> _State:
        state = state._replace(calls=state.calls + 1, matcher=None, latest=b"")
        if not self._parallel:
            return state._replace(phase=Phase.OVER)
        if self._bound:
            return state._replace(phase=Phase.GAP, newlines=_FRAMING_NEWLINES)
        return state._replace(phase=Phase.THINKING if state.thinking else Phase.TEXT)

    def _feed(self, state: _State, token: int, consumed: dict[LLMatcher, int]) -> _State:
        if state.matcher is None:
            raise RequestError(f"token {token} was drawn although it was not allowed")
        state.matcher.consume_token(token)
        self._check(state.matcher)
        consumed[state.matcher] = consumed.get(state.matcher, 0) + 1
        return state

    def _check(self, matcher: LLMatcher) -> None:
        """Some grammars turn out to be too complex, or to have a dead end, only in the middle of a reply."""
        if matcher.is_error():
            field = self._answer_field if matcher is self._answer else "tools"
            cause = UnusableError.from_complaint(matcher.get_error())
            raise RequestError(f"{field} could not be enforced to the end: {cause}", field, "invalid_grammar")


def _call_is_whole(state: _State) -> bool:
    assert state.matcher is not None
    return state.latest == _END_OF_CALL or state.matcher.is_accepting()


def _allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


def _missing_bytes(missing: int, text: bytes) -> int:
    """How many bytes the last UTF-8 character lacks once `text` is added."""
    for byte in text[-4:]:
        if 0x80 <= byte < 0xC0:
            missing = max(missing - 1, 0)
        else:
            missing = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0) if 0xC2 <= byte <= 0xF4 else 0
    return missing
