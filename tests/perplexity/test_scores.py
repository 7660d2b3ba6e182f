"""The figures, against transformers and against the limits that quantized KV must keep."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ninfer.errors import ModelError
from ninfer.perplexity import reference
from ninfer.weights.source import open_source
from tests.models.published import loaded_model
from tests.models.test_logits import LLAMA, QWEN3, QWEN3_5

from . import oracle
from .samples import CODE, PROSE, byte_tokenizer, write_model

TOKENS = byte_tokenizer().encode(PROSE).ids
CONTEXT, STRIDE = 330, 70  # the first window fills more than one slab, and the last has a short stride
WINDOWS = ["--context", CONTEXT, "--stride", STRIDE]
MOST_RISE = {"int8": 0.005, "fp8": 0.005, "k8v4": 0.015, "nvfp4": 0.03}


def published_logits(folder, config, layout="bf16"):
    model = loaded_model(config, write_model(folder, config, layout), torch.float32)
    return oracle.predictions(model, TOKENS, CONTEXT, STRIDE)


@pytest.mark.parametrize("config", [LLAMA, QWEN3, QWEN3_5], ids=lambda config: config["model_type"])
def test_every_window_scores_as_in_transformers(score, backend, tmp_path, text, config):
    losses = oracle.losses(published_logits(tmp_path, config), TOKENS)
    for chunk in (512, 37):
        report = score(tmp_path, "--text", text, *WINDOWS, "--prefill-chunk", chunk, device=backend)
        windows = report["streams"][0]["windows"]
        assert (report["tokens"], report["input_tokens"], len(windows)) == (len(TOKENS) - 1, len(TOKENS), 3)
        assert report["mean_nll"] == pytest.approx(losses.mean(), abs=0.005)
        for window in windows:
            expected = losses[window["first_scored"] - 1 : window["end"] - 1]
            assert (window["tokens"], window["mean_nll"]) == (len(expected), pytest.approx(expected.mean(), abs=0.005))


def test_the_smallest_windows_score_single_tokens(score, backend, tmp_path, text):
    model = loaded_model(LLAMA, write_model(tmp_path, LLAMA), torch.float32)
    text.write_text(PROSE[:12])
    expected = oracle.losses(oracle.predictions(model, TOKENS[:12], 2, 1), TOKENS[:12])
    windows = score(tmp_path, "--text", text, "--context", 2, device=backend)["streams"][0]["windows"]
    assert [window["total_nll"] for window in windows] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("config", "layout"),
    [(QWEN3_5, "nvfp4"), (QWEN3 | {"hidden_size": 272, "vocab_size": 600, "rms_norm_eps": 0.5}, "bf16")],
    ids=["another-format", "another-shape"],
)
def test_a_comparison_agrees_with_transformers(score, backend, tmp_path, text, monkeypatch, config, layout):
    monkeypatch.setattr(reference, "_PIECE_BYTES", 10_000)
    ours = published_logits(tmp_path / "ours", QWEN3_5)
    theirs = published_logits(tmp_path / "theirs", config, layout)[:, : ours.shape[1]]
    report = score(tmp_path / "ours", "--text", text, *WINDOWS, "--reference", tmp_path / "theirs", device=backend)

    perplexities = [oracle.perplexity(logits, TOKENS) for logits in (ours, theirs)]
    assert [report["perplexity"], report["reference_perplexity"]] == pytest.approx(perplexities, rel=0.005)
    assert report["perplexity_rise"] == pytest.approx(report["perplexity"] / report["reference_perplexity"] - 1)
    assert report["kl_divergence"] == pytest.approx(oracle.divergence(theirs, ours), rel=0.01)
    assert report["top1_agreement"] == pytest.approx((ours.argmax(1) == theirs.argmax(1)).mean(), abs=0.02)
    assert (report["model"], report["reference"]["model"]) == ("ours", "theirs")


def test_the_divergence_is_from_the_reference(score, backend, tmp_path, text):
    """A sharp model and a flat one are far apart in one direction only."""
    sharp = published_logits(tmp_path / "sharp", LLAMA | {"tie_word_embeddings": True})
    flat = published_logits(tmp_path / "flat", LLAMA)
    assert oracle.divergence(flat, sharp) > 2 * oracle.divergence(sharp, flat)
    report = score(tmp_path / "flat", "--text", text, *WINDOWS, "--reference", tmp_path / "sharp", device=backend)
    assert report["kl_divergence"] == pytest.approx(oracle.divergence(sharp, flat), rel=0.01)


def test_a_model_does_not_diverge_from_itself(score, backend, llama, text):
    alone = score(llama, "--text", text, *WINDOWS, device=backend)
    report = score(llama, "--text", text, *WINDOWS, "--reference", device=backend)
    assert report["perplexity"] == report["reference_perplexity"] == alone["perplexity"]
    assert (report["kl_divergence"], report["top1_agreement"], report["perplexity_rise"]) == (0, 1, 0)


@pytest.mark.parametrize(
    ("flag", "value"), [("quantize", "nvfp4"), ("kv-dtype", "nvfp4"), ("linear-state-dtype", "bf16")]
)
def test_each_setting_applies_to_its_own_side(score, backend, tmp_path, text, flag, value):
    write_model(tmp_path, QWEN3_5)
    common = [tmp_path, "--text", text, "--prefill-chunk", 16]
    narrowed = score(*common, f"--{flag}", value, "--reference", device=backend)
    swapped = score(*common, f"--reference-{flag}", value, device=backend)
    assert narrowed["kl_divergence"] > 0
    assert narrowed["perplexity"] == swapped["reference_perplexity"] != swapped["perplexity"]
    assert narrowed["reference_perplexity"] == swapped["perplexity"]
    assert narrowed[flag.replace("-", "_")] == swapped["reference"][flag.replace("-", "_")] == value


def test_the_trained_model_scores_its_sample(score, backend, test_data):
    model = test_data / "models/tiny-qwen3.5"
    report = score(model, "--text", model / "sample.txt", device=backend)
    assert (report["perplexity"], report["tokens"]) == (pytest.approx(7.034, rel=0.005), 827)


@pytest.mark.parametrize("kv_dtype", MOST_RISE)
def test_quantized_kv_costs_the_trained_model_little(score, backend, test_data, kv_dtype):
    model = test_data / "models/tiny-qwen3.5"
    report = score(model, "--text", model / "sample.txt", "--kv-dtype", kv_dtype, "--reference", device=backend)
    assert report["kl_divergence"] > 0
    assert report["perplexity_rise"] <= MOST_RISE[kv_dtype]


def test_smollm2_from_the_hub_scores_as_in_transformers(score, text):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = open_source(name).folder
    except ModelError as error:
        pytest.skip(str(error))
    content = f"{PROSE}<|endoftext|>{CODE}"
    text.write_bytes(content.encode())
    report = score(name, "--text", text, "--context", 96, "--stride", 64)
    tokens = AutoTokenizer.from_pretrained(folder).encode(content)
    logits = oracle.predictions(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens, 96, 64)
    assert report["input_tokens"] == len(tokens) > 96
    assert report["perplexity"] == pytest.approx(oracle.perplexity(logits, tokens), rel=0.005)
