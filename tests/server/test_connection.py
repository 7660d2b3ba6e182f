"""HTTP over real sockets, with the standard library's client as the reader."""

import asyncio
import http.client
import json
import re
import socket
from unittest import mock

import pytest

from ninfer_server.http import connection
from ninfer_server.http.messages import Response
from tests.chat.fakes import PATIENCE, user


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)


def post(stream=False, version="1.1", headers=""):
    body = json.dumps({"messages": [user("Hi")], "stream": stream})
    return f"POST /v1/chat/completions HTTP/{version}\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def read_to_end(client):
    with client.makefile("rb") as file:
        return file.read()


def test_one_connection_carries_streams_and_errors_in_turn(port):
    with connect(port) as client:
        for request, status, ending in [
            (post(stream=True), 200, b"data: [DONE]\n\n"),
            (b"GET /nowhere HTTP/1.1\r\n\r\n", 404, b'"not_found"}}'),
            (b"GET /health HTTP/1.1\r\n\r\n", 200, b'{"status":"ok"}'),
        ]:
            client.sendall(request)
            response = response_on(client)
            assert (response.status, response.read()[-len(ending) :]) == (status, ending)


def test_pipelined_requests_are_answered_in_order(port):
    with connect(port) as client:
        client.sendall((post(stream=True) + b"GET /nowhere HTTP/1.1\r\n\r\n") * 20)
        client.sendall(b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        received = read_to_end(client)
    assert re.findall(rb"HTTP/1.1 (\d+)", received) == [b"200", b"404"] * 20 + [b"200"]
    assert received.endswith(b"content-length: 15\r\nconnection: close\r\n\r\n")


def test_expect_is_answered_before_the_body_is_sent(port):
    head, body = post(headers="Expect: 100-continue\r\n").split(b"\r\n\r\n")
    with connect(port) as client:
        client.sendall(head + b"\r\n\r\n")
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert response_on(client).status == 200


def test_http_1_0_gets_a_stream_without_chunks(port):
    with connect(port) as client:
        client.sendall(post(stream=True, version="1.0"))
        body = read_to_end(client).partition(b"\r\n\r\n")[2]
    assert re.fullmatch(rb"(data: .*\n\n)+", body)


def test_a_client_that_is_still_sending_learns_that_its_body_is_too_large(port):
    with connect(port) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: 8000000\r\n\r\n" + bytes(8_000_000))
        response = response_on(client)
        assert (response.status, json.load(response)["error"]["code"]) == (413, "request_too_large")


def test_an_idle_connection_is_dropped(port, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.01)
    with connect(port) as client:
        assert client.recv(1) == b""


def test_a_silent_stream_has_a_heartbeat(core, port, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.01)
    core.script = None
    with connect(port) as client:
        client.sendall(post(stream=True))
        with response_on(client) as response:
            assert [response.readline() for _ in range(3)][2] == b": keep-alive\n"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("output", ["", "already decoding"])
def test_a_disconnect_cancels_its_request_and_no_other(core, port, stream, output):
    core.script = None
    with connect(port) as stayer:
        stayer.sendall(post())
        staying = core.next_submission()
        with connect(port) as leaver:
            leaver.sendall(post(stream))
            leaving = core.next_submission()
            if output:
                leaving.send(output)
            assert not leaving.cancelled(wait=0)
        assert leaving.cancelled()
        staying.send("</think>Done", "length")
        assert json.load(response_on(stayer))["choices"][0]["message"]["content"] == "Done"


def test_a_slow_reader_holds_back_its_stream_and_its_pipeline():
    async def scenario():
        async def endless():
            while True:
                yield b"x"

        async def writes_once_settled():
            for _ in range(20):
                await asyncio.sleep(0)
            return transport.write.call_count

        protocol = connection.Connection(mock.Mock(respond=mock.AsyncMock(return_value=Response(200, endless()))), 100)
        transport = mock.Mock(is_closing=lambda: False, write=mock.Mock(side_effect=lambda _: protocol.pause_writing()))
        protocol.connection_made(transport)
        protocol.data_received(b"GET / HTTP/1.1\r\n\r\n" * 10)
        assert await writes_once_settled() == 2  # the head and one piece
        protocol.resume_writing()
        assert await writes_once_settled() == 3
        assert (transport.pause_reading.called, transport.resume_reading.called) == (True, False)

    asyncio.run(scenario())
