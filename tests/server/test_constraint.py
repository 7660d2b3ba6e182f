"""The `constraint` object of a reply, as the official SDKs hand it over."""

import anthropic
import openai
import pytest

from tests.chat.fakes import PATIENCE, user
from tests.chat.scripted import thought, xml_call

from .harness import MODEL, scripted_server
from .openai.wire import CHAT, READ, RESPONSES, TEXT, TOOLS, streamed, whole

YES = {"structured_outputs": {"choice": ["yes", "no"]}}


@pytest.fixture(scope="module")
def served():
    with scripted_server() as served:
        yield served


def chat_replies(served, limit, tools, extra):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
        fields = {"model": MODEL, "messages": [user("Hi")], "max_tokens": limit, "extra_body": extra}
        fields |= {"tools": TOOLS[CHAT]} if tools else {}
        with client.chat.completions.stream(**fields) as stream:
            *_, last = (event.chunk for event in stream if event.type == "chunk")
        return client.chat.completions.create(**fields), last


def responses_replies(served, limit, tools, extra):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
        fields = {"model": MODEL, "input": "Hi", "max_output_tokens": limit, "extra_body": extra}
        fields |= {"tools": TOOLS[RESPONSES]} if tools else {}
        with client.responses.stream(**fields) as stream:
            *_, last = stream
        return client.responses.create(**fields), last.response, client.responses.retrieve(last.response.id)


def messages_replies(served, limit, tools, extra):
    with anthropic.Anthropic(base_url=served.url, api_key="unused", timeout=PATIENCE) as client:
        fields = {"model": MODEL, "messages": [user("Hi")], "max_tokens": limit, "extra_body": extra}
        fields |= {"tools": [{"name": "read", "input_schema": READ["parameters"]}]} if tools else {}
        with client.messages.stream(**fields) as stream:
            [last] = (event for event in stream if event.type == "message_delta")
        return client.messages.create(**fields), last


@pytest.mark.parametrize("replies", [chat_replies, responses_replies, messages_replies])
@pytest.mark.parametrize(
    ("answer", "limit", "tools", "extra", "expected"),
    [
        ("yes", 99, False, YES, {"branch": "content", "complete": True, "terminated": True}),
        ("yes", 2, False, YES, {"branch": "undecided", "complete": False, "terminated": False}),
        (xml_call("read", path="a"), 99, True, {}, {"branch": "tools", "complete": True, "terminated": True}),
        (xml_call("read", path="a"), 40, True, {}, {"branch": "tools", "complete": False, "terminated": False}),
        ("yes", 99, False, {}, "absent"),
    ],
    ids=["answer", "cut in thought", "call", "cut in call", "free"],
)
def test_a_reply_says_what_became_of_its_constraint(served, replies, answer, limit, tools, extra, expected):
    served.core.script = thought() + answer
    for reply in replies(served, limit, tools, extra):
        assert getattr(reply, "constraint", "absent") == expected


def test_each_of_several_choices_has_its_own(served):
    served.core.script = lambda prompt: {"a": "no", "b": "yes"}[prompt]
    fields = {"prompt": ["a", "b"], "max_tokens": 3, **YES}
    reply = whole(served, TEXT, **fields)
    pieces = [choice for chunk in streamed(served, TEXT, **fields) for choice in chunk["choices"]]
    for choices in (reply["choices"], [piece for piece in pieces if piece["finish_reason"]]):
        assert {choice["index"]: choice["constraint"]["terminated"] for choice in choices} == {0: True, 1: False}
    assert reply["constraint"] == reply["choices"][0]["constraint"]
