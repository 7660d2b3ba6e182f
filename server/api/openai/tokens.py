"""`/tokenize` and `/detokenize`, which answer to the field names of both vLLM and llama.cpp."""

from ninfer.chat.request import ChatRequest

from ...http.content import json_response
from ...http.messages import Request, Response
from ..context import Context
from ..fields import read_body
from ..options import refuse_unsupported
from ..spellings import respelled
from .chat import read_chat

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "parse_special": (True,),
    "add_generation_prompt": (True,),
    "with_pieces": (False,),
    "return_token_strs": (False,),
}


async def tokenize(context: Context, request: Request) -> Response:
    body = read_body(request.body)
    context.check_model(body.optional("model", str))
    refuse_unsupported(body, _UNSUPPORTED)
    source: str | ChatRequest
    if "messages" in body:
        source, spellings = read_chat(body)
    else:
        name = "content" if "content" in body else "prompt"
        source, spellings = body.required(name, str), {"prompt": name}
    with respelled(spellings):
        ids = await context.service.tokenize(source)
    return json_response({"tokens": ids, "count": len(ids), "max_model_len": context.service.core.max_context})


async def detokenize(context: Context, request: Request) -> Response:
    body = read_body(request.body)
    context.check_model(body.optional("model", str))
    if not are_ids(body.raw("tokens")):
        raise body.must_be("tokens", "a list of token ids")
    text = await context.service.detokenize(body.raw("tokens"))
    return json_response({"prompt": text, "content": text})


def are_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}
