"""The real ChatService, with its template, tokenizer and parser, over a core that plays given texts.

    with scripted_service(thought("Look.") + xml_call("read", path="a.txt")) as service:
        deltas = list(service.stream(ChatRequest([user("Hi")], tools)))
        assert "Hi" in service.core.prompts[0]

Each byte is a token, and so is each control spelling. The prompt ends inside the reasoning unless thinking is off.
"""

import itertools
import json
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path

from ninfer.chat.service import ChatService
from ninfer.engine.options import EngineOptions
from ninfer.engine.request import Odds, Update
from ninfer.errors import NInferError

from .fakes import CONTROL, PATIENCE, VISION, ScriptedCore, Submission, scripted, tokens, write_checkpoint

END = CONTROL["<|im_end|>"]
_SPELLINGS = {token: spelling.encode() for spelling, token in (CONTROL | VISION).items()}

# As strict as Qwen's own: one system message, which comes first, and a user's turn somewhere.
_TEMPLATE = r"""
{%- set system = messages[0].content | trim if messages[0].role == 'system' else '' %}
{%- if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}
    {{- raise_exception('Unknown effort.') }}
{%- endif %}
{%- if tools or system %}
    {{- '<|im_start|>system\n' }}
    {%- for tool in tools or () %}{{ tool | tojson ~ '\n' }}{% endfor %}
    {{- system ~ '<|im_end|>\n' }}
{%- endif %}
{%- set last = namespace(query=-1) %}
{%- for message in messages %}
    {%- if message.role == 'user' and not message.content.startswith('<tool_response>') %}
        {%- set last.query = loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- if last.query < 0 %}{{ raise_exception('No user query.') }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'user' %}
        {{- '<|im_start|>user\n' ~ message.content | trim ~ '<|im_end|>\n' }}
    {%- elif message.role == 'tool' %}
        {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}
        {{- '\n<tool_response>\n' ~ message.content | trim ~ '\n</tool_response>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
    {%- elif message.role == 'assistant' %}
        {{- '<|im_start|>assistant\n' }}
        {%- if preserve_thinking is not false or loop.index0 > last.query %}
            {{- '<think>\n' ~ message.reasoning_content | default('') | trim ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- message.content | trim }}
        {%- for call in message.tool_calls %}
            {{- '\n' if not loop.first else '\n\n' if message.content | trim }}
            CALL
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif not loop.first %}
        {{- raise_exception('A system message must come first.') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {{- '\n</think>\n\n' if enable_thinking is false }}
{%- endif %}
"""
XML_TEMPLATE = _TEMPLATE.replace(
    "CALL",
    r"""{{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
            {%- for key, value in call.function.arguments | items %}
                {{- '<parameter=' ~ key ~ '>\n' ~ (value if value is string else value | tojson) ~ '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}""",
)
JSON_TEMPLATE = _TEMPLATE.replace("CALL", r"{{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}")


def thought(text="Hm."):
    """How a reply begins when thinking is on."""
    return f"{text}\n</think>\n\n"


def xml_call(name, /, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def json_call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def spelled(ids):
    return b"".join(_SPELLINGS.get(token) or bytes([token]) for token in ids).decode(errors="replace")


class PlayingCore(ScriptedCore):
    """Plays a text and then ends the turn, within the request's limits. It pays no heed to a guide.

    `script` is one text for every request, a list of texts for one request after another (the last repeats), or a
    function from the prompt's text to a text. Where that gives None, the test speaks through `next_submission()`.
    `group` is the number of tokens in an update, or a list of such numbers to cycle through.
    It first decodes each item of media that `pixels` does not have yet.
    """

    token_count = 256 + len(CONTROL)
    running = waiting = 0
    max_picture_tokens = 16_384

    def __init__(self, script=None, group=1, max_context=262_144):
        super().__init__(script)
        self.group, self.max_context = group, max_context
        self.requests = []  # every TokenRequest so far
        self.pixels = {}  # by digest

    @property
    def prompts(self):
        return [spelled(request.prompt) for request in self.requests]

    def submit(self, request, listener):
        if self.refusal:
            raise self.refusal
        submission = Submission(request, listener)
        self.requests.append(submission.request)
        self._submissions.put(submission)
        if (text := self._text_for(request)) is not None:
            if request.media:
                threading.Thread(target=self._look_and_play, args=[tokens(text), request, listener]).start()
            else:
                self._play(tokens(text), request, listener)
        return submission

    def _look_and_play(self, output, request, listener):
        try:
            for item in request.media:
                if item.digest not in self.pixels:
                    self.pixels[item.digest] = item.pixels().result(PATIENCE).copy()
        except NInferError as error:
            listener(Update([], 0.5, 0.0, "error", error))
        else:
            self._play(output, request, listener)

    def _text_for(self, request):
        if isinstance(self.script, list):
            return self.script[min(len(self.requests), len(self.script)) - 1]
        return self.script(spelled(request.prompt)) if callable(self.script) else self.script

    def _play(self, output, request, listener):
        output = [*output, END]
        length = next((i + 1 for i, token in enumerate(output) if token in request.stop_tokens), len(output))
        output = output[: min(length, self.max_context - len(request.prompt))][: request.max_tokens]
        finish = "stop" if request.stop_tokens.intersection(output[-1:]) else "length"
        sizes = itertools.cycle(self.group if isinstance(self.group, list) else [self.group])
        start, last = 0, False
        while not last:
            group = output[start : (start := start + next(sizes))]
            last = start >= len(output)
            odds = [] if request.top_logprobs is None else [_odds(token, request.top_logprobs) for token in group]
            listener(Update(group, 0.5, 2.0, finish if last else None, odds=odds))


def _odds(token, count):
    """The token that was played has -0.25, and the letters from "a" on follow with -1, -2 and so on."""
    return Odds(-0.25, [(token, -0.25), *((ord("a") + rank, -1.0 - rank) for rank in range(count))][:count])


@contextmanager
def scripted_service(script=None, *, group=1, max_context=262_144, template=XML_TEMPLATE, defaults=None, vision=None):
    """`service.core` is the PlayingCore, whose `script` and `group` may be changed. `template` is Jinja source.

    VisionOptions for `vision` turn that on.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(Path(scratch) / "scripted", template=template, vision=bool(vision))
        with scripted(PlayingCore(script, group, max_context)):
            service = ChatService(str(folder), EngineOptions(vision=bool(vision)), defaults=defaults, vision=vision)
        with closing(service):
            yield service
