"""Tool calls, from the model's text to the reply."""

import json
import random
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from ninfer.chat.parser import ReplyParser
from ninfer.chat.prompt import Prompt
from ninfer.chat.schema import argument_types
from ninfer.chat.tokenizer import Tokenizer
from ninfer.engine.request import Update

from .fakes import CONTROL, byte_tokenizer, tokens
from .scripted import END, json_call, thought, xml_call

PROPERTIES = {
    **{name: {"type": "string"} for name in ("zip", "body", "old", "cmd", "path", "text")},
    "force": {"type": "boolean"},
    "limit": {"type": "integer"},
    "n": {"type": ["integer", "null"]},
    "cmds": {"type": "array"},
    "data": {"type": "object"},
    "note": {"type": ["string", "null"]},
    "id": {"anyOf": [{"enum": ["1", "null"]}, {"type": ["integer", "null"]}]},
    "anything": {},
}
TOOLS = {"f": argument_types({"properties": PROPERTIES, "required": ["path"]})}


class Pieces:
    """A tokenizer in which any run of bytes can be a token."""

    def __init__(self):
        self.spellings = {token: b"" if text.startswith("<|") else text.encode() for text, token in CONTROL.items()}
        self.id_of, self.bytes_of = CONTROL.get, self.spellings.get

    def encode(self, text, lengths):
        ids = []
        for part in re.split(f"({'|'.join(map(re.escape, CONTROL))})", text):
            ids += [CONTROL[part]] if part in CONTROL else []
            rest = b"" if part in CONTROL else part.encode()
            while rest:
                ids.append(1000 + len(self.spellings))
                self.spellings[ids[-1]], rest = rest[: (length := next(lengths))], rest[length:]
        return ids


def sizes(pattern):
    while True:
        yield from pattern


def stream(text, *, cut=False, reasoning="closed", stops=(), constrained=False, lengths=(1,), groups=(1,)):
    """The reply and its deltas, having checked that a client which adds up the deltas gets the reply."""
    pieces = Pieces()
    ids = (pieces.encode(text, sizes(lengths)) if isinstance(text, str) else text) + ([] if cut else [END])
    pieces.spellings.update({byte: bytes([byte]) for byte in range(256)})
    parser = ReplyParser(pieces, Prompt([1], reasoning, TOOLS), frozenset({END}), stops, constrained=constrained)
    deltas, groups = [], sizes(groups)
    while not parser.ended:
        group, ids = ids[: (size := next(groups))], ids[size:]
        deltas += parser.feed(Update(group, 0, 0, None if ids else "length" if cut else "stop"))
    reply, calls, answering = parser.reply(), [], False
    for delta in deltas:
        assert not (delta.content and calls and not calls[-1][3]), "text arrived inside a call"
        assert not (delta.reasoning and answering), "reasoning arrived after the answer had begun"
        answering = answering or delta.content or delta.calls
        for part in delta.calls:
            if part.opens:
                assert all(closed for *_, closed in calls)
                calls.append([part.id, part.name, "", False])
            assert (part.index, part.id, part.name, False) == (len(calls) - 1, *calls[-1][:2], calls[-1][3])
            calls[-1][2:] = calls[-1][2] + part.arguments, part.closes
    assert calls == [[call.id, call.name, call.arguments, call.complete] for call in reply.tool_calls]
    assert "".join(delta.content for delta in deltas) == reply.content
    assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
    return reply, deltas


def gist(reply):
    calls = [replace(call, id="") for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls, reply.finish_reason, reply.stop_string


def parse(text, **how):
    reply, _ = stream(text, **how)
    assert gist(stream(text, **how, lengths=[10**6], groups=[10**6])[0]) == gist(reply)
    return reply


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def called(reply):
    assert all(call.complete for call in reply.tool_calls)
    return [(call.name, strictly(call.arguments)) for call in reply.tool_calls]


def same(one, other):
    """Python takes True for 1."""
    return json.dumps(one) == json.dumps(other)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        pytest.param("zip", "10115", "10115", id="guessed types: digits"),
        pytest.param("body", '{"a":1}', '{"a":1}', id="guessed types: JSON"),
        pytest.param("force", "True", True, id="loose values: boolean"),
        pytest.param("n", "4", 4, id="loose values: integer or null"),
        pytest.param("old", "  x = 1\n", "  x = 1\n", id="whitespace"),
        pytest.param("cmd", "grep '</parameter>' a.txt", "grep '</parameter>' a.txt", id="tags in a value"),
        pytest.param("cmds", "[\"grep '\\d'\"]", ["grep '\\d'"], id="bad escape"),
        *[
            ("text", text, text)
            for text in [
                "",
                "\n\n",
                'a\r\n\t"\\ \x00 🦊',
                '"quoted"',
                "<function>\n<parameter>a\n</parameter>\n</function>\n</api>",
                "<think></think><tool_call></tool_call>\n</tool_call>",
                "a\n</parameter>\nb\n<parameter=path>\n</parameter",
            ]
        ],
        ("n", "None", None),
        ("n", "", None),
        ("limit", ' "7" ', 7),
        ("limit", "-1.5e3", -1500.0),
        ("limit", "many", "many"),
        ("limit", "-1e999", -1.7976931348623157e308),
        ("force", "1", "1"),
        ("note", "null", None),
        ("note", "none", "none"),
        ("note", "nullable", "nullable"),
        ("note", "12", "12"),
        ("id", "1", "1"),
        ("id", "null", "null"),
        ("id", "2", 2),
        ("anything", "007", "007"),
        ("anything", "12 apples", "12 apples"),
        ("anything", "false", False),
        ("anything", '{"a": [1]}', {"a": [1]}),
        ("anything", "[link](url)", "[link](url)"),
        ("undeclared", "3", 3),
        ("data", "{'a': True, 'b': None, 'c': 'it\\'s'}", {"a": True, "b": None, "c": "it's"}),
        ("data", '{a: 1, "b": [1, 2,],}', {"a": 1, "b": [1, 2]}),
        ("data", '{"a": "say "hi" to\nhim", "b": [{"c": 1', {"a": 'say "hi" to\nhim', "b": [{"c": 1}]}),
        ("data", '{"a": "x"\n"b": NaN}}', {"a": "x", "b": "NaN"}),
        ("cmds", '["\\ud83e\\udd8a", "\\ud83e!", "C:\\users"]', ["🦊", "\ufffd!", "C:\\users"]),
    ],
)
def test_a_value_gets_the_type_of_its_schema_and_keeps_its_text(key, written, value):
    reply = parse(xml_call("f", **{key: written}, path="a"))
    assert same(called(reply), [("f", {key: value, "path": "a"})])
    assert (reply.content, reply.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=f>\n<parameter=path>\na.txt</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=path>\na.txt\n</parameter>\n</function>\n",
        "<tool_call>\n<function=f>\n<parameter=path>\na.txt\n</parameter>",
        "<tool_call>\n<function=f>\n<parameter=path>\na.txt\n</parameter>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=path>\na.txt\n</function>\n</tool_call>",
        "<tool_call><function=f><parameter=path>a.txt</parameter></function></tool_call>",
        '<tool_call>\n<tool_call>\n<function="f">\n <parameter=path>\na.txt\n</parameter>\n\n</function></tool_call>\n',
        '<tool_call>\n{"name": "f", "arguments": {"path": "a.txt"}}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {"path": "a.txt"}}',
        '<tool_call>\n{"name": "f", "arguments": {"path": "a.txt"\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {"path": "a.txt"}}}\n</tool_call>',
        '<tool_call>\n{"arguments": {"path": "a.txt"}, "id": 1, "name": "f"}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": "{\\"path\\": \\"a.txt\\"}"}\n</tool_call>',
        "<tool_call>{'name': 'f', 'parameters': {'path': 'a.txt'}}</tool_call>",
    ],
)
def test_format_drift_is_recovered(text):
    reply = parse(text)
    assert (called(reply), reply.content, reply.finish_reason) == ([("f", {"path": "a.txt"})], "", "tool_calls")


@pytest.mark.parametrize("between", ["\n<tool_call>\n", "\n"])
def test_calls_that_share_their_outer_tags_stay_apart(between):
    one, other = (xml_call("f", path=path).removeprefix("<tool_call>\n") for path in "ab")
    text = "<tool_call>\n" + one.removesuffix("\n</tool_call>") + between + other
    assert called(parse(text)) == [("f", {"path": "a"}), ("f", {"path": "b"})]


def test_in_the_json_form_the_schema_overrules_only_what_it_forbids():
    reply = parse(json_call("f", zip=10115, limit="3", cmds='["a"]', anything="4", note=None, text="</tool_call>"))
    expected = {"zip": "10115", "limit": 3, "cmds": ["a"], "anything": "4", "note": None, "text": "</tool_call>"}
    assert same(called(reply), [("f", expected)])


@pytest.mark.parametrize("write", [xml_call, json_call])
class TestBothForms:
    def test_arguments_come_in_any_order_or_not_at_all(self, write):
        assert same(called(parse(write("f", limit=2, path="a"))), [("f", {"limit": 2, "path": "a"})])
        assert called(parse(write("f"))) == [("f", {})]

    def test_a_good_call_survives_an_undeclared_one(self, write):
        reply = parse("\n".join([write("f", path="a"), write("unheard_of", x=1), write("f", path="a")]))
        assert called(reply) == [("f", {"path": "a"}), ("unheard_of", {"x": 1}), ("f", {"path": "a"})]
        assert len({call.id for call in (*reply.tool_calls, *parse(write("f")).tool_calls)}) == 4

    def test_prose_loses_only_the_space_that_frames_a_call(self, write):
        assert parse(f" I will\n\nlook.\n\n{write('f')}\n{write('f')}\n").content == " I will\n\nlook."
        assert parse(f"Before.\n\n{write('f')}\nAfter.").content == "Before.\nAfter."
        assert parse("No call. \n").content == "No call. \n"

    @pytest.mark.parametrize("ending", ["", "\n", "\n</think>\n\n"])
    def test_a_call_that_ends_the_turn_while_thinking_is_real_and_comes_once(self, write, ending):
        reply = parse(f"I look.\n\n{write('f', path='a')}\n{write('f', path='b')}{ending}", reasoning="open")
        assert called(reply) == [("f", {"path": "a"}), ("f", {"path": "b"})]
        assert (reply.reasoning, reply.content, reply.finish_reason) == ("I look.", "", "tool_calls")

    def test_a_call_that_is_only_thought_about_stays_reasoning(self, write):
        draft = f"Maybe\n{write('f', path='a')}"
        reply = parse(thought(draft) + write("f", path="b"), reasoning="open")
        assert (reply.reasoning, called(reply)) == (draft, [("f", {"path": "b"})])
        reply = parse(f"{draft}\nNo.\n{write('f', path='b')}", reasoning="open")
        assert (reply.reasoning, called(reply)) == (f"{draft}\nNo.", [("f", {"path": "b"})])
        reply = parse(draft, reasoning="open", cut=True)
        assert (reply.reasoning, reply.tool_calls, reply.finish_reason) == (draft, (), "length")

    def test_a_call_that_a_limit_cuts_anywhere_is_never_completed(self, write):
        first, second = tokens(write("f", path="a") + "\n"), tokens(write("f", cmds=["a"], limit=12, cmd="rm -r /a/b"))
        for length in range(len(second)):
            reply = parse(first + second[:length], cut=True)
            assert (reply.finish_reason, reply.content) == ("length", "")
            assert [call.complete for call in reply.tool_calls] in ([True], [True, False])
        assert len(reply.tool_calls) == 2

    def test_a_turn_that_ends_inside_a_value_does_not_complete_it(self, write):
        reply = parse(write("f", cmd="rm -r /a/b").partition("/b")[0])
        assert ([call.complete for call in reply.tool_calls], reply.finish_reason) == ([False], "length")

    @pytest.mark.parametrize("key", ["text", "note", "cmds"])
    def test_a_long_value_streams_as_it_is_made(self, write, key):
        lines = [f"line {number} <b>" for number in range(300)]
        text = write("f", **{key: lines if key == "cmds" else "\n".join(lines)})
        _, deltas = stream(text, lengths=[8])
        parts = [part for delta in deltas for part in delta.calls]
        assert (parts[0].opens, parts[0].index, parts[0].name, parts[0].id[:5]) == (True, 0, "f", "call_")
        assert max(len(part.arguments) for part in parts) < 24

    def test_stop_strings_match_neither_in_calls_nor_in_their_framing(self, write):
        reply = parse(f"An E\n\n{write('f', text='END')}ND, END {write('f')}", stops=["END", "\n\n"])
        assert (reply.content, reply.stop_string, called(reply)) == ("An END, ", "END", [("f", {"text": "END"})])

    def test_a_constrained_reply_is_a_call_or_an_answer(self, write):
        assert called(parse(thought() + write("f", path="a"), reasoning="open", constrained=True)) == [
            ("f", {"path": "a"})
        ]
        answer = f' {{"example": "{write("f", path="a")}"}} '
        reply = parse(thought() + answer, reasoning="open", constrained=True)
        assert (reply.content, reply.tool_calls, reply.finish_reason) == (answer, (), "stop")

    def test_a_tag_spelled_in_plain_characters_opens_no_call(self, write):
        assert parse(list(write("f").encode())).content == write("f")

    def test_tags_that_the_tokenizer_calls_special_still_work(self, write):
        backend = byte_tokenizer()
        backend.add_special_tokens([AddedToken(tag, special=True) for tag in ("<tool_call>", "</tool_call>")])
        parser = ReplyParser(Tokenizer(backend), Prompt([1], "closed", TOOLS), frozenset({END}))
        parser.feed(Update([*tokens(write("f", path="a") + "Done."), END], 0, 0, "stop"))
        assert (called(parser.reply()), parser.reply().content) == ([("f", {"path": "a"})], "Done.")


@pytest.mark.parametrize(
    "text", ["Write <tool_call> to call.", "<tool_call>", '<tool_call>{"a": 1}</tool_call>', "<tool_call>\n<function=>"]
)
def test_a_tag_that_no_call_follows_is_prose(text):
    reply = parse(text)
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (text, (), "stop")


def test_a_constrained_answer_keeps_a_newline_of_its_own():
    assert parse(thought() + "\na\n", reasoning="open", constrained=True).content == "\na\n"


def test_broken_characters_in_and_around_a_call_are_replaced():
    before, after = xml_call("f", text="a|b").split("|")
    reply = parse([0xF0, *tokens(before), 0x80, *"🦊".encode(), *tokens(after)])
    assert (reply.content, called(reply)) == ("\ufffd", [("f", {"text": "a\ufffd🦊b"})])


@pytest.mark.parametrize("key", ["cmds", "anything"])
@pytest.mark.parametrize("write", [xml_call, json_call])
def test_endless_nesting_stays_within_what_clients_can_parse(write, key):
    [(_, arguments)] = called(parse(write("f", **{key: [0]}).replace("[0]", "[" * 1000 + "]" * 1000)))
    assert key in arguments


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=8,
)
boundaries = st.lists(st.integers(1, 12), min_size=1, max_size=6)


@settings(deadline=None)
@given(st.text(), st.lists(json_values, max_size=3), st.sampled_from([xml_call, json_call]), boundaries)
def test_whatever_the_template_would_write_is_read_back(text, items, write, lengths):
    arguments = {"text": text, "cmds": items, "anything": items}
    assert same(called(stream(write("f", **arguments), lengths=lengths)[0]), [("f", arguments)])


FRAGMENTS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<function=f>",
        "<function=",
        "</function>",
        "</parameter>",
    ),
    *(f"<parameter={key}>" for key in ("text", "n", "cmds", "data", "note", "anything")),
    *('{"name": "f", "arguments": ', '"name":', '"arguments":', '"limit": ', '"zip": '),
    *'\n\n  {}[]<>""\'\\,:1-é🦊',
    *("null", "True", "1e999", "\\u", "\\ud83e", "END", "9" * 30),
]
WHOLE_CALLS = [
    write("f", text="a\nb", cmds=[1, {"a": "\\"}], n=None, anything={"b": 2}) for write in (xml_call, json_call)
]


def garbled(rng):
    """Calls with parts taken out and other parts put in."""
    text = "\n".join(rng.choices([*WHOLE_CALLS, "Prose.", "</think>", "<tool_call>"], k=rng.randint(1, 3)))
    for _ in range(rng.randint(0, 5)):
        place = rng.randint(0, len(text))
        inserted = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 6)))
        text = text[:place] + inserted + text[place + rng.choice([0, 0, 1, 10, 50]) :]
    return text


@settings(deadline=None, max_examples=200)
@given(
    st.randoms(use_true_random=False).map(garbled) | st.lists(st.sampled_from(FRAGMENTS + WHOLE_CALLS)).map("".join),
    st.fixed_dictionaries(
        {
            "reasoning": st.sampled_from(["open", "closed", None]),
            "cut": st.booleans(),
            "constrained": st.booleans(),
            "stops": st.sampled_from([(), ("END", "\n\n")]),
        }
    ),
    boundaries,
    boundaries,
)
def test_streamed_and_whole_replies_agree_wherever_boundaries_fall(text, how, lengths, groups):
    whole, _ = stream(text, **how, lengths=[10**6], groups=[10**6])
    assert gist(stream(text, **how, lengths=lengths, groups=groups)[0]) == gist(whole)


def test_fuzzed_output_never_raises_and_every_complete_call_has_an_object():
    rng, complete = random.Random(4), 0
    for _ in range(1500):
        how = {"reasoning": rng.choice(["open", "closed", "closed"]), "cut": rng.random() < 0.2}
        reply, _ = stream(garbled(rng), **how, lengths=[rng.randint(3, 30)], groups=[rng.randint(1, 8)])
        for call in reply.tool_calls:
            assert call.name
            assert (
                isinstance(strictly(call.arguments.encode()), dict)
                if call.complete
                else reply.finish_reason == "length"
            )
            complete += call.complete
    assert complete > 500
