"""Quantized KV and 16-bit state, from the options to the replies, with every drafter."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ninfer.engine.options import EngineOptions
from ninfer.engine.request import TokenRequest
from ninfer.engine.startup import load_model, open_device
from ninfer.errors import RequestError
from ninfer.weights.source import open_source

from ..engine.serving import generate, start
from .driver import Driver
from .forced import forced_logits
from .published import publish
from .test_logits import LLAMA, QWEN3_5

# The bytes of a key and a value of 256 dimensions, and of 128.
TOKEN_BYTES = {"bf16": (1024, 512), "int8": (528, 264), "fp8": (516, 258), "nvfp4": (288, 144), "k8v4": (402, 201)}


@pytest.mark.parametrize(
    ("kv_dtype", "state_dtype", "spec"),
    [
        ("int8", "fp32", "dflash2"),
        ("fp8", "fp16", "mtp"),
        ("nvfp4", "fp16", "dflash"),
        ("k8v4", "bf16", "mtp"),
    ],
)
def test_the_trained_model_says_the_same_and_accepts_as_many_drafts(test_data, backend, kv_dtype, state_dtype, spec):
    model, drafts = test_data / "models/tiny-qwen3.5", {"mtp": 3, "dflash2": 7, "dflash": 15}[spec]
    cases = json.loads((model / "expected.json").read_text())["cases"]
    options = {
        "draft_model": None if spec == "mtp" else f"{model}-{spec}",
        "draft_tokens": drafts,
        "spec_length_policy": "fixed",
        "proposal_head": "full",
    }
    # From its start alone a drafter needs some 30 rounds, so three near ties would pass for a tenth of its acceptance.
    starts = [(case["prompt_ids"], case["output_ids"], given) for given in range(0, 8, 2) for case in cases]
    requests = [TokenRequest(prompt + said[:given], stop_tokens=frozenset(said[-1:])) for prompt, said, given in starts]

    def rounds(**formats):
        with start(model, backend, spec=spec, max_context=1024, max_concurrency=9, **options, **formats) as core:
            replies = generate(core, *requests)
        assert [reply.tokens for reply in replies] == [said[given:] for _, said, given in starts]
        return [reply.drafted / drafts for reply in replies]

    wide, narrow = rounds(), rounds(kv_dtype=kv_dtype, linear_state_dtype=state_dtype)
    expected = sum(case["rounds"][f"{spec}-{drafts}"] for case in cases)
    assert expected / sum(wide[: len(cases)]) == pytest.approx(1, abs=0.1)
    assert sum(wide) / sum(narrow) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("config", [QWEN3_5, LLAMA], ids=lambda config: config["model_type"])
def test_logits_move_less_the_more_bits_a_format_has(tmp_path, backend, config):
    publish(tmp_path, config, "bf16", device="cpu")
    texts = [np.random.default_rng(1).integers(config["vocab_size"], size=150).tolist()]

    def logits(**formats):
        return np.stack([*forced_logits(tmp_path, texts, chunks=[70], decoded=8, device=backend, **formats).values()])

    exact = logits()

    def error(**formats):
        return np.linalg.norm(logits(**formats) - exact) / np.linalg.norm(exact)

    int8, fp8, k8v4, nvfp4 = (error(kv_dtype=name) for name in ("int8", "fp8", "k8v4", "nvfp4"))
    # A number is off by about 0.7% in INT8, 3% in E4M3 and 10% in NVFP4, and a layer has two such factors.
    assert 0 < int8 < fp8 < k8v4 < nvfp4 < 0.25
    assert fp8 < 0.075
    if config is QWEN3_5:
        for name in ("fp16", "bf16"):
            assert 0 < error(linear_state_dtype=name) < 2**-8 * np.sqrt(11)  # the state is rounded in each of 11 steps


@pytest.mark.parametrize("kv_dtype", TOKEN_BYTES)
def test_the_options_reach_the_model_and_its_drafters(kv_dtype):
    for spec, state_dtype, element_bytes in (("mtp", "fp32", 4), ("dflash", "fp16", 2)):
        options = EngineOptions("cpu", max_context=64, spec=spec, kv_dtype=kv_dtype, linear_state_dtype=state_dtype)
        with open_device(options) as device:
            _, workspace = load_model(device, open_source("random:tiny"), options)
        layers = [*workspace.model.layers, *workspace.speculation.drafter.stateful]
        heads = [layer.heads for layer in layers if hasattr(layer, "heads")]
        for attention in (each for each in heads if hasattr(each, "kv_heads")):
            assert attention.page_bytes == 64 * attention.kv_heads * TOKEN_BYTES[kv_dtype][attention.head_size == 128]
        delta = layers[0]
        ring = (3 + 4) * delta.heads.conv_weight.shape[1] * 2
        assert (
            delta.settled_bytes(4) == delta.heads.value_heads * 128 * 128 * element_bytes + ring < delta.fixed_bytes(4)
        )


@pytest.mark.parametrize(("context", "yarn_factor"), [(262_144, None), (524_288, 2)])
def test_rounds_run_up_to_the_end_of_the_longest_context(tmp_path, backend, context, yarn_factor):
    """The lane skips all but the end of its prompt, so the pages before that are zeros."""
    publish(tmp_path, QWEN3_5 | {"max_position_embeddings": 262_144}, "bf16", device="cpu")
    options = {"kv_dtype": "nvfp4", "spec": "ngram", "prefill_chunk": 64, "yarn_factor": yarn_factor}
    with open_device(EngineOptions(backend)) as device:
        source = open_source(str(tmp_path))
        with pytest.raises(RequestError, match=f"--max-context {context + 1} exceeds"):
            load_model(device, source, EngineOptions(max_context=context + 1, **options))
        driver = Driver(load_model(device, source, EngineOptions(max_context=context, **options))[1])
        driver.admit(0, np.arange(context - 2) % 500)
        driver.change_lane(0, processed=context - 5)
        logits = [*driver.prefill([3], [3]).values(), *driver.round([0], 4)[0]]
        assert np.isfinite(logits).all()
        assert driver.known(0)[context - 2 :] == [row.argmax() for row in logits[:2]]


def test_the_drift_script_finds_bf16_further_off_than_fp16(tmp_path):
    publish(tmp_path, QWEN3_5, "bf16", device="cpu")
    script = Path(__file__).parents[2] / "scripts/state_drift.py"
    table = subprocess.check_output([sys.executable, script, tmp_path, "--steps", "70"], text=True)
    fp16, bf16 = (line.split(" | ") for line in table.splitlines()[2:])
    assert (fp16[:2], bf16[:2]) == (["| 70", "fp16"], ["| 70", "bf16"])
    assert 0 < float(fp16[2].rstrip("%")) < float(bf16[2].rstrip("%")) < 5
