"""The errors that NInfer raises on purpose. Each message is one line, written for the user."""

from typing import Any


class NInferError(Exception):
    """The base of them all."""


class ModelError(NInferError):
    """The model cannot be found, read or understood."""


class DeviceError(NInferError):
    """The device is missing, too small, or has failed."""


class RequestError(NInferError, ValueError):
    """A request or an option is invalid. `field` names the culprit, and `code` the kind of fault."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        # Requests are prepared in a worker process, and the default pickling would drop the attributes.
        return type(self), (str(self), self.field, self.code)


class ContextOverflow(RequestError):
    """The prompt leaves no room for a reply. Of a huge prompt, `tokens` is only as many as were counted."""

    def __init__(self, tokens: int, limit: int, field: str | None = "messages") -> None:
        # Agents compact their history when they meet OpenAI's wording.
        message = f"This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens}"
        super().__init__(f"{message} tokens.", field, "context_length_exceeded")
        self.tokens = tokens
        self.limit = limit

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokens, self.limit, self.field)


class OverloadedError(NInferError):
    """Every lane and every place in the queue is taken."""


class QueueTimeout(OverloadedError):
    """A request has waited for a lane for as long as it may."""
