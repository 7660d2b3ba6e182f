"""Any failure, as OpenAI's error object and status."""

import logging
from typing import Any

from ninfer.errors import NInferError, OverloadedError, QueueTimeout, RequestError

from ...http.content import json_response
from ...http.messages import HttpError, Response
from ..statuses import FETCH_STATUSES

log = logging.getLogger("ninfer")

_NOT_FOUND = ("model_not_found", "response_not_found", "item_not_found")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    message, kind, param, code = str(error), "invalid_request_error", None, None
    match error:
        case HttpError():
            status, code = error.status, error.code
            kind = "server_error" if status >= 500 else kind
        case RequestError() if error.code in FETCH_STATUSES:
            status, kind, param, code = FETCH_STATUSES[error.code], "server_error", error.field, error.code
        case RequestError():
            status, param, code = 404 if error.code in _NOT_FOUND else 400, error.field, error.code
        case QueueTimeout():
            status, kind, code = 503, "server_error", "request_queue_timeout"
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
    return json_response(body, status)
