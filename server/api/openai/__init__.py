"""OpenAI's APIs: Chat Completions, Completions, Responses and the model list, with the routes for tokens."""

from functools import partial

from ...http.routing import Handler
from ..context import Context
from .chat import chat_completion
from .models import Models
from .responses.routes import Responses
from .text import text_completion
from .tokens import detokenize, tokenize


def routes(context: Context) -> dict[str, dict[str, Handler]]:
    models, responses = Models(context), Responses(context)
    return {
        "/v1/models": {"GET": models.list},
        "/v1/models/(.+)": {"GET": models.get},
        "/v1/chat/completions": {"POST": partial(chat_completion, context)},
        "/v1/completions": {"POST": partial(text_completion, context)},
        "/v1/responses": {"POST": responses.create},
        "/v1/responses/input_tokens": {"POST": responses.input_tokens},
        "/v1/responses/compact": {"POST": responses.compact},
        "/v1/responses/([^/]+)": {"GET": responses.get, "DELETE": responses.delete},
        "/v1/responses/([^/]+)/input_items": {"GET": responses.input_items},
        "/v1/responses/([^/]+)/cancel": {"POST": responses.cancel},
        "/tokenize": {"POST": partial(tokenize, context)},
        "/detokenize": {"POST": partial(detokenize, context)},
    }
