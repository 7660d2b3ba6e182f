"""The body of a Messages request, as a ChatRequest.

Clients add fields with every release, so an unknown one is ignored. Only a constraint that would go unmet is refused.
"""

from dataclasses import dataclass
from typing import Any

from ninfer.chat.request import ChatRequest

from ..fields import Fields
from ..options import read_constraint, read_options, refuse_unsupported
from ..pacing import collect
from .history import History
from .tools import Toolbox


@dataclass(frozen=True)
class MessageRequest:
    chat: ChatRequest
    model: str
    stream: bool
    omit_thinking: bool
    spellings: dict[str, str]  # from paths in `chat` to the client's, for the errors of the chat service


async def parse_request(body: Fields) -> MessageRequest:
    if not (model := body.required("model", str)):
        raise body.must_be("model", "a string that is not empty")
    if (limit := body.optional("max_tokens", int)) is not None and limit < 1:
        raise body.must_be("max_tokens", "at least 1")
    refuse_unsupported(body, {"mcp_servers": ([],)})
    toolbox = Toolbox(body)
    await collect(map(toolbox.add, body.children("tools")))
    history = History(toolbox)
    await collect(history.read(body))
    options, spellings = read_options(
        body,
        stop=(body.raw("stop_sequences"), "stop_sequences"),
        top_logprobs=(None, "top_logprobs"),  # a message has no place for them
        **_thinking(body, history.continues),
    )
    config = body.child("output_config")
    constraint = read_constraint(body, config.child("format") if "format" in config else body.child("output_format"))
    tools, choice = toolbox.tools or None, toolbox.settle()
    chat = ChatRequest(
        history.messages,
        tools,
        options,
        choice,
        constraint,
        history.continues,
        cache_hints=history.hints,
        media_is_new=not history.has_answer,
    )
    return MessageRequest(
        chat,
        model=model,
        stream=bool(body.optional("stream", bool)),
        omit_thinking=body.child("thinking").optional("display", str) == "omitted",
        spellings=spellings | toolbox.spellings,
    )


def _thinking(body: Fields, continues: bool) -> dict[str, tuple[Any, str]]:
    """The options that Anthropic's own fields set, each with its field."""
    thinking, config = body.child("thinking"), body.child("output_config")
    kind = thinking.one_of("type", ("adaptive", "enabled", "between_tools", "disabled")) if "thinking" in body else None
    if continues or kind == "disabled":  # an answer that has begun is past its reasoning
        return {"enable_thinking": (False, "thinking"), "reasoning_effort": (None, config.where("effort"))}
    given = {
        "enable_thinking": (True if kind else None, "thinking"),
        "reasoning_effort": (config.optional("effort", str), config.where("effort")),
        "thinking_budget": (thinking.optional("budget_tokens", int), thinking.where("budget_tokens")),
    }
    return {name: (value, field) for name, (value, field) in given.items() if value is not None}
