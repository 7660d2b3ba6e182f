"""Small checkpoints to convert, and ways to read a result."""

import json

import torch
from safetensors.torch import load_file, save_file

from ninfer.cli.convert import main
from ninfer.weights.matrices import Stacked
from ninfer.weights.source import open_source
from tests.models.published import publish

FORMATS = ["nvfp4", "fp8", "int4", "int8"]
QWEN = {
    "model_type": "qwen3_5_text",
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25},
}
# Groups of 128 divide neither width, and those of 64 only one.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 192,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}


def write_model(folder, config, layout="bf16", **options):
    folder.mkdir(exist_ok=True)
    publish(folder, config, layout, **options)
    return folder


def run(*words):
    return main([str(word) for word in words])


def converted(model, format, out, *flags, device="cpu"):
    assert run(model, "--quantize", format, "--out", out, "--device", device, "--threads", 1, *flags) == 0
    return out


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edited(model, folder, edit):
    """A copy of `model` whose tensors `edit` has changed."""
    tensors = {name: tensor.clone() for name, tensor in tensors_of(model).items()}
    edit(tensors)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    return folder


def decoded(model, shapes):
    """What NInfer takes these modules' matrices to be. A vision tower stays in BF16, so it is left out."""
    shapes = {module: shape for module, shape in shapes.items() if ".visual." not in module}
    checkpoint = open_source(str(model)).open_checkpoint()
    matrices = {module: Stacked.of(checkpoint.matrix(module, *shape), shape[0]) for module, shape in shapes.items()}
    return {module: torch.from_numpy(matrix.decode(0, matrix.rows)) for module, matrix in matrices.items()}


def matrix_shapes(model):
    """Of an unquantized checkpoint."""
    return {name.removesuffix(".weight"): tuple(t.shape) for name, t in tensors_of(model).items() if t.dim() == 2}


def relative_errors(values, originals):
    return {module: float((values[module] - exact).norm() / exact.norm()) for module, exact in originals.items()}
