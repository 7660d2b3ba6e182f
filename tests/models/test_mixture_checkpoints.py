"""The published 35B-A3B builds without their weights, and checkpoints of mixtures that must be refused."""

import re

import numpy as np
import pytest

from ninfer.backend.operands import Format
from ninfer.errors import ModelError
from ninfer.models import mtp
from ninfer.models.config import Config
from ninfer.weights.checkpoint import StoredCheckpoint
from ninfer.weights.random_model import RandomCheckpoint

from .building import build, building
from .published import transformers_model
from .published_drafters import mtp_shapes
from .test_mixture_logits import SHALLOW
from .test_real_checkpoints import Listing, config_of

VISION_TENSORS = 333  # as in the 27B's list, whose tower differs only in the width of its output
LARGE = re.compile(r"(_proj|proj_qkv|proj_z)\.weight$")


def fused_shapes(config):
    """As transformers names them."""
    return {name: tuple(each.shape) for name, each in transformers_model(config, None, "meta").state_dict().items()}


def by_expert(name, shape):
    experts, fused, kind = name.partition(".experts.")
    if not fused:
        return [(name, shape)]
    halves = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    each = shape[1] // len(halves), shape[2]
    return [(f"{experts}.experts.{index}.{half}.weight", each) for index in range(shape[0]) for half in halves]


def in_bf16(name, shape):
    return [(name, "BF16", shape)]


def as_nvidia(name, shape):
    if name.startswith("mtp."):
        return in_bf16(name, shape)
    entries = []
    for part, size in by_expert(name, shape):
        if not LARGE.search(part) and part != "lm_head.weight":
            return in_bf16(name, shape)
        if ".mlp." in part or part == "lm_head.weight":
            entries += [(part, "U8", (size[0], size[1] // 2)), (f"{part}_scale", "F8_E4M3", (size[0], size[1] // 16))]
            entries += [(f"{part}_scale_2", "F32", ())]
        else:
            entries += [(part, "F8_E4M3", size), (f"{part}_scale", "F32", ())]
        entries += [(part.replace(".weight", ".input_scale"), "F32", ())]
    return entries


def in_fp8_blocks(name, shape):
    entries = []
    for part, size in by_expert(name, shape):
        if not LARGE.search(part):
            return in_bf16(name, shape)
        entries += [(part, "F8_E4M3", size), (f"{part}_scale_inv", "BF16", (size[0] // 128, size[1] // 128))]
    return entries


def formats(model):
    banks = [matrix for layer in model.mixtures for matrix in vars(layer.routed.first).values()]
    matrices = [model.embedding, model.head, *banks, *(matrix for layer in model.layers for matrix in layer.streamed)]
    return [(matrix.format, matrix.outputs, matrix.inputs) for matrix in matrices]


@pytest.mark.parametrize(
    ("published", "layout", "count", "imitation"),
    [
        ("Qwen3.5-35B-A3B", in_bf16, 1_045, "qwen3.5-35b-a3b"),
        ("nvidia-Qwen3.6-35B-A3B-NVFP4", as_nvidia, 124_468, "qwen3.6-35b-a3b:mixed"),
        ("Qwen3.5-35B-A3B", in_fp8_blocks, 64_196, None),
    ],
)
def test_every_tensor_of_a_published_build_is_used(test_data, published, layout, count, imitation):
    config = config_of(test_data, published)
    shapes = fused_shapes(config["text_config"]) | mtp_shapes(config["text_config"])
    entries = [entry for name, shape in shapes.items() for entry in layout(name, shape)]
    assert len(entries) + VISION_TENSORS == count

    tensors = Listing(entries)
    with building(config, StoredCheckpoint(tensors, config)) as (model, loader):
        mtp.build(Config.of_text_model(config), loader, model, None)
    assert tensors.read == {name for name in tensors if not name.endswith("input_scale")}
    if imitation:
        random = RandomCheckpoint.named(imitation)
        assert formats(build(random.config(), random)[0]) == formats(model)


@pytest.mark.parametrize(("format", "gigabytes"), [("bf16", 5.89), ("nvfp4", 1.69), ("mixed", 2.25)])
def test_the_random_35b_reads_as_much_for_a_token_as_the_real_one(format, gigabytes):
    checkpoint = RandomCheckpoint.named(f"qwen3.6-35b-a3b:{format}")
    model, _ = build(checkpoint.config(), checkpoint)
    experts = sum(layer.chosen * layer.routed.expert_bytes for layer in model.mixtures)
    assert (model.streamed_bytes + experts) / 1e9 == pytest.approx(gigabytes, rel=0.01)  # rows have scales too


def small_listing(layout=lambda name, shape: [(name, shape)]):
    return Listing((part, "BF16", size) for item in fused_shapes(SHALLOW).items() for part, size in layout(*item))


def test_rounding_at_load_spares_the_router():
    model, loader = build(SHALLOW, StoredCheckpoint(small_listing()), Format.INT4)
    layer = model.mixtures[0]
    assert [(matrix.format, matrix.outputs) for matrix in layer.project] == [(Format.BF16, 12)]
    experts = layer.routed.first, layer.shared
    assert {matrix.format for expert in experts for matrix in (expert.gate_up, expert.down)} == {Format.INT4}
    assert sum(loader.bytes_by_format.values()) == pytest.approx(loader.arena.nbytes, rel=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 513}, "num_experts = 513 is not supported; it must be at most 512"),
        ({"num_experts_per_tok": 12}, "num_experts_per_tok = 12 is not supported; it must be at most 11"),
        ({"num_experts": None}, "has no num_experts"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"mlp_only_layers": [1]}, "mlp_only_layers"),
        ({"moe_intermediate_size": 64}, r"experts.gate_up_proj has the shape \[11, 96, 160\]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, message):
    with pytest.raises(ModelError, match=message):
        build(SHALLOW | change, StoredCheckpoint(small_listing()))


def test_a_missing_expert_and_a_transposed_or_quantized_bank_are_named():
    tensors = small_listing(by_expert)
    del tensors["model.layers.1.mlp.experts.10.up_proj.weight"]
    with pytest.raises(ModelError, match=r"no tensor model.layers.1.mlp.experts.10.up_proj.weight"):
        build(SHALLOW, StoredCheckpoint(tensors))

    tensors, name = small_listing(), "model.layers.0.mlp.experts.down_proj"
    for bank, problem in [(tensors[name].swapaxes(1, 2), "shape"), (tensors[name].astype(np.uint8), "type")]:
        with pytest.raises(ModelError, match=f"{name} has the {problem}"):
            build(SHALLOW, StoredCheckpoint(tensors | {name: bank}))
