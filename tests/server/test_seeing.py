"""From files to a real model and back: through the server's three APIs, the command line and Python."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest

import ninfer
from ninfer.chat.service import ChatService
from ninfer.chat.vision import VisionOptions
from ninfer.cli import chat
from ninfer.engine.options import EngineOptions
from ninfer.media import images
from ninfer_server.api.app import App
from ninfer_server.api.context import Context
from tests.chat.fakes import user
from tests.chat.pictures import damaged_png, mp4, png, web_site
from tests.engine.seeing import Watch

from .harness import MODEL, serving
from .test_vision import ANSWER, APIS, ask, each_api

TINY = "random:tiny"
CHAT = APIS[0]
BRIEF = {"max_tokens": 16, "max_output_tokens": 16, "temperature": 0}


@pytest.fixture(scope="module")
def served(backend):
    options = EngineOptions(device=backend, vision=True, max_context=1024, max_concurrency=2)
    with (
        closing(ChatService(TINY, options, vision=VisionOptions(any_path=False))) as service,
        serving(App(Context(service, model_id=MODEL))) as port,
    ):
        yield SimpleNamespace(port=port)


@pytest.fixture
def decodes(monkeypatch):
    done, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *arguments: done.append(decode(*arguments)))
    return done


def cached_tokens(answer):
    usage = answer.last("usage")
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


@each_api
def test_a_screenshot_is_fetched_decoded_and_encoded_once(served, api, decodes, monkeypatch):
    watch, shade = Watch(monkeypatch), APIS.index(api)
    with web_site({f"/{shade}{n}.png": png(color=(shade, n, 0)) for n in range(2)}) as site:
        first, other = ([user([api.media(f"{site.url}/{shade}{n}.png"), api.text("Look.")])] for n in range(2))
        assert ask(served, api, first, **BRIEF).status == 200
        later = ask(served, api, [*first, *api.step([api.media(png(color=(shade, 9, 9)))])], **BRIEF)
        assert cached_tokens(later) > 64 and (len(site.asked), len(decodes), watch.encoded_pictures) == (1, 2, 2)
        unlike = ask(served, api, other, **BRIEF)
        assert unlike.status == 200 and cached_tokens(unlike) < 64 and watch.encoded_pictures == 3


@each_api
def test_a_video_is_streamed_an_answer(served, api, monkeypatch):
    watch = Watch(monkeypatch)
    answer = ask(served, api, [user([api.media(mp4(20 + APIS.index(api)), "video")])], stream=True, **BRIEF)
    assert answer.status == 200 and watch.encoded_pictures == 2
    assert 16 in map(answer.last("usage").get, ["completion_tokens", "output_tokens"])


def test_several_choices_share_one_decoding(served, decodes):
    answer = ask(served, CHAT, [user([CHAT.media(png(color="teal"))])], n=2, **BRIEF)
    assert len(answer.last("choices")) == 2 and len(decodes) == 1


def test_damage_that_only_decoding_shows_is_refused_when_new_and_noted_when_old(served):
    refused = ask(served, CHAT, [user([CHAT.media(damaged_png(24))])], **BRIEF)
    assert refused.status == 400 and refused.last("error")["message"].startswith("messages[0].content[0]: ")
    noted = ask(served, CHAT, [user([CHAT.media(damaged_png(25))]), ANSWER, user("And?")], **BRIEF)
    assert noted.status == 200 and noted.last("usage")["completion_tokens"] == 16


def test_python_and_the_command_line_see_the_same(backend, tmp_path, capsys):
    red, blue = tmp_path / "red.png", tmp_path / "blue.png"
    red.write_bytes(png())
    blue.write_bytes(png(color="blue"))
    asked = [[user([{"type": "image", "image": str(path)}, {"type": "text", "text": "Hm?"}])] for path in (red, blue)]
    with ninfer.Engine(TINY, device=backend, vision=True, max_context=256) as engine:
        replies = [engine.chat(each, max_tokens=6, temperature=0, enable_thinking=False) for each in asked]
    assert replies[0].prompt_ids == replies[1].prompt_ids and replies[0].content != replies[1].content

    (file := tmp_path / "messages.json").write_text(json.dumps(asked[1]))
    flags = f"--device {backend} --max-context 256 --max-new 6 --temperature 0 --no-thinking".split()
    inputs = ["--image", str(red), "--prompt", "Hm?"], ["--vision", "--messages", str(file)]
    for given, reply in zip(inputs, replies, strict=True):
        assert chat.main([TINY, *flags, *given]) == 0
        assert capsys.readouterr().out == f"{reply.content}\n"
