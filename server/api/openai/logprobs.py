"""Log-probabilities, in the shape of Chat Completions and Responses, and in the older one of Completions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ninfer.chat.reply import Logprob

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def entries(logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
    return [_entry(drawn) | {"top_logprobs": [_entry(other) for other in drawn.top]} for drawn in logprobs]


def columns(logprobs: Sequence[Logprob], offset: int) -> dict[str, list[Any]]:
    """`offset` is the number of characters before the first token."""
    return {
        "tokens": [_name(drawn) for drawn in logprobs],
        "token_logprobs": [_value(drawn) for drawn in logprobs],
        "top_logprobs": [{_name(other): _value(other) for other in (*drawn.top, drawn)} for drawn in logprobs],
        "text_offset": list(accumulate(map(characters, logprobs), initial=offset))[:-1],
    }


def characters(logprob: Logprob) -> int:
    """How many characters begin in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in logprob.text)


def _entry(logprob: Logprob) -> dict[str, Any]:
    return {"token": logprob.text.decode(errors="replace"), "logprob": _value(logprob), "bytes": list(logprob.text)}


def _name(logprob: Logprob) -> str:
    """Names are keys, so different parts of characters must not all become U+FFFD."""
    try:
        return logprob.text.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.text)


def _value(logprob: Logprob) -> float:
    return max(_IMPOSSIBLE, logprob.logprob)
