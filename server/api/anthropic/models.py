"""The model list, for the clients that speak this API."""

from datetime import UTC, datetime

from ...http.content import json_response
from ...http.messages import Request, Response
from ..context import Context


class Models:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._card = {
            "type": "model",
            "id": context.model_id,
            "display_name": context.model_id,
            "created_at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
            "lifecycle": "active",
            "max_input_tokens": context.service.core.max_context,
            "max_tokens": context.service.core.max_context,
        }

    async def list(self, request: Request) -> Response:
        # The only model is on the first page, so any page beside it is empty.
        cards = [] if request.query.keys() & {"after_id", "before_id"} else [self._card]
        edge = self._context.model_id if cards else None
        return json_response({"data": cards, "has_more": False, "first_id": edge, "last_id": edge})

    async def get(self, _: Request, model: str) -> Response:
        self._context.check_model(model)
        return json_response(self._card)
