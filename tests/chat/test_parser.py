import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer.chat.parser import ReplyParser
from ninfer.chat.prompt import Prompt
from ninfer.chat.tokenizer import Tokenizer
from ninfer.engine.request import Update
from ninfer.errors import DeviceError

from .fakes import CONTROL, byte_tokenizer, tokens

TOKENIZER = Tokenizer(byte_tokenizer())


def parser_for(reasoning="closed", stops=()):
    return ReplyParser(TOKENIZER, Prompt([1], reasoning), frozenset({CONTROL["<|im_end|>"]}), stops)


def parse(ids, reasoning="closed", stops=(), group=1):
    """The reply, having checked that the deltas add up to it."""
    parser, deltas = parser_for(reasoning, stops), []
    for start in range(0, len(ids) + 1, group):
        deltas += parser.feed(Update(ids[start : start + group], 0, 0, "length" if start + group > len(ids) else None))
        if parser.ended:
            break
    reply = parser.reply()
    assert "".join(delta.content for delta in deltas) == reply.content
    assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
    return reply


@pytest.mark.parametrize(
    ("mode", "output", "reasoning", "content", "reasoning_tokens"),
    [
        ("open", "a\n\nb\n</think>\n\n c\n<|im_end|>", "a\n\nb", " c\n", 6),
        ("open", "cut off", "cut off", "", 7),
        ("open", "a</think>b</think><think>", "a", "b</think><think>", 2),
        (None, "<think>\na\n</think>\n\nb", "a", "b", 5),
        (None, "a<think>b</think>", "", "a<think>b</think>", 0),
        ("closed", "\n<tool_call>a<|im_start|>", "", "\n<tool_call>a", 0),
    ],
)
def test_reasoning_is_split_from_the_answer(mode, output, reasoning, content, reasoning_tokens):
    reply = parse(tokens(output), mode)
    assert (reply.reasoning, reply.content, reply.reasoning_tokens) == (reasoning, content, reasoning_tokens)


def test_a_tag_spelled_in_plain_characters_is_only_text():
    assert parse(list(b"a</think>b"), "open").reasoning == "a</think>b"


def test_a_split_character_is_held_until_it_is_whole():
    parser = parser_for()
    assert [parser.feed(Update([byte], 0, 0))[0].content for byte in "a🦊".encode()] == ["a", "", "", "", "🦊"]


@settings(deadline=None)
@given(st.binary() | st.text().map(str.encode), st.integers(1, 5))
def test_any_bytes_decode_as_they_would_whole(data, group):
    assert parse(list(data), group=group).content == data.decode(errors="replace")


def test_a_stop_string_cuts_the_answer_but_not_the_reasoning():
    reply = parse(tokens("END</think>an E, an END and more"), "open", ["END"], group=100)
    assert (reply.reasoning, reply.content) == ("END", "an E, an ")
    assert (reply.finish_reason, reply.stop_string) == ("stop", "END")
    assert reply.output_ids == tokens("END</think>an E, an END")


def test_only_what_could_begin_a_stop_string_is_held():
    parser = parser_for(stops=["END"])
    assert [parser.feed(Update([byte], 0, 0))[0].content for byte in b"aENEb"] == ["a", "", "", "EN", "Eb"]


@settings(deadline=None)
@given(st.text("abé"), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3), st.integers(1, 5))
def test_the_answer_ends_where_a_stop_string_first_completes(text, stops, group):
    prefixes = (text[:end] for end in range(len(text) + 1))
    cut = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
    expected = text if cut is None else min((cut.removesuffix(stop) for stop in stops), key=len)
    reply = parse(tokens(text), stops=stops, group=group)
    assert (reply.content, reply.finish_reason) == (expected, "length" if cut is None else "stop")


def test_the_engines_error_is_raised():
    with pytest.raises(DeviceError, match="fell off"):
        parser_for().feed(Update([], 0, 0, "error", DeviceError("the GPU fell off the bus")))


@pytest.mark.parametrize(("stop", "count", "accepted"), [("b", 2, 1), ("c", 3, 2), ("d", 4, 3), ("e", 5, 3)])
def test_a_stop_string_inside_a_run_of_drafts_counts_only_the_tokens_up_to_it(stop, count, accepted):
    parser = parser_for(stops=[stop])
    parser.feed(Update(tokens("a"), 0, 0))
    parser.feed(Update(tokens("bcde"), 0, 0, drafted=7, accepted=3))
    reply = parser.reply()
    assert (reply.content, reply.output_ids) == ("abcde"[: count - 1], tokens("abcde"[:count]))
    assert (reply.draft_n, reply.draft_n_accepted) == (7, accepted)
