"""A request's messages, as the tokens that the model reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..errors import ContextOverflow, ModelError, RequestError
from .checkpoint import TextFiles, read_text_files
from .messages import Cleaner
from .request import ChatRequest
from .template import Template

THINK, END_THINK = "<think>", "</think>"

_MOST_CHARACTERS_PER_TOKEN = 8  # of ordinary text, on average
_SLICE = 1 << 16


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    # How the template left the reasoning. Qwen3.5 opens or closes it; Qwen3 may leave it to the model.
    reasoning: Literal["open", "closed"] | None


class Prompter:
    def __init__(self, files: TextFiles, template: str | None = None) -> None:
        """`template` replaces the checkpoint's own."""
        source = files.template if template is None else template
        if source is None:
            raise ModelError("the model has no chat template: give one with --chat-template")
        self._template = Template(source, files.special_tokens)
        self._tokenizer = files.tokenizer
        self._cleaner = Cleaner(files.tokenizer)

    @classmethod
    def load(cls, folder: Path | None, template: str | None) -> "Prompter":
        return cls(read_text_files(folder), template)

    def __call__(self, request: ChatRequest, max_context: int) -> Prompt:
        messages, tools = self._cleaner.messages(request.messages), self._cleaner.tools(request.tools)
        text = self._template.render(messages, tools, request.options)
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * max_context:
            self._refuse_if_hopeless(text, max_context)
        ids = self._tokenizer.encode(text)
        if not ids:
            raise RequestError("the messages make an empty prompt", "messages", "invalid_prompt")
        if len(ids) >= max_context:
            raise ContextOverflow(len(ids), max_context)
        ending = text.rstrip()
        return Prompt(ids, "open" if ending.endswith(THINK) else "closed" if ending.endswith(END_THINK) else None)

    def _refuse_if_hopeless(self, text: str, max_context: int) -> None:
        """Tokenizing takes some hundred bytes a character, so a huge text is first sized up a slice at a time."""
        tokens = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            tokens += len(self._tokenizer.encode(text[start : start + _SLICE]))
            if tokens > 2 * max_context:
                raise ContextOverflow(tokens, max_context)
