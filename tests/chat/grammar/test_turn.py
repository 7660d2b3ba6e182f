"""The course of a reply: reasoning, tool choice, budgets, and drafts across all of their borders."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer.chat import stand_in
from ninfer.chat.grammar import Guides, Wishes
from ninfer.chat.grammar.vocabulary import WRAP_UP
from ninfer.chat.request import Constraint, ToolChoice
from ninfer.chat.tokenizer import Tokenizer
from ninfer.errors import RequestError

from . import rig
from .rig import (
    CALL,
    END,
    END_THINK,
    EVERYTHING,
    ID,
    STOPS,
    TEXTS,
    THINK,
    accepts,
    allowed,
    follows,
    guide,
    rows,
    sample,
    spell,
    tool,
    xml_call,
)

OBJECT = Constraint("json_object")
TOOLS = [tool("read", {"path": {"type": "string"}, "n": {"type": "integer"}}, ["path"], True), tool("bash")]
READ, BASH = xml_call("read", ("path", "a")), xml_call("bash")
THOUGHT = "Hm.\n</think>\n\n"


def forced(guide):
    """Follows the guide for as long as it allows just one token."""
    tokens = []
    while len(options := allowed(guide)) == 1:
        tokens += options
        guide.advance(tokens[-1:])
    return b"".join(TEXTS[token] for token in tokens).decode()


@pytest.mark.parametrize(
    "wishes", [{}, {"thinking_budget": 5}, {"min_tokens": 0}, {"tools": TOOLS[1:], "call_format": None}]
)
def test_a_free_reply_has_no_guide(wishes):
    assert guide(**wishes) is None


def test_outside_calls_no_mask_is_written():
    free = guide(tools=TOOLS, reasoning="open")
    prose = spell(THOUGHT + "Let me look.\n\n")
    assert rows(free, prose) == [None] * (len(prose) + 1)
    free.advance(prose + spell(READ))
    assert rows(free, spell("Done")) == [None] * 5


def test_the_constraint_starts_right_after_the_reasoning_within_one_run_of_drafts():
    masks = rows(guide(constraint=OBJECT, reasoning="open"), [ord("{"), END_THINK, ord("{"), ord("{")])
    assert masks[0] == masks[1] == EVERYTHING - STOPS
    assert {TEXTS[token] for token in masks[2]} == {b"\n", b"\n\n", b"{", b'{"', b"{}"}
    assert (ord('"') in masks[3], ord("{") in masks[3], masks[4]) == (True, False, None)


@pytest.mark.parametrize(
    ("reasoning", "text", "verdict"),
    [
        ("open", THOUGHT + "{}", True),
        ("open", "not json [</think>{}", True),
        ("open", THOUGHT + "\n{}", False),
        ("open", THOUGHT + "```", False),
        ("open", THOUGHT + '{"a": "</think>"}', False),
        ("open", "{}", False),
        ("open", THOUGHT, False),
        ("closed", "\n{}", False),
        ("closed", "<think>" + THOUGHT + "{}", False),
        (None, "<think>" + THOUGHT + "{}", True),
        (None, "{}", True),
        (None, "Hm.", False),
    ],
)
def test_the_constraint_binds_the_answer_alone(reasoning, text, verdict):
    assert accepts(text, constraint=OBJECT, reasoning=reasoning) == verdict


def test_an_answer_does_not_begin_with_a_newline_that_would_pass_for_framing():
    wishes = {"constraint": Constraint("regex", "(?s:.{2})"), "reasoning": "open"}
    assert (accepts(THOUGHT + "a\n", **wishes), accepts(THOUGHT + "\na", **wishes)) == (True, False)


@pytest.mark.parametrize(
    ("wishes", "good", "bad"),
    [
        ({}, ["hi", READ, f"hi\n\n{READ}\n{BASH} bye"], []),
        ({"tool_choice": ToolChoice("none")}, ["hi"], [READ, "hi <tool_call>"]),
        ({"tool_choice": ToolChoice(names=())}, ["hi"], [READ]),
        ({"tool_choice": ToolChoice(names=("bash",))}, ["hi", BASH], [READ]),
        ({"tool_choice": ToolChoice(parallel=False)}, ["hi", "hi" + READ], [f"{READ}\n{BASH}", READ + "bye"]),
        ({"tool_choice": ToolChoice("required")}, [READ, f"{READ}\n{BASH}"], ["", "hi", "hi" + READ, READ + "bye"]),
        ({"tool_choice": ToolChoice("required", ("bash",), False)}, [BASH], ["hi", READ, BASH + BASH]),
        (
            {"constraint": OBJECT},
            ["{}", READ, f"{READ}\n{BASH}"],
            ["hi", "{}" + READ, READ + "{}", '{"<tool_call>":1}'],
        ),
        ({"constraint": OBJECT, "tool_choice": ToolChoice("required")}, [READ], ["{}"]),
        ({"constraint": OBJECT, "tool_choice": ToolChoice("none")}, ["{}"], [READ]),
    ],
)
@pytest.mark.parametrize(("reasoning", "opening"), [("closed", ""), ("open", THOUGHT), (None, "<think>" + THOUGHT)])
def test_tool_choice(wishes, good, bad, reasoning, opening):
    assert [text for text in good + bad if accepts(opening + text, tools=TOOLS, reasoning=reasoning, **wishes)] == good


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_call_in_the_reasoning_is_framed_and_may_end_the_turn(mode):
    wishes = {"tools": TOOLS, "tool_choice": ToolChoice(mode), "reasoning": "open"}
    assert accepts("Hm." + READ, **wishes)
    assert not accepts("Hm." + READ.replace("read", "write"), **wishes)
    assert not accepts(READ + xml_call("read", ("path", "</think>")), **wishes)
    assert accepts("Hm.", **wishes) == accepts("Hm." + READ + THOUGHT + "hi", **wishes) == (mode == "auto")


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_budget_closes_the_reasoning(budget):
    limited = guide(thinking_budget=budget, reasoning="open")
    for _ in range(budget):
        assert allowed(limited) == EVERYTHING - STOPS
        limited.advance([ord("a")])
    assert forced(limited) == WRAP_UP + "</think>"
    assert rows(limited) == [None]


def test_the_budget_leaves_shorter_reasoning_and_the_answer_alone():
    assert accepts(THOUGHT + "a" * 50, thinking_budget=8, reasoning="open")
    assert accepts("a" * 50, thinking_budget=8, reasoning=None)


def test_the_budget_counts_reasoning_that_the_model_opened():
    limited = guide(thinking_budget=3, reasoning=None, constraint=Constraint("choice", ["yes"]))
    assert follows(limited, [THINK, *b"ab"])
    assert forced(limited) == WRAP_UP + "</think>"
    assert follows(limited, [ID["\n\n"], *b"yes", END])


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_the_budget_waits_for_the_end_of_a_character(cut):
    limited, fox = guide(thinking_budget=cut, reasoning="open"), "🦊".encode()
    limited.advance(list(fox[:cut]))
    assert allowed(limited) == set(range(0x80, 0xC0))
    assert follows(limited, list(fox[cut:]))
    assert forced(limited) == WRAP_UP + "</think>"


def test_the_budget_waits_for_the_end_of_a_call():
    limited = guide(thinking_budget=4, reasoning="open", tools=TOOLS)
    assert follows(limited, "Hm" + READ)
    assert forced(limited) == WRAP_UP + "</think>"


def test_min_tokens_bans_stop_tokens_until_then():
    assert rows(guide(min_tokens=2), list(b"abc")) == [EVERYTHING - STOPS] * 2 + [None] * 2
    letters = {"constraint": Constraint("regex", "a+"), "min_tokens": 3}
    assert (accepts("aa", **letters), accepts("aaa", **letters)) == (False, True)


@pytest.mark.parametrize("wishes", [{"min_tokens": 100}, {"ignore_eos": True}])
def test_a_finished_grammar_may_stop_early(wishes):
    assert not accepts("hi", **wishes)
    assert not accepts("a", constraint=Constraint("choice", ["a", "ab"]), **wishes)
    assert accepts("ab", constraint=Constraint("choice", ["a", "ab"]), **wishes)
    assert accepts(READ, tools=TOOLS, tool_choice=ToolChoice(parallel=False), **wishes)


def test_a_dead_end_is_an_error_and_not_a_free_reply():
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/loop"}}, "required": ["a"]}
    constraint = Constraint("json_schema", endless | {"$defs": {"loop": {"$ref": "#/$defs/loop"}}}, "text.format")
    with pytest.raises(RequestError, match="to the end") as caught:
        sample(guide(constraint=constraint), seed=0)
    assert caught.value.field == "text.format"


WISHES = st.fixed_dictionaries(
    {
        "constraint": st.sampled_from([None, OBJECT, Constraint("regex", r"\n?a{0,3}")]),
        "tools": st.just(TOOLS),
        "tool_choice": st.builds(ToolChoice, st.sampled_from(["auto", "none", "required"]), parallel=st.booleans()),
        "call_format": st.sampled_from(["xml", "json"]),
        "reasoning": st.sampled_from(["open", "closed", None]),
        "thinking_budget": st.none() | st.integers(0, 6),
        "min_tokens": st.integers(0, 9),
    }
)


@settings(deadline=None, max_examples=120)
@given(WISHES, st.integers(0, 2**32))
def test_drafts_never_change_the_masks(wishes, seed):
    chance, plain, drafting = random.Random(seed), guide(**wishes), guide(**wishes)
    tokens, expected = [], []
    while len(tokens) < 200 and not STOPS.intersection(tokens[-1:]):
        expected += rows(plain)
        tokens.append(rig.pick(chance, expected[-1] or chance.choice([EVERYTHING - STOPS, {CALL, END_THINK, THINK}])))
        plain.advance(tokens[-1:])

    position = 0
    while position < len(tokens):
        right = tokens[position : min(position + chance.randrange(12), len(tokens) - 1)]
        wrong = chance.choices([*ID.values(), *b'a"}\n', CALL, len(TEXTS) + 5], k=chance.randrange(4))
        assert rows(drafting, right + wrong)[: len(right) + 1] == expected[position : position + len(right) + 1]
        drafting.advance(tokens[position : (position := position + chance.randint(1, len(right) + 1))])


def test_guides_are_built_from_many_threads():
    guides = Guides(rig.tokenizer(), STOPS)
    letters = "abcdefgh" * 8
    with ThreadPoolExecutor(8) as pool:
        built = pool.map(lambda letter: guides.build(Wishes(constraint=Constraint("regex", letter))), letters)
        assert [allowed(one) - {THINK} for one in built] == [{ord(letter)} for letter in letters]


def test_the_vocabulary_of_real_size():
    tokenizer, end = Tokenizer(stand_in.build_tokenizer()), 248_046
    wishes = Wishes(constraint=Constraint("regex", " zz[a-c]"), tools=TOOLS, call_format="xml", reasoning="open")
    drafts = tokenizer.encode("</think> zzb")
    _, first, last = rows(Guides(tokenizer, frozenset({end})).build(wishes), drafts, words=248_320 // 32)
    spelled = {tokenizer.bytes_of(token).decode() for token in first}
    assert (spelled, last) == ({"\n", "<tool_call>", " ", " z", " zz", " zza", " zzb", " zzc"}, {end})
