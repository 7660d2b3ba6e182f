"""A checkpoint's chat template, rendered as transformers renders it. A template is untrusted, so it is sandboxed."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from ..errors import ModelError, RequestError
from .request import ChatOptions, Message, Tool

# What stands in for an effort that a template does not know. Qwen3.8 has only low, medium and xhigh.
_NEAREST_EFFORTS = {"minimal": ("low",), "high": ("xhigh",), "xhigh": ("high",), "max": ("xhigh", "high")}

# A system message that the template would refuse goes in disguised as a user's. Qwen's templates take these tags for a
# tool's result, which keeps the reasoning before it in the prompt. Escaped text cannot contain the noncharacters.
_DISGUISE, _END_DISGUISE = "<tool_response>\ufdd0\ufdd2", "\ufdd0\ufdd3</tool_response>"
_NO_QUERY = {"role": "user", "content": ""}


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` are variables such as `bos_token`."""
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_raise, strftime_now=_now)
        self._source = source
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template is invalid at line {error.lineno}: {error.message}") from None
        self._needs_query = not self._shows_last("system")
        self._takes_late_system = self._shows_last("user", "assistant", "system")

    def render(self, messages: list[Message], tools: list[Tool] | None, options: ChatOptions) -> str:
        """The prompt, up to where the assistant's reply begins."""
        head = [message for message in messages[:1] if message["role"] == "system"]
        rest = messages[len(head) :]
        has_query = any(message["role"] == "user" for message in rest)
        # Templates open a tool's turn only after some other turn.
        if not messages or messages[0]["role"] == "tool" or (self._needs_query and not has_query):
            rest = [_NO_QUERY, *rest]
        if self._takes_late_system:
            return self._render(head + rest, tools, options)
        text = self._render(head + [_disguised(message) for message in rest], tools, options)
        return text.replace(f"user\n{_DISGUISE}", "system\n").replace(_DISGUISE, "").replace(_END_DISGUISE, "")

    def _shows_last(self, *roles: str) -> bool:
        """Whether the last of these messages is rendered, and after the others."""
        messages: list[Message] = [{"role": role, "content": f"probe-{role}"} for role in roles]
        try:
            text = self._render(messages, None, ChatOptions())
        except RequestError:
            return False
        places = [text.find(message["content"]) for message in messages]
        return places[-1] == max(places) >= 0

    def _render(self, messages: list[Message], tools: list[Tool] | None, options: ChatOptions) -> str:
        switches = {
            "enable_thinking": options.enable_thinking,
            "preserve_thinking": options.preserve_thinking,
            "reasoning_effort": options.reasoning_effort and self._known_effort(options.reasoning_effort),
        }
        # Templates tell an undefined switch from a null one.
        chosen = {name: value for name, value in switches.items() if value is not None}
        try:
            return self._compiled.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=True, **chosen
            )
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"the chat template cannot render these messages: {error}"
            raise RequestError(message, "messages", "invalid_prompt") from None

    def _known_effort(self, effort: str) -> str:
        candidates = (effort, *_NEAREST_EFFORTS.get(effort, ()))
        return next((name for name in candidates if f"'{name}'" in self._source or f'"{name}"' in self._source), effort)


def _disguised(message: Message) -> Message:
    if message["role"] != "system":
        return message
    return {"role": "user", "content": f"{_DISGUISE}{message['content'].strip()}{_END_DISGUISE}"}


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the text to train on. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what the model saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
