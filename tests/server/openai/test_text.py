"""Completions, the routes for tokens, and the model list."""

import openai
import pytest

from tests.chat.fakes import tokens, user
from tests.server.harness import MODEL

from .wire import CHAT, TEXT, TOOLS, post, streamed, whole


@pytest.fixture(autouse=True)
def reversing(server):
    server.core.script = lambda prompt: prompt[::-1]


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [("abc", ["cba"]), ([97, 98], ["ba"]), (["ab", "cd"], ["ba", "dc"]), ([[97, 98], [99]], ["ba", "c"])],
)
@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of this route
def test_each_form_of_prompt(client, prompt, texts):
    completion = client.completions.create(model=MODEL, prompt=prompt)
    assert [(choice.text, choice.finish_reason) for choice in completion.choices] == [(text, "stop") for text in texts]


def test_a_prompt_is_taken_as_it_stands_and_so_is_the_reply(server):
    server.core.script = "<think>\na</think>"
    assert whole(server, TEXT, prompt="<|im_start|>x")["choices"][0]["text"] == "<think>\na</think>"
    assert server.core.requests[0].prompt == tokens("<|im_start|>x")


def test_the_default_length_is_openais_and_null_lifts_it(server):
    assert len(whole(server, TEXT, prompt="x" * 40)["choices"][0]["text"]) == 16
    assert len(whole(server, TEXT, prompt="x" * 40, max_tokens=None)["choices"][0]["text"]) == 40


def test_choices_are_numbered_by_prompt_and_echo_it(server):
    fields = {"prompt": ["ab", [99, 100, 101]], "n": 2, "echo": True, "stream_options": {"include_usage": True}}
    completion, chunks = whole(server, TEXT, **fields), streamed(server, TEXT, **fields)
    pieces = [choice for chunk in chunks for choice in chunk["choices"]]
    expected = ["abba", "abba", "cdeedc", "cdeedc"]
    assert [choice["text"] for choice in completion["choices"]] == expected
    assert ["".join(piece["text"] for piece in pieces if piece["index"] == index) for index in range(4)] == expected
    assert (completion["usage"]["prompt_tokens"], completion["usage"]["completion_tokens"]) == (5, 14)
    assert chunks[-1]["usage"] == completion["usage"]


def test_logprobs_have_the_older_shape(server):
    server.core.script = "xéy"
    logprobs = whole(server, TEXT, logprobs=2)["choices"][0]["logprobs"]
    names = ["x", r"bytes:\xc3", r"bytes:\xa9", "y"]
    assert logprobs == {
        "tokens": names,
        "token_logprobs": [-0.25] * 4,
        "top_logprobs": [{name: -0.25, "a": -1.0} for name in names],
        "text_offset": [0, 1, 2, 2],
    }
    pieces = [choice["logprobs"] for chunk in streamed(server, TEXT, logprobs=2) for choice in chunk["choices"]]
    assert {key: [value for piece in pieces if piece for value in piece[key]] for key in logprobs} == logprobs


@pytest.mark.parametrize("name", ["prompt", "content"])
def test_text_becomes_tokens_and_comes_back(server, name):
    text = "<|im_start|>é"
    answer = {"tokens": tokens(text), "count": 3, "max_model_len": 20_000}
    assert post(server, "/tokenize", **{name: text}) == (200, answer)
    assert post(server, "/detokenize", tokens=tokens(text)) == (200, {"prompt": text, "content": text})


def test_messages_become_the_tokens_of_their_prompt(server):
    fields = {"messages": [user("Hi")], "tools": TOOLS[CHAT], "enable_thinking": False, "max_tokens": 0}
    whole(server, CHAT, **fields)
    assert post(server, "/tokenize", **fields)[1]["tokens"] == server.core.requests[0].prompt


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.owned_by, model.max_model_len) == (MODEL, "ninfer", 20_000)
    assert client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match="other"):
        client.models.retrieve("other")
