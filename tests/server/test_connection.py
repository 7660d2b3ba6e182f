"""HTTP/1.1 over real sockets."""

import json
import re

import pytest

from ninfer_server.http.limits import Limits
from tests.chat.fakes import user

from .harness import scripted_server
from .wire import (
    CHAT,
    HEALTH,
    MESSAGES,
    answer_on,
    connect,
    events_in,
    exchange,
    head,
    post,
    question,
    read_to_end,
    response_on,
)


def test_one_connection_carries_streams_and_errors_in_turn(served):
    with connect(served.port) as client:
        for request, status, ending in [
            (post(CHAT, stream=True), 200, b"data: [DONE]\n\n"),
            (b"GET /nowhere HTTP/1.1\r\n\r\n", 404, b'"not_found"}}'),
            (post(stream=True), 200, b'data: {"type":"message_stop"}\n\n'),
            (HEALTH, 200, b'{"status":"ok"}'),
        ]:
            client.sendall(request)
            response = response_on(client)
            assert (response.status, response.read()[-len(ending) :]) == (status, ending)


def test_pipelined_requests_are_answered_in_order(served):
    with connect(served.port) as client:
        client.sendall((post(stream=True) + b"GET /nowhere HTTP/1.1\r\n\r\n") * 200)
        client.sendall(b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        received = read_to_end(client)
    assert re.findall(rb"HTTP/1.1 (\d+)", received) == [b"200", b"404"] * 200 + [b"200"]
    assert received.endswith(b"content-length: 15\r\nconnection: close\r\n\r\n")


def test_expect_is_answered_before_a_2_mb_body_is_sent(served):
    body = question(metadata={"padding": "x" * 2_000_000})
    with connect(served.port) as client:
        client.sendall(head(headers=f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n"))
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert answer_on(client)[1]["content"][1]["text"] == "Hi 🦊"


def test_javas_offer_of_h2c_with_a_chunked_body_is_served_as_http_1_1(served):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    body = question(messages=[user("From Java")])
    with connect(served.port) as client:
        for _ in range(2):
            client.sendall(head(headers=f"{offer}Transfer-Encoding: chunked\r\n"))
            for piece in (body[:9], body[9:], b""):
                client.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
            assert answer_on(client)[0] == 200
    assert ["From Java" in prompt for prompt in served.core.prompts] == [True, True]


def test_http_1_0_gets_a_stream_without_chunks(served):
    with connect(served.port) as client:
        client.sendall(post(CHAT, stream=True, version="1.0"))
        body = read_to_end(client).partition(b"\r\n\r\n")[2]
    assert re.fullmatch(rb"(data: .*\n\n)+", body)


@pytest.mark.parametrize(
    ("method", "path", "status", "allow"),
    [
        ("OPTIONS", MESSAGES, 204, "POST, OPTIONS"),
        ("OPTIONS", "*", 204, None),
        ("DELETE", "/health", 405, "GET, HEAD, OPTIONS"),
        ("GET", MESSAGES, 405, "POST, OPTIONS"),
    ],
)
def test_a_route_says_which_methods_it_takes(served, method, path, status, allow):
    response = exchange(served.port, head(path, method=method))
    assert (response.status, response.getheader("allow")) == (status, allow)
    assert (response.getheader("content-length") is None) == (status == 204)


def test_every_response_has_an_id_of_its_own(served):
    requests = [HEALTH, post(CHAT), post(stream=True), post(max_tokens=0), b"nonsense\r\n\r\n"]
    responses = [exchange(served.port, request) for request in requests]
    ids = [response.getheader("x-request-id") for response in responses]
    assert len(set(ids)) == 5 and all(id.startswith("req_") for id in ids)
    assert [response.getheader("request-id") for response in responses] == [None, None, *ids[2:4], None]
    assert json.loads(responses[3].content)["request_id"] == ids[3]


def test_health_follows_the_engine(served):
    served.core.healthy = False
    response = exchange(served.port, HEALTH)
    assert (response.status, response.content) == (503, b'{"status":"unavailable"}')


def test_a_connection_in_use_outlives_every_timeout_but_the_idle_one():
    assert Limits().idle_seconds >= 300
    limits = {"read_seconds": 1, "write_seconds": 0.01, "linger_seconds": 0.01}
    with scripted_server(limits=limits) as served, connect(served.port) as client:
        client.sendall(HEALTH)
        assert answer_on(client)[0] == 200
        with connect(served.port) as silent:
            assert silent.recv(1) == b""  # so the other timeouts have passed
        client.sendall(HEALTH)
        assert answer_on(client)[0] == 200


def test_a_waiting_stream_gets_early_headers_and_pings_for_as_long_as_it_takes():
    limits = {"heartbeat_seconds": 0.01, "idle_seconds": 0.01, "read_seconds": 0.75, "write_seconds": 0.01}
    with scripted_server(limits=limits) as served, connect(served.port) as client:
        client.sendall(post(stream=True))
        events = events_in(response_on(client))
        assert [next(events)["type"] for _ in range(101)] == ["message_start", *["ping"] * 100]
        served.core.next_submission().send("</think>Done", "length")
        assert [item["type"] for item in events][-1] == "message_stop"


def test_a_waiting_chat_completion_gets_a_heartbeat_too():
    with scripted_server(limits={"heartbeat_seconds": 0.01}) as served, connect(served.port) as client:
        client.sendall(post(CHAT, stream=True))
        with response_on(client) as response:
            assert all(response.readline() for _ in range(10))


@pytest.mark.parametrize("path", [MESSAGES, CHAT])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("output", ["", "already decoding"])
def test_a_disconnect_cancels_its_request_and_no_other(path, stream, output):
    with scripted_server() as served, connect(served.port) as stayer:
        stayer.sendall(post())
        staying = served.core.next_submission()
        with connect(served.port) as leaver:
            leaver.sendall(post(path, stream=stream))
            leaving = served.core.next_submission()
            if output:
                leaving.send(output)
            assert not leaving.cancelled(wait=0)
        assert leaving.cancelled()
        staying.send("</think>Done", "length")
        assert answer_on(stayer)[1]["content"][0]["text"] == "Done"
