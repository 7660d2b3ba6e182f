"""Tools whose one argument is text in a grammar of its own."""

import re

import pytest

from ninfer.errors import RequestError

from .rig import accepts, guide, json_call, samples, tool, xml_call
from .test_calls import FORMS, ONE_CALL, STRING, parsed

# Of the kind that coding agents declare for their edits.
PATCH = r"""start: "*** Begin Patch" LF hunk+ finish
finish: "*** End Patch" LF?
hunk: "*** Add File: " path LF added+ | "*** Delete File: " path LF
path: /(.+)/
added: "+" /(.*)/ LF -> line  // a comment with a brace }
%import common.LF
"""
SUM = 'start: term ("+" term)*\nterm: INT | "(" start ")"\n%import common.INT\n%ignore /[ \\n]+/'


def custom(syntax, definition):
    return {**tool("run", {"input": STRING}, ["input"]), "input_grammar": {"syntax": syntax, "definition": definition}}


@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        (
            PATCH,
            [f"*** Begin Patch\n*** Add File: a\n+x < y\n+</parameter>\n+\n*** End Patch{end}" for end in ("", "\n")],
            ["*** Begin Patch\n*** End Patch", "*** Begin Patch\n*** Add File: a\nx\n*** End Patch", "rm a"],
        ),
        (SUM, ["1", "(1 +\n2) + 3"], ["", "1 +", "(1"]),
        (r"start: /[a-z\n]+/", ["ab\nab"], ["A", "a1"]),
        (r'start: "say " /[\s\S]+/', ["say <b>\nit"], ["sing it"]),
    ],
)
def test_lark_binds_the_input_and_the_call_still_ends(definition, good, bad):
    tools = [tool("other"), custom("lark", definition)]
    calls = [xml_call("run", ("input", text)) for text in good + bad]
    assert [accepts(call, tools=tools) for call in calls] == [True] * len(good) + [False] * len(bad)
    assert accepts(f"{calls[0]}\n{xml_call('other')}\n{calls[0]}", tools=tools)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("pattern", [r"[a-c]{2}(-\d)+", r'^a"\n$|^b+'])
def test_sampled_inputs_match_their_regex_as_a_whole(form, pattern):
    tools = [custom("regex", pattern)]
    for tokens in samples(15, tools=tools, tool_choice=ONE_CALL, call_format=form):
        [(_, arguments)] = parsed(tokens, tools)
        assert re.fullmatch(pattern, arguments["input"])


def test_sampled_inputs_are_in_their_lark():
    tools = [custom("lark", 'start: "(" start ")" | "ab"')]
    for tokens in samples(15, tools=tools, tool_choice=ONE_CALL):
        [(_, arguments)] = parsed(tokens, tools)
        depth = arguments["input"].count("(")
        assert arguments["input"] == "(" * depth + "ab" + ")" * depth


def test_in_the_json_form_lark_leaves_the_input_any_string():
    wishes = {"tools": [custom("lark", SUM)], "call_format": "json"}
    assert [accepts(json_call("run", ("input", value)), **wishes) for value in ("x", 1)] == [True, False]


@pytest.mark.parametrize(
    "given",
    [
        custom("lark", 'start: "a"\n}\nother: %lark {\nstart: "b"'),
        custom("lark", "start: missing"),
        custom("regex", "a)|(b"),
        custom("regex", "\ud800"),
        custom("gbnf", "a"),
        custom("regex", None),
        {**custom("regex", "a"), "function": tool("run")["function"]},
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_named(given):
    with pytest.raises(RequestError) as caught:
        guide(tools=[tool("other"), given])
    assert (caught.value.field, caught.value.code) == ("tools[1].input_grammar", "invalid_grammar")
