"""Fetches an http(s) URL. No proxy, cookie or credential is ever used."""

import re
import socket
import ssl
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse, IncompleteRead
from typing import Self, cast
from urllib.parse import quote, urljoin, urlsplit

from .content import PIECE, Collector
from .deadline import Deadline
from .error import FETCH_FAILED, FETCH_TIMEOUT, MediaError
from .network import Network, Wire, open_connection
from .options import MediaOptions

MAX_REDIRECTS = 3
FRESH_SECONDS = 60
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_HEADER_BYTES = 1 << 18
_PORTS = {"http": 80, "https": 443}
_UNESCAPED = "%/:?@!$&'()*+,;=[]~"


@dataclass(frozen=True)
class _Target:
    secure: bool
    host: str
    port: int
    request: bytes

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url)
            if parts.scheme not in _PORTS:
                raise MediaError("it redirects to something other than an http(s) URL")
            if parts.username is not None:
                raise MediaError("a URL with a user name or password is not supported")
            host = (parts.hostname or "").encode("idna").decode()
            if not re.fullmatch(r"[\w.:-]{1,254}", host):
                raise ValueError("no valid host")
            port = _PORTS[parts.scheme] if parts.port is None else parts.port
            path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            path = quote(path, _UNESCAPED, errors="surrogateescape")
        except ValueError:
            raise MediaError("its URL is not valid") from None
        authority = (f"[{host}]" if ":" in host else host) + ("" if port == _PORTS[parts.scheme] else f":{port}")
        request = (
            f"GET {path} HTTP/1.1\r\nHost: {authority}\r\nUser-Agent: NInfer\r\n"
            "Accept: */*\r\nAccept-Encoding: identity\r\nConnection: close\r\n\r\n"
        )
        return cls(parts.scheme == "https", host, port, request.encode())


def download(url: str, into: Collector, network: Network, options: MediaOptions, deadline: Deadline) -> float:
    """Returns the seconds for which the URL may be taken to mean these bytes."""
    fresh: float = FRESH_SECONDS
    for _ in range(MAX_REDIRECTS + 1):
        target = _Target.parse(url)
        try:
            with open_connection(network, target.host, target.port, target.secure, options, deadline) as connection:
                wire = Wire(connection, deadline, _MOST_HEADER_BYTES)
                wire.send(target.request)
                response = HTTPResponse(cast(socket.socket, wire), method="GET")
                response.begin()
                fresh = min(fresh, _lifetime(response))
                if response.status in _REDIRECTS and (location := response.getheader("Location")):
                    url = urljoin(url, location.encode("latin-1").decode(errors="surrogateescape"))
                    continue
                if response.status != 200:
                    raise MediaError(f"{target.host} answered with status {response.status}", FETCH_FAILED)
                wire.allowance += 2 * into.limit  # chunks have frames, and trailers may be endless
                into.expect(response.length or 0)
                for piece in _decoded(response):
                    into.add(piece)
                return fresh
        except TimeoutError:
            raise MediaError(f"connecting to {target.host} timed out", FETCH_TIMEOUT) from None
        except (OSError, HTTPException, ValueError, zlib.error) as error:
            raise MediaError(f"the download from {target.host} failed: {_reason(error)}", FETCH_FAILED) from None
    raise MediaError(f"it redirects more than {MAX_REDIRECTS} times", FETCH_FAILED)


def _lifetime(response: HTTPResponse) -> float:
    control = (response.getheader("Cache-Control") or "").lower()
    if "no-store" in control or "no-cache" in control:
        return 0
    return float(age[1]) if (age := re.search(r"max-age=(\d+)", control)) else FRESH_SECONDS


def _body(response: HTTPResponse) -> Iterator[bytes]:
    while piece := response.read1(PIECE):
        yield piece
    if response.length:
        raise IncompleteRead(b"")


def _decoded(response: HTTPResponse) -> Iterator[bytes]:
    """Object stores send a file as it was uploaded, whatever encoding was asked for."""
    encoding = (response.getheader("Content-Encoding") or "identity").strip().lower()
    if encoding in ("br", "zstd", "compress") or "," in encoding:
        raise MediaError(f"its server sent the unsupported Content-Encoding {encoding[:40]!r}", FETCH_FAILED)
    if encoding not in ("gzip", "x-gzip", "deflate"):  # like browsers, ignore a mistaken value such as "utf-8"
        yield from _body(response)
        return
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # with either header
    for piece in _body(response):
        while inflated := inflater.decompress(piece, PIECE):
            yield inflated
            piece = inflater.unconsumed_tail
        if inflater.eof:
            return
    raise IncompleteRead(b"")


def _reason(error: Exception) -> str:
    """Never quotes the peer, which may not be a web server."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return "it ended early" if isinstance(error, IncompleteRead) else "the reply is malformed"
