"""The logits of mixtures of experts agree with transformers', and so do their choices of expert."""

import logging
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch

from ninfer.weights import loader
from tests.offload.restless import stir_the_cache
from tests.weights.artifact.rig import configs_of, small
from tests.weights.artifact.test_values import scattered
from tests.weights.artifact.writer import write

from .forced import forced_logits
from .published import GROUPED_LAYOUTS, fp8_per_channel, integers, loaded_model, nvfp4_modelopt, publish
from .routing import assert_choices_are_fair, run_as_routed, watching_routers
from .test_logits import EIGHT_LANES, QWEN3_5, assert_rows_agree

MIXTURE = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
SHALLOW = MIXTURE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
REAL_WIDTH = MIXTURE | {
    "vocab_size": 16384,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
TWO_LANES = {"prompts": [1, 61], "chunks": [40, 5], "decoded": 8}


def compare(model, backend, make_oracle, tokens, lanes=TWO_LANES, **options):
    random, decoded = np.random.default_rng(1), lanes["decoded"]
    texts = [random.integers(tokens, size=length + decoded).tolist() for length in lanes["prompts"]]
    with watching_routers() as choices:
        ours = forced_logits(model, texts, chunks=lanes["chunks"], decoded=decoded, device=backend, **options)
    (exact, offered, taken), (bf16, bf16_offered, _) = (
        run_as_routed(make_oracle(dtype), texts, ours, choices) for dtype in (torch.float32, torch.bfloat16)
    )
    assert_rows_agree(ours, exact, bf16)
    assert_choices_are_fair(offered, taken, bf16_offered)


def check(folder, backend, config, layout, *, lanes=TWO_LANES, oracle="cpu", quantize=None, **publishing):
    values = publish(folder, config, layout, device=oracle, **publishing)
    make_oracle = partial(loaded_model, config, values, device=oracle)
    compare(folder, backend, make_oracle, config["vocab_size"], lanes, quantize=quantize)


@pytest.mark.parametrize("room", [16_000, 200_000], ids=["part-of-an-expert", "several-experts"])
@pytest.mark.parametrize(("layout", "quantize"), [("bf16", None), ("quantize-nvfp4", "nvfp4")])
def test_fused_experts(tmp_path, backend, layout, quantize, room, monkeypatch):
    monkeypatch.setattr(loader, "STAGING_BYTES", room)
    check(tmp_path, backend, SHALLOW, layout, quantize=quantize, fused=True)


@pytest.mark.parametrize("layout", ["bf16", "fp8", "nvfp4", "quantize-fp8", *sorted(set(GROUPED_LAYOUTS) - {"medley"})])
def test_a_module_for_each_expert(tmp_path, backend, layout):
    check(tmp_path, backend, SHALLOW, layout, quantize=layout.partition("quantize-")[2] or None)


def test_experts_that_differ_in_format_are_widened(tmp_path, backend, caplog):
    layout = [
        (r"0\.mlp\.experts\.3\.up", fp8_per_channel),
        (r"0\.mlp\.", nvfp4_modelopt),
        (r"experts\.7\.down", integers("compressed-tensors", 8, 32, symmetric=True)),
        (r"experts\.", integers("awq", 4, 64)),
    ]
    with caplog.at_level(logging.WARNING, "ninfer"):
        check(tmp_path, backend, SHALLOW, layout)
    assert caplog.messages == [
        "The gate and up matrices of model.layers.0.mlp.experts mix FP8 and NVFP4, so all are widened to BF16",
        "The down matrices of model.layers.1.mlp.experts mix INT4 and INT8, so all are widened to INT8",
    ]


@pytest.mark.parametrize("recipe", ["qwen3_6_35b_a3b", "nvfp4"])
def test_an_artifact_in_several_files(tmp_path, backend, recipe):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
    directory, payload, values = small(recipe, (), None, num_experts=6, num_experts_per_tok=2, **sizes)
    state = {name: torch.from_numpy(tensor) for name, tensor in values.items()}
    for experts in (f"model.layers.{index}.mlp.experts" for index in range(4)):
        for bank, halves in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            each = [torch.cat([state.pop(f"{experts}.{e}.{half}_proj.weight") for half in halves]) for e in range(6)]
            state[f"{experts}.{bank}_proj"] = torch.stack(each)
    path = write(tmp_path / "model.ninfer", scattered(directory, 20), payload)
    oracles = cache(partial(loaded_model, configs_of(directory)["text"], state))
    compare(path, backend, oracles, 384)
    compare(path, backend, oracles, 384, expert_cache=0, host_expert_share=0.5)


def test_eight_lanes_across_chunks_and_pages(tmp_path, backend):
    check(tmp_path, backend, SHALLOW, "nvidia", lanes=EIGHT_LANES | {"decoded": 6}, multimodal=True)


@pytest.fixture(scope="module")
def at_real_width(tmp_path_factory):
    """Compares, with one checkpoint and one pair of oracles for every call."""
    folder = tmp_path_factory.mktemp("real-width")
    try:
        values = publish(folder, REAL_WIDTH, "nvidia", device="cuda", multimodal=True)
        oracles = cache(partial(loaded_model, REAL_WIDTH, values, device="cuda"))
        yield partial(compare, folder, 0, oracles, REAL_WIDTH["vocab_size"], EIGHT_LANES | {"decoded": 6})
        oracles.cache_clear()
    finally:
        shutil.rmtree(folder)  # it takes gigabytes


@pytest.mark.gpu
@pytest.mark.large
def test_the_real_width(at_real_width):
    at_real_width()


@pytest.mark.gpu
@pytest.mark.large
def test_the_real_width_with_every_route_and_a_changing_cache(at_real_width, monkeypatch):
    stir_the_cache(monkeypatch)

    def check_routes(workspace):
        stats = workspace.offload.stats()
        assert stats.hit_rate and stats.computed_bytes and stats.fetched_bytes
        assert stats.streamed_bytes and stats.promoted_bytes

    at_real_width(expert_cache=256 << 20, host_expert_share=0.5, afterwards=check_routes)
