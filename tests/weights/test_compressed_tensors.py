"""The library quantizes and packs, and its own decoding is the oracle."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ninfer.backend import ops
from ninfer.backend.device import Device
from ninfer.backend.memory import BF16, Arena
from ninfer.backend.program import Program
from ninfer.weights.checkpoint import StoredCheckpoint
from ninfer.weights.files import map_tensors
from ninfer.weights.loader import Loader

ROWS, INPUTS = 136, 512
SCHEMES = {
    "nvfp4": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    "fp8-tensor": {"type": "float", "strategy": "tensor"},
    "fp8-channel": {"type": "float", "strategy": "channel"},
    "fp8-block": {"type": "float", "strategy": "block", "block_structure": [128, 128]},
    "int8-unpacked": {"strategy": "channel", "symmetric": False},
    **{
        f"int{bits}-{group or 'channel'}-{'symmetric' if symmetric else 'zeros'}": {
            "num_bits": bits,
            "strategy": "group" if group else "channel",
            "group_size": group,
            "symmetric": symmetric,
        }
        for bits in (4, 8)
        for group in (32, 128, 256, None)
        for symmetric in (True, False)
    },
}


def written(folder, name):
    """Returns the library's BF16 values."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    generator, settings = torch.Generator().manual_seed(0), QuantizationArgs(**SCHEMES[name])
    shape = {"tensor": (1,), "block": (2, 4)}.get(settings.strategy, (ROWS, INPUTS // (settings.group_size or INPUTS)))
    # Far below FP16's normal numbers, and ranging widely.
    scales = (2 ** (12 * torch.rand(shape, generator=generator) - 24)).bfloat16()
    spread = 2 ** (settings.num_bits - 20)
    state = {"weight": (spread * torch.randn(ROWS, INPUTS, generator=generator)).bfloat16(), "weight_scale": scales}
    if not settings.symmetric:
        half = 2 ** (settings.num_bits - 1)
        state["weight_zero_point"] = torch.randint(-half, half, shape, generator=generator, dtype=torch.int8)
    if name == "nvfp4":
        state["weight_scale"] = (scales * 2**20).to(torch.float8_e4m3fn).float()
        state["weight_global_scale"] = torch.tensor([1234567.0])
    kind = "nvfp4-pack" if name == "nvfp4" else "naive" if "fp8" in name or "unpacked" in name else "pack"
    compressor = compressors.BaseCompressor.get_value_from_registry(f"{kind}-quantized")
    scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    tensors = compressor.compress(state, scheme)
    save_file({f"proj.{part}": tensor.contiguous() for part, tensor in tensors.items()}, folder / "model.safetensors")
    values = compressor.decompress(tensors, scheme)["weight"]
    assert values.dtype == torch.bfloat16
    return values.float().numpy()


def on_device(device, checkpoint):
    loader, arena = Loader(device, checkpoint), Arena(device)
    matrix = loader.linear("proj", ROWS, INPUTS)
    identity, out = arena.reserve((INPUTS, INPUTS), BF16), arena.reserve((INPUTS, ROWS), np.float32)
    program = Program(device)
    ops.linear(program, identity, [matrix], out)
    staging, scratch = arena.reserve((30_000,), np.uint8), arena.reserve((program.scratch_bytes,), np.uint8)
    arena.commit()
    loader.load(staging)
    identity.upload(np.eye(INPUTS))
    program = Program(device)
    ops.linear(program, identity, [matrix], out)
    program.finish(scratch).run()
    return out.download().T


@pytest.mark.parametrize("name", SCHEMES)
def test_our_values_are_the_librarys(tmp_path, backend, name):
    expected = written(tmp_path, name)
    checkpoint = StoredCheckpoint(map_tensors(tmp_path))
    stored = checkpoint.matrix("proj", ROWS, INPUTS)
    on_host = np.concatenate([stored.decode(0, 13), stored.decode(13, ROWS)])
    assert len(np.unique(expected)) > 100
    assert np.array_equal(on_host.astype(BF16), expected)
    with Device(backend) as device:
        assert np.array_equal(on_device(device, checkpoint).astype(BF16), expected)
