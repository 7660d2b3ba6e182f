"""Reads the files that users write by hand, however their editor saved them."""

import io
import json
from pathlib import Path
from typing import Any

from ..errors import RequestError

_LARGEST = 256 << 20  # more is a model that was named by mistake, or a device without an end


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with or without a byte-order mark and with any line ends."""
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_LARGEST + 1)
    except (OSError, RuntimeError) as error:  # the second is for the ~ of an unknown user
        raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > _LARGEST:
        raise RequestError(f"cannot read {path}: it is larger than {_LARGEST >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise RequestError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}") from None
