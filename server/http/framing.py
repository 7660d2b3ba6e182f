"""Bytes to requests and responses to bytes, with no I/O."""

from email.utils import formatdate
from enum import Enum
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

import httptools

from .messages import HttpError, Request, Response

MAX_HEAD = 64 << 10
_SLICE = 8 << 10  # the limit on a head is checked this often


class Interim(Enum):
    CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"  # the client waits for this before it sends its body


Event = Request | Interim | HttpError


class RequestReader:
    """One connection's input. After an error, or a request that ends the connection, the rest is discarded."""

    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._parser = httptools.HttpRequestParser(self)
        self._events: list[Event] = []
        self._finished = False
        self._overhead = 0  # bytes since the last request or piece of body
        self.on_message_begin()

    def feed(self, data: bytes) -> list[Event]:
        for start in range(0, len(data), _SLICE):
            if self._finished:
                break
            # httptools buffers a header until it is complete, so an endless one must be caught from outside.
            piece = data[start : start + _SLICE]
            self._overhead += len(piece)
            self._parse(piece)
            if self._overhead > MAX_HEAD:
                self._fail(431, f"the request's headers exceed {MAX_HEAD} bytes")
        events, self._events = self._events, []
        return events

    def _parse(self, data: bytes) -> None:
        while data and not self._finished:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                self._fail(400, f"malformed HTTP: {error}")

    def _decline_upgrade(self) -> bytes:
        """httptools stops at the head of a request that offers an upgrade. Start over on that head, less the offer."""
        method, version = self._parser.get_method(), self._parser.get_http_version()
        if method == b"CONNECT":
            self._fail(400, "this server is not a proxy")
        self._parser = httptools.HttpRequestParser(self)
        lines = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items() if name != "upgrade")
        return b"%s %s %s" % (method, self._target, f"HTTP/{version}\r\n{lines}\r\n".encode("latin-1"))

    def _emit(self, event: Event) -> None:
        if not self._finished:
            self._events.append(event)

    def _fail(self, status: int, message: str, code: str | None = None) -> None:
        self._emit(HttpError(status, message, code))
        self._finished = True

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            self._fail(413, f"the request's body exceeds {self._max_body} bytes", "request_too_large")

    # The rest is called by httptools.

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: dict[str, str] = {}
        self._body = bytearray()
        self._in_head = True

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # and not a trailer
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip(" \t")
            self._headers[key] = f"{self._headers[key]}, {text}" if key in self._headers else text

    def on_headers_complete(self) -> None:
        self._in_head = False
        if self._parser.should_upgrade():
            return
        self._check_size(int(self._headers.get("content-length", "").lstrip("0") or 0))
        if self._headers.get("expect", "").lower() == "100-continue" and self._parser.get_http_version() == "1.1":
            self._emit(Interim.CONTINUE)

    def on_body(self, piece: bytes) -> None:
        self._overhead = 0
        self._body += piece
        self._check_size(len(self._body))

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        self._overhead = 0
        try:
            url = httptools.parse_url(self._target)
        except httptools.HttpParserInvalidURLError:
            self._fail(400, "malformed HTTP: invalid URL")
            return
        version = self._parser.get_http_version()
        keep_alive = version == "1.1" and self._parser.should_keep_alive()
        body, self._body = bytes(self._body), bytearray()
        method, path = self._parser.get_method().decode(), unquote(url.path or b"/")
        query = dict(parse_qsl((url.query or b"").decode("latin-1")))
        self._emit(Request(method, path, self._headers, body, version, keep_alive, query))
        self._finished |= not keep_alive


def encode_head(response: Response, *, keep_alive: bool, chunked: bool) -> bytes:
    """A streamed body that is not `chunked` is ended by closing the connection."""
    headers = {"date": formatdate(usegmt=True), **response.headers}
    if isinstance(response.body, bytes):
        headers["content-length"] = str(len(response.body))
    elif chunked:
        headers["transfer-encoding"] = "chunked"
    if not keep_alive:
        headers["connection"] = "close"
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}\r\n{lines}\r\n".encode("latin-1")


def encode_chunk(data: bytes) -> bytes:
    """An empty chunk ends the body."""
    return b"%x\r\n%s\r\n" % (len(data), data)
