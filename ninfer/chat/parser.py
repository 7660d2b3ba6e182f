"""Turns the engine's updates into deltas. It does no I/O, and how tokens are grouped never changes the reply."""

import codecs
import sys
from collections.abc import Sequence
from dataclasses import replace

from ..engine.request import Odds, Update
from ..errors import NInferError
from .calls.forms import CALL, END_CALL
from .calls.splitter import CallSplitter, Piece
from .prompt import Prompt
from .reply import Delta, Logprob, Reply
from .request import Reading
from .stops import StopFilter
from .template import END_THINK, THINK
from .thoughts import Thoughts
from .tokenizer import Tokenizer
from .transcript import Transcript


class ReplyParser:
    """Reasoning is what lies between <think> and </think>, less the newlines that frame the tags.

    Calls are looked for if the prompt offers tools. A `constrained` reply is either calls or an answer, so there a tag
    inside the answer is part of it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        stop_tokens: frozenset[int],
        stops: Sequence[str] = (),
        *,
        constrained: bool = False,
        reading: Reading | None = None,
    ) -> None:
        self._reading = reading = reading or Reading()
        self.output_ids: list[int] = []
        self.cached_tokens = 0
        self.in_call = False  # one that the answer has opened, whether or not its name has come
        self.ended = False  # by the engine or by a stop string
        self._tokenizer = tokenizer
        self._think, self._end_think = tokenizer.id_of(THINK), tokenizer.id_of(END_THINK)
        self._call = tokenizer.id_of(CALL) if prompt.tools else None
        self._end_call = tokenizer.id_of(END_CALL) if prompt.tools else None
        self._prompt = prompt
        self._stop_tokens = stop_tokens
        self._constrained = constrained
        self._stops = StopFilter(stops)
        self._reasoning_stops = StopFilter(reading.reasoning_stops)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._thoughts = Thoughts(prompt.tools) if prompt.reasoning == "open" and self._end_think is not None else None
        self._undecided: Thoughts | None = None  # they have ended, but their last calls are real if no answer follows
        self._splitter = CallSplitter(prompt.tools) if prompt.tools else None
        if reading.raw:
            self._thoughts = self._splitter = None
        self._transcript = Transcript()
        self._framing = 0  # how many more newlines would count as framing </think>
        self._calling = self._cut = False
        self._reasoning_tokens = self._drafted = self._accepted = 0
        self._seconds = self._earlier_seconds = (0.0, 0.0)

    @property
    def unanswered(self) -> bool:
        """The model ended its turn inside the reasoning, and made no call there."""
        return self._thoughts is not None and not self._calling and bool(self._stop_tokens & {*self.output_ids[-1:]})

    @property
    def _stop_string(self) -> str | None:
        return self._stops.matched or self._reasoning_stops.matched

    def feed(self, update: Update) -> list[Delta]:
        """Feed no more once it has `ended`, except after `close_reasoning`."""
        if update.finish in ("error", "cancelled"):
            raise update.error or NInferError("the engine is closed")
        if not self.output_ids:  # a second run reuses the first, which saves the caller nothing
            self.cached_tokens = update.cached
        self._drafted += update.drafted
        self._seconds = update.prompt_seconds, update.decode_seconds
        for index, token in enumerate(update.tokens):
            self._accepted += index < update.accepted
            self._read(token, update.odds[index] if update.odds else None)
            if self._stop_string:
                break
        if update.finish and not self._stop_string:
            self._cut = update.finish == "length"
            self._finish()
        self.ended = bool(update.finish or self._stop_string)
        return self._transcript.take()

    def close_reasoning(self, tokens: Sequence[int]) -> None:
        """Puts `tokens` in place of the end of an `unanswered` turn. The updates of another run will follow."""
        self.output_ids.pop()
        self.ended, self._earlier_seconds = False, self._seconds
        for token in tokens:
            self._read(token, None)

    @property
    def seconds(self) -> tuple[float, float]:
        """Of the prompt and of the output. A second run is all output."""
        if any(self._earlier_seconds):
            return self._earlier_seconds[0], self._earlier_seconds[1] + sum(self._seconds)
        return self._seconds

    def reply(self) -> Reply:
        calls = self._transcript.calls
        ran_out = self._cut or not all(call.complete for call in calls)
        prompt_seconds, decode_seconds = self.seconds
        return Reply(
            content=self._transcript.content,
            reasoning=self._transcript.reasoning,
            finish_reason="length" if ran_out else "tool_calls" if calls else "stop",
            stop_string=self._stop_string,
            prompt_ids=list(self._prompt.ids),
            output_ids=self.output_ids,
            reasoning_tokens=self._reasoning_tokens,
            prompt_seconds=prompt_seconds,
            decode_seconds=decode_seconds,
            draft_n=self._drafted,
            draft_n_accepted=self._accepted,
            tool_calls=calls,
            cached_tokens=self.cached_tokens,
            logprobs=tuple(self._transcript.logprobs),
        )

    def _read(self, token: int, odds: Odds | None) -> None:
        self.output_ids.append(token)
        if token in self._stop_tokens or token in self._reading.stop_tokens:
            return
        if self._reading.raw:
            self._write(self._utf8.decode(self._tokenizer.spelling_of(token)))
        elif token == self._think and len(self.output_ids) == 1 and self._prompt.reasoning is None:
            self._thoughts = Thoughts(self._prompt.tools)
            self._reasoning_tokens += 1
        elif self._thoughts:
            self._reasoning_tokens += 1
            self._read_reasoning(self._thoughts, token)
        else:
            is_framing = self._framing and not self._tokenizer.bytes_of(token).strip(b"\n")
            self._write(self._decode(token), opens_call=token == self._call)
            if self._splitter and token in (self._call, self._end_call):
                self.in_call = token == self._call
            if odds and not is_framing:
                best = tuple(self._logprob(*entry) for entry in odds.best)
                self._transcript.add_logprob(replace(self._logprob(token, odds.drawn), top=best))

    def _read_reasoning(self, thoughts: Thoughts, token: int) -> None:
        if token == self._end_think:
            self._end_reasoning(thoughts)
            self._undecided = thoughts
            # A constraint may demand that the answer begin with a newline.
            self._thoughts, self._framing = None, 2 if self._constrained else sys.maxsize
        else:
            text = self._decode(token)
            if token == self._call:
                self._add_reasoning(thoughts.feed(text.removesuffix(CALL)))
                text = CALL
            self._add_reasoning(thoughts.feed(text, opens_call=token == self._call))

    def _add_reasoning(self, text: str) -> None:
        if not self._reasoning_stops.matched:
            self._transcript.add_reasoning(self._reasoning_stops.feed(text))

    def _end_reasoning(self, thoughts: Thoughts) -> None:
        self._add_reasoning(thoughts.feed(self._flush()))
        self._transcript.add_reasoning(self._reasoning_stops.release())

    def _write(self, text: str, *, opens_call: bool = False) -> None:
        if opens_call and text != CALL:  # it follows a character that was cut short
            self._write(text.removesuffix(CALL))
            text = CALL
        if self._framing:
            newlines = min(len(text) - len(text.lstrip("\n")), self._framing)
            text = text[newlines:]
            self._framing = 0 if text else self._framing - newlines
        if self._undecided and text:
            self._transcript.add_reasoning(self._undecided.release())
            self._undecided = None
        if self._splitter and self._constrained and text.strip() and not (opens_call or self._calling):
            self._record(self._splitter.finish(cut=True))
            self._splitter = None
        self._calling = self._calling or opens_call
        self._record(self._splitter.feed(text, opens=opens_call) if self._splitter else [text])

    def _record(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if self._stops.matched:
                return
            if isinstance(piece, str):
                self._transcript.add_content(self._stops.feed(piece))
            else:
                self._transcript.add_content(self._stops.release())
                self._transcript.add_call(piece)

    def _finish(self) -> None:
        if self._thoughts:
            self._end_reasoning(self._thoughts)
        self._write(self._flush())
        if thoughts := self._thoughts or self._undecided:
            calls = [] if self._cut else thoughts.final_calls()
            self._calling = bool(calls)
            self._transcript.add_reasoning(thoughts.release())
            self._record(calls)
        if self._splitter:
            self._record(self._splitter.finish(cut=self._cut))
        self._transcript.add_content(self._stops.release())

    def _decode(self, token: int) -> str:
        if token in (self._call, self._end_call):  # a tokenizer may flag them as special, and so as silent
            return self._flush() + (CALL if token == self._call else END_CALL)
        return self._utf8.decode(self._tokenizer.bytes_of(token))

    def _flush(self) -> str:
        """A character that was cut short becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)

    def _logprob(self, token: int, logprob: float) -> Logprob:
        return Logprob(token=token, text=self._tokenizer.spelling_of(token), logprob=logprob)
