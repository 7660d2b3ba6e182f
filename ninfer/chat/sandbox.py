"""Jinja's sandbox, with short cuts for what a chat template does for each message. They halve the time of a render."""

from collections.abc import Callable
from typing import Any

from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"})
_DATA = frozenset({bool, int, str, dict})


class Sandbox(ImmutableSandboxedEnvironment):
    """A short cut gives what the full checks would, and whatever has none goes through them."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is LoopContext or kind is Namespace) and attribute[:1] != "_":
            if type(value := getattr(obj, attribute, None)) in _DATA:
                return value
        elif kind is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if type(callee) is not Macro:
            return super().call(context, callee, *args, **kwargs)
        # The compiled template passes these for callees that take the context, which a macro does not.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return callee(context.eval_ctx, *args, **kwargs)
