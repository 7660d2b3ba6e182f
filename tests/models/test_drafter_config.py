from dataclasses import replace

import pytest

from ninfer.backend.operands import Format
from ninfer.errors import ModelError
from ninfer.models import dflash, mtp
from ninfer.models.config import Config
from ninfer.weights.source import open_source, random_drafter

from .building import build, building
from .driver import driving
from .published import publish
from .test_logits import LLAMA, QWEN3_5

TARGET = open_source("random:tiny")
DRAFTER = random_drafter(TARGET, "dflash2")


def build_dflash(source, quantize=None):
    with building(TARGET.config, TARGET.open_checkpoint()) as (target, loader):
        return dflash.build(source, loader, target, quantize)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "random:dflash2 is not a drafter"),
        ({"architectures": None}, "is not a drafter"),
        ({"hidden_size": 128}, "another model: its hidden_size is 128, but this model needs 64"),
        ({"vocab_size": 151936}, "its vocab_size is 151936, but this model needs 248320"),
        ({"num_target_layers": 64}, "its num_target_layers is 64, but this model needs 4"),
        ({"dflash_config": {"target_layer_ids": [0, 3]}}, r"target_layer_ids is \[0, 3\], but .* from 0 to 2"),
        ({"target_layer_ids": [-1]}, "target_layer_ids"),
        ({"target_layer_ids": []}, "target_layer_ids"),
        ({"target_layer_ids": "1"}, "target_layer_ids"),
        ({"mask_token_id": 248320}, "mask_token_id is 248320"),
        ({"mask_token_id": None}, "mask_token_id is missing"),
        ({"block_size": 1}, "block_size must be at least 2"),
        ({"input_embedding_scale": 8.0}, "the drafter random:dflash2: config.json: input_embedding_scale = 8.0"),
        ({"output_multiplier": 0.5}, "output_multiplier"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"conv_kernel_size": 4}, "conv_kernel_size"),
        ({"conv_group_size": 32}, "conv_group_size"),
        ({"selector_top_k": 32}, "selector_top_k"),
        ({"attention_bias": True}, "attention_bias"),
        ({"is_causal": "no"}, "is_causal"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"layer_types": None, "use_sliding_window": True}, "use_sliding_window"),
        ({"use_sliding_window": False}, "use_sliding_window"),
        ({"sliding_window": None}, "has no sliding_window"),
    ],
)
def test_a_drafter_that_cannot_be_used_is_refused_with_the_reason(change, message):
    with pytest.raises(ModelError, match=message):
        build_dflash(replace(DRAFTER, config=DRAFTER.config | change))


@pytest.mark.parametrize("config", [QWEN3_5 | {"mtp_num_hidden_layers": 1}, LLAMA])
def test_a_checkpoint_without_mtp_weights_is_refused(tmp_path, config):
    publish(tmp_path, config)
    target, loader = build(config, open_source(str(tmp_path)).open_checkpoint())
    assert not mtp.has_mtp(Config(config), loader)
    with pytest.raises(ModelError, match="has no MTP weights"):
        mtp.build(Config(config), loader, target, None)


@pytest.mark.parametrize(("key", "value"), [("mtp_num_hidden_layers", 2), ("mtp_use_dedicated_embeddings", True)])
def test_other_kinds_of_mtp_are_refused(key, value):
    config = TARGET.config["text_config"] | {key: value}
    target, loader = build(config, TARGET.open_checkpoint())
    with pytest.raises(ModelError, match=key):
        mtp.build(Config(config), loader, target, None)


@pytest.mark.parametrize("quantize", [None, Format.NVFP4])
def test_a_drafter_is_quantized_by_its_own_setting(quantize):
    with building(TARGET.config, TARGET.open_checkpoint(), Format.FP8) as (target, loader):
        own = mtp.build(Config.of_text_model(TARGET.config), loader, target, quantize).block
        other = dflash.build(DRAFTER, loader, target, quantize)
    layers = [own.attention, own.mlp, *other.layers]
    large = [own.fc, other.fc, *(matrix for layer in layers for matrix in (*layer.project, layer.out))]
    assert {matrix.format for matrix in large} == {quantize or Format.BF16}
    assert {other.additions.project.format, other.additions.successors.format} == {Format.BF16}


@pytest.mark.parametrize(("kind", "usual", "most"), [("mtp", 3, 7), ("dflash", 15, 15), ("dflash2", 7, 15)])
def test_random_drafters_have_ordinary_logits_at_their_widest(backend, kind, usual, most):
    source = "mtp" if kind == "mtp" else random_drafter(TARGET, kind)
    with driving(backend, "random:tiny", source, width=most + 1, quantize=Format.NVFP4, shortlist=True) as driver:
        drafter = driver.workspace.speculation.drafter
        assert (drafter.kind, drafter.usual_drafts, drafter.most_drafts) == (kind, usual, most)
        driver.admit(0, list(range(100_000, 100_020)))
        driver.prefill([20], [64])
        assert 0.5 < driver.draft([0], most).std() < 2
        assert len(driver.drafts(0)) == most
