"""The errors that NInfer raises on purpose. Each message is one line, written for the user."""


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

    def __reduce__(self) -> tuple[type["RequestError"], tuple[str, str | None, str | None]]:
        # Requests are prepared in a worker process, and the default pickling would drop the attributes.
        return type(self), (str(self), self.field, self.code)


class OverloadedError(NInferError):
    """Every lane and every place in the queue is taken."""
