"""Each limit refuses at once and in its API's own shape, and a client that stalls costs the others nothing."""

import asyncio
import json
import select
from unittest import mock

import pytest

from ninfer_server.api.fields import MAX_COMMAS, MAX_DEPTH
from ninfer_server.http.connection import Connection, Pool
from ninfer_server.http.limits import Limits
from ninfer_server.http.messages import Response
from tests.chat.fakes import PATIENCE
from tests.chat.scripted import thought

from .harness import call, scripted_server
from .wire import CHAT, HEALTH, MESSAGES, answer_on, connect, events_in, exchange, head, post, question, response_on

CHUNKED = "Transfer-Encoding: chunked\r\n"


def kind_of(answer, path):
    """Anthropic's type of error or OpenAI's code, from an object that must have that API's shape."""
    if path == MESSAGES:
        assert (answer["type"], set(answer["error"])) == ("error", {"type", "message"})
        return answer["error"]["type"]
    assert (set(answer), set(answer["error"])) == ({"error"}, {"type", "message", "param", "code"})
    return answer["error"]["code"]


@pytest.mark.parametrize("path", [MESSAGES, CHAT])
@pytest.mark.parametrize(
    ("rest", "status", "anthropic", "openai"),
    [
        ("Content-Length: 1001\r\n\r\n", 413, "request_too_large", "request_too_large"),
        ("Expect: 100-continue\r\nContent-Length: 1001\r\n\r\n", 413, "request_too_large", "request_too_large"),
        (f"{CHUNKED}\r\nffff\r\n{'x' * 1001}", 413, "request_too_large", "request_too_large"),
        (f"Cookie: {'x' * 80_000}", 431, "invalid_request_error", "headers_too_large"),
        ("Content-Length: many\r\n\r\n", 400, "invalid_request_error", None),
        ("Content-Encoding: gzip\r\n\r\n", 415, "invalid_request_error", None),
        ("Expect: the-best\r\n\r\n", 417, "invalid_request_error", None),
        ("Accept: */*", 408, "timeout_error", "request_timeout"),
        ("Content-Length: 10\r\n\r\n{", 408, "timeout_error", "request_timeout"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unfinished_request_is_refused_in_the_shape_of_its_path(path, rest, status, anthropic, openai):
    with scripted_server(limits={"max_body": 1000, "read_seconds": 0.75 if status == 408 else PATIENCE}) as served:
        response = exchange(served.port, f"POST {path} HTTP/1.1\r\n{rest}".encode())
    assert (response.status, response.getheader("connection")) == (status, "close")
    assert kind_of(json.loads(response.content), path) == (anthropic if path == MESSAGES else openai)


@pytest.mark.parametrize(("headers", "shape"), [("", CHAT), ("anthropic-version: 2023-06-01\r\n", MESSAGES)])
def test_a_header_decides_the_shape_for_a_path_of_neither_api(served, headers, shape):
    response = exchange(served.port, head("/v1/nowhere", headers))
    assert kind_of(json.loads(response.content), shape).startswith("not_found")


def test_a_body_of_exactly_the_limit_is_served():
    with scripted_server(thought(), limits={"max_body": len(question())}) as served:
        assert exchange(served.port, post()).status == 200


def test_a_client_that_is_still_sending_learns_that_its_body_is_too_large():
    with scripted_server(limits={"max_body": 1000}) as served:
        assert exchange(served.port, head(headers="Content-Length: 8000000\r\n") + bytes(8_000_000)).status == 413


@pytest.mark.parametrize("start", [b"POST /v1/messages HTTP/1.1\r\nA: ", head(headers="Content-Length: 99999\r\n")])
def test_a_trickle_times_out_though_it_never_pauses(start):
    with scripted_server(limits={"read_seconds": 0.75}) as served, connect(served.port) as client:
        client.sendall(start)
        for _ in range(100 * PATIENCE):
            if select.select([client], [], [], 0.01)[0]:
                break
            client.sendall(b"x")
        else:
            pytest.fail("the server is still listening")
        assert answer_on(client)[0] == 408


def test_an_idle_connection_is_dropped_without_a_word():
    with scripted_server(limits={"idle_seconds": 0.01}) as served, connect(served.port) as client:
        client.sendall(HEALTH)
        assert answer_on(client)[0] == 200
        assert client.recv(1) == b""


def test_a_connection_beyond_the_limit_is_refused_until_another_ends():
    with scripted_server(limits={"max_connections": 2}) as served, connect(served.port) as stayer:
        with connect(served.port) as leaver:
            leaver.sendall(post())
            leaving = served.core.next_submission()
            response = exchange(served.port, post())
            assert (response.status, response.getheader("retry-after")) == (503, "1")
            assert "limit of 2 connections" in json.loads(response.content)["error"]["message"]
            stayer.sendall(HEALTH)
            assert answer_on(stayer)[0] == 200
        assert leaving.cancelled()
        stayer.sendall(HEALTH)
        assert answer_on(stayer)[0] == 200  # by now the server has seen the other go
        assert exchange(served.port, HEALTH).status == 200


def test_connections_far_beyond_the_limit_are_closed_unread():
    with (
        scripted_server(limits={"max_connections": 1, "max_surplus": 1, "linger_seconds": PATIENCE}) as served,
        connect(served.port) as first,
        connect(served.port) as second,
        connect(served.port) as third,
    ):
        assert third.recv(1) == b""
        for client, status in ((first, 200), (second, 503)):
            client.sendall(HEALTH)
            assert answer_on(client)[0] == status


def test_the_bodies_of_unanswered_requests_share_one_budget():
    large = post(metadata="x" * 60_000)
    with scripted_server(limits={"max_buffered": 100_000}) as served, connect(served.port) as holder:
        for _ in range(3):  # so what is answered or refused is given back
            holder.sendall(large)
            held = served.core.next_submission()
            assert exchange(served.port, post(metadata="x" * 90_000)).status == 503
            assert exchange(served.port, HEALTH).status == 200
            held.send("</think>Done", "length")
            assert answer_on(holder)[0] == 200


@pytest.mark.parametrize("path", [MESSAGES, CHAT])
def test_json_is_limited_in_depth_and_in_values(served, path):
    def with_extra(text):
        return call(served.app, question()[:-1] + b', "extra": %s}' % text, path=path)

    assert with_extra(b"[" * (MAX_DEPTH - 1) + b"1" + b"]" * (MAX_DEPTH - 1))[0] == 200
    for text, words in [
        (b'{"a":' * MAX_DEPTH + b"1" + b"}" * MAX_DEPTH, f"extra is nested more than {MAX_DEPTH} deep"),
        (b"[" * 100_000 + b"]" * 100_000, "not valid JSON"),
        (b"[%s1]" % (b"1," * MAX_COMMAS), f"more than {MAX_COMMAS} commas"),
    ]:
        status, answer = with_extra(text)
        assert status == 400 and words in answer["error"]["message"]


def flood(submission):
    """More than the kernel's buffers hold: some 130 bytes an event."""
    submission.send("</think>")
    for _ in range(60_000):
        submission.send("x")


def test_a_reader_that_stalls_is_dropped_and_its_lane_freed():
    with scripted_server(limits={"write_seconds": 0.05}) as served, connect(served.port, 4096) as client:
        client.sendall(post(stream=True))
        flood(submission := served.core.next_submission())
        assert submission.cancelled()
        assert exchange(served.port, HEALTH).status == 200


def test_a_reader_that_falls_behind_loses_nothing():
    with scripted_server() as served, connect(served.port, 1 << 16) as client:
        client.sendall(post(stream=True))
        flood(submission := served.core.next_submission())
        submission.send("", "length")
        assert exchange(served.port, HEALTH).status == 200
        deltas = [item["delta"] for item in events_in(response_on(client)) if item["type"] == "content_block_delta"]
        assert "".join(delta["text"] for delta in deltas) == "x" * 60_000


def test_a_slow_reader_holds_back_its_stream_and_its_pipeline():
    async def scenario():
        async def endless():
            while True:
                yield b"x"

        async def writes_once_settled():
            for _ in range(20):
                await asyncio.sleep(0)
            return transport.write.call_count

        application = mock.Mock(respond=mock.AsyncMock(return_value=Response(200, endless())))
        protocol = Connection(application, Limits(), Pool())
        transport = mock.Mock(is_closing=lambda: False, write=mock.Mock(side_effect=lambda _: protocol.pause_writing()))
        protocol.connection_made(transport)
        protocol.get_buffer(-1)[: 10 * len(HEALTH)] = 10 * HEALTH
        protocol.buffer_updated(10 * len(HEALTH))
        assert await writes_once_settled() == 2  # the head and one piece
        protocol.resume_writing()
        assert await writes_once_settled() == 3
        assert (transport.pause_reading.called, transport.resume_reading.called) == (True, False)

    asyncio.run(scenario())
