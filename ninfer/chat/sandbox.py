"""Jinja's sandbox, with short cuts for what a chat template does for each message. A history has hundreds."""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"})
_DATA = frozenset({bool, int, str, dict})


class _Generator(CodeGenerator):
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        """`message.role` is read in line, without a call."""
        if node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
            return
        owner, name = self.temporary_identifier(), repr(node.attr)
        self.write(f"({owner}[{name}] if type({owner} := ")
        self.visit(node.node, frame)
        self.write(f") is dict and {name} in {owner} else environment.getattr({owner}, {name}))")


class Sandbox(ImmutableSandboxedEnvironment):
    """A short cut gives what the full checks would, and whatever has none goes through them."""

    code_generator_class = _Generator

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES and attribute not in obj:
            return self.undefined(obj=obj, name=attribute)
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
