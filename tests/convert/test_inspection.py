import json
import os
import resource
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch

from ninfer.backend.device import Device
from ninfer.convert import listing
from ninfer.convert.needs import Hollow, as_laid_out, tower_bytes
from ninfer.engine.options import EngineOptions
from ninfer.engine.startup import load_model, plan_only
from ninfer.models.config import Config
from ninfer.weights.files import map_tensors
from ninfer.weights.source import open_source
from tests.models.flash import FLASH, publish_flash
from tests.weights.artifact import recipes, rig, writer

from .models import FORMATS, QWEN, config_of, converted, edited, run, tensors_of


@pytest.fixture
def inspected(capsys):
    def inspect(model, *flags):
        assert run("--inspect", model, "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)

    return inspect


@pytest.mark.parametrize("format", FORMATS)
def test_parts_add_up_to_the_files(qwen, tmp_path, inspected, format):
    tensors = tensors_of(converted(qwen, format, tmp_path, "--quantize-head", "int8"))
    report = inspected(tmp_path)

    def size(word):
        return sum(tensor.nbytes for name, tensor in tensors.items() if word in name)

    assert report["problem"] is None and report["bytes"] == size("")
    assert report["parts"]["MLP"] == {format.upper(): size("mlp")}
    assert report["parts"]["head"] == {"INT8": size("lm_head")}
    assert report["parts"]["embedding"] == {"BF16": 320 * 128 * 2}
    assert sum(report["parts"]["delta rule"].values()) == size("linear_attn")

    # The hub's headers have no values, not even the shapes that packed integers keep in a tensor.
    stored, config = map_tensors(tmp_path), config_of(tmp_path)
    headers = {name: np.zeros_like(tensor) for name, tensor in stored.items()}
    assert list(listing.of_tensors(headers, config)) == list(listing.of_tensors(stored, config))


def test_other_publishers_formats_are_told_by_their_headers():
    def format_of(**parts):
        [entry] = listing.of_tensors({f"m.{part}": np.zeros(*kind) for part, kind in parts.items()}, {})
        return entry.format

    assert format_of(qweight=((32, 64), "i4"), qzeros=((2, 8), "i4"), scales=((2, 64), "f2")) == "INT4"
    assert format_of(qweight=((64, 64), "i4"), qzeros=((2, 16), "i4"), scales=((2, 64), "f2")) == "INT8"
    assert format_of(weight=((256, 256), "float8_e4m3fn"), weight_scale_inv=((2, 2), "f4")) == "FP8_GROUPS"
    assert format_of(weight=((256, 256), "float8_e4m3fn"), weight_scale=((), "f4")) == "FP8"
    assert format_of(weight=((8, 8), "f2")) == "FP16"


def test_an_artifact(tmp_path, inspected):
    directory, payload, _ = rig.small("qwen3_8_27b")
    writer.write(tmp_path / "model.ninfer", directory, payload)
    report = inspected(tmp_path / "model.ninfer")
    assert report["problem"] is None and report["memory"]["drafter"] == "mtp"
    assert set(report["parts"]["MLP"]) == {"INT4", "INT5"}
    assert report["parts"]["head"] == {"INT8": 384 * (128 + 128 // 32 * 2)}
    assert {"vision", "MTP", "DFlash drafter", "DFlash2 drafter", "proposal head"} <= set(report["parts"])
    tensors = [entry["bytes"] for entry in directory["objects"] if entry["kind"] == "tensor"]
    assert report["bytes"] == pytest.approx(sum(tensors), abs=len(tensors))  # shares of an object are rounded down


def test_an_artifact_with_experts(tmp_path, inspected):
    directory = writer.directory_of(recipes.official("qwen3_6_35b_a3b"), {})
    writer.write_hollow(tmp_path / "model.ninfer", directory)
    report = inspected(tmp_path / "model.ninfer")
    assert next(iter(report["parts"])) == "experts" and set(report["parts"]["experts"]) == {"INT4", "INT5", "INT6"}
    assert report["bytes"] == pytest.approx(22_790_484_480, rel=0.002)  # the published file, with its tokenizer


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_memory_is_what_the_engine_plans(qwen, inspected, quantize):
    memory = inspected(qwen, *(["--quantize", quantize] if quantize else []))["memory"]
    options = EngineOptions(quantize=quantize, kv_dtype="fp8", max_context=4096, spec="none", prefix_reuse=False)
    with Device("cpu") as device:
        plan, _ = load_model(device, open_source(str(qwen)), options)
    assert (memory["weights"], memory["state"]) == (plan.weights, plan.state)
    assert memory["kv_by_context"]["4096"]["fp8"] == plan.kv
    assert list(memory["kv_by_context"]) == ["4096", "8192"]


def test_offload_and_the_tower_take_what_the_engine_plans(inspected, capsys):
    model = "random:tiny-moe:nvfp4"
    memory, source = inspected(model)["memory"], open_source(model)
    plan = plan_only(source, EngineOptions(device="cpu", max_context=1024, expert_cache=0))
    seeing = plan_only(source, EngineOptions(device="cpu", max_context=1024, vision=True))
    host = plan.experts.store.host_bytes + plan.host_weights
    assert memory["offloaded"] == {"weights": plan.weights, "windows": plan.experts.device_bytes, "host": host}
    assert memory["weights"] + memory["tower"] == seeing.weights
    assert inspected("random:tiny")["memory"]["offloaded"] is None

    assert run("--inspect", model) == 0
    text = capsys.readouterr().out
    assert "offloaded and none cached" in text and "with --vision" in text


def test_the_tower_of_a_model_that_is_still_on_the_hub(test_data, inspected):
    folder = test_data / "models/tiny-qwen3.5"
    hollow = Hollow(listing.of_tensors(map_tensors(folder), config_of(folder)))
    with Device("cpu") as device:
        assert tower_bytes(open_source(str(folder)), hollow, device) == inspected(folder)["memory"]["tower"] > 0


def test_the_27b_as_text(capsys):
    assert run("--inspect", "random:qwen3.8-27b") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["MLP", f"{64 * 3 * 5120 * 17408 * 2 / 2**30:.2f}", "GiB", "BF16"] in lines
    # 16 layers and MTP's have 4 heads of 256, for keys and for values.
    assert ["262,144", f"{262144 * 17 * 4 * 256 * 2 * 2 / 2**30:.2f}", "GiB"] in [line[:3] for line in lines]


def test_no_weight_is_read(qwen, tmp_path, inspected):
    """To read the 4 GiB hole that is its embedding would bring that into memory."""
    rows = 1 << 24
    source = edited(
        qwen, tmp_path / "source", lambda t: [t.pop(f"{m}.weight") for m in ("lm_head", "model.embed_tokens")]
    )
    entry = {"dtype": "BF16", "shape": [rows, 128], "data_offsets": [0, rows * 256]}
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    with (source / "huge.safetensors").open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + rows * 256)
    homes = dict.fromkeys(tensors_of(qwen), "model.safetensors") | {"model.embed_tokens.weight": "huge.safetensors"}
    del homes["lm_head.weight"]
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (source / "config.json").write_text(json.dumps(QWEN | {"vocab_size": rows, "tie_word_embeddings": True}))

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    report = inspected(source)
    assert report["problem"] is None and report["parts"]["embedding"] == {"BF16": 4 << 30}
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20  # KiB


def test_an_architecture_that_does_not_run_is_described_as_far_as_possible(qwen, tmp_path, inspected):
    experts = {"model.layers.0.mlp.experts.down_proj": torch.zeros(4, 128, 64).bfloat16()}
    source = edited(qwen, tmp_path / "source", lambda tensors: tensors.update(experts))
    (source / "config.json").write_text(json.dumps(QWEN | {"model_type": "qwen9"}))
    report, exact = inspected(source), inspected(qwen)["memory"]
    assert "unknown architecture 'qwen9'" in report["problem"]
    assert report["parts"]["experts"] == {"BF16": 4 * 128 * 64 * 2}
    assert report["memory"]["weights"] == report["bytes"] and report["memory"]["buffers"] is None
    assert report["memory"]["kv_per_token"] == exact["kv_per_token"]
    assert report["memory"]["state"] == pytest.approx(exact["state"], rel=0.05)


@pytest.mark.parametrize("config", [{}, {"model_type": ["?"], "max_position_embeddings": "long", "layer_types": 3}])
def test_a_config_that_says_nothing_still_has_its_files_listed(qwen, tmp_path, inspected, config):
    source = shutil.copytree(qwen, tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config))
    report = inspected(source)
    assert report["problem"] and report["memory"] is None and report["parts"] == inspected(qwen)["parts"]
    assert run("--inspect", source) == 0


def test_the_ngram_table_is_listed_and_kept_off_the_gpu(tmp_path, inspected):
    report = inspected("random:tiny-flash:nvfp4:4gb")
    assert report["problem"] is None and report["memory"]["drafter"] == "mtp" and report["memory"]["weights"] < 1e8
    assert report["parts"]["n-gram table"] == {"FP8": pytest.approx(4e9, rel=0.001)} and report["parts"]["connections"]
    assert report["memory"]["kv_per_token"]["bf16"] == 2 * (256 * 2 * 2 + 128 * 2 // 4)  # with MTP's, and the indexers'

    publish_flash(tmp_path, table="nvfp4")
    hollow = Hollow(listing.of_tensors(map_tensors(tmp_path), FLASH))  # as for a model that is still on the hub
    with Device("cpu") as device:
        needs = as_laid_out(Config(FLASH), hollow, EngineOptions(), device)
    assert asdict(needs).items() <= inspected(tmp_path)["memory"].items()


def test_published_configs_without_their_weights(test_data, inspected):
    for name, attention_layers, heads in [("Qwen3.5-35B-A3B", 10, 2), ("Qwen3.8-Flash-Next", 12, 2)]:
        report = inspected(test_data / "data/models" / name)
        assert report["problem"] and report["memory"]["weights"] is None
        assert report["memory"]["kv_per_token"]["bf16"] == attention_layers * heads * 256 * 2 * 2


def test_a_hub_model_is_described_without_its_download(tmp_path):
    words = ["--inspect", "HuggingFaceTB/SmolLM2-135M-Instruct", "--json"]
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "ninfer.cli.convert", *words]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    if "cannot be fetched from the hub" in result.stderr:
        pytest.skip(result.stderr)
    report = json.loads(result.stdout)
    assert report["problem"] is None and report["bytes"] == 134_515_008 * 2
    assert report["memory"]["weights"] == pytest.approx(report["bytes"], rel=0.01)
    assert not list(tmp_path.rglob("*.safetensors"))
