"""Flash-Next's artifact: a small one against transformers, and the official one as hollow files of its real size."""

import json
import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

from ninfer.backend.operands import Format
from ninfer.models import vision
from ninfer.weights.artifact.container import Artifact, Payload
from ninfer.weights.source import open_source
from tests.models.flash import SEPARATOR, FlashMtp, settings_of
from tests.models.published import loaded_model
from tests.models.test_flash_logits import compare, driving, text_of

from . import flash_inventory, recipes
from .flash_inventory import FlashInventory, flash_config
from .rig import object_of, planning, refusal
from .writer import directory_of, encode_model, split, write, write_hollow

SMALL = flash_config(
    *(128, 4, (2, 1), (1, 2)),
    vocab_size=512,
    num_experts=3,
    num_experts_per_tok=2,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=64,
    hc_lowrank=32,
    indexer_budget=20,
    ple_embed_dim=512,
    split_ngram_parts=4,
    ple_shard_shape=[1024, 32],
    eos_token_id=SEPARATOR,
)
AS_PUBLISHED = SMALL | {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "rope_parameters": SMALL["rope_parameters"] | {"rope_type": "default"},
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 211,
}
TABLE = "text/layers/1/ple/table"


def hash_constants(config):
    state = Qwen4ExpTextNGramEmbedding(settings_of(config), config["ple_embed_dim"], 1).state_dict()
    return {name: tensor for name, tensor in state.items() if name != "ngram_embedding.weight"}


@pytest.fixture(scope="module")
def small():
    """The directory, the payload, and the values of the decoder's and of MTP's tensors."""
    inventory, constants = (
        FlashInventory({"text": SMALL, "mtp": {}}, flash_inventory.FORMATS),
        hash_constants(AS_PUBLISHED),
    )
    resources = {"ple_hash_controls": torch.cat(list(constants.values())).numpy().tobytes()}
    directory, payload, values = encode_model(inventory, resources, recipes.random_sources(inventory))
    state = {name: torch.from_numpy(tensor) for name, tensor in values.items()}
    own = {name.removeprefix("mtp."): state.pop(name) for name in list(state) if name.startswith("mtp.")}
    return directory, payload, state | {f"model.layers.1.ple.ple_embedding.{n}": t for n, t in constants.items()}, own


def test_logits_agree_where_files_end_inside_the_table_and_a_bank(small, tmp_path, backend):
    directory, payload, state, _ = small
    inside = (f"{TABLE}/1", 5000), ("text/layers/2/moe/gate_up", 20_001)
    cuts = [object_of(directory, id)["offset"] + offset for id, offset in inside]
    path = write(tmp_path / "next.ninfer", split(directory, "next.ninfer", cuts), payload)
    compare(path, backend, partial(loaded_model, AS_PUBLISHED, state))


def test_mtp_has_the_tensors_of_the_checkpoint(small, tmp_path):
    directory, payload, _, own = small
    checkpoint = open_source(str(write(tmp_path / "next.ninfer", directory, payload))).open_checkpoint()
    assert own.keys() == FlashMtp(AS_PUBLISHED).state_dict().keys()
    for name, tensor in own.items():
        flat = tensor.numpy().reshape(-1, tensor.shape[-1]) if tensor.dim() > 1 else tensor.numpy()
        assert np.array_equal(checkpoint.array(f"mtp.{name}", flat.shape), flat), name


def test_mtps_fp8_experts_are_rounded_again_for_four_bits(small, tmp_path, backend):
    path, logits = write(tmp_path / "next.ninfer", *small[:2]), {}
    for quantize, format in {"none": Format.FP8_GROUPS, "fp8": Format.FP8_GROUPS, "nvfp4": Format.NVFP4}.items():
        with driving(path, backend, 1, spec="mtp", draft_quantize=quantize) as driver:
            assert driver.workspace.speculation.drafter.block.mlp.routed.first.down.format is format
            driver.admit(0, text_of(30))
            driver.prefill([30], [30])
            logits[quantize] = driver.draft([0], 1).ravel()
    assert np.corrcoef(logits["none"], logits["nvfp4"])[0, 1] > 0.95


def test_a_damaged_table_or_hash_is_named(small, tmp_path):
    def refused(change):
        directory, payload = json.loads(json.dumps(small[0])), bytearray(small[1])
        change(directory, payload)
        return refusal(write(tmp_path / "next.ninfer", directory, payload))

    def zero_a_divisor(directory, payload):
        shard = object_of(directory, f"{TABLE}/2")
        payload[shard["offset"] + shard["bytes"] - 4 : shard["offset"] + shard["bytes"]] = bytes(4)

    def negate_a_size(_, payload):
        payload[31] = 0xFF

    assert "has a divisor that is not a positive number" in refused(zero_a_divisor)
    assert "size is not positive" in refused(negate_a_size)
    assert "a shard may be missing" in refused(lambda directory, _: directory["bindings"][TABLE]["parts"].pop())
    assert "ple_hash_controls" in refused(lambda directory, _: directory["components"]["text"]["resources"].clear())


def test_the_official_artifact_is_the_manifests_and_is_all_used(test_data, tmp_path, monkeypatch):
    manifest = json.loads((test_data / "data/ninfer/manifests/qwen3_8_flash_next.json").read_text())
    sizes = np.full(16, 20_000_003)
    constants = np.r_[1, 3, 5, sizes, sizes.cumsum() - sizes].tobytes()
    listed = directory_of(flash_inventory.official(), {"ple_hash_controls": constants})
    path = tmp_path / "next.ninfer"
    write_hollow(path, split(listed, path.name, [32 * 10**9, 64 * 10**9, 96 * 10**9]), payload=constants)
    tensors = [item for item in Artifact.open(path).directory.objects.values() if item.shape is not None]
    assert Counter(tensor.format for tensor in tensors) == manifest["object_counts_by_format"]
    # The rest is the tokenizer and the other resources.
    assert 0 < manifest["artifact"]["payload_bytes"] - listed["files"][0]["payload_bytes"] < 16e6

    used, require, source = set(), Payload.require, open_source(str(path))
    monkeypatch.setattr(Payload, "require", lambda self, item, why: used.add(item.id) or require(self, item, why))
    with planning(path, draft_quantize="none") as (model, strategy, loader):
        vision.build(source, loader)
    assert used >= {tensor.id for tensor in tensors}
    assert sum(map(math.prod, source.tensor_shapes().values())) == 179_999_981_424
    assert model.layers[2] is model.ngrams and model.ngrams.table.entries == 320_001_536
    assert [(each.format, each.outputs) for each in model.layers[7].project] == [
        (Format.INT8, 12288),
        (Format.BF16, 1664),
    ]
    assert strategy.speculation.drafter.block.mlp.routed.first.down.format is Format.FP8_GROUPS
