"""Tells a file's type from its first bytes. Only the one decoder of that type ever sees it."""

import re

from .error import MediaError
from .preprocessing import Kind

_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|m[is]f1)",
    "MP4": rb"....(ftyp|moov|mdat|wide|free|skip)",  # MOV is the same
    "WebM": rb"\x1a\x45\xdf\xa3",  # and Matroska
    "TIFF": rb"II\*\0|MM\0\*",
    "AVI": rb"RIFF....AVI ",
    "PDF": rb"%PDF",
    "SVG": rb"(?i)\s*(<\?xml.*)?<svg",
    "HTML": rb"(?i)\s*<(!doctype html|html)",
}
_SUPPORTED = {"image": ("PNG", "JPEG", "WebP", "GIF", "BMP"), "video": ("MP4", "WebM")}
_ADVICE = {"image": "an image must be PNG, JPEG, WebP, GIF or BMP", "video": "a video must be MP4, MOV or WebM"}


def identify(data: bytes, kind: Kind) -> str:
    found = next((name for name, start in _SIGNATURES.items() if re.match(start, data[:512], re.DOTALL)), "unknown")
    if found not in _SUPPORTED[kind]:
        raise MediaError(f"its type is {found}, and {_ADVICE[kind]}")
    return found
