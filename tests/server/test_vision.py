"""Images and video through the three APIs, whole and streamed."""

import json
from typing import Any, NamedTuple
from unittest import mock

import pytest

from ninfer.chat.vision import VisionOptions
from ninfer_server import main
from tests.chat import pictures
from tests.chat.fakes import PATIENCE, scripted, user, write_checkpoint
from tests.chat.pictures import abridged, damaged_png, data_uri, mp4, png, web_site
from tests.chat.scripted import PlayingCore, thought

from .harness import MODEL, call, scripted_server
from .wire import CHAT, MESSAGES, connect, exchange, head

RESPONSES = "/v1/responses"
SQUARE, WIDE = png(), png(512, 256, "blue")  # 64 and 128 tokens
ANSWER = {"role": "assistant", "content": "A"}
STRANGERS = VisionOptions(media_allow_private=False, any_path=False)


class Api(NamedTuple):
    path: str
    counter: str
    key: str

    def text(self, words):
        return {"type": "input_text" if self.path == RESPONSES else "text", "text": words}

    def media(self, source, kind="image"):
        url = data_uri(source) if isinstance(source, bytes) else source
        if self.path == MESSAGES:
            inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
            return {"type": kind, "source": inline if isinstance(source, bytes) else {"type": "url", "url": url}}
        if self.path == RESPONSES:
            return {"type": f"input_{kind}", f"{kind}_url": url}
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}

    def step(self, parts):
        """A call, and these parts as its result."""
        if self.path == RESPONSES:
            made = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
            return [made, {"type": "function_call_output", "call_id": "1", "output": parts}]
        if self.path == MESSAGES:
            made = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
            return [made, user([{"type": "tool_result", "tool_use_id": "1", "content": parts}])]
        made = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
        return [made, {"role": "tool", "tool_call_id": "1", "content": parts}]

    def request(self, messages, path=None, **fields):
        fields = {"model": MODEL, self.key: messages, "stream_options": {"include_usage": True}} | fields
        body = json.dumps(fields).encode()
        return head(path or self.path, f"Content-Length: {len(body)}\r\n") + body


class Answer(NamedTuple):
    status: int
    objects: list[Any]  # the body, or a stream's events

    def last(self, key):
        owners = [item.get("response", item) for item in self.objects]
        return [owner[key] for owner in owners if owner.get(key)][-1]

    @property
    def prompt_tokens(self):
        return self.last("usage").get("prompt_tokens") or self.last("usage")["input_tokens"]


APIS = [
    Api(CHAT, "/tokenize", "messages"),
    Api(RESPONSES, f"{RESPONSES}/input_tokens", "input"),
    Api(MESSAGES, f"{MESSAGES}/count_tokens", "messages"),
]
each_api = pytest.mark.parametrize("api", APIS, ids=["chat", "responses", "messages"])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def ask(served, api, messages, path=None, **fields):
    response = exchange(served.port, api.request(messages, path, **fields))
    events = [line[6:] for line in response.content.splitlines() if line.startswith(b"data: {")]
    return Answer(response.status, [json.loads(text) for text in events or [response.content]])


@pytest.fixture(scope="module")
def shared_server():
    with scripted_server(vision=VisionOptions(any_path=False)) as served:
        yield served


@pytest.fixture
def served(shared_server):
    shared_server.core.__init__(thought() + "Seen.", 100)
    return shared_server


@each_api
@both_ways
def test_a_mixture_in_turns_and_results_is_shown_and_counted(served, api, stream):
    first = [api.text("A"), api.media(SQUARE), api.media(mp4(), "video"), api.text("B")]
    messages = [user(first), *api.step([api.text("C"), api.media(WIDE)])]
    answer = ask(served, api, messages, stream=stream)
    [request], [prompt] = served.core.requests, map(abridged, served.core.prompts)
    assert "user\nA(image 64)<0.3 seconds>(video 6)<1.6 seconds>(video 6)B<|im_end|>" in prompt
    assert "<tool_response>\nC(image 128)\n</tool_response>" in prompt
    assert [served.core.pixels[item.digest].shape[:4] for item in request.media] == [
        (1, 1, 256, 256),
        (2, 2, 64, 96),
        (1, 1, 256, 512),
    ]
    [counted] = ask(served, api, messages, api.counter).objects
    assert answer.prompt_tokens == counted.get("count", counted.get("input_tokens")) == len(request.prompt)


def test_the_official_clients_show_an_image(served):
    openai, anthropic = map(pytest.importorskip, ["openai", "anthropic"])
    chat, responses, messages = (
        [user([api.media(png(1024, 1024)) | more])] for api, more in zip(APIS, [{}, {"detail": "low"}, {}], strict=True)
    )
    chat[0]["content"][0]["image_url"]["detail"] = "low"
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        assert client.chat.completions.create(model=MODEL, messages=chat).choices[0].message.content == "Seen."
        assert client.responses.create(model=MODEL, input=responses).output_text == "Seen."
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        assert client.messages.create(model=MODEL, messages=messages, max_tokens=99).content[-1].text == "Seen."
    assert [request.media[0].grid for request in served.core.requests] == [(1, 32, 32), (1, 32, 32), (1, 64, 64)]


@each_api
def test_a_hint_on_an_image_covers_its_pads(served, api):
    marked = api.media(SQUARE) | {"cache_control": {"type": "ephemeral"}}
    ask(served, api, [user([api.text("A"), marked, api.text("B")]), *api.step([marked, api.text("C")])])
    [request] = served.core.requests
    assert list(request.hints) == [item.starts[0] + 64 for item in request.media]


@each_api
@both_ways
def test_a_bad_item_is_named_as_the_client_wrote_it(served, api, stream):
    field = f"{api.key}[1].content[1]"
    with web_site({}) as site:
        for source, status, code, cause in [
            (b"not a picture at all", 400, "invalid_media", "type"),
            ("a.png", 400, "invalid_media", "--media-root"),
            (f"{site.url}/gone.png", 502, "media_fetch_failed", "404"),
        ]:
            messages = [user("Hi"), user([api.media(SQUARE), api.media(source)])]
            for path in (api.path, api.counter):
                answer = ask(served, api, messages, path, stream=stream, instructions="x", system="x")
                error = answer.last("error")
                assert (
                    answer.status == status and error["message"].startswith(f"{field}: ") and cause in error["message"]
                )
                if api.path == MESSAGES:
                    assert error["type"] == ("invalid_request_error" if status == 400 else "api_error")
                else:
                    assert (error["param"], error["code"]) == (field, code)
    assert not served.core.requests


@each_api
def test_a_bad_image_is_refused_in_the_last_message_of_a_long_conversation_and_noted_once_another_follows(served, api):
    messages = [user("Hi"), ANSWER, user([api.media(b"not a picture at all")])]
    refused = ask(served, api, messages)
    assert refused.status == 400 and refused.last("error")["message"].startswith(f"{api.key}[2].content[0]: ")
    assert ask(served, api, [*messages, user("Never mind")]).status == 200
    assert "[image omitted: " in served.core.prompts[-1]


@each_api
@both_ways
def test_a_fault_that_decoding_shows_is_named_too_and_the_history_goes_on(served, api, stream):
    messages, salt = [user([api.media(SQUARE), api.media(damaged_png())])], f"{api.path} {stream}"
    answer = ask(served, api, messages, stream=stream, cache_salt=salt)
    error = answer.last("error")
    assert answer.status == (200 if stream else 400)
    assert error["message"].startswith(f"{api.key}[0].content[1]: ") and "corrupt" in error["message"]
    assert error.get("code", error.get("type")) in ("invalid_media", "invalid_image", "invalid_request_error")
    assert ask(served, api, messages, stream=stream, cache_salt=salt).status == 400  # it is known by now

    history = [user("Q"), *api.step(messages[0]["content"])]
    answer = ask(served, api, history, stream=stream, cache_salt=f"{salt} again")
    assert "(image 64)[image omitted: it is a" in abridged(served.core.prompts[-1])
    assert answer.prompt_tokens == len(served.core.requests[-1].prompt)


@each_api
def test_an_overflow_has_the_wording_that_agents_know(served, api):
    served.core.max_context = 180
    answer = ask(served, api, [user([api.media(SQUARE), api.media(WIDE)])], stream=True)
    wording = "prompt is too long" if api.path == MESSAGES else "maximum context length is 180 tokens"
    assert answer.status == 400 and wording in answer.last("error")["message"] and not served.core.requests


@each_api
def test_without_vision_a_new_image_is_refused_and_an_old_one_is_not(api):
    with scripted_server("Hi") as served:
        refused = ask(served, api, [user([api.media(SQUARE)])])
        assert ask(served, api, [user([api.media(SQUARE)]), ANSWER, user("Q")]).status == 200
    assert refused.status == 400
    assert (
        refused.last("error")["message"]
        == f"{api.key}[0].content[0].type: image input is not supported without --vision"
    )


@each_api
def test_a_client_that_leaves_stops_its_download(served, api):
    with web_site({}) as site:
        with connect(served.port) as client:
            client.sendall(api.request([user([api.media(f"{site.url}/endless")])]))
            assert site.sending.wait(PATIENCE)
            assert ask(served, api, [user([api.media(SQUARE)])]).status == 200  # the loop is free meanwhile
        assert site.abandoned.wait(PATIENCE / 2)  # sooner than the download's own limit


def status_under(tmp_path, flags, source):
    """Of a request for this image, to what `ninfer-serve` builds from these flags."""
    statuses = []

    def serve(listener, app, *_):
        statuses.append(call(app, {"model": "model", "messages": [user([pictures.image(source)])]})[0])
        return mock.AsyncMock()()

    model = write_checkpoint(tmp_path / "model", vision=True)
    with scripted(PlayingCore("Hi")), mock.patch.object(main, "_serve", serve), mock.patch("gc.freeze"):
        assert main.main([str(model), "--port", "0", "--vision", *flags]) == 0
    return statuses[0]


def test_the_command_allows_files_and_private_addresses_only_by_flag(tmp_path):
    (root := tmp_path / "root").mkdir()
    for folder in (root, tmp_path):
        (folder / "a.png").write_bytes(SQUARE)
    rooted = ["--media-root", str(root)]
    assert status_under(tmp_path, [], str(root / "a.png")) == 400
    assert status_under(tmp_path, rooted, (root / "a.png").as_uri()) == 200
    assert status_under(tmp_path, rooted, "../a.png") == 400
    with web_site({"/a": SQUARE}) as site:
        assert status_under(tmp_path, [], f"{site.url}/a") != 200 and not site.asked
        assert status_under(tmp_path, ["--media-allow-private"], f"{site.url}/a") == 200


def test_a_stored_conversation_keeps_each_image_once():
    api, padding = APIS[1], bytes(60_000)  # what follows a PNG's end is ignored
    first, second = (api.media(data + padding) for data in (SQUARE, WIDE))

    def create(content, previous=None):
        return ask(served, api, [user(content)], previous_response_id=previous).last("id")

    def kept(identity):
        return call(served.app, method="GET", path=f"{RESPONSES}/{identity}")[0] == 200

    with scripted_server(thought() + "Seen.", vision=STRANGERS, context={"store_max_size": 120_000}) as served:
        chain = [create([first])]
        for _ in range(5):
            chain.append(create("More", chain[-1]))
        assert all(map(kept, chain))
        assert len({request.media[0].digest for request in served.core.requests}) == 1
        call(served.app, method="DELETE", path=f"{RESPONSES}/{chain[0]}")
        listed = call(served.app, method="GET", path=f"{RESPONSES}/{chain[-1]}/input_items")[1]["data"]
        assert listed[-1]["content"] == [first | {"detail": "auto"}]

        assert not kept(create([second], chain[-1])) and kept(chain[-1])  # the two together could never fit
        other = create([second])
        assert kept(other) and not any(map(kept, chain))
