r"""The grammar of what lies between <tool_call> and </tool_call> in the JSON form of the Qwen3 templates:

\n{"name": "NAME", "arguments": {...}}\n
"""

from collections.abc import Iterator, Sequence

from . import json_schema
from .lark import literal, one_of
from .parameters import Parameter

SHARED_RULES = f"""
gap: /{json_schema.WHITESPACE}/?
loose: {json_schema.rule({"type": "object"})}
"""


def call_rules(rule: str, name: str, parameters: Sequence[Parameter] | None) -> Iterator[str]:
    """`parameters` is None unless the tool is strict."""
    head = literal(f'\n{{"name": {literal(name)}, "arguments": ')
    if parameters is None:
        yield f'{rule}: {head} loose "}}\\n"'
        return
    required = sum(parameter.required for parameter in parameters)
    bodies = ([f"{rule}_next::0x0"] if parameters else []) + ([] if required else ['"}"'])
    yield f'{rule}: {head} "{{" gap {one_of(*bodies)} "}}\\n"'
    if not parameters:
        return
    # The number after :: has a bit for each parameter that has come.
    members = []
    for bit, parameter in enumerate(parameters):
        key = literal(f"{literal(parameter.name)}:")
        members.append(f"{key} gap {rule}_{bit} {rule}_after::set_bit({bit}) %if bit_clear({bit})")
        yield f"{rule}_{bit}: {json_schema.rule(parameter.schema)}"
    yield f"{rule}_next::_ : {' | '.join(members)}"
    yield (
        f'{rule}_after::_ : "," gap {rule}_next::_ %if not(is_ones([0:{len(parameters)}]))'
        ' | gap "}"' + (f" %if is_ones([0:{required}])" if required else "")
    )
