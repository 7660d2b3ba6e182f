"""A client that says exactly the bytes that a test gives it, with the standard library as the reader."""

import http.client
import json
import socket

from tests.chat.fakes import PATIENCE, user

MESSAGES, CHAT = "/v1/messages", "/v1/chat/completions"
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


def connect(port, receive_buffer=None):
    client = socket.socket()
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.settimeout(PATIENCE)
    client.connect(("127.0.0.1", port))
    return client


def question(**fields):
    """A body that Messages and Chat Completions both take."""
    return json.dumps({"model": "org/model", "messages": [user("Hi")], **fields}).encode()


def head(path=MESSAGES, headers="", method="POST", version="1.1"):
    return f"{method} {path} HTTP/{version}\r\n{headers}\r\n".encode("latin-1")


def post(path=MESSAGES, headers="", version="1.1", **fields):
    body = question(**fields)
    return head(path, f"{headers}Content-Length: {len(body)}\r\n", version=version) + body


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def answer_on(client):
    """The status and JSON of the next response."""
    response = response_on(client)
    return response.status, json.load(response)


def exchange(port, data):
    """The response to `data` on a connection of its own, with the body in `content`."""
    with connect(port) as client:
        client.sendall(data)
        response = response_on(client)
        response.content = response.read()
        return response


def read_to_end(client):
    with client.makefile("rb") as file:
        return file.read()


def events_in(lines):
    """The JSON of each named server-sent event, whose name must be its type."""
    lines = iter(lines)
    for name in lines:
        item = json.loads(next(lines).removeprefix(b"data: "))
        assert (name, next(lines)) == (f"event: {item['type']}\n".encode(), b"\n")
        yield item
