"""Artifacts through the engine and the commands."""

import functools
import json
import urllib.request

import numpy as np
import pytest
from safetensors.numpy import load_file

import ninfer
from ninfer.backend.operands import Format
from ninfer.cli import bench, chat, convert, perplexity
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.errors import RequestError
from ninfer.weights.artifact import version2
from ninfer.weights.source import open_source
from tests.engine.serving import generate, start
from tests.server.harness import ninfer_serve

from . import recipes
from .encoders import BLOCK_FP8, Q4, Q6
from .inventory import Inventory
from .rig import RESOURCES, configs_of, plan, small
from .writer import encode_model, split, write, write_version_2

DROP_IN = (
    "--model-id qwen3.8-27b --host 127.0.0.1 --max-context 240000 --kv-capacity 240000 --max-concurrency 2 "
    "--kv-dtype fp8 --spec mtp --draft-tokens 3 --vision --preserve-thinking"
)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.ninfer", *small()[:2])


def test_the_embedded_proposal_head_serves_mtp_and_whoever_asks(path):
    def head(spec, **options):
        matrix = plan(path, spec, **options)[1].speculation.head.matrix
        return matrix.format, matrix.outputs

    assert head("auto") == head("mtp") == head("dflash2", proposal_head="optimized") == (Format.INT4, 128)
    assert head("dflash2") == head("mtp", proposal_head="full") == (Format.INT8, 384)


@pytest.mark.parametrize(
    ("spec", "proposal_rows"), [("mtp", 128), ("mtp", 384), ("mtp", None), ("dflash", 128), ("dflash2", 128)]
)
def test_drafts_change_no_token_and_spare_rows_are_never_drawn(tmp_path, backend, spec, proposal_rows):
    path = write(tmp_path / "model.ninfer", *small(proposal_rows=proposal_rows)[:2])
    request = TokenRequest([1, 2, 3], max_tokens=60, sampling=Sampling(temperature=1e12, seed=1))
    replies = []
    for options in ({}, {"spec": spec, "proposal_head": "optimized", "spec_length_policy": "fixed"}):
        with start(path, backend, token_count=263, max_context=128, **options) as core:
            replies += generate(core, request)
    plain, drafted = replies
    assert drafted.tokens == plain.tokens and max(plain.tokens) < 263
    assert drafted.accepted > 0  # this hot, a draft is right whenever the head has the token


def test_a_drafter_that_the_artifact_lacks_may_come_from_another(tmp_path, path):
    lacking = write(tmp_path / "lacking.ninfer", *small(components=("dflash",))[:2])
    with pytest.raises(RequestError, match=r"or use the artifact's own with --spec dflash$"):
        plan(lacking, "dflash2")
    assert plan(lacking, "dflash2", draft_model=path)[1].speculation.drafter.kind == "dflash2"


def test_a_drafters_window_may_be_wider_than_any_context(tmp_path):
    directory, payload, _ = small(max_position_embeddings=256)
    directory["components"]["dflash2"]["config"]["sliding_window"] = 2**40
    with start(write(tmp_path / "model.ninfer", directory, payload), "cpu", spec="dflash2") as core:
        [reply] = generate(core, TokenRequest([1, 2, 3], max_tokens=3))
    assert len(reply.tokens) == 3


def test_every_command_takes_an_artifact(tmp_path, path, capsys):
    (tmp_path / "text.txt").write_text("Some text to score. " * 5)
    assert chat.main([str(path), "--device", "cpu", "--max-context", "256", "--prompt", "Hi", "--max-new", "3"]) == 0
    assert perplexity.main([str(path), "--device", "cpu", "--text", str(tmp_path / "text.txt")]) == 0
    assert "tiny-artifact" in capsys.readouterr().out
    assert (
        bench.main([str(path), "--device", "cpu", "--tokens", "2", "--prefill", "8", "--depths", "8", "--lanes", "1"])
        == 0
    )
    assert "tiny-artifact" in capsys.readouterr().out


def test_an_artifact_can_be_inspected_and_converted(tmp_path, path, capsys):
    assert convert.main(["--inspect", str(path), "--device", "cpu"]) == 0
    assert "tiny-artifact" in capsys.readouterr().out
    assert convert.main([str(path), "--device", "cpu", "--quantize", "int8", "--out", str(tmp_path / "out")]) == 0
    converted, name = open_source(str(tmp_path / "out")), "model.language_model.layers.3.self_attn.q_proj"
    written, read = small()[2][f"{name}.weight"], converted.open_checkpoint().matrix(name, 256, 128).decode(0, 256)
    assert np.abs(read - written).max() < np.abs(written).max() / 100
    assert converted.resource("tokenizer.json") == RESOURCES["tokenizer.json"]


def test_the_drop_in_command_line(path, backend):
    device = ["--device", "cpu"] if backend == "cpu" else []  # only so that a machine with a GPU tests both
    with ninfer_serve(path, *DROP_IN.split(), *device) as (_, url):
        body = {"model": "qwen3.8-27b", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "seed": 0}
        request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            completion = json.load(response)
    assert (completion["model"], completion["usage"]["completion_tokens"]) == ("qwen3.8-27b", 5)


# ---- The trained model ----


@functools.cache
def trained_sources(model):
    """The artifact's configs, with only the fields that the converter keeps, and the tensors."""
    published = json.loads((model / "config.json").read_text())["text_config"]
    configs = {"text": {key: published.get(key, usual) for key, usual in recipes.small_configs()["text"].items()}}
    configs["mtp"] = {"architectures": ["Qwen3_5MTP"]}
    shards = [(file, "") for file in model.glob("*.safetensors")]
    for kind, layer_types in {"dflash": ["sliding", "full"], "dflash2": ["sliding"] * 2}.items():
        configs[kind] = recipes.drafter_config(kind, layer_types, 768, 512, [1, 3, 6], 4122, heads=(4, 1))
        shards.append((f"{model}-{kind}/model.safetensors", f"{kind}:"))
    sources = {
        prefix + name.replace(".language_model", ""): tensor.astype(np.float32)
        for file, prefix in shards
        for name, tensor in load_file(file).items()
    }
    tokens = np.random.default_rng(0).permutation(4224)[:4096]  # the head's order must not matter
    return configs, sources | {"proposal:tokens": tokens, "proposal:head.weight": sources["lm_head.weight"][tokens]}


@pytest.mark.parametrize(
    ("recipe", "spec", "form"),
    [
        ("qwen3_8_27b", "mtp", "parts"),  # Q4, Q5 and Q8
        ("qwen3_8_27b_nvfp4", "dflash2", "version 2"),  # NVFP4, row FP8 and Q8
        (Q6, "dflash", "one file"),
        (BLOCK_FP8, "dflash2", "parts"),
    ],
)
def test_the_trained_model_gives_its_expected_answers(test_data, tmp_path, monkeypatch, backend, recipe, spec, form):
    model, path = test_data / "models/tiny-qwen3.5", tmp_path / "model.ninfer"
    configs, sources = trained_sources(model)
    format_of = recipes.FORMATS.get(recipe) or recipes.formats(("^proposal", Q4), ("", recipe))
    inventory = Inventory({name: configs[name] for name in ("text", spec)}, format_of, proposal_rows=4096)
    directory, payload, _ = encode_model(inventory, {name: (model / name).read_bytes() for name in RESOURCES}, sources)
    if form == "version 2":
        monkeypatch.setitem(version2.MODELS, "tiny-artifact", configs_of(directory))
        write_version_2(path, directory, payload, "tiny-artifact")
    else:
        write(
            path, split(directory, path.name, range(50_001, len(payload), 999_999) if form == "parts" else []), payload
        )

    cases = json.loads((model / "expected.json").read_text())["cases"]
    greedy = {"temperature": 0, "presence_penalty": 0}
    with ninfer.Engine(path, device=backend, max_context=1024, spec=spec, spec_length_policy="fixed") as engine:
        replies = [
            engine.chat(case["messages"], tools=case["tools"], enable_thinking=case["enable_thinking"], **greedy)
            for case in cases
        ]
    assert [reply.output_ids for reply in replies] == [case["output_ids"] for case in cases]
    # A drafter that was read wrongly would change no answer, but its drafts would fail.
    drafts = {"mtp": 3, "dflash2": 7, "dflash": 15}[spec]
    rounds = sum(reply.draft_n for reply in replies) // drafts
    assert rounds <= 1.1 * sum(case["rounds"][f"{spec}-{drafts}"] for case in cases)
