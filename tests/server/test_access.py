"""--api-key and --cors."""

import hmac
import json
import logging
from unittest import mock

import anthropic
import openai
import pytest

from ninfer_server.http.access import ApiKey
from ninfer_server.http.messages import HttpError, Request
from tests.chat.scripted import thought

from .harness import scripted_server
from .wire import CHAT, HEALTH, MESSAGES, connect, exchange, head, post

KEY = "open-sésame"
SENT = KEY.encode().decode("latin-1")


@pytest.fixture(scope="module")
def guarded():
    with scripted_server(thought() + "Hi", api_key=KEY, cors=True) as served:
        yield served


@pytest.mark.parametrize("path", [MESSAGES, CHAT])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (f"Authorization: Bearer {SENT}\r\n", 200),
        (f"authorization: bearer  {SENT}\r\n", 200),
        (f"X-Api-Key: {SENT}\r\n", 200),
        (f"Authorization: Bearer stale\r\nx-api-key: {SENT}\r\n", 200),
        ("", 401),
        ("Authorization: Bearer\r\nx-api-key:\r\n", 401),
        (f"Authorization: Basic {SENT}\r\n", 401),
        (f"x-api-key: {SENT[:-1]}\r\n", 401),
        (f"x-api-key: {SENT}x\r\n", 401),
        ("x-api-key: \xff\xfe\r\n", 401),
    ],
)
def test_the_key_works_in_either_header_and_is_never_repeated(guarded, caplog, path, headers, status):
    caplog.set_level(logging.DEBUG)
    response = exchange(guarded.port, post(path, headers))
    assert response.status == status
    assert "open-s" not in f"{caplog.text}{response.headers}{response.content}"


@pytest.mark.parametrize("path", ["/v1/models", "/tokenize", "/v1/responses/x", "/health/", "/nowhere"])
def test_every_path_but_health_needs_the_key(guarded, path):
    response = exchange(guarded.port, head(path, method="GET"))
    assert (response.status, response.getheader("www-authenticate")) == (401, "Bearer")
    assert exchange(guarded.port, HEALTH).status == 200


def test_a_wrong_key_is_refused_before_the_body_is_sent(guarded):
    with connect(guarded.port) as client:
        client.sendall(head(headers="Expect: 100-continue\r\nContent-Length: 1000000\r\n"))
        assert client.recv(12) == b"HTTP/1.1 401"


def test_the_sdks_recognise_a_wrong_key(guarded):
    with anthropic.Anthropic(base_url=guarded.url, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError) as caught:
            client.models.list()
        assert caught.value.body["error"]["type"] == "authentication_error"
    with openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="wrong") as client:
        with pytest.raises(openai.AuthenticationError) as caught:
            client.models.list()
        assert caught.value.code == "invalid_api_key"


@pytest.mark.parametrize("guess", ["", "o", "open-s" * 100])
def test_every_guess_takes_the_same_constant_time_comparisons(guess):
    with mock.patch("hmac.compare_digest", wraps=hmac.compare_digest) as compare, pytest.raises(HttpError):
        ApiKey(KEY).check(Request("GET", "/", {"x-api-key": guess}))
    assert [[len(side) for side in call.args] for call in compare.call_args_list] == [[32, 32]] * 2


def test_a_preflight_needs_no_key(guarded):
    asked = "Origin: http://page.test\r\nAccess-Control-Request-Headers: authorization, x-api-key\r\n"
    response = exchange(guarded.port, head(MESSAGES, asked, "OPTIONS"))
    allowed = [response.getheader(f"access-control-allow-{name}") for name in ("origin", "methods", "headers")]
    assert (response.status, allowed) == (204, ["*", "POST, OPTIONS", "authorization, x-api-key"])


def test_pages_may_read_streams_and_errors_only_with_cors(guarded, served):
    for request in (post(headers=f"x-api-key: {SENT}\r\n", stream=True), post(), head(method="OPTIONS")):
        assert exchange(guarded.port, request).getheader("access-control-allow-origin") == "*"
        assert "access-control" not in json.dumps(exchange(served.port, request).getheaders())
