"""The one event stream that every caller reads: deltas, the last of which carries the whole reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, unless the call is incomplete
    complete: bool = True  # false if the reply ran out inside it


@dataclass(frozen=True, kw_only=True)
class CallDelta:
    """More of a call's arguments. Calls come one after another, with rising `index`."""

    index: int
    id: str
    name: str
    arguments: str = ""
    opens: bool = False
    closes: bool = False  # never, for a call that stays incomplete


@dataclass(frozen=True, kw_only=True)
class Logprob:
    token: int
    text: bytes  # maybe part of a character
    logprob: float
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True, kw_only=True)
class ConstraintOutcome:
    """What became of a reply whose answer or calls were held to a grammar."""

    branch: Literal["undecided", "content", "tools"]  # "undecided" if it ended before either began
    complete: bool  # the output is whole under the grammar, even if a limit came before the end of the turn
    terminated: bool  # the model ended its turn


@dataclass(frozen=True, kw_only=True)
class Reply:
    content: str
    reasoning: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None  # the one that ended the reply, if any did
    prompt_ids: Sequence[int] = field(repr=False)
    output_ids: Sequence[int] = field(repr=False)  # up to and including the token that ended the reply
    reasoning_tokens: int
    prompt_seconds: float  # from admission to the first token
    decode_seconds: float  # from the first token to the last
    draft_n: int = 0  # drafts that were verified
    draft_n_accepted: int = 0  # those of them that are in the output
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = field(default=(), repr=False)  # of the tokens outside the reasoning
    cached_tokens: int = 0  # of the prompt: reused instead of computed
    constraint: ConstraintOutcome | None = None  # if the request has a constraint, or tools that can be called
    context_full: bool = False  # the reason for "length" was the context, not max_tokens

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
            if call.complete
        ]
        message = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        return {**message, "tool_calls": calls} if calls else message

    @property
    def prompt_rate(self) -> float:
        """Prompt tokens a second, of those that were computed."""
        return (len(self.prompt_ids) - self.cached_tokens) / self.prompt_seconds if self.prompt_seconds else 0.0

    @property
    def decode_rate(self) -> float:
        """Output tokens a second. The first is left out, because reading the prompt made it."""
        return max(len(self.output_ids) - 1, 0) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a request has come."""

    prompt_tokens: int
    prompt_read: int  # including the cached ones
    output_tokens: int
    prompt_seconds: float
    decode_seconds: float
    cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new, in the order in which it was made: reasoning, content, calls."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallDelta] = ()
    logprobs: Sequence[Logprob] = ()
    prompt_tokens: int = 0  # in a stream's first delta alone, which has nothing else
    progress: Progress | None = None  # for the server, if its client asks
    reply: Reply | None = None

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls or self.logprobs or self.reply)
