"""NInfer: a single-GPU inference engine. The names in `__all__` are the whole public API."""

from .api import Engine
from .chat.reply import Delta, Reply, ToolCall
from .errors import DeviceError, ModelError, NInferError, OverloadedError, RequestError

__all__ = [
    "Delta",
    "DeviceError",
    "Engine",
    "ModelError",
    "NInferError",
    "OverloadedError",
    "Reply",
    "RequestError",
    "ToolCall",
]
