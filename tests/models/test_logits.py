"""Logits agree: their error against transformers in FP32 is at most twice that of transformers' own BF16 run."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ninfer.errors import ModelError
from ninfer.weights import loader
from ninfer.weights.source import open_source

from .forced import forced_logits
from .published import GROUPED_LAYOUTS, LAYOUTS, loaded_model, publish

SMALL = {
    "vocab_size": 509,
    "hidden_size": 160,
    "intermediate_size": 208,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
LLAMA = SMALL | {"model_type": "llama", "head_dim": 64, "rope_theta": 10_000.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN3 = SMALL | {"model_type": "qwen3", "head_dim": 128, "rope_theta": 1e6}
QWEN3_5 = SMALL | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "head_dim": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
REAL_WIDTH = QWEN3_5 | {
    "vocab_size": 16384,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}

# Eight lanes, some of which cross a page while they decode, in chunks on both sides of the kernels' thresholds.
EIGHT_LANES = {"prompts": [1, 37, 61, 64, 65, 126, 200, 1500], "chunks": [40, 600, 23, 130, 1024]}
THREE_LANES = {"prompts": [1, 61, 150], "chunks": [40, 100, 5]}
DECODED = 6

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # the FP32 oracle must be FP32


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # a real-width checkpoint takes gigabytes


@torch.no_grad()
def oracle_logits(model, texts, places):
    logits = [model(torch.tensor([text], device=model.device), use_cache=False).logits[0] for text in texts]
    return torch.stack([logits[text][position] for text, position in places]).float().cpu().numpy()


def assert_agree(ours, texts, make_oracle):
    exact, bf16 = (oracle_logits(make_oracle(dtype), texts, ours) for dtype in (torch.float32, torch.bfloat16))
    assert_rows_agree(ours, exact, bf16)


def assert_rows_agree(ours, exact, bf16):
    our_errors, their_errors = (
        np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)
        for logits in (np.stack(list(ours.values())), bf16)
    )
    print(
        f"relative error of {len(ours)} rows, mean and worst: ours {our_errors.mean():.5f} {our_errors.max():.5f}, "
        f"transformers in BF16 {their_errors.mean():.5f} {their_errors.max():.5f}"
    )
    assert our_errors.mean() <= 2 * their_errors.mean()
    assert our_errors.max() <= 2 * their_errors.max(), f"at (text, position) {list(ours)[our_errors.argmax()]}"


def check(folder, backend, config, layout="bf16", *, lanes=THREE_LANES, oracle="cpu", portable=False, **publishing):
    values = publish(folder, config, layout, device=oracle, **publishing)
    random = np.random.default_rng(1)
    texts = [random.integers(config["vocab_size"], size=length + DECODED).tolist() for length in lanes["prompts"]]
    quantize = layout.partition("quantize-")[2] or None
    options = {"device": backend, "quantize": quantize, "portable_kernels": portable}
    make_oracle = partial(loaded_model, config, values, device=oracle)
    assert_agree(forced_logits(folder, texts, chunks=lanes["chunks"], decoded=DECODED, **options), texts, make_oracle)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("config", [QWEN3_5, LLAMA, QWEN3], ids=lambda config: config["model_type"])
def test_every_architecture_in_every_layout(folder, backend, config, layout, monkeypatch):
    monkeypatch.setattr(loader, "STAGING_BYTES", 40_000)  # so that a matrix takes several slabs
    check(folder, backend, config, layout)


@pytest.mark.parametrize("layout", GROUPED_LAYOUTS)
def test_every_grouped_layout(folder, backend, layout, monkeypatch):
    monkeypatch.setattr(loader, "STAGING_BYTES", 40_000)
    check(folder, backend, QWEN3_5, layout)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(LLAMA | {"rope_scaling": LLAMA3_ROPE}, id="llama3-rope"),
        pytest.param(LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}}, id="linear-rope"),
        pytest.param(QWEN3 | {"rope_scaling": YARN}, id="yarn"),
        pytest.param(LLAMA | {"tie_word_embeddings": True}, id="tied"),
        pytest.param(QWEN3_5 | {"rope_parameters": {"rope_theta": 1e4}}, id="default-rotary-part"),
        pytest.param(QWEN3_5 | {"layer_types": ["linear_attention"] * 4}, id="no-attention"),
    ],
)
def test_config_variants(folder, backend, config):
    check(folder, backend, config)


def test_the_yarn_flag_runs_a_model_past_its_limit_as_a_config_with_yarn_does(folder, backend):
    config = QWEN3_5 | {"max_position_embeddings": 64}
    values = publish(folder, config, "bf16", device="cpu")
    texts = [np.random.default_rng(1).integers(config["vocab_size"], size=250).tolist()]
    ours = forced_logits(folder, texts, chunks=[40], decoded=DECODED, device=backend, yarn_factor=4)
    stretched = config | {"rope_parameters": config["rope_parameters"] | YARN, "max_position_embeddings": 256}
    assert_agree(ours, texts, partial(loaded_model, stretched, values, device="cpu"))


@pytest.mark.parametrize(("layout", "outliers"), [("bf16", False), ("bf16", True), ("unsloth", True)])
def test_eight_lanes_across_chunks_and_pages(folder, backend, layout, outliers):
    check(folder, backend, QWEN3_5, layout, lanes=EIGHT_LANES, outliers=outliers, multimodal=True)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        *((layout, "plain") for layout in ("bf16", "fp8", "nvfp4", "nvidia", "unsloth", "medley")),
        ("unsloth", "outliers"),
        ("unsloth", "portable"),
        ("medley", "portable"),
    ],
)
def test_the_real_width(folder, layout, variant):
    variants = {"outliers": variant == "outliers", "portable": variant == "portable"}
    check(folder, 0, REAL_WIDTH, layout, lanes=EIGHT_LANES, oracle="cuda", multimodal=True, **variants)


def test_smollm2_from_the_hub():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        source = open_source(name)
    except ModelError as error:
        pytest.skip(str(error))
    text = "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote the weather in his log. "
    tokenize = AutoTokenizer.from_pretrained(source.folder).encode
    texts = [tokenize(text * 3 + "Then one night the lamp went out."), tokenize("def add(a, b):\n    return a + b\n")]
    ours = forced_logits(name, texts, chunks=[50], decoded=8, device="cpu")
    assert source.name == "SmolLM2-135M-Instruct"
    assert_agree(ours, texts, lambda dtype: AutoModelForCausalLM.from_pretrained(source.folder, dtype=dtype))
