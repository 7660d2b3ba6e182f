import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ninfer.chat.sandbox import Sandbox

PRELUDE = "{% macro f(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{% set ns = namespace(a=1, _b=2, c=[3]) %}"


def outcome(environment, expression):
    source = PRELUDE + "{% for m in messages %}{% set x = 1 %}{{ " + expression + " }}{% endfor %}"
    try:
        return environment.from_string(source).render(messages=[{"a": "b", "items": 1, "_c": 2}, {}])
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "expression",
    [
        *("m.a", "m._c", "m.none is defined", "m.none.deeper", "m.items() | list", "m.pop('a')", "m.__class__.mro()"),
        *("ns.a", "ns._b", "ns.c", "ns.c.append(1)", "ns.none", "ns._Namespace__attrs"),
        *("loop.index0", "loop.previtem", "loop.nextitem.a", "loop.cycle(1, 2)", "loop._length", "loop.last"),
        *("' a '.strip()", "'ab'.startswith('a')", "'{0.__class__.__mro__}'.format(m)", "'a'.__class__.mro()"),
        *("f(1)", "f(1, b=x)", "f(1, c=3)", "f._func()", "m.a()"),
    ],
)
def test_the_short_cuts_allow_and_refuse_what_jinjas_sandbox_does(expression):
    assert outcome(Sandbox(), expression) == outcome(ImmutableSandboxedEnvironment(), expression)
