"""The trained model gives its expected answers in every weight format."""

import json

import pytest
from safetensors.torch import load_file, save_file

from ninfer.engine.request import Sampling, TokenRequest
from tests.engine.serving import generate, start

from .published import GROUPED_LAYOUTS, declared, encoding_of


@pytest.fixture
def trained(test_data):
    return test_data / "models/tiny-qwen3.5"


def assert_answers(trained, model, backend, **options):
    with start(model, backend, max_context=2048, **options) as core:
        for case in json.loads((trained / "expected.json").read_text())["cases"]:
            request = TokenRequest(case["prompt_ids"], Sampling(), len(case["output_ids"]))
            assert generate(core, request)[0].tokens == case["output_ids"]


@pytest.mark.parametrize("layout", ["fp16", "nvidia", "unsloth", *GROUPED_LAYOUTS])
def test_as_published(trained, tmp_path, backend, layout):
    tensors = {}
    for shard in trained.glob("*.safetensors"):
        for name, weight in load_file(shard).items():
            if weight.dim() == 2 and "visual" not in name:
                module = name.removesuffix(".weight")
                parts, _ = encoding_of(module, layout)(weight.float())
                tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            else:
                tensors[name] = weight
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((trained / "config.json").read_text()) | declared(layout)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_answers(trained, tmp_path, backend)
    if layout == "unsloth":  # whose head is FP8 already
        assert_answers(trained, tmp_path, backend, quantize_head="int4")


@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4", "fp8"])
def test_rounded_at_load_with_the_embedding_on_the_host(trained, backend, format):
    options = dict.fromkeys(("quantize", "quantize_head", "quantize_embedding"), format)
    assert_answers(trained, trained, backend, embedding_memory="host", **options)
