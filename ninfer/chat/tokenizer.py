"""Text to tokens and tokens to bytes, such that only the template can write a control token.

Text from outside is *escaped* before it is rendered: a marker goes in after each character that could open a control
token. The tokenizer looks for control tokens first and normalises afterwards, and we make its normaliser drop the
marker. So an escaped `<|im_end|>` gets exactly the ids that any such run of ordinary characters would.
"""

import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate

import tokenizers
from tokenizers import AddedToken, normalizers

from .seams import seam_pattern

# Two noncharacters. The first is escaped like an opener, so even text that contains the marker survives unchanged.
_MARKER = "\ufdd0\ufdd1"
_TAG = re.compile(r"<.+>|\[.+\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def byte_alphabet() -> list[str]:
    """The character that spells each byte in a byte-level vocabulary: itself if it is visible, or else a spare one."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


_BYTE_OF = {character: byte for byte, character in enumerate(byte_alphabet())}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        self.size: int = max(backend.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)
        self.bytes_of = cache(self._bytes_of)

        # Qwen does not flag <think> or <tool_call> as special, but they steer the model all the same.
        controls = [token for token in self._added.values() if token.special or _TAG.fullmatch(token.content)]
        openers = _any_of({token.content[0] for token in controls} | {_MARKER[0]})
        markup = _any_of(token.content for token in controls if not token.special)
        self._opener = re.compile(openers)
        self._opener_outside_markup = re.compile(f"(?!{markup})(?:{openers})")

        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # it adds no tokens here, and would only trim the offsets
        backend.add_tokens([_matched_before_normalising(token) for token in controls if token.normalized])
        self.seam = seam_pattern(backend)
        unescape = normalizers.Replace(_MARKER, "")
        backend.normalizer = normalizers.Sequence([unescape, backend.normalizer]) if backend.normalizer else unescape

    def escape(self, text: str, *, keep_markup: bool = False) -> str:
        """Make `text` plain. `keep_markup` spares the tags that a model writes in its replies, such as <think>."""
        return (self._opener_outside_markup if keep_markup else self._opener).sub(rf"\g<0>{_MARKER}", text)

    def encode(self, text: str) -> list[int]:
        return self.encode_each([text])[0]

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        # Unlike the backend's `encode`, the batch call releases the interpreter lock and tracks no offsets.
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each token ends."""
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        return encoding.ids, list(accumulate((end for _, end in encoding.offsets), max))

    def id_of(self, spelling: str) -> int | None:
        token: int | None = self._backend.token_to_id(spelling)
        return token

    def spelling_of(self, token: int) -> bytes:
        """Like `bytes_of`, but a special token is spelled out."""
        return str(added.content).encode() if (added := self._added.get(token)) else self.bytes_of(token)

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds to a reply. That may be part of a character, and for a special token it is nothing."""
        if added := self._added.get(token):
            return b"" if added.special else str(added.content).encode()
        spelling: str = self._backend.id_to_token(token) or ""
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in spelling)
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("\u2581", " ").encode()  # SentencePiece's space


def _matched_before_normalising(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.special, normalized=False)


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, spellings)) or "(?!)"
