"""Qwen4Exp's logits agree with transformers', and so do its choices of experts and of blocks."""

import shutil
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import numpy as np
import pytest
import torch

from ninfer.backend.operands import SEQUENCE
from ninfer.engine.options import CHOICES, EngineOptions
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.engine.startup import load_model, open_device
from ninfer.models.speculation import Speculation
from ninfer.weights.source import open_source
from tests.engine import test_sight_logits as sight
from tests.engine.serving import generate, start

from .driver import SCORCHING, Driver
from .flash import FLASH, SEPARATOR, FlashMtp, publish_flash, publish_flash_mtp
from .forced import forced_logits
from .published import _fp8, _rounded_at_load, loaded_model, nvfp4_modelopt
from .routing import assert_choices_are_fair, run_as_routed, watching_routers
from .selecting import Selector, in_turn, watching_indexers
from .test_logits import assert_rows_agree

TOKENS = 500
THREE_LANES = {"prompts": [1, 61, 150], "chunks": [42, 100, 5, 1, 2], "decoded": 6}
TWO_LANES = {"prompts": [2, 61], "chunks": [41, 5], "decoded": 5}
# NVIDIA's build, with --quantize fp8.
NARROWED = [
    (r"\.experts\.", nvfp4_modelopt),
    (r"(?<!index_qk)_proj$|proj_qkv|proj_z|input_mix", _rounded_at_load(_fp8, 448)),
]
REAL_WIDTH = FLASH | {
    "vocab_size": 16384,
    "hidden_size": 2560,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "rope_parameters": FLASH["rope_parameters"] | {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "num_experts": 32,  # of 512, which would take minutes to write
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_lowrank": 320,
    "indexer_budget": 2048,
    "ple_embed_dim": 2560,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 2000,
    "split_ngram_parts": 128,
}


def text_of(length, seed=0):
    """With separators alone, side by side and one apart."""
    tokens = np.random.default_rng([length, seed]).integers(TOKENS, size=length)
    return np.where(np.isin(np.arange(length) % 37, [5, 6, 20, 22]), SEPARATOR, tokens).tolist()


@contextmanager
def watching():
    with watching_routers() as experts, watching_indexers() as blocks:
        yield experts, blocks


def assert_agree(ours, texts, make_oracle, choices, inputs_of=None):
    (experts, blocks), selectors, runs = choices, (Selector(), Selector()), []
    for dtype, selector in zip((torch.float32, torch.bfloat16), selectors, strict=True):
        with selector.following(each for slot, text in enumerate(texts) for each in in_turn(blocks, slot, len(text))):
            runs.append(run_as_routed(make_oracle(dtype), texts, ours, experts, inputs_of))
    (exact, offered, taken), (bf16, bf16_offered, _) = runs
    assert_rows_agree(ours, exact, bf16)
    assert_choices_are_fair(offered, taken, bf16_offered)
    selectors[0].assert_fair(selectors[1])


def compare(model, backend, make_oracle, lanes=TWO_LANES, **options):
    texts = [text_of(length + lanes["decoded"]) for length in lanes["prompts"]]
    with watching() as choices:
        ours = forced_logits(model, texts, chunks=lanes["chunks"], decoded=lanes["decoded"], device=backend, **options)
    assert_agree(ours, texts, make_oracle, choices)


@contextmanager
def driving(model, backend, lanes, **options):
    sizes = {"max_concurrency": lanes, "max_context": 256, "prefill_chunk": 128}
    options = EngineOptions(device=backend, spec_length_policy="fixed", proposal_head="full", **sizes, **options)
    with open_device(options) as device, ExitStack() as closing:
        workspace = load_model(device, open_source(str(model)), options, TOKENS)[1]
        closing.callback(workspace.close)
        yield Driver(workspace)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, the values and the oracles."""
    folder = tmp_path_factory.mktemp("flash")
    values = publish_flash(folder)
    return folder, values, cache(partial(loaded_model, FLASH, values))


def test_lanes_of_unequal_length_far_past_the_budget(published, backend):
    folder, _, oracles = published
    compare(folder, backend, oracles, THREE_LANES)


def test_offloaded_experts(published, backend):
    folder, _, oracles = published
    compare(folder, backend, oracles, expert_cache=0)


def test_nvidias_layout_with_the_dense_matrices_narrowed(tmp_path, backend):
    values = publish_flash(tmp_path, FLASH, NARROWED, multimodal=True)
    compare(tmp_path, backend, partial(loaded_model, FLASH, values), quantize="fp8")


def test_an_nvfp4_table_whose_hash_is_left_to_the_config(tmp_path, backend):
    config = FLASH | {"seed": 77, "eos_token_id": [SEPARATOR, 3], "output_gate_type": None}
    values = publish_flash(tmp_path, config, table="nvfp4", constants=False, fused=True)
    compare(tmp_path, backend, partial(loaded_model, config, values))


def test_what_transformers_itself_saves(published, tmp_path, backend):
    *_, oracles = published
    oracles(torch.bfloat16).save_pretrained(tmp_path)
    compare(tmp_path, backend, partial(loaded_model, FLASH, oracles(torch.bfloat16).state_dict()))


def test_every_kv_type_stays_near(tmp_path, backend):
    """With no choice of experts, and one sparse layer, whose selection no rounding of keys and values can reach."""
    config = FLASH | {"num_hidden_layers": 2, "layer_types": FLASH["layer_types"][1:], "ple_layer_ids": [1]}
    publish_flash(tmp_path, config | {"num_experts": 2, "num_experts_per_tok": 2})
    run = partial(forced_logits, tmp_path, [text_of(90)], chunks=[41, 5], decoded=6, device=backend)
    exact, *others = (np.stack(list(run(kv_dtype=kind).values())) for kind in CHOICES["kv_dtype"])
    bounds = {"int8": 0.005, "fp8": 0.008, "k8v4": 0.015, "nvfp4": 0.02}  # transformers' BF16 run is 0.005 away
    for kind, logits in zip(CHOICES["kv_dtype"][1:], others, strict=True):
        error = np.linalg.norm(logits - exact) / np.linalg.norm(exact)
        print(f"{kind}: {error:.4f}")
        assert 0 < error < bounds[kind]


def test_pictures_reach_the_indexer_and_the_hash(tmp_path, backend, monkeypatch):
    oracles = dict(zip(sight.DTYPES, sight.published(tmp_path, FLASH, publish=publish_flash), strict=True))
    parts = sight.small_mixture()
    request, ours = sight.request_of(parts, 5), sight.watch_logits(monkeypatch)
    options = {"vision": True, "prefix_reuse": False, "max_context": 256, "max_concurrency": 1, "prefill_chunk": 13}
    with watching() as choices, start(tmp_path, backend, **options) as core:
        [reply] = generate(core, request)

    def inputs_of(text):
        return sight.inputs_of(oracles[torch.float32], text, *sight.cut(parts))

    ours = {(0, position): row for position, row in ours.items()}
    assert_agree(ours, [[*request.prompt, *reply.tokens[:-1]]], oracles.get, choices, inputs_of)


def verify(driver, slot, width, right, text):
    """A round whose drafts go wrong after so many. Returns the logits of the rows that were kept."""
    start = len(driver.known(slot))
    drafts = text[start : start + width - 1]
    driver.plant_drafts(slot, drafts[:right] + [(token + 1) % TOKENS for token in drafts[right:]])
    [rows] = driver.round([slot], width)
    assert driver.known(slot) == text[: start + right + 1]
    return {start - 1 + row: rows[row] for row in range(right + 1)}


def foretold(driver, prompt, count):
    """Leaves slot 0 after the prompt, and returns the text that it will draw."""
    for rounds in (count, 0):
        driver.admit(0, prompt, SCORCHING)
        driver.prefill([len(prompt)], [50])
        for _ in range(rounds):
            driver.round([0])
            text = driver.known(0)
    return text


def move_to_slot_1(driver):
    """As a checkpoint does: settled, and with only the bytes that the layers declare. All else becomes NaN."""
    workspace, lane = driver.workspace, driver.lane(0)
    driver.change_lane(0, limit=lane["known"])
    sequence = np.zeros(1, SEQUENCE)
    sequence["rows"] = 1
    workspace.settled_sequence.upload(sequence)
    workspace.record_settling().finish(workspace.scratch).run()

    slots, pages, tables = (
        each.download() for each in (workspace.slots.memory, workspace.pages.memory, workspace.page_tables)
    )
    new_slots, new_pages = np.full_like(slots, 0xFF), np.full_like(pages, 0xFF)
    for offset, size in workspace.settled_parts:
        new_slots[1, offset : offset + size] = slots[0, offset : offset + size]
    new_pages[tables[1]] = pages[tables[0]]
    workspace.slots.memory.upload(new_slots)
    workspace.pages.memory.upload(new_pages)
    driver.admit(1, driver.known(0), SCORCHING)
    driver.change_lane(1, processed=lane["processed"], seed=0)


def test_rejected_drafts_and_a_move_to_another_slot_leave_no_trace(published, backend):
    folder, _, oracles = published
    # Every number of accepted drafts, so that blocks are completed by wrong tokens and then again, across a page.
    rounds = [(8, right) for right in (0, 7, 1, 2, 6, 3)], [(8, 0), (1, 0), (8, 5), (2, 1), (8, 4), (1, 0)]
    with watching() as choices, driving(folder, backend, 2, spec="ngram", draft_tokens=7) as driver:
        text, ours = foretold(driver, text_of(53), 50), {}
        driver.workspace.speculation = Speculation(width=8)  # copies would displace ours
        for slot in (0, 1):
            for width, right in rounds[slot]:
                ours |= {(0, position): row for position, row in verify(driver, slot, width, right, text).items()}
            if slot == 0:
                moved = int(driver.lane(0)["processed"])
                assert moved % 4 and moved > 64
                move_to_slot_1(driver)
        text = driver.known(1)[:-1]
    for seen in (choices[0], *choices[1]):
        seen |= {(0, position): seen[1, position] for position in range(moved, len(text))}
    assert_agree(ours, [text], oracles, choices)


@torch.no_grad()
def mtp_logits(target, mtp, selector, known, drafts, blocks):
    """A row for each of `drafts`, given those before it."""
    *target_blocks, own_blocks = blocks
    seen = []
    hook = target.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    with selector.following(in_turn(target_blocks, 0, len(known) - 1)), hook:
        target.model(torch.tensor([known[:-1]]), use_cache=False)
    [streams] = seen
    for count in range(len(drafts)):
        last = 0, len(streams) - 1
        with selector.following(in_turn([{last: own_blocks[last]}], 0, len(streams))):
            streams = torch.cat([streams, mtp(target, known[1:] + drafts[:count], streams)[-1:]])
    return target.lm_head(mtp.hyper_connection_mixer(streams[-len(drafts) :]))


def test_mtp_agrees_with_transformers_layers(tmp_path, backend):
    config, count = FLASH | {"num_experts": 2, "num_experts_per_tok": 2}, 3  # no choice, so no near tie
    values, state, proposals = publish_flash(tmp_path, config), publish_flash_mtp(tmp_path, config), []
    options = {"spec": "mtp", "draft_tokens": count, "draft_quantize": "none", "copy_drafts": False}
    with watching_indexers() as blocks, driving(tmp_path, backend, 2, **options) as driver:
        text = foretold(driver, text_of(58), 14)
        for right in (None, 0, 3, 1, 2):  # the drafts start at every place in a block, and cross a page
            if right is not None:
                verify(driver, 0, count + 1, right, text)
            driver.change_lane(0, temperature=0)
            logits = np.concatenate([driver.draft([0], passes + 1)[0] for passes in range(count)])
            driver.change_lane(0, temperature=SCORCHING)
            assert driver.drafts(0) == logits[:, :TOKENS].argmax(1).tolist()
            proposals.append((logits, driver.known(0), driver.drafts(0), [dict(layer) for layer in blocks]))

    selectors, theirs = (Selector(), Selector()), []
    for dtype, selector in zip((torch.float32, torch.bfloat16), selectors, strict=True):
        target, mtp = loaded_model(config, values, dtype), FlashMtp(config).to(dtype)
        mtp.load_state_dict(state)
        theirs.append(torch.cat([mtp_logits(target, mtp, selector, *rest) for _, *rest in proposals]).float().numpy())
    assert_rows_agree(dict(enumerate(np.concatenate([logits for logits, *_ in proposals]))), *theirs)
    selectors[0].assert_fair(selectors[1])


def test_drafts_change_no_token_in_the_engine(tmp_path, backend):
    """One lane is so hot that even a random MTP's guesses are accepted, and one can only repeat what it has seen."""
    publish_flash(tmp_path)
    publish_flash_mtp(tmp_path)
    samplings = Sampling(temperature=0), Sampling(temperature=1e12, seed=1), Sampling(logit_bias={7: 100})
    requests = [TokenRequest(*pair, 12) for pair in zip((text_of(59), [3], [7] * 30), samplings, strict=True)]

    def replies(**options):
        with start(tmp_path, backend, max_context=128, max_concurrency=3, **options) as core:
            return generate(core, *requests)

    plain = [reply.tokens for reply in replies()]
    for spec, lane in (("mtp", 1), ("ngram", 2)):
        drafted = replies(spec=spec, spec_length_policy="fixed", draft_tokens=3, proposal_head="auto")
        assert [reply.tokens for reply in drafted] == plain and drafted[lane].accepted


def check_at_width(folder, backend, config, oracle, prompts, chunks):
    try:
        values = publish_flash(folder, config, NARROWED, device=oracle, multimodal=True)
        lanes = {"prompts": prompts, "chunks": chunks, "decoded": 6}
        compare(folder, backend, partial(loaded_model, config, values, device=oracle), lanes, quantize="fp8")
    finally:
        shutil.rmtree(folder)  # it takes a gigabyte or two


@pytest.mark.gpu
@pytest.mark.large
def test_the_real_width_and_budget(tmp_path):
    check_at_width(tmp_path, 0, REAL_WIDTH, "cuda", [1, 61, 2600], [40, 1024, 23, 1022, 130, 201])
