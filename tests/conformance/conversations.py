"""One conversation in each API, held through its official SDK as that SDK's manual does it.

Each replays the SDK's own objects, so that whatever the server put into a reply comes back in the next request.
"""

import json
from dataclasses import dataclass

import pytest

from tests.chat.fakes import PATIENCE

MODEL = "tiny"
MAX_TOKENS = 200


def tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"name": name, "description": description, "parameters": parameters}


# In the words that the model was trained on.
TOOLS = (
    tool("get_weather", "Get the weather.", city="string", days="integer"),
    tool("write_file", "Write a file.", path="string", content="string"),
    tool("bash", "Run a command.", command="string"),
)


@dataclass(frozen=True)
class Wishes:
    tools: tuple = ()  # functions, each with a name, a description and parameters
    thinking: bool = False
    choice: str = "auto"  # or none, required, or a tool's name
    parallel: bool = True
    schema: dict | None = None

    @property
    def named(self):
        return self.choice not in ("auto", "none", "required")


@dataclass(frozen=True)
class Turn:
    text: str
    reasoning: str
    calls: list  # of (name, arguments)
    call_ids: list
    ending: str  # "answer" or "calls", or else the API's own word
    tokens: tuple  # of the prompt and of the output
    cached: int
    timings: dict


class Conversation:
    def __init__(self, url, streamed):
        self.client = self._connect(url, api_key="unused", max_retries=0, timeout=PATIENCE)
        self.streamed = streamed
        self.history = []
        self.extensions = {}  # fields of every request that the SDK does not know

    def say(self, text, wishes):
        self.history.append({"role": "user", "content": text})
        return self._reply(wishes)

    def _connect(self, url, **settings):
        return pytest.importorskip("openai").OpenAI(base_url=url, **settings)


class ChatCompletions(Conversation):
    def report(self, results, wishes):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results.items()]
        return self._reply(wishes)

    def _reply(self, wishes):
        fields = {"model": MODEL, "messages": self.history, "max_completion_tokens": MAX_TOKENS}
        if not wishes.thinking:
            fields["reasoning_effort"] = "none"
        if wishes.tools:
            named = {"type": "function", "function": {"name": wishes.choice}}
            fields["tools"] = [{"type": "function", "function": tool} for tool in wishes.tools]
            fields["tool_choice"] = named if wishes.named else wishes.choice
            fields["parallel_tool_calls"] = wishes.parallel
        fields["extra_body"] = self.extensions
        if wishes.schema:
            described = {"name": "answer", "schema": wishes.schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": described}
        if self.streamed:
            with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                *_, last = (event.chunk for event in stream if event.type == "chunk")
                completion = stream.get_final_completion()
        else:
            last = completion = self.client.chat.completions.create(**fields)
        [choice] = completion.choices
        self.history.append(choice.message)
        calls = choice.message.tool_calls or []
        return Turn(
            text=choice.message.content or "",
            reasoning=getattr(choice.message, "reasoning_content", None) or "",
            calls=[(call.function.name, json.loads(call.function.arguments)) for call in calls],
            call_ids=[call.id for call in calls],
            ending={"stop": "answer", "tool_calls": "calls"}.get(choice.finish_reason, choice.finish_reason),
            tokens=(completion.usage.prompt_tokens, completion.usage.completion_tokens),
            cached=completion.usage.prompt_tokens_details.cached_tokens,
            timings=last.timings,
        )


class Responses(Conversation):
    """Sends the whole history each time."""

    def __init__(self, url, streamed):
        super().__init__(url, streamed)
        self.storage = {"store": False}

    def report(self, results, wishes):
        self.history += [
            {"type": "function_call_output", "call_id": id, "output": text} for id, text in results.items()
        ]
        return self._reply(wishes)

    def _remember(self, response):
        self.history += response.output

    def _reply(self, wishes):
        fields = {"model": MODEL, "input": self.history, "max_output_tokens": MAX_TOKENS, **self.storage}
        if not wishes.thinking:
            fields["reasoning"] = {"effort": "none"}
        if wishes.tools:
            fields["tools"] = [{"type": "function", **tool} for tool in wishes.tools]
            fields["tool_choice"] = {"type": "function", "name": wishes.choice} if wishes.named else wishes.choice
            fields["parallel_tool_calls"] = wishes.parallel
        fields["extra_body"] = self.extensions
        if wishes.schema:
            fields["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": wishes.schema}}
        response = self._accumulate(fields) if self.streamed else self.client.responses.create(**fields)
        self._remember(response)
        calls = [item for item in response.output if item.type == "function_call"]
        thoughts = [part.text for item in response.output if item.type == "reasoning" for part in item.content]
        return Turn(
            text=response.output_text,
            reasoning="".join(thoughts),
            calls=[(call.name, json.loads(call.arguments)) for call in calls],
            call_ids=[call.call_id for call in calls],
            ending=("calls" if calls else "answer") if response.status == "completed" else response.status,
            tokens=(response.usage.input_tokens, response.usage.output_tokens),
            cached=response.usage.input_tokens_details.cached_tokens,
            timings=response.timings,
        )

    def _accumulate(self, fields):
        """The SDK takes its final response from the last event, so what it made of the deltas is compared here."""
        with self.client.responses.stream(**fields) as stream:
            snapshots = {event.output_index: event.snapshot for event in stream if hasattr(event, "snapshot")}
            response = stream.get_final_response()
        assert snapshots == {
            index: item.arguments if item.type == "function_call" else item.content[0].text
            for index, item in enumerate(response.output)
            if item.type != "reasoning"
        }
        return response


class StoredResponses(Responses):
    """Sends only what is new, and names the response before."""

    def __init__(self, url, streamed):
        super().__init__(url, streamed)
        self.storage = {}

    def _remember(self, response):
        self.history = []
        self.storage = {"previous_response_id": response.id}


class Messages(Conversation):
    def _connect(self, url, **settings):
        return pytest.importorskip("anthropic").Anthropic(base_url=url.removesuffix("/v1"), **settings)

    def report(self, results, wishes):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results.items()]
        self.history.append({"role": "user", "content": blocks})
        return self._reply(wishes)

    def _reply(self, wishes):
        fields = {"model": MODEL, "messages": self.history, "max_tokens": MAX_TOKENS}
        fields["thinking"] = {"type": "adaptive" if wishes.thinking else "disabled"}
        if wishes.tools:
            fields["tools"] = [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in wishes.tools
            ]
            kind = "any" if wishes.choice == "required" else wishes.choice
            fields["tool_choice"] = {"type": "tool", "name": wishes.choice} if wishes.named else {"type": kind}
            if not wishes.parallel:
                fields["tool_choice"]["disable_parallel_tool_use"] = True
        fields["extra_body"] = self.extensions
        if wishes.schema:
            fields["output_config"] = {"format": {"type": "json_schema", "schema": wishes.schema}}
        if self.streamed:
            with self.client.messages.stream(**fields) as stream:
                [last] = (event for event in stream if event.type == "message_delta")
                message = stream.get_final_message()
        else:
            last = message = self.client.messages.create(**fields)
        self.history.append({"role": "assistant", "content": message.content})
        calls = [block for block in message.content if block.type == "tool_use"]
        usage = message.usage
        return Turn(
            text="".join(block.text for block in message.content if block.type == "text"),
            reasoning="".join(block.thinking for block in message.content if block.type == "thinking"),
            calls=[(call.name, call.input) for call in calls],
            call_ids=[call.id for call in calls],
            ending={"end_turn": "answer", "tool_use": "calls"}.get(message.stop_reason, message.stop_reason),
            tokens=(usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens),
            cached=usage.cache_read_input_tokens,
            timings=last.timings,
        )
