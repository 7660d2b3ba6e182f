"""The list of models, which has one entry."""

import time

from ...http.content import json_response
from ...http.messages import Request, Response
from ..context import Context


class Models:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._card = {
            "id": context.model_id,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ninfer",
            "max_model_len": context.service.core.max_context,
        }

    async def list(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def get(self, _: Request, model: str) -> Response:
        self._context.check_model(model)
        return json_response(self._card)
