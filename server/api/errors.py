"""Any failure, as OpenAI's error object and status."""

import logging
from typing import Any

from ninfer.errors import NInferError, OverloadedError, RequestError

from ..http.content import json_response
from ..http.messages import HttpError, Response

log = logging.getLogger("ninfer")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    message, kind, param, code = str(error), "invalid_request_error", None, None
    match error:
        case HttpError():
            status, code = error.status, error.code
        case RequestError():
            status, param, code = 404 if error.code == "model_not_found" else 400, error.field, error.code
        case OverloadedError():
            status, kind, code = 429, "rate_limit_error", "server_overloaded"
        case NInferError():
            status, kind, code = 503, "server_error", "service_unavailable"
        case _:
            log.error("a request failed unexpectedly", exc_info=error)
            status, kind, message = 500, "internal_error", "the server failed unexpectedly; its log has the cause"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    response = json_response(body, status)
    if isinstance(error, HttpError):
        response.headers |= error.headers
    return response
