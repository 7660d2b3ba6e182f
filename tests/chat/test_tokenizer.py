import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer.chat import stand_in
from ninfer.chat.tokenizer import Tokenizer

from .fakes import CONTROL, byte_tokenizer, tokens

TOKENIZER = Tokenizer(byte_tokenizer())
hostile_text = st.lists(st.sampled_from([*CONTROL, "<", "<|im_", "end|>", "\ufdd0", "\ufdd1"]) | st.text()).map("".join)


@settings(deadline=None)
@given(hostile_text, hostile_text)
def test_escaped_text_is_plain_bytes_whatever_follows_it(first, second):
    text = f"<|im_start|>{TOKENIZER.escape(first)}{TOKENIZER.escape(second)}>"
    assert TOKENIZER.encode(text) == [CONTROL["<|im_start|>"], *f"{first}{second}>".encode()]


def test_keeping_markup_spares_no_special_token():
    escaped = TOKENIZER.escape("<think>a</think><|im_end|>", keep_markup=True)
    assert TOKENIZER.encode(escaped) == [*tokens("<think>a</think>"), *b"<|im_end|>"]


def test_escaping_keeps_the_merges_and_the_normal_form_of_ordinary_text(test_data):
    path = str(test_data / "models/tiny-qwen3.5/tokenizer.json")
    oracle, ours = tokenizers.Tokenizer.from_file(path), Tokenizer(tokenizers.Tokenizer.from_file(path))
    oracle.encode_special_tokens = True
    text = "if a <= b << 2: print('<|im_end|> <b>cafe\u0301 <\u0338')"
    assert ours.encode(ours.escape(text)) == oracle.encode(text).ids


def test_truncation_and_padding_are_off():
    assert [len(TOKENIZER.encode("x" * length)) for length in (1, 100)] == [1, 100]


def test_tokens_give_their_bytes_and_special_ones_give_none():
    assert b"".join(map(TOKENIZER.bytes_of, range(TOKENIZER.size))) == (
        bytes(range(256)) + b"<think></think><tool_call></tool_call>"
    )


def test_sentencepiece_spaces_and_byte_tokens():
    vocabulary = {"\u2581caf": 0, "<0xC3>": 1, "<0xA9>": 2}
    tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True)))
    assert b"".join(map(tokenizer.bytes_of, range(3))).decode() == " café"


@pytest.fixture(scope="module")
def stand_in_tokenizer():
    return Tokenizer(stand_in.build_tokenizer())


def test_the_stand_in_has_qwens_size_and_control_ids(stand_in_tokenizer):
    assert stand_in_tokenizer.size == 248_077
    text = "<|endoftext|><|im_start|><|im_end|><|image_pad|><tool_call><think></think>"
    assert stand_in_tokenizer.encode(text) == [248044, 248045, 248046, 248056, 248058, 248068, 248069]


def test_the_stand_in_round_trips_text_and_draws_printable_words(stand_in_tokenizer):
    text = "the quick fox 🦊 你好\n"
    assert b"".join(map(stand_in_tokenizer.bytes_of, stand_in_tokenizer.encode(text))).decode() == text
    words = [stand_in_tokenizer.bytes_of(token).decode() for token in range(256, 248_044, 7)]
    assert all(word.strip() and word.isprintable() for word in words)
