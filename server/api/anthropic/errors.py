"""Any failure, as Anthropic's error object and status."""

import logging
from typing import Any

from ninfer.errors import ContextOverflow, NInferError, OverloadedError, QueueTimeout, RequestError

from ...http.content import json_response
from ...http.messages import HttpError, Response
from ..statuses import FETCH_STATUSES

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    502: "api_error",
    503: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}

log = logging.getLogger("ninfer")


def describe(error: Exception, request_id: str) -> tuple[int, dict[str, Any]]:
    message = str(error)
    match error:
        case HttpError():
            status = error.status
        case ContextOverflow():
            # Claude Code compacts its history on these words, and reads the two numbers.
            status, message = 400, f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
        case RequestError():
            status = 404 if error.code == "model_not_found" else FETCH_STATUSES.get(error.code, 400)
            if error.field and error.field not in message:  # the object has no other place for it
                message = f"{error.field}: {message}"
        case QueueTimeout():
            status = 504
        case OverloadedError():
            status = 529
        case NInferError():
            status = 503
        case _:
            log.error("request %s failed unexpectedly", request_id, exc_info=error)
            status, message = 500, "the server failed unexpectedly; its log has the cause"
    details = {"type": _TYPES.get(status, "invalid_request_error"), "message": message}
    return status, {"type": "error", "error": details, "request_id": request_id}


def error_response(error: Exception, request_id: str) -> Response:
    status, body = describe(error, request_id)
    return json_response(body, status)
