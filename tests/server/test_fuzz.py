"""Damaged HTTP and damaged Messages bodies, from fixed seeds: never a 500, and no harm to a request beside them."""

import copy
import json
import random
import re

import pytest

from ninfer.chat.vision import VisionOptions
from ninfer_server.http.framing import Refusal, RequestReader
from ninfer_server.http.limits import Limits
from tests.chat.pictures import damaged_png, data_uri, png
from tests.chat.scripted import thought, xml_call

from .anthropic.samples import CLAUDE_CODE, image, result, text
from .harness import scripted_server
from .wire import CHAT, HEALTH, answer_on, connect, events_in, head, post, question, read_to_end, response_on

REQUESTS = [
    HEALTH,
    post(stream=True),
    post(CHAT, "Expect: 100-continue\r\n"),
    post(version="1.0"),
    head("/v1/models/org%2Fmodel?limit=1", "anthropic-version: 2023-06-01\r\n", "HEAD"),
    head("*", "Access-Control-Request-Headers: a\r\n", "OPTIONS"),
    head(headers="Connection: upgrade\r\nUpgrade: h2c\r\nTransfer-Encoding: chunked\r\n")
    + b"%x;a=b\r\n%s\r\n0\r\nLate: 1\r\n\r\n" % (len(question()), question()),
]
SPLINTERS = [
    *(b"\r\n", b"\n", b"\0", b"\xff", b" ", b"\t", b":", b"%", b"%ff", b"?", b"#", b"//", b"-1", b"9" * 30, b"CONNECT"),
    *(b"HTTP/2.0", b"\r\nContent-Length: 3", b"\r\nTransfer-Encoding: gzip, chunked", b"\r\nUpgrade: x", b"x" * 70_000),
]
VALUES = [
    *(None, True, False, 0, -1, 1.5, 2**63, 2**64 - 1, 1e308, "", " ", "\0", "<|im_end|>", "x" * 300, [], {}, [[]]),
    *([None], [{}], ["a"], {"type": []}, {"type": "text"}, {"1": 1e308}, "user", "assistant", "system", "text", "tool"),
    *("any", "thinking", "tool_use", "tool_result", "tool_reference", "document", "search_result", "image", "enabled"),
    *("video", "base64", "url", "data:,", "file:///", data_uri(png()), {"type": "url"}),
]
PICTURES = [image(png()), {"type": "image", "source": {"type": "url", "url": data_uri(damaged_png())}}]
WITH_MEDIA = {
    "model": "any",
    "messages": [
        {"role": "user", "content": [text("a"), PICTURES[0] | {"cache_control": {"type": "ephemeral"}}, text("b")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "Read", "input": {}}]},
        {"role": "user", "content": [result("1", PICTURES)]},
        {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": PICTURES}}]},
    ],
}
EXTRAS = {
    "tool_choice": {"type": "tool", "name": "Read", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"format": {"type": "json_schema", "schema": {"type": "object", "required": ["a"]}}},
    "structured_outputs": {"choice": ["a", "b"]},
    "stop_sequences": ["END"],
    "logit_bias": {"65": 1},
    **dict.fromkeys(["temperature", "top_k", "seed", "priority", "min_tokens", "repetition_penalty"], 1),
}


def damaged_bytes(rng):
    data = bytearray(b"".join(rng.choices(REQUESTS, k=rng.randint(1, 3))))
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        data[start : start + rng.choice([0, 0, 1, 4, 30])] = rng.choice([b"", rng.randbytes(2), rng.choice(SPLINTERS)])
    return bytes(data)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def damaged_body(rng, valid):
    body = copy.deepcopy(valid | dict(rng.sample(sorted(EXTRAS.items()), 2)) | {"stream": rng.random() < 0.5})
    for _ in range(rng.randint(1, 2)):
        (owner, key), (other, other_key) = rng.choices(list(places(body)), k=2)
        if rng.random() < 0.2:
            del owner[key]
        else:
            owner[key] = copy.deepcopy(other[other_key] if rng.random() < 0.2 else rng.choice(VALUES))
    return json.dumps(body).encode()


@pytest.fixture
def port(caplog):
    """Of a server that has another client's request open throughout."""
    reply = thought() + xml_call("Read", file_path="a.txt")
    limits = {"read_seconds": 1, "linger_seconds": 1, "idle_seconds": 0.01}
    vision = VisionOptions(media_allow_private=False, any_path=False)
    with scripted_server(cors=True, limits=limits, vision=vision) as served, connect(served.port) as bystander:
        bystander.sendall(post())
        open_request = served.core.next_submission()
        served.core.script, served.core.group = reply, 20
        yield served.port
        open_request.send("</think>Unharmed", "length")
        assert answer_on(bystander)[1]["content"][0]["text"] == "Unharmed"
    assert [record for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


def test_the_reader_gives_at_most_one_refusal_and_gives_it_last():
    rng, statuses = random.Random(1), set()
    for _ in range(5000):
        data, reader = (
            damaged_bytes(rng),
            RequestReader(Limits(max_body=len(question(stream=True)) - 1), lambda _: None),
        )
        cut = rng.randrange(len(data) + 1)
        events = reader.feed(data[:cut]) + reader.feed(data[cut:])
        refusals = [event for event in events if isinstance(event, Refusal)]
        assert refusals in ([], events[-1:]), data
        assert not any("callback" in str(refusal.error) for refusal in refusals), data  # a fault of the reader's own
        statuses.update(refusal.error.status for refusal in refusals)
    assert {400, 413, 431} <= statuses <= {400, 413, 417, 431}


def test_damaged_http_is_never_a_500(port):
    rng, statuses = random.Random(2), set()
    for _ in range(4):
        clients = []
        for _ in range(100):
            clients.append(connect(port))
            clients[-1].sendall(damaged_bytes(rng))
        for client in clients:
            with client:
                statuses.update(map(int, re.findall(rb"HTTP/1\.1 (\d{3}) ", read_to_end(client))))
    assert {200, 400, 404} <= statuses and max(statuses) < 500


@pytest.mark.parametrize(("valid", "rounds"), [(CLAUDE_CODE, 700), (WITH_MEDIA, 400)], ids=["agent", "media"])
def test_a_damaged_messages_body_is_served_or_is_a_400(port, valid, rounds):
    rng, statuses = random.Random(3), []
    for _ in range(rounds):
        body, path = damaged_body(rng, valid), rng.choice(["/v1/messages", "/v1/messages", "/v1/messages/count_tokens"])
        with connect(port) as client:
            client.sendall(head(path, f"Content-Length: {len(body)}\r\n") + body)
            response = response_on(client)
            statuses.append(response.status)
            assert response.status in (200, 400), body
            if response.getheader("content-type") == "text/event-stream":
                last = list(events_in(response))[-1]
                # A new image with damaged pixels is refused only once it is decoded.
                assert last["type"] == "message_stop" or "corrupt" in last["error"]["message"], body
    assert min(statuses.count(200), statuses.count(400)) > rounds // 7
