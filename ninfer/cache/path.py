"""Names a run of tokens, and each of its full pages, by everything that shapes their state."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ..backend.operands import PAGE_TOKENS

_ROOT_BYTES = 32
_TOKEN = np.dtype("<i4")
_PAGE_BYTES = PAGE_TOKENS * _TOKEN.itemsize


@dataclass(frozen=True, eq=False)
class Path:
    """A page's key is the SHA-256 of the key before it and its tokens, and the chain starts from the salt.

    The tokens are only compared. So whatever else shapes a position, such as an image, can put its digest in their
    place.
    """

    text: bytes  # the salt's digest, then the tokens
    keys: list[bytes]

    @staticmethod
    def of(tokens: ArrayLike, salt: str = "") -> "Path":
        return Path(hashlib.sha256(salt.encode(errors="surrogatepass")).digest(), []).extended(tokens)

    @staticmethod
    def from_text(text: bytes, first_keys: list[bytes] | None = None) -> "Path":
        keys = list(first_keys or ())
        key = keys[-1] if keys else text[:_ROOT_BYTES]
        for start in range(_ROOT_BYTES + len(keys) * _PAGE_BYTES, len(text) - _PAGE_BYTES + 1, _PAGE_BYTES):
            keys.append(key := hashlib.sha256(key + text[start : start + _PAGE_BYTES]).digest())
        return Path(text, keys)

    def __len__(self) -> int:
        return (len(self.text) - _ROOT_BYTES) // _TOKEN.itemsize

    @cached_property
    def key(self) -> bytes:
        """Of the whole, and never that of a page."""
        last = self.keys[-1] if self.keys else self.text[:_ROOT_BYTES]
        return hashlib.sha256(last + self.text[_ROOT_BYTES + len(self.keys) * _PAGE_BYTES :]).digest()

    def extended(self, tokens: ArrayLike) -> "Path":
        return Path.from_text(self.text + np.asarray(tokens, _TOKEN).tobytes(), self.keys)

    def prefix(self, length: int) -> "Path":
        return Path(self.text[: _ROOT_BYTES + length * _TOKEN.itemsize], self.keys[: length // PAGE_TOKENS])

    def common_length(self, other: "Path") -> int:
        count = min(len(self), len(other))
        if not count or self.text[:_ROOT_BYTES] != other.text[:_ROOT_BYTES]:
            return 0
        ours, theirs = (np.frombuffer(path.text, _TOKEN, count, _ROOT_BYTES) for path in (self, other))
        differs = ours != theirs
        first = int(differs.argmax())
        return first if differs[first] else count
