"""Texts as the tokens and the windows that are scored."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..chat.tokenizer import Tokenizer
from ..errors import RequestError
from .corpus import Text
from .windows import Window, windows_of


@dataclass(frozen=True)
class Stream:
    id: str
    domain: str
    tokens: NDArray[np.int32]
    windows: list[Window]

    @classmethod
    def of(cls, text: Text, tokenizer: Tokenizer, context: int, stride: int) -> Self:
        tokens = np.array(tokenizer.encode(text.content), np.int32)
        if len(tokens) < 2:
            raise RequestError(f"{text.id} is too short: scoring needs 2 tokens, and it has {len(tokens)}")
        return cls(text.id, text.domain, tokens, windows_of(len(tokens), context, stride))
