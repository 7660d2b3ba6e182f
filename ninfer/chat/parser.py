"""Turns the engine's updates into deltas. It does no I/O, and how tokens are grouped never changes the text."""

import codecs
from collections.abc import Sequence

from ..engine.request import Update
from ..errors import NInferError
from .prompt import END_THINK, THINK, Prompt
from .reply import Delta, Reply
from .stops import StopFilter
from .tokenizer import Tokenizer


class ReplyParser:
    """Reasoning is what lies between <think> and </think>, less the newlines that frame the tags."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stop_tokens: frozenset[int], stops: Sequence[str]) -> None:
        self._bytes_of = tokenizer.bytes_of
        self._think, self._end_think = tokenizer.id_of(THINK), tokenizer.id_of(END_THINK)
        self._prompt = prompt
        self._stop_tokens = stop_tokens
        self._stops = StopFilter(stops)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking = prompt.reasoning == "open" and self._end_think is not None
        self._after_tag = self._thinking
        self._newlines = ""  # the end of the reasoning so far, which </think> would make framing
        self._ids: list[int] = []
        self._reasoning_tokens = self._drafted = self._accepted = 0
        self._reasoning: list[str] = []
        self._content: list[str] = []

    def feed(self, update: Update) -> Delta:
        """The delta has a `reply` once the update is the last or a stop string has matched. Feed no more then."""
        if update.finish in ("error", "cancelled"):
            raise update.error or NInferError("the engine is closed")
        old_reasoning, old_content = len(self._reasoning), len(self._content)
        self._drafted += update.drafted
        for index, token in enumerate(update.tokens):
            self._accepted += index < update.accepted
            self._read(token)
            if self._stops.matched:
                break
        reply = self._finish(update) if update.finish or self._stops.matched else None
        reasoning, content = "".join(self._reasoning[old_reasoning:]), "".join(self._content[old_content:])
        return Delta(reasoning=reasoning, content=content, reply=reply)

    def _read(self, token: int) -> None:
        self._ids.append(token)
        if token in self._stop_tokens:
            return
        opens = token == self._think and len(self._ids) == 1 and self._prompt.reasoning is None
        self._reasoning_tokens += self._thinking or opens
        if opens or (self._thinking and token == self._end_think):
            self._flush()
            self._thinking, self._after_tag = opens, True
        else:
            self._write(self._utf8.decode(self._bytes_of(token)))

    def _write(self, text: str) -> None:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if self._thinking:
            text = self._newlines + text
            body = text.rstrip("\n")
            self._newlines = text[len(body) :]
            self._reasoning.append(body)
        else:
            self._content.append(self._stops.feed(text))

    def _flush(self) -> None:
        """A character that was cut short becomes U+FFFD."""
        self._write(self._utf8.decode(b"", final=True))

    def _finish(self, update: Update) -> Reply:
        if not self._stops.matched:
            self._flush()
            self._content.append(self._stops.held)
        return Reply(
            content="".join(self._content),
            reasoning="".join(self._reasoning),
            finish_reason="stop" if self._stops.matched or update.finish == "stop" else "length",
            stop_string=self._stops.matched,
            prompt_ids=self._prompt.ids,
            output_ids=self._ids,
            reasoning_tokens=self._reasoning_tokens,
            prompt_seconds=update.prompt_seconds,
            decode_seconds=update.decode_seconds,
            draft_n=self._drafted,
            draft_n_accepted=self._accepted,
        )
