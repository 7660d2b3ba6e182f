"""The published example directories and manifests, and the official artifacts as hollow files of their real size."""

import functools
import json
import math
import tracemalloc
from collections import Counter

import pytest

from ninfer.backend.operands import Format
from ninfer.models import dflash
from ninfer.weights.artifact.container import Artifact, Payload
from ninfer.weights.source import open_source

from . import recipes
from .rig import plan, planning
from .writer import directory_of, split, write, write_hollow

DENSE = ["qwen3_6_27b", "qwen3_6_27b_nvfp4", "qwen3_8_27b", "qwen3_8_27b_nvfp4"]
MOE = "qwen3_6_35b_a3b"
ROLES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
ROLES += ["preprocessor_config.json", "video_preprocessor_config.json"]


@functools.cache
def directory_for(name):
    return directory_of(recipes.official(name), dict.fromkeys(ROLES, b"{}"))


def model_id(name):
    return name.removesuffix("_nvfp4").replace("_", ".", 1).replace("_", "-")


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    @functools.cache
    def make(name, version=3):
        path = tmp_path_factory.mktemp("hollow") / f"{name}.ninfer"
        return write_hollow(path, directory_for(name), model_id(name) if version == 2 else None)

    return make


@pytest.mark.parametrize("name", [*DENSE, MOE])
def test_counts_and_sizes_are_the_manifests(test_data, hollow, name):
    manifest = json.loads((test_data / f"data/ninfer/manifests/{name}.json").read_text())
    published, directory = manifest["inventory"], Artifact.open(hollow(name)).directory
    tensors = [item for item in directory.objects.values() if item.shape is not None]
    assert (len(directory.objects), len(directory.bindings)) == (published["objects"], published["bindings"])
    assert Counter(tensor.format for tensor in tensors) == published["formats"]
    assert Counter(tensor.layout for tensor in tensors) == published["layouts"]
    assert sum(tensor.nbytes for tensor in tensors) == published["bytes"]["tensor"]
    assert not any(tensor.novelty for tensor in tensors)  # so the reader has checked each size
    assert sorted(directory.components) == sorted(manifest["artifact"]["components"])
    assert model_id(name) == manifest["artifact"]["name"]


@pytest.mark.parametrize("name", [*DENSE, MOE])
def test_every_object_is_used_or_knowingly_skipped(hollow, monkeypatch, name):
    used, require = set(), Payload.require
    monkeypatch.setattr(Payload, "require", lambda self, item, why: used.add(item.id) or require(self, item, why))
    with planning(hollow(name), "mtp") as (model, _, loader):
        for drafter in open_source(str(hollow(name))).drafters().values():
            dflash.build(drafter, loader, model, None)
    loaded = {entry["id"]: entry["bytes"] for entry in directory_for(name)["objects"] if entry["id"] in used}
    row_scales = 41 * 256 * (1024 + 2048) * 4 if name == MOE else 0  # beside rows this short, they count
    assert loader.arena.nbytes - row_scales == pytest.approx(sum(loaded.values()), rel=0.005), "none is widened"
    skipped = [entry["id"] for entry in directory_for(name)["objects"] if entry["id"] not in used]
    assert [id for id in skipped if not id.startswith(("vision/", "frontend/")) and "input_scale" not in id] == []


def test_queries_and_gates_keep_their_own_formats(hollow):
    model, _, _ = plan(hollow("qwen3_8_27b"))
    gdn, attention = ([(each.format, each.outputs) for each in model.layers[index].project] for index in (0, 6))
    assert attention == [(Format.INT4, 7168), (Format.INT5, 7168)]
    assert gdn == [(Format.INT4, 4096), (Format.INT5, 12288), (Format.BF16, 96)]


@pytest.mark.parametrize("name", ["qwen3_8_27b", "qwen3_8_27b_nvfp4"])
def test_planning_copies_no_weights_even_where_a_file_ends(tmp_path, name):
    directory = directory_for(name)
    halfway = [entry["offset"] + entry["bytes"] // 2 + 1 for entry in directory["objects"] if entry["bytes"] > 1e9]
    path = write_hollow(tmp_path / "model.ninfer", split(directory, "model.ninfer", halfway))
    tracemalloc.start()
    try:
        plan(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(halfway) == 2 and peak < 64 << 20


def test_the_tensors_are_those_of_the_published_checkpoint(test_data, hollow):
    rows = [line.split("\t") for line in (test_data / "data/models/Qwen3.8-27B/tensors.tsv").read_text().splitlines()]
    published = {name: tuple(map(int, shape.split("x"))) for name, _, shape, _ in rows[1:]}
    assert open_source(str(hollow("qwen3_8_27b"))).tensor_shapes() == published


@pytest.mark.parametrize("name", ["qwen3_6_27b_nvfp4", "qwen3_8_27b", "qwen3_8_27b_nvfp4", MOE])
def test_version_2_gets_the_bindings_and_configs_of_version_3(hollow, name):
    old, new = (Artifact.open(hollow(name, version)).directory for version in (2, 3))
    assert old.name == model_id(name)
    assert old.bindings == {
        key: value for key, value in new.bindings.items() if "/context_" not in key or "norm" in key
    }
    assert old.components.keys() == new.components.keys()
    assert old.components["text"] == new.components["text"]
    for kind in {"dflash", "dflash2"} & new.components.keys():
        assert old.components[kind].config == new.components[kind].config


def test_the_35b_has_the_published_parameters(hollow):
    shapes = open_source(str(hollow(MOE))).tensor_shapes()
    assert shapes["model.language_model.layers.39.mlp.experts.255.down_proj.weight"] == (2048, 512)
    assert sum(map(math.prod, shapes.values())) == 35_951_822_704


@pytest.mark.parametrize(
    ("example", "name", "formats"),
    [
        ("artifact-v3-text", "v3-text-example", [Format.BF16]),
        ("artifact-v3-mixed-sharded", "v3-mixed-sharded-example", [Format.INT4, Format.INT5]),
    ],
)
def test_the_example_directories_load(test_data, tmp_path, example, name, formats):
    path = write(tmp_path / f"{example}.ninfer", json.loads((test_data / f"data/ninfer/{example}.json").read_text()))
    source = open_source(str(path))
    model, _, _ = plan(path, "none")
    assert (source.name, model.head.outputs, len(source.resource("chat_template.jinja"))) == (name, 248320, 8952)
    assert [matrix.format for matrix in model.layers[0].project] == formats
