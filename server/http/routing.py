"""Finds the handler for a method and a path."""

import re
from collections.abc import Awaitable, Callable, Mapping

from .messages import HttpError, Request, Response

Handler = Callable[..., Awaitable[Response]]


class Router:
    def __init__(self, routes: Mapping[str, Mapping[str, Handler]]) -> None:
        """`routes` maps a regular expression to its handlers by method. Each gets the request, then the groups."""
        self._routes = [(re.compile(pattern), handlers) for pattern, handlers in routes.items()]

    async def dispatch(self, request: Request) -> Response:
        for pattern, handlers in self._routes:
            if match := pattern.fullmatch(request.path):
                if handler := handlers.get("GET" if request.method == "HEAD" else request.method):
                    return await handler(request, *match.groups())
                allowed = ", ".join(handlers)
                raise HttpError(405, f"{request.path} takes {allowed}", "method_not_allowed", {"allow": allowed})
        raise HttpError(404, f"there is no route {request.path}", "not_found")
