"""The one error of this package."""

from typing import Any

from ..errors import NInferError

INVALID = "invalid_media"
TOO_LARGE = "media_budget_exceeded"
FETCH_FAILED = "media_fetch_failed"
FETCH_TIMEOUT = "media_fetch_timeout"
BUSY = "server_overloaded"


class MediaError(NInferError):
    """An image or a video cannot be used. The message gives the cause, and is written to follow the item's name."""

    def __init__(self, cause: str, code: str = INVALID) -> None:
        super().__init__(cause)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code)


def in_units(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB" if size >= 10 << 20 else f"{size:,} bytes"
