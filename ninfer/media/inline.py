"""Files that come inside a request: base64 and data URIs. binascii keeps the interpreter lock, so it gets pieces."""

import binascii
from urllib.parse import unquote_to_bytes

from .content import PIECE, Collector, let_others_run
from .error import MediaError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_HEADER = 1024
_ESCAPED_PIECE = 1 << 13  # unquoting is a loop in Python


def read_data_uri(uri: str, into: Collector) -> None:
    """The declared type is ignored: clients often get it wrong, and the bytes say what they are."""
    if (comma := uri.find(",", 0, _LONGEST_HEADER)) < 0:
        raise MediaError("its data URI has no comma; the form is data:image/png;base64,DATA")
    if not uri[:comma].rstrip().lower().endswith(";base64"):
        raise MediaError("its data URI is not base64; the form is data:image/png;base64,DATA")
    read_base64(uri, into, comma + 1)


def read_base64(text: str, into: Collector, start: int = 0) -> None:
    """Takes either alphabet, white space, percent escapes, and missing padding."""
    left, padded = b"", False
    try:
        while start < len(text):
            piece = text[start : start + PIECE]
            if "%" in piece:
                piece = piece[:_ESCAPED_PIECE]
                if (cut := piece.find("%", _ESCAPED_PIECE - 2)) > 0:
                    piece = piece[:cut]
            start += len(piece)
            digits = unquote_to_bytes(piece.encode("ascii")) if "%" in piece else piece.encode("ascii")
            digits = digits.translate(_URL_SAFE, b" \t\r\n")
            bare = digits.rstrip(b"=")
            if (padded and bare) or b"=" in bare:
                raise ValueError("data after the padding")
            padded |= len(bare) < len(digits)
            digits = left + bare
            whole = len(digits) // 4 * 4
            into.add(binascii.a2b_base64(digits[:whole], strict_mode=True))
            left = digits[whole:]
            let_others_run()
        into.add(binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True))
    except ValueError:
        raise MediaError("its data is not valid base64") from None
