"""Finds the handler for a method and a path."""

import re
from collections.abc import Awaitable, Callable, Mapping

from .messages import HttpError, Request, Response

Handler = Callable[..., Awaitable[Response]]


class Router:
    def __init__(self, routes: Mapping[str, Mapping[str, Handler]]) -> None:
        """`routes` maps a regular expression to its handlers by method. Each gets the request, then the groups."""
        self._routes = [(re.compile(pattern), handlers) for pattern, handlers in routes.items()]

    def knows(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern, _ in self._routes)

    async def dispatch(self, request: Request) -> Response:
        if (request.method, request.path) == ("OPTIONS", "*"):
            return Response(204, b"")
        for pattern, handlers in self._routes:
            if match := pattern.fullmatch(request.path):
                if handler := handlers.get("GET" if request.method == "HEAD" else request.method):
                    return await handler(request, *match.groups())
                allowed = ", ".join([*handlers, *(["HEAD"] if "GET" in handlers else []), "OPTIONS"])
                if request.method == "OPTIONS":
                    return Response(204, b"", {"allow": allowed})
                raise HttpError(405, f"{request.path:.200} takes {allowed}", "method_not_allowed", {"allow": allowed})
        raise HttpError(404, f"there is no route {request.path:.200}", "not_found")
