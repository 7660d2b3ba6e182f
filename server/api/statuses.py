"""What every API answers when a request is sound, but a server that it names for its media is not."""

FETCH_STATUSES: dict[str | None, int] = {"media_fetch_failed": 502, "media_fetch_timeout": 504}
