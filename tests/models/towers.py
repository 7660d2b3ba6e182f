"""Random vision towers as they are published, and two ways to run one: NInfer's, and that of transformers."""

import json
from contextlib import contextmanager

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import Qwen3_5VisionConfig, Qwen3_5VisionModel
from transformers.initialization import no_init_weights

from ninfer.backend.device import Device
from ninfer.backend.memory import BF16, Arena
from ninfer.models import vision
from ninfer.weights.loader import Loader
from ninfer.weights.source import open_source

from .published import encoding_of

ROOT = "model.visual."
SMALL_TOWER = {
    "depth": 3,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 560,
    "out_hidden_size": 160,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 49,
}
REAL_TOWER = SMALL_TOWER | {
    "depth": 27,
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "out_hidden_size": 5120,
    "num_position_embeddings": 2304,
}


def transformers_tower(config, values, dtype, device="cpu"):
    with torch.device(device), no_init_weights():
        model = Qwen3_5VisionModel._from_config(Qwen3_5VisionConfig(**config), dtype=dtype)
    if values:
        model.load_state_dict(values)
    return model.eval()


def random_tower(config, layout="bf16", device="cpu"):
    """A checkpoint's tensors, and the state dict that they stand for."""
    generator, tensors, values = torch.Generator(device).manual_seed(0), {}, {}
    for name, parameter in transformers_tower(config, None, torch.float32, "meta").state_dict().items():
        weight = torch.randn(parameter.shape, generator=generator, device=device)
        if weight.dim() == 1:
            weight = 0.3 * weight + ("norm" in name and name.endswith("weight"))
        elif "pos_embed" not in name:
            weight *= weight[0].numel() ** -0.5
        parts, values[name] = {"weight": weight.bfloat16()}, weight.bfloat16().float()
        module, _, part = name.rpartition(".")
        if part == "bias":
            parts = {part: parts["weight"]}
        elif weight.dim() == 2 and module != "pos_embed":
            parts, values[name] = encoding_of(module, layout)(values[name])
        tensors |= {f"{ROOT}{module}.{part}": tensor.cpu() for part, tensor in parts.items()}
    return tensors, values


def publish_tower(folder, config, tensors, model_type="qwen3_5"):
    """Without a decoder."""
    save_file(tensors, folder / "model.safetensors")
    text = {"hidden_size": config["out_hidden_size"]}
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, "text_config": text, "vision_config": config})
    )
    return folder


def random_pixels(pictures, frames, height, width):
    """Noise over coarse blobs, so that patches differ in more than their detail."""
    rng = np.random.default_rng([pictures, frames, height, width])
    blobs = rng.integers(0, 192, (pictures, frames, height // 16, width // 16, 3), np.uint8).repeat(16, 2).repeat(16, 3)
    return blobs + rng.integers(0, 64, blobs.shape, np.uint8)


def patches_of(pixels, mean=0.5, deviation=0.5, size=16):
    """The pixel_values and the grid that the processor of transformers gives."""
    pictures, frames, height, width, _ = pixels.shape
    values = ((pixels / np.float32(255) - np.float32(mean)) / np.float32(deviation)).repeat(2 // frames, axis=1)
    blocks = values.reshape(pictures, 2, height // size // 2, 2, size, width // size // 2, 2, size, 3)
    patches = blocks.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 6 * size * size)
    return torch.from_numpy(patches), torch.tensor([[pictures, height // size, width // size]])


@torch.no_grad()
def oracle_features(model, patches, grid):
    return model(patches.to(model.device), grid.to(model.device)).pooler_output.float().cpu().numpy()


@contextmanager
def loaded_tower(backend, model, quantize=None, **options):
    source = open_source(str(model))
    with Device(backend, **options) as device:
        loader = Loader(device, source.open_checkpoint(), quantize)
        tower = vision.build(source, loader)
        loader.load(poisoned(device, (32 << 20,)))
        yield tower


def poisoned(device, shape, dtype=np.uint8, *, mapped=False):
    arena = Arena(device, mapped=mapped)
    tensor = arena.reserve(shape, dtype)
    arena.commit()
    tensor.fill_bytes(0xFF)
    return tensor


def features_of(tower, pixels, lent=None, *, mapped=False):
    device, grid = tower.places.arena.device, tower.config.patching.grid_of(pixels.shape)
    buffers = tower.borrow(grid, pixels.shape[1], lent or [poisoned(device, (tower.working_bytes(grid),))])
    features = poisoned(device, (grid.patches // 4, tower.config.outputs), BF16, mapped=mapped)
    buffers.pixels.upload(pixels)
    tower.encode(buffers, features)
    return features.download().astype(np.float32)
