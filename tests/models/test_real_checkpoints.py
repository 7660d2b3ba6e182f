"""The published configs and tensor lists, without their weights."""

import csv
import json
import re

import ml_dtypes
import numpy as np
import pytest

from ninfer.backend.operands import Format
from ninfer.errors import ModelError
from ninfer.models import dflash, mtp
from ninfer.models.config import Config
from ninfer.weights.checkpoint import StoredCheckpoint
from ninfer.weights.random_model import RandomCheckpoint
from ninfer.weights.scheme import Scheme
from ninfer.weights.source import Source, open_source, random_drafter

from .building import build, building
from .published_drafters import dflash_shapes

DTYPES = {"BF16": ml_dtypes.bfloat16, "F32": np.float32, "U8": np.uint8, "F8_E4M3": ml_dtypes.float8_e4m3fn}


class Listing(dict):
    """Tensors that take no memory, and that remember being read."""

    def __init__(self, entries):
        super().__init__({name: np.broadcast_to(np.ones((), DTYPES[dtype]), shape) for name, dtype, shape in entries})
        self.read = set()

    @classmethod
    def of(cls, path):
        rows = csv.DictReader(path.read_text().splitlines(), delimiter="\t")
        return cls((row["name"], row["dtype"], [int(size) for size in row["shape"].split("x")]) for row in rows)

    def __getitem__(self, name):
        self.read.add(name)
        return super().__getitem__(name)


def config_of(test_data, name):
    return json.loads((test_data / "data/models" / name / "config.json").read_text())


def matrices(model):
    layers = [matrix for layer in model.layers for matrix in (*layer.project, layer.out)]
    return [(matrix.format, matrix.outputs, matrix.inputs) for matrix in (model.embedding, model.head, *layers)]


def test_the_27b_uses_every_tensor_of_its_text_model(test_data):
    tensors = Listing.of(test_data / "data/models/Qwen3.8-27B/tensors.tsv")
    build(config_of(test_data, "Qwen3.8-27B"), StoredCheckpoint(tensors))
    assert tensors.read == {name for name in tensors if not name.startswith(("model.visual.", "mtp."))}


def test_the_27bs_mtp_uses_its_other_tensors(test_data):
    tensors, config = Listing.of(test_data / "data/models/Qwen3.8-27B/tensors.tsv"), config_of(test_data, "Qwen3.8-27B")
    with building(config, StoredCheckpoint(tensors)) as (target, loader):
        tensors.read.clear()
        mtp.build(Config.of_text_model(config), loader, target, None)
    assert tensors.read == {name for name in tensors if name.startswith("mtp.")}
    assert len(tensors.read) == 15


@pytest.mark.parametrize("name", ["nvidia-Qwen3.6-27B-NVFP4", "unsloth-Qwen3.8-27B-NVFP4"])
def test_published_quantization_configs_are_accepted(test_data, name):
    assert Scheme.of(config_of(test_data, name)).groups == {16}


def test_qwens_fp8_build_loads_in_blocks(test_data):
    folder, config = test_data / "data/models", config_of(test_data, "Qwen3.8-27B")
    excerpt = json.loads((folder / "Qwen3.8-27B-FP8/hub-metadata-excerpt.json").read_text())
    tensors = Listing.of(folder / "Qwen3.8-27B/tensors.tsv")
    for name, (rows, inputs) in [(name, t.shape) for name, t in tensors.items() if name.endswith("_proj.weight")]:
        blocks = f"{name}_scale_inv", "BF16", (rows // 128, inputs // 128)
        tensors |= Listing([(name, "F8_E4M3", (rows, inputs)), blocks])
    model, _ = build(config, StoredCheckpoint(tensors, excerpt))
    assert {layer.out.format for layer in model.layers} == {Format.FP8_GROUPS}


def outline(drafter):
    """What a drafter's speed depends on."""
    sizes = [(matrix.outputs, matrix.inputs) for layer in drafter.layers for matrix in (*layer.project, layer.out)]
    masks = [(layer.heads.window, layer.heads.bidirectional) for layer in drafter.layers[::2]]
    return sizes, masks, drafter.taps, drafter.usual_drafts, drafter.additions and drafter.additions.project.outputs


@pytest.mark.parametrize(
    ("published", "shape", "count"),
    [
        ("z-lab-Qwen3.8-27B-DFlash2", "qwen3.8-27b", 81),
        ("SpecForge-Qwen3.6-27B-DFlash", "qwen3.6-27b", 58),
        ("z-lab-Qwen3.5-4B-DFlash", "qwen3.5-4b", 69),
        ("incoai-Qwen3.6-35B-A3B-DFlash2", "qwen3.6-35b-a3b", 96),
    ],
)
def test_published_drafters_load_and_are_what_random_ones_imitate(test_data, published, shape, count):
    config, model = config_of(test_data, published), open_source(f"random:{shape}")
    tensors = Listing((name, "BF16", size) for name, size in dflash_shapes(config).items())
    source = Source(published, config, None, lambda: StoredCheckpoint(tensors))
    with building(model.config, model.open_checkpoint()) as (target, loader):
        real = dflash.build(source, loader, target, None)
        imitation = dflash.build(random_drafter(model, dflash.kind_of(source)), loader, target, None)
    assert tensors.read == set(tensors) and len(tensors) == count
    assert outline(imitation) == outline(real)


def test_the_35bs_drafter_loads_for_a_model_of_its_sizes_only(test_data):
    config, checkpoint = config_of(test_data, "incoai-Qwen3.6-35B-A3B-DFlash2"), RandomCheckpoint.named("qwen3.5-2b")
    tensors = Listing((name, "BF16", size) for name, size in dflash_shapes(config).items())
    source, text = Source("35B", config, None, lambda: StoredCheckpoint(tensors)), checkpoint.config()["text_config"]
    with building(text, checkpoint) as (target, loader), pytest.raises(ModelError, match="num_target_layers is 40"):
        dflash.build(source, loader, target, None)
    with building(text | {"num_hidden_layers": 40}, checkpoint) as (target, loader):
        dflash.build(source, loader, target, None)
    assert tensors.read == set(tensors)


def test_unsloths_build_loads_and_is_what_mixed_imitates(test_data):
    tensors = Listing.of(test_data / "data/models/unsloth-Qwen3.8-27B-NVFP4/tensors-excerpt.tsv")
    # The excerpt has layers 0 and 11, which become a model of two layers, and lacks the final norm.
    for name in [name for name in tensors if ".layers.11." in name]:
        tensors[name.replace(".11.", ".1.")] = tensors.pop(name)
    tensors["model.language_model.norm.weight"] = np.ones(5120, np.float32)
    config = config_of(test_data, "unsloth-Qwen3.8-27B-NVFP4")
    config["text_config"] |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}

    model, _ = build(config, StoredCheckpoint(tensors))
    assert tensors.read == {name for name in tensors if not re.search(r"\.(input_global|k|v)_scale$", name)}
    assert matrices(model) == matrices(build(config, RandomCheckpoint.named("qwen3.8-27b:mixed"))[0])


@pytest.mark.parametrize(
    ("shape", "published"),
    [
        ("qwen3.5-0.8b", "Qwen3.5-0.8B"),
        ("qwen3.5-2b", "Qwen3.5-2B-Base"),
        ("qwen3.5-27b", "Qwen3.5-27B"),
        ("qwen3.6-27b", "nvidia-Qwen3.6-27B-NVFP4"),
        ("qwen3.8-27b", "Qwen3.8-27B"),
    ],
)
def test_random_shapes_are_the_published_ones(test_data, shape, published):
    checkpoint = RandomCheckpoint.named(shape)
    ours, real = (build(config, checkpoint)[0] for config in (checkpoint.config(), config_of(test_data, published)))
    assert matrices(ours) == matrices(real)
    assert (ours.head is ours.embedding, ours.max_positions) == (real.head is real.embedding, real.max_positions)
    assert [(layer.paged_bytes, layer.fixed_bytes(1)) for layer in ours.layers] == [
        (layer.paged_bytes, layer.fixed_bytes(1)) for layer in real.layers
    ]


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("qwen3.5-0.8b:nvfp4", 0.42),
        ("qwen3.5-2b", 3.76),
        ("qwen3.5-4b", 8.41),
        ("qwen3.5-9b", 15.87),
        ("qwen3.8-27b", 51.25),
        ("qwen3.8-27b:nvfp4", 14.45),
        ("qwen3.8-27b:mixed", 19.10),
    ],
)
def test_random_models_read_as_much_for_a_token_as_real_ones(name, gigabytes):
    checkpoint = RandomCheckpoint.named(name)
    bits = {Format.BF16: 16, Format.FP8: 8, Format.NVFP4: 4.5}
    streamed = matrices(build(checkpoint.config(), checkpoint)[0])[1:]
    assert sum(bits[format] / 8e9 * rows * columns for format, rows, columns in streamed) == pytest.approx(
        gigabytes, abs=0.015
    )
