"""Any failure, as OpenAI's error object and status."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ninfer.errors import ContextOverflow, NInferError, OverloadedError, RequestError

from ...http.content import json_response
from ...http.messages import HttpError, Response

log = logging.getLogger("ninfer")

_NOT_FOUND = ("model_not_found", "response_not_found", "item_not_found")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    message, kind, param, code = str(error), "invalid_request_error", None, None
    match error:
        case HttpError():
            status, code = error.status, error.code
            kind = "server_error" if status >= 500 else kind
        case RequestError():
            status, param, code = 404 if error.code in _NOT_FOUND else 400, error.field, error.code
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


@contextmanager
def respelled(spellings: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name the client's field. `spellings` maps paths in the chat layer's request to the client's."""
    try:
        yield
    except RequestError as error:
        field = error.field or ""
        prefixes = [field[: boundary.start()] for boundary in re.finditer(r"[.\[]|$", field)]
        if known := next((prefix for prefix in reversed(prefixes) if prefix in spellings), None):
            error.field = spellings[known] + field.removeprefix(known)
            if not isinstance(error, ContextOverflow):  # clients know that one by its wording
                error.args = (str(error).replace(field, error.field, 1),)
        raise
