"""The published Flash-Next builds without their weights, the random ones, and checkpoints that must be refused."""

import json
import math
import os
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ninfer.backend.memory import Arena
from ninfer.backend.operands import Format
from ninfer.errors import ModelError
from ninfer.models import dflash, mtp
from ninfer.models.config import Config
from ninfer.weights.checkpoint import StoredCheckpoint
from ninfer.weights.files import DTYPES, map_tensors
from ninfer.weights.random_model import RandomCheckpoint
from ninfer.weights.source import open_source, random_drafter

from .building import build, building
from .flash import FLASH, FlashMtp, publish_flash
from .test_mixture_checkpoints import as_nvidia, formats, fused_shapes, in_bf16, in_fp8_blocks
from .test_real_checkpoints import Listing, config_of

HASH = "model.layers.1.ple.ple_embedding"
TABLE = f"{HASH}.ngram_embedding"
TOWER_PARAMETERS = 448_931_056


def hollow_table(folder):
    """NVIDIA's, as a file that takes no room."""
    header, size, scale = {}, 2500012 * 160, np.ones(1, DTYPES["BF16"]).tobytes()
    header[f"{TABLE}.weight_scale"] = {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}
    for index in range(128):
        offsets = [2 + index * size, 2 + (index + 1) * size]
        header[f"{TABLE}.shard_{index}.weight"] = {"dtype": "F8_E4M3", "shape": [2500012, 160], "data_offsets": offsets}
    text, path = json.dumps(header).encode(), folder / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + scale)
    os.truncate(path, path.stat().st_size + 128 * size)
    return map_tensors(folder)


def test_every_tensor_of_nvidias_build_is_used(test_data, tmp_path):
    config = config_of(test_data, "Qwen3.8-Flash-Next")
    with torch.device("meta"):
        own = {f"mtp.{name}": tuple(each.shape) for name, each in FlashMtp(config["text_config"]).state_dict().items()}
    shapes = fused_shapes(config["text_config"]) | own
    shapes = {name: shape for name, shape in shapes.items() if not re.search("multipliers|ngram_heads", name)}
    assert len(own) == 31 and sum(map(math.prod, shapes.values())) + TOWER_PARAMETERS == 179_999_981_424
    del shapes[f"{TABLE}.weight"]

    def layout(name, shape):
        return (in_bf16 if ".experts." not in name else in_fp8_blocks if name in own else as_nvidia)(name, shape)

    tensors = Listing(entry for item in shapes.items() for entry in layout(*item))
    tensors |= hollow_table(tmp_path)
    stored = sum(tensor.nbytes for tensor in tensors.values()) + 2 * TOWER_PARAMETERS
    assert len(tensors) > 298_000 and stored / 1e9 == pytest.approx(132.6, abs=0.05)
    with building(config, StoredCheckpoint(tensors, config), Format.FP8) as (model, loader):
        drafter = mtp.build(Config.of_text_model(config), loader, model, None)
    assert tensors.read == {name for name in tensors if not name.endswith("input_scale")}
    assert drafter.block.mlp.routed.first.down.format is Format.FP8_GROUPS
    assert (model.ngrams.table.entries, model.ngrams.table.shard_entries) == (320_001_536, 2_500_012)

    random = RandomCheckpoint.named("qwen3.8-flash-next:nvfp4")
    imitation, _ = build(random.config(), random)
    assert formats(imitation)[2:] == formats(model)[2:] and imitation.ngrams.hashing == model.ngrams.hashing


def test_the_random_model_has_the_published_hash_and_reads_as_much_as_the_real_one():
    checkpoint = RandomCheckpoint.named("qwen3.8-flash-next")
    with building(checkpoint.config(), checkpoint) as (model, loader):
        buffers = Arena(loader.arena.device)
    weights = sum(matrix.outputs * matrix.inputs for matrix in model.streamed)
    assert 2 * weights / 1e9 == pytest.approx(8.62, abs=0.005)
    assert 2 * weights < model.streamed_bytes < 2.02 * weights  # rows have scales, and tiles have padding
    assert model.blocks == len(model.mixtures) == 48
    assert model.ngrams.hashing.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert model.ngrams.table.nbytes / 1e9 == pytest.approx(51.2, abs=0.001)
    model.reserve_activations(buffers, 16384, 1, 1)
    assert buffers.nbytes < 1.6 * 2**30


def test_a_random_table_has_the_size_that_is_asked_for():
    source = open_source("random:tiny-flash:nvfp4:4gb")
    assert build(source.config, source.open_checkpoint())[0].ngrams.table.nbytes == pytest.approx(4e9, rel=0.001)
    for name, message in {"tiny:bf16:4gb": "has no n-gram table", "tiny-flash::4": "such as 4gb"}.items():
        with pytest.raises(ModelError, match=message):
            open_source(f"random:{name}")


@pytest.mark.parametrize("format", [Format.FP8, Format.INT8])
def test_rounding_at_load_spares_only_the_gates_the_router_and_the_indexer(format):
    source = open_source("random:tiny-flash")
    with building(source.config, source.open_checkpoint(), format) as (model, loader):
        block = mtp.build(Config.of_text_model(source.config), loader, model, Format.NVFP4).block
    spared = {matrix.outputs for matrix in model.streamed[1:] if matrix.format is not format}
    assert spared == {4, 2 * 16, 32 + 1, 5 * 128}  # the streams' gates, a and b, the router, the indexer
    assert {block.mlp.routed.first.down.format, block.fc_hidden.format, block.connections[0].up.format} == {
        Format.NVFP4
    }


def test_dflash_is_refused():
    source = open_source("random:tiny-flash")
    with building(source.config, source.open_checkpoint()) as (model, loader), pytest.raises(ModelError) as caught:
        dflash.build(random_drafter(source, "dflash"), loader, model, None)
    assert "this model has several; use --spec mtp" in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hc_count", 2),
        ("hc_lowrank", "low"),
        ("hidden_size", 8192),
        ("output_gate_type", "tanh"),
        ("indexer_n_heads", 8),
        ("indexer_kv_heads", 2),
        ("indexer_head_dim", 64),
        ("indexer_compress_ratio", 8),
        ("indexer_budget", 4096),
        ("indexer_budget", 30),
        ("indexer_budget", None),
        ("num_attention_heads", 17),
        ("ple_layer_ids", [1, 2]),
        ("ple_layer_ids", [0]),
        ("ple_layer_ids", 2),
        ("ngram_size", 4),
        ("heads_per_ngram", 9),
        ("ple_embed_dim", 128),
        ("ple_conv_kernel_size", 3),
        ("ngram_vocab_size_base", 10**30),
        ("seed", 0.5),
        ("eos_token_id", []),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(key, value):
    checkpoint = RandomCheckpoint.named("tiny-flash")
    with pytest.raises(ModelError, match=rf"config\.json.* {key}"):
        build(checkpoint.config()["text_config"] | {key: value}, checkpoint)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder whose table may be replaced, and the table's tensors."""
    folder = tmp_path_factory.mktemp("flash")
    publish_flash(folder)
    return folder, {name: tensor.clone() for name, tensor in load_file(folder / "table.safetensors").items()}


def table_with(published, changes):
    folder, tensors = published
    changed = tensors | {name: change(tensors.get(name)) for name, change in changes.items()}
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, folder / "table.safetensors")
    return build(FLASH, open_source(str(folder)).open_checkpoint())[0].ngrams.table


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{TABLE}.shard_1.weight", lambda _: None, "in 1 shards, but its hash needs .* a shard may be missing"),
        (f"{TABLE}.shard_0.weight", lambda _: None, "no tensor .*shard_0.weight"),
        (f"{TABLE}.shard_1.weight", lambda rows: rows[1:], "must have equal numbers of rows"),
        (f"{TABLE}.shard_1.weight", lambda rows: rows[:0], "shard_1.weight has the shape"),
        (f"{TABLE}.shard_1.weight", lambda rows: rows[0, 0], "shard_1.weight has the shape"),
        (f"{TABLE}.shard_1.weight", lambda rows: rows.bfloat16(), "shard_1.weight has the type bfloat16"),
        (f"{TABLE}.shard_0.weight", lambda rows: rows.float(), "shard_0.weight has the type float32"),
        (f"{TABLE}.shard_2.weight_scale", lambda _: torch.ones(7, 1), "shard_2.weight_scale has the shape"),
        (f"{TABLE}.weight_scale", lambda _: None, "no tensor .*ngram_embedding.weight_scale"),
        (f"{TABLE}.weight_scale", lambda scale: scale * torch.inf, "must be a positive number, not inf"),
        (f"{HASH}.ngram_heads_offsets", lambda offsets: offsets + 999, "its hash needs"),
        (f"{HASH}.ngram_heads_offsets", lambda offsets: offsets - 1, "offset is negative"),
        (f"{HASH}.ngram_heads_vocab_sizes", lambda sizes: sizes * 0, "size is not positive"),
        (f"{HASH}.layer_multipliers", lambda _: None, "no tensor .*layer_multipliers"),
        (f"{HASH}.layer_multipliers", lambda values: values.float(), "layer_multipliers has the type float32"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(published, name, change, message):
    with pytest.raises(ModelError, match=message):
        table_with(published, {name: change})


def test_a_shards_own_scale_comes_before_the_tables_under_either_name(published):
    shared = {f"{TABLE}.weight_scale": lambda _: None, f"{TABLE}.weight_scale_2": lambda _: torch.tensor(0.5)}
    table = table_with(published, shared | {f"{TABLE}.shard_1.weight_scale": lambda _: torch.tensor([2.0])})
    assert [shard.factor for shard in table.shards] == [0.5, 2, 0.5]
