"""What passes between a connection and the application."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # percent-decoded, without the query
    headers: dict[str, str]  # names are in lower case
    body: bytes = b""
    version: str = "1.1"
    keep_alive: bool = True
    query: dict[str, str] = field(default_factory=dict)  # the last value of each name


@dataclass
class Response:
    """A body that is a generator yields pieces that are not empty, and is closed if the client leaves."""

    status: int
    body: bytes | AsyncGenerator[bytes, None]
    headers: dict[str, str] = field(default_factory=dict)
    heartbeat: Callable[[], bytes] | None = None  # makes what is sent while the generator is silent


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, headers: dict[str, str] | None = None):
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}


class Application(Protocol):
    async def respond(self, request: Request) -> Response:
        """Never raises. It is cancelled if the client leaves."""

    def refuse(self, error: HttpError) -> Response:
        """The response to bytes that made no request."""
