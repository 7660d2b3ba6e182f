"""The cache must give the ids that the tokenizers library gives for the whole text."""

from itertools import accumulate
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from ninfer.chat import stand_in
from ninfer.chat.memo import Memo
from ninfer.chat.token_cache import TokenCache
from ninfer.chat.tokenizer import Tokenizer
from ninfer.errors import ModelError
from ninfer.weights.source import open_source

from .fakes import MARKUP, SPECIAL, byte_tokenizer, tokens

WORDS = ["the", " the", " return", "self", " a", "'s", "'", ".", "):", "12", "Abc", "你好", "。", "e", "\u0301", "🦊"]
SPACES = [" ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x1c"]
CONTROLS = [*SPECIAL, *MARKUP, "<", "<|im_", "end|>", "[L]", "[R]", "[W]", "[[W]x", "\ufdd0", "\ufdd1"]
texts = st.lists(st.sampled_from(WORDS * 2 + SPACES + CONTROLS) | st.text(max_size=2), max_size=14).map("".join)
PLAIN_WORDS = tokenizers.Regex(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def trained(pre_tokenizer, normalizer=None, added=()):
    """It merges whatever its pre-tokenizer leaves together, so a wrong cut shows."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    pairs = [first + second for first in WORDS + SPACES for second in WORDS + SPACES]
    backend.train_from_iterator([*pairs, *CONTROLS], trainers.BpeTrainer(vocab_size=2000, show_progress=False))
    backend.add_special_tokens([*SPECIAL, *added])
    return backend


def smollm2(_):
    try:
        folder = open_source("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    except ModelError as error:
        pytest.skip(str(error))
    return tokenizers.Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))


BACKENDS = {
    "tiny": lambda request: tokenizers.Tokenizer.from_file(
        str(request.getfixturevalue("test_data") / "models/tiny-qwen3.5/tokenizer.json")
    ),
    "smollm2": smollm2,
    "stand-in": lambda _: stand_in.build_tokenizer(),
    "llama3": lambda _: trained(
        pre_tokenizers.Sequence(
            [pre_tokenizers.Split(PLAIN_WORDS, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    ),
    "sentencepiece": lambda _: trained(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "prepending": lambda _: trained(None, normalizers.Prepend("_")),
    "prefix-space": lambda _: trained(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "greedy-tokens": lambda _: trained(
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        added=[
            AddedToken("[L]", lstrip=True, normalized=False),
            AddedToken("[R]", rstrip=True, normalized=False),
            AddedToken("[W]", single_word=True, normalized=False),
            *("[[W]x", "e<|im_"),
        ],
    ),
}


@pytest.mark.parametrize("name", BACKENDS)
def test_the_ids_are_those_of_the_whole_text(request, name):
    backend = BACKENDS[name](request)
    tokenizer = Tokenizer(backend)
    caches = [TokenCache(tokenizer, piece_length=1), TokenCache(tokenizer, 20_000, 9), TokenCache(tokenizer)]

    @settings(deadline=None, max_examples=100)
    @given(st.lists(st.tuples(texts, st.sampled_from(["user", "assistant", "raw"])), min_size=1, max_size=4))
    def check(turns):
        parts = [
            text if role == "raw" else f"<|im_start|>{tokenizer.escape(text, keep_markup=role != 'user')}<|im_end|>\n"
            for text, role in turns
        ]
        for count in range(1, len(parts) + 1):
            text, places = "".join(parts[:count]), list(accumulate(map(len, parts[:count])))
            expected = backend.encode(text, add_special_tokens=False).ids
            for cache in caches:
                ids, positions = cache.encode(text, places, "")
                assert ids.tolist() == expected
                assert (positions, positions[-1]) == (sorted(positions), len(ids))

    check()


@settings(deadline=None)
@given(st.lists(st.sampled_from([*WORDS, *SPACES, *SPECIAL, *MARKUP]), max_size=20), st.integers(1, 30))
def test_a_position_counts_the_tokens_before_its_place(parts, piece_length):
    cache = TokenCache(Tokenizer(byte_tokenizer()), piece_length=piece_length)
    places = [0, *accumulate(map(len, parts))]
    expected = [len(tokens("".join(parts)[:place])) for place in places]
    assert [cache.encode("".join(parts), places, "")[1] for _ in range(2)] == [expected] * 2


def characters_tokenized(cache, tokenizer, text, salt=""):
    with mock.patch.object(tokenizer, "encode_each", wraps=tokenizer.encode_each) as spy:
        assert cache.encode(text, (), salt)[0].tolist() == tokens(text)
    return sum(len(piece) for call in spy.call_args_list for piece in call.args[0])


def test_a_text_that_grows_is_not_tokenized_again_except_under_another_salt():
    tokenizer = Tokenizer(byte_tokenizer())
    cache, text = TokenCache(tokenizer, piece_length=100), "".join(f"line {n} of a text\n" for n in range(500))
    assert characters_tokenized(cache, tokenizer, text) == len(text)
    assert characters_tokenized(cache, tokenizer, text + "and more") < 150
    assert characters_tokenized(cache, tokenizer, text, "other") == len(text)
    assert characters_tokenized(cache, tokenizer, text, "other") == 0


def test_a_new_piece_is_tokenized_in_parts_but_remembered_whole():
    tokenizer = Tokenizer(stand_in.build_tokenizer())
    cache, text = TokenCache(tokenizer, piece_length=400), " cat" * 100
    with mock.patch.object(tokenizer, "encode_each", wraps=tokenizer.encode_each) as spy:
        assert cache.encode(text, (), "") == cache.encode(text, (), "")
        cache.encode(text[:100], (), "")
    assert spy.call_args_list == [mock.call([text[:100]] * 4), mock.call([text[:100]])]


def test_a_memo_keeps_what_was_used_last_within_its_capacity():
    memo = Memo(35_000)
    for key in "abc":
        memo.put("", key, key, 10_000)
    memo.get("", "a")
    memo.put("", "d", "d", 10_000)
    memo.put("", "huge", "huge", 40_000)
    assert [memo.get("", key) for key in (*"abcd", "huge")] == ["a", None, "c", "d", None]
    assert 30_000 <= memo.size <= 35_000
