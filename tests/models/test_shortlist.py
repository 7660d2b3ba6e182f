import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer.backend.operands import Format
from ninfer.models.shortlist import Shortlist
from ninfer.weights import loader

from .driver import driving
from .published import publish
from .published_drafters import publish_mtp
from .test_logits import QWEN3_5

REAL_TOKENS, REAL_RING = 248077, 8192


def test_the_real_vocabulary_keeps_its_lowest_ids_and_its_special_tokens_whatever_the_prompts():
    shortlist = Shortlist(REAL_TOKENS)
    shortlist.include(np.arange(REAL_TOKENS + 100))
    assert len(set(shortlist.tokens)) == len(shortlist.tokens) == 65536
    assert {*range(56_000), *range(248044, REAL_TOKENS)} <= set(shortlist.tokens)
    assert shortlist.tokens.max() < REAL_TOKENS


def test_a_huge_prompt_brings_in_its_most_frequent_tokens_once():
    shortlist, prompt = Shortlist(REAL_TOKENS), np.r_[100_000:200_000, 150_000:155_000]
    assert sum(run.stop - run.start for run in shortlist.include(prompt)) == REAL_RING
    assert set(range(150_000, 155_000)) <= set(shortlist.tokens)
    assert shortlist.include(prompt) == []


def test_the_oldest_make_way_unless_they_are_wanted_again():
    shortlist = Shortlist(REAL_TOKENS)
    shortlist.include([100_000, 100_001])
    shortlist.include(np.arange(REAL_RING - 2) + 200_000)
    before = set(shortlist.tokens)
    shortlist.include([100_000, 110_000])
    assert set(shortlist.tokens) ^ before == {100_001, 110_000}


@settings(deadline=None)
@given(st.lists(st.lists(st.integers(0, 299), max_size=24), max_size=12))
def test_every_change_is_reported_and_a_prompt_that_fits_is_held(prompts):
    shortlist = Shortlist(300)
    mirror = shortlist.tokens.copy()
    for prompt in prompts:
        for run in shortlist.include(prompt):
            mirror[run] = shortlist.tokens[run]
        assert np.array_equal(mirror, shortlist.tokens)
        assert len(set(mirror)) == len(mirror)
        assert set(prompt) <= set(mirror)


@pytest.mark.parametrize(
    ("layout", "quantize", "format", "error"),
    [
        ("bf16", None, Format.BF16, 1e-5),
        ("bf16", Format.FP8, Format.FP8, 0.04),  # the formats' own: 3 bits and 1 bit of mantissa
        ("fp8", Format.NVFP4, Format.NVFP4, 0.14),
        ("nvfp4", None, Format.NVFP4, 0.14),
    ],
)
def test_its_columns_are_the_full_heads_also_for_the_tokens_of_prompts(
    tmp_path, backend, layout, quantize, format, error, monkeypatch
):
    monkeypatch.setattr(loader, "STAGING_BYTES", 40_000)  # so that filling takes several slabs
    publish(tmp_path, QWEN3_5, layout)
    publish_mtp(tmp_path, QWEN3_5)
    prompts = [list(range(400, 429)), list(range(440, 470))]  # the second passes the ring's seam

    def draft(shortlist):
        with driving(backend, tmp_path, "mtp", width=2, quantize=quantize, shortlist=shortlist) as driver:
            for prompt in prompts:
                driver.admit(0, prompt)
            driver.prefill([len(prompts[-1])], [64])
            logits, head = driver.draft([0], 1)[0, 0], driver.workspace.speculation.head
            return logits, driver.drafts(0), head.matrix.format, shortlist and head.column_tokens.download()

    (full, *_), (short, drafts, short_format, tokens) = draft(False), draft(True)
    assert short_format is format
    assert len(tokens) < len(full) and set(prompts[-1]) <= set(tokens)
    for columns in (slice(None), tokens >= 400):
        wanted = full[tokens[columns]]
        assert np.linalg.norm(short[columns] - wanted) <= error * np.linalg.norm(wanted)
    assert drafts == [tokens[short.argmax()]]
