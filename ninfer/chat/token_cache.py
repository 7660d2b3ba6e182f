"""Tokenizes a text piece by piece and remembers the pieces, so that a turn pays only for what is new in it."""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from .memo import Memo
from .messages import well_formed
from .tokenizer import Tokenizer

CAPACITY = 64 << 20  # some eight million tokens
PIECE_LENGTH = 4096  # after this many characters, a piece ends at the next seam
_PARTS = 4  # of a full piece, which the tokenizer's threads take side by side

_Piece = tuple[str, tuple[int, ...]]  # its text, and the places in it that were asked about


class _Tokens(NamedTuple):
    ids: "array[int]"
    positions: Sequence[int]  # of the piece's places


class TokenCache:
    def __init__(self, tokenizer: Tokenizer, capacity: int = CAPACITY, piece_length: int = PIECE_LENGTH) -> None:
        self._tokenizer = tokenizer
        self._piece_length = piece_length
        self._memo: Memo[_Tokens] = Memo(capacity)

    def encode(self, text: str, places: Sequence[int], salt: str) -> tuple["array[int]", list[int]]:
        """The ids that the whole text has, and for each of the rising `places` in it the number of tokens before."""
        pieces = list(self._pieces(text, places, self._piece_length))
        known = [self._memo.get(salt, piece) for piece in pieces]
        fresh = self._tokenize({piece for piece, tokens in zip(pieces, known, strict=True) if tokens is None})
        for piece, new in fresh.items():
            self._memo.put(salt, piece, new, sys.getsizeof(piece[0]) + sys.getsizeof(new.ids) + 80 * len(piece[1]))
        ids, positions = array("i"), []
        for piece, found in zip(pieces, known, strict=True):
            tokens = found or fresh[piece]
            for position in tokens.positions:
                positions.append(len(ids) + position)
            ids += tokens.ids
        return ids, positions + [len(ids)] * (len(places) - len(positions))

    def _pieces(self, text: str, places: Sequence[int], length: int) -> Iterator[_Piece]:
        """A piece ends at the first seam from the next place on, so a message that comes again is cut as before."""
        find_seam, start, index = self._tokenizer.seam.search, 0, 0
        places = [*places, len(text)]
        while start < len(text):
            following = places[bisect_right(places, start, index)]
            seam = find_seam(text, min(following, start + length))
            end = seam.start() if seam else len(text)
            inside = []
            while places[index] < end:
                inside.append(places[index] - start)
                index += 1
            yield text[start:end], tuple(inside)
            start = end

    def _tokenize(self, pieces: set[_Piece]) -> dict[_Piece, _Tokens]:
        """Offsets are slow, and the start of a piece needs none."""
        plain = [piece for piece in pieces if not any(piece[1])]
        encoded = self._encode_in_parts([text for text, _ in plain]) if plain else []
        tokens = {piece: _Tokens(ids, piece[1]) for piece, ids in zip(plain, encoded, strict=True)}
        for text, places in pieces - tokens.keys():
            ids, ends = self._tokenizer.encode_with_ends(well_formed(text))
            tokens[text, places] = _Tokens(array("i", ids), [place and bisect_right(ends, place) for place in places])
        return tokens

    def _encode_in_parts(self, texts: list[str]) -> list["array[int]"]:
        """Shorter pieces would be as quick to tokenize, but slower to look up in a long history."""
        length = -(-self._piece_length // _PARTS)
        parts = [[well_formed(part) for part, _ in self._pieces(text, (), length)] for text in texts]
        encoded = iter(self._tokenizer.encode_each([*chain.from_iterable(parts)]))
        return [array("i", [*chain.from_iterable(islice(encoded, len(some)))]) for some in parts]
