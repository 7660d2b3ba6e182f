"""Mixtures of experts through ninfer-convert and ninfer-perplexity."""

import json
import re

import pytest
import torch

from ninfer.cli import perplexity
from ninfer.convert import listing
from ninfer.convert.needs import Hollow
from ninfer.weights.checkpoint import StoredCheckpoint
from ninfer.weights.files import map_tensors
from tests.models.building import build
from tests.models.published_drafters import publish_mtp
from tests.weights.artifact.rig import small
from tests.weights.artifact.writer import write

from .models import QWEN, config_of, converted, decoded, matrix_shapes, relative_errors, run, tensors_of, write_model
from .test_output import through_transformers

EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
MIXTURE = {key: value for key, value in QWEN.items() if key != "intermediate_size"} | EXPERTS
MIXTURE["model_type"] = "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("fused"), MIXTURE, fused=True)
    publish_mtp(folder, MIXTURE)
    return folder


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """The same weights, but for MTP's."""
    return write_model(tmp_path_factory.mktemp("apart"), MIXTURE)


@pytest.mark.parametrize(("format", "bound"), [("nvfp4", 0.1), ("int4", 0.1), ("fp8", 0.03), ("int8", 0.01)])
def test_fused_experts_become_a_module_each(fused, apart, tmp_path, format, bound):
    out, shapes = converted(fused, format, tmp_path / "out"), matrix_shapes(apart)
    errors = relative_errors(decoded(out, shapes), decoded(apart, shapes))
    experts = {module for module in shapes if re.search(r"expert(s\.\d+)?\.", module)}
    assert len(experts) == 2 * 5 * 3 and all(0 < errors[module] < bound for module in experts)
    assert all(errors[module] == 0 for module in shapes if module.endswith("gate"))

    tensors, bank = tensors_of(out), tensors_of(fused)["mtp.layers.0.mlp.experts.gate_up_proj"]
    assert not [name for name, tensor in tensors.items() if "experts" in name and tensor.dim() > 2]
    assert torch.equal(tensors["mtp.layers.0.mlp.experts.2.up_proj.weight"], bank[2, 64:])

    groups = config_of(out)["quantization_config"]["config_groups"].values()
    targets = [pattern for group in groups for pattern in group["targets"]]
    targeted = {module for module in shapes if any(re.match(each[3:], module) for each in targets)}
    assert targeted == {module for module, error in errors.items() if error}
    assert sum("experts" in pattern for pattern in targets) == 3


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("format", ["fp8", "int4", "int8"])
def test_transformers_fuses_them_again(apart, tmp_path, format):
    out = converted(apart, format, tmp_path / "out", *["--group-size", 64] * (format == "int8"))
    experts, ours = through_transformers(out).model.layers[1].mlp.experts, decoded(out, matrix_shapes(apart))
    gate, up, down = (ours[f"model.layers.1.mlp.experts.2.{name}_proj"].bfloat16() for name in ("gate", "up", "down"))
    assert torch.equal(experts.gate_up_proj[2].bfloat16(), torch.cat([gate, up]))
    assert torch.equal(experts.down_proj[2].bfloat16(), down)


def test_inspection_counts_every_expert(fused, capsys):
    assert run("--inspect", fused, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["problem"] is None and report["memory"]["drafter"] == "mtp"
    assert report["parts"]["experts"] == {"BF16": 2 * 4 * 3 * 64 * 128 * 2}

    assert run("--inspect", "random:qwen3.6-35b-a3b:nvfp4", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["parts"]["experts"]["NVFP4"] == pytest.approx(40 * 256 * 3 * 512 * 2048 * 9 / 16)
    assert report["memory"]["kv_per_token"]["bf16"] == 22 << 10  # with MTP's layer


def test_headers_alone_give_the_same_layout(fused, apart):
    for tensors in map(map_tensors, (fused, apart)):
        checkpoints = StoredCheckpoint(tensors), Hollow(listing.of_tensors(tensors, MIXTURE))
        real, hollow = (build(MIXTURE, checkpoint)[1].arena.nbytes for checkpoint in checkpoints)
        assert real == hollow


def test_an_artifact_keeps_its_perplexity_when_converted(tmp_path, capsys):
    path = write(tmp_path / "model.ninfer", *small("qwen3_6_35b_a3b", ("mtp",), None, **EXPERTS)[:2])
    (tmp_path / "text.txt").write_text("The lighthouse keeper climbed the stairs each evening. " * 3)
    figures = []
    for model in (path, converted(path, "int8", tmp_path / "out")):
        capsys.readouterr()
        assert perplexity.main([str(model), "--device", "cpu", "--text", str(tmp_path / "text.txt"), "--json"]) == 0
        figures.append(json.loads(capsys.readouterr().out)["perplexity"])
    assert figures[1] == pytest.approx(figures[0], rel=0.02)
