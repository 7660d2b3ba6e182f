"""Every route behind one door: the API key, the choice of protocol, request ids and CORS."""

from .. import page
from ..http.access import ApiKey, allow_any_origin
from ..http.content import json_response
from ..http.messages import HttpError, Request, Response
from ..http.routing import Router
from ..monitor import routes as monitor
from ..monitor.ledger import Origin, origin
from ..monitor.snapshots import Monitor
from . import anthropic, openai
from .anthropic import errors as anthropic_errors
from .context import Context
from .openai import errors as openai_errors

_HEALTH = "/health"


class App:
    def __init__(self, context: Context, *, api_key: ApiKey | None = None, cors: bool = False) -> None:
        self._core = context.service.core
        self._api_key = api_key
        self._cors = cors
        self.monitor = Monitor(context.service, context.ledger, context.model_id)
        self._openai = Router(
            {_HEALTH: {"GET": self._health}, **openai.routes(context), **monitor.routes(self.monitor), **page.routes()}
        )
        self._anthropic = Router(anthropic.routes(context))

    def admit(self, head: Request) -> None:
        if self._api_key and head.path != _HEALTH and head.method != "OPTIONS" and not page.is_public(head.path):
            self._api_key.check(head)

    async def respond(self, request: Request) -> Response:
        router = self._anthropic if self._is_anthropic(request) else self._openai
        origin.set(Origin(request.id, request.path))
        try:
            return self._finished(await router.dispatch(request), request)
        except Exception as error:
            return self.refuse(error, request)

    def refuse(self, error: Exception, head: Request) -> Response:
        if head.path == _HEALTH and isinstance(error, HttpError) and error.status == 503:
            response = _unavailable()
        elif self._is_anthropic(head):
            response = anthropic_errors.error_response(error, head.id)
        else:
            response = openai_errors.error_response(error)
        if isinstance(error, HttpError):
            response.headers |= error.headers
        return self._finished(response, head)

    def _is_anthropic(self, request: Request) -> bool:
        """The path decides. Where both APIs have it, or neither does, the header that Anthropic's clients send does."""
        ours, theirs = self._anthropic.knows(request.path), self._openai.knows(request.path)
        return ours if ours != theirs else "anthropic-version" in request.headers

    def _finished(self, response: Response, request: Request) -> Response:
        self.monitor.ledger.statuses[response.status] += 1
        response.headers["x-request-id"] = request.id
        if self._is_anthropic(request):
            response.headers["request-id"] = request.id
        if self._cors:
            allow_any_origin(request, response)
        return response

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok"}) if self._core.healthy else _unavailable()


def _unavailable() -> Response:
    return json_response({"status": "unavailable"}, 503)
