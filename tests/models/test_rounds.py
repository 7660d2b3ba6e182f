"""Rounds with drafts, on small random models: what they leave of the target's state, and what the drafters propose."""

from functools import partial

import numpy as np
import pytest
import torch

from .drafter_reference import DFlash, Mtp, selector_scores
from .driver import SCORCHING, driving
from .published import loaded_model, publish
from .published_drafters import publish_dflash, publish_mtp
from .test_logits import QWEN3, QWEN3_5, assert_agree, assert_rows_agree

TOKENS = QWEN3_5["vocab_size"]
DFLASH = {
    "architectures": ["DFlashDraftModel"],
    "dflash_config": {"block_size": 16, "mask_token_id": 500, "target_layer_ids": [2, 0]},
    "vocab_size": TOKENS,
    "hidden_size": QWEN3_5["hidden_size"],
    "num_target_layers": QWEN3_5["num_hidden_layers"],
    "intermediate_size": 2048,  # these two are wider than the target's buffers
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 32,  # in a ring of 64
    "rope_theta": 1e7,
}
DFLASH2 = DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "dflash_config": {"block_size": 8, "mask_token_id": 500, "target_layer_ids": [0, 1, 2], "selector_rank": 32},
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 70,  # in a ring of 128
    "is_causal": False,
}
# The second crosses a page and both rings' seams while it decodes, and the third has a chunk longer than a ring.
PROMPTS = [np.random.default_rng(length).integers(TOKENS, size=length).tolist() for length in (1, 119, 300)]
CHUNKS = [40, 5, 260]
SLOTS = [2, 0, 1]  # of four; the last is padding


def begin(driver):
    for slot, prompt in enumerate(PROMPTS):
        driver.admit(slot, prompt, SCORCHING)
    driver.prefill(list(map(len, PROMPTS)), CHUNKS)


def decode_plainly(driver, count):
    """The texts, and their logits by (slot, position)."""
    begin(driver)
    logits = {}
    for index in range(count):
        rows = driver.round(SLOTS)[:, 0]
        logits |= {(slot, len(PROMPTS[slot]) + index): row for slot, row in zip(SLOTS, rows, strict=True)}
    return [driver.known(slot) for slot in range(len(PROMPTS))], logits


def verify(driver, texts, width, accepted):
    """A round in which each slot's drafts go wrong after so many. Returns the logits of the rows that were kept."""
    starts = [len(driver.known(slot)) for slot in SLOTS]
    for slot, start, right in zip(SLOTS, starts, accepted, strict=True):
        drafts = texts[slot][start : start + width - 1]
        driver.plant_drafts(slot, drafts[:right] + [(token + 1) % TOKENS for token in drafts[right:]])
    logits = {}
    for slot, start, right, rows in zip(SLOTS, starts, accepted, driver.round(SLOTS, width), strict=True):
        assert driver.known(slot) == texts[slot][: start + right + 1]
        logits |= {(slot, start - 1 + row): rows[row] for row in range(right + 1)}
    return logits


@pytest.mark.parametrize(("config", "width"), [(QWEN3_5, 4), (QWEN3_5, 16), (QWEN3, 4)])
def test_every_accepted_length_leaves_the_state_of_plain_decoding(tmp_path, backend, config, width):
    values = publish(tmp_path, config)
    with driving(backend, tmp_path, width=width, lanes=4) as driver:
        texts, plain = decode_plainly(driver, width * (width + 5) // 2 + 2)
        begin(driver)
        ours = {}
        for index in range(width):
            ours |= verify(driver, texts, width, [(index + lane) % width for lane in range(len(SLOTS))])
            if index % 3 == 2:
                ours |= verify(driver, texts, 1, [0, 0, 0])
        ours |= verify(driver, texts, 2, [0, 1, 0])

    make_oracle = partial(loaded_model, config, values)
    assert_agree(ours, texts, make_oracle)
    assert_agree({place: plain[place] for place in ours}, texts, make_oracle)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        pytest.param(None, 3, id="mtp"),
        pytest.param(DFLASH, 15, id="dflash"),
        pytest.param(DFLASH | {"is_causal": True}, 2, id="causal-dflash"),
        pytest.param(DFLASH2, 7, id="dflash2"),
    ],
)
def test_drafters_agree_with_the_reference(tmp_path, backend, config, count):
    values = publish(tmp_path, QWEN3_5)
    weights = publish_dflash(tmp_path / "drafter", config) if config else publish_mtp(tmp_path, QWEN3_5)
    targets = (loaded_model(QWEN3_5, values, dtype) for dtype in (torch.float32, torch.bfloat16))
    exact, bf16 = (DFlash(target, weights, config) if config else Mtp(target, weights) for target in targets)

    proposals, width = [], count + 1
    with driving(backend, tmp_path, tmp_path / "drafter" if config else "mtp", width=width, lanes=4) as driver:
        texts, _ = decode_plainly(driver, 3 * width + 10)
        begin(driver)
        proposals += propose(driver, count)
        for rounds in ([(width, [0, count, 1])], [(1, [0, 0, 0])] * 5, [(width, [count, 1, count]), (2, [1, 0, 1])]):
            for round_width, accepted in rounds:
                verify(driver, texts, round_width, accepted)
            proposals += propose(driver, count)

    ours = {(number, index): row for number, (*_, logits) in enumerate(proposals) for index, row in enumerate(logits)}
    exact_logits, bf16_logits = (
        torch.cat([reference.logits(known, drafts) for known, drafts, _ in proposals]).float().numpy()
        for reference in (exact, bf16)
    )
    assert_rows_agree(ours, exact_logits, bf16_logits)

    picks = np.concatenate([drafts for _, drafts, _ in proposals])
    logits = torch.tensor(np.stack(list(ours.values())))
    if config is DFLASH2:
        gains, bf16_gains = (
            torch.cat([reference.selector_gains(known, drafts) for known, drafts, _ in proposals])
            for reference in (exact, bf16)
        )
        scores = selector_scores(logits, gains)
        shortfalls = scores.amax(1) - scores[range(len(picks)), picks]
        assert (shortfalls <= 2 * (bf16_gains - gains).abs().amax(1)).all()
        assert np.mean(picks != logits.argmax(1).numpy()) > 0.2, "the selector must matter for this to test it"
    else:
        assert picks.tolist() == logits.argmax(1).tolist()


def propose(driver, count):
    """Greedily. For each slot: its known tokens, its drafts, and a row of logits for each of those."""
    for slot in SLOTS:
        driver.change_lane(slot, temperature=0)
    if driver.workspace.speculation.drafter.kind == "mtp":
        logits = np.concatenate([driver.draft(SLOTS, passes + 1) for passes in range(count)], axis=1)
    else:
        logits = driver.draft(SLOTS, count)[:, 1:]
    for slot in SLOTS:
        driver.change_lane(slot, temperature=SCORCHING)
    return [(driver.known(slot), driver.drafts(slot), rows) for slot, rows in zip(SLOTS, logits, strict=True)]


@pytest.mark.parametrize(("drafter", "match", "copied"), [(None, 2, 0), (None, 3, 1), ("mtp", 7, 0), ("mtp", 8, 1)])
def test_only_a_long_match_displaces_a_drafter(tmp_path, backend, drafter, match, copied):
    publish(tmp_path, QWEN3_5)
    publish_mtp(tmp_path, QWEN3_5)
    with driving(backend, tmp_path, drafter, width=4, copies=True) as driver:
        driver.admit(0, list(range(30)), SCORCHING)
        driver.prefill([30], [64])
        drawn = driver.known(0)[-1]  # as it will be after any prompt of this length
        start = list(range(100, 100 + match - 1))
        driver.admit(0, [*start, drawn, *range(31 - 2 * match), *start], SCORCHING)
        driver.prefill([30], [64])
        assert driver.lane(0)["copy_length"] == match
        driver.round([0], 4, 3 if drafter else 0)
        assert driver.workspace.lanes.rounds.host_array()[0, 31]["copied"] == copied
