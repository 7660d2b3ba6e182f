"""Completions: prompts that are continued as they stand."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from ninfer.chat.reply import Delta, Reply
from ninfer.chat.request import TextRequest

from ...http.messages import Request, Response
from ..context import Context
from ..fields import Fields, read_body
from ..options import read_constraint, read_options, refuse_unsupported
from ..spellings import respelled
from .choices import ChoiceEncoder, Delivery, Json, answer
from .logprobs import characters, columns
from .streams import MAX_CHOICES
from .tokens import are_ids

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route alone


async def text_completion(context: Context, request: Request) -> Response:
    body = read_body(request.body)
    delivery = Delivery.read(body)
    context.check_model(delivery.model)
    refuse_unsupported(body, {"suffix": ("",), "best_of": (1, delivery.choices_per_prompt), "prompt_logprobs": ()})
    prompts = _prompts(body, MAX_CHOICES // delivery.choices_per_prompt)
    options, spellings = read_options(
        body,
        max_tokens=(body.values.get("max_tokens", _DEFAULT_MAX_TOKENS), "max_tokens"),
        top_logprobs=(None if body.raw("logprobs") is False else body.raw("logprobs"), "logprobs"),
    )
    constraint = read_constraint(body, body.child("response_format"))
    echo, with_logprobs = body.optional("echo", bool), options.top_logprobs is not None
    if echo and with_logprobs:
        raise body.must_be("echo", "false with logprobs: the prompt's tokens are not scored", "unsupported_value")
    with respelled(spellings | {"messages": "prompt", "tokens": "prompt"}):
        echoes = [await _text_of(context, prompt) if echo else "" for prompt in prompts]
        requests = [TextRequest(prompt, options, constraint) for prompt in prompts]
        return await answer(context, requests, TextEncoder(delivery, echoes, with_logprobs))


def _prompts(body: Fields, limit: int) -> list[Any]:
    prompt = body.raw("prompt")
    prompts = prompt if isinstance(prompt, list) and not are_ids(prompt) else [prompt]
    if len(prompts) > limit:
        raise body.must_be("prompt", f"token ids, or few enough prompts for {MAX_CHOICES} choices in all")
    if not all(prompt and (isinstance(prompt, str) or are_ids(prompt)) for prompt in prompts):
        raise body.must_be("prompt", "a string, a list of token ids, or a list of those, and none may be empty")
    return prompts


async def _text_of(context: Context, prompt: str | list[int]) -> str:
    return prompt if isinstance(prompt, str) else await context.service.detokenize(prompt)


class TextEncoder(ChoiceEncoder):
    ID_PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"
    NOTHING: ClassVar[Json] = {"text": ""}

    def __init__(self, delivery: Delivery, echoes: Sequence[str], with_logprobs: bool) -> None:
        """`echoes` has what the choices of each prompt begin with."""
        super().__init__(delivery, len(echoes))
        self._echoes = [echo for echo in echoes for _ in range(delivery.choices_per_prompt)]
        self._with_logprobs = with_logprobs
        self._offsets: Counter[int] = Counter()

    def _choice(self, index: int, reply: Reply) -> Json:
        logprobs = columns(reply.logprobs, 0) if self._with_logprobs else None
        return {"text": self._echoes[index] + reply.content, "logprobs": logprobs}

    def _opening(self, index: int) -> Iterator[Json]:
        if self._echoes[index]:
            yield {"text": self._echoes[index]}

    def _pieces(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.logprobs:
            yield {"text": delta.content, "logprobs": columns(delta.logprobs, self._offsets[index])}
            self._offsets[index] += sum(map(characters, delta.logprobs))
        elif delta.content:
            yield {"text": delta.content}
