"""The ops of a vision tower."""

from functools import partial

import numpy as np

from ...backend import vision_ops
from ...backend.vision_ops import PATCH_HEAD_SIZES, Activation, Affine, Grid, LayerNorm, Patching
from ..compare import FP32, rounded
from ..rig import EPS, Check, Rig
from ..weights import ENCODINGS, random_matrix
from . import attention


def patches(rig: Rig) -> None:
    patching = Patching(16, 2, (0.0078, 0.008, 0.0075), (-1, -0.9, -1.1))
    for frames in (1, 2):
        pixels = rig.normal(2, frames, 64, 96, 3, dtype=np.uint8)
        out, residual = rig.blank(48, patching.values), rig.blank(48, 144, dtype=np.float32)
        rig.run(vision_ops.patches, pixels, patching, rig.floats(12, 12, 144), out, residual)
        rig.expect(f"{frames} frames: patches", out, FP32)
        rig.expect(f"{frames} frames: places", residual, FP32)


def affine(rig: Rig) -> None:
    """A GPU rounds the products, whichever matmul makes them."""
    for rows, width in ((21, 1296), (388, 264)):
        layer = Affine(random_matrix(rig, ENCODINGS["BF16"], width, 272), rig.floats(width, deviation=0.5))
        x, out, residual = rig.normal(rows, 272), rig.blank(rows, width), rig.floats(rows, width)
        for activation in Activation:
            rig.run(vision_ops.affine, x, layer, out, activation)
            rig.expect(f"{rows} rows, {activation.name}", out, rounded(1))
        rig.run(vision_ops.add_affine, x, layer, residual, LayerNorm(rig.weights(width), rig.floats(width), EPS), out)
        rig.expect(f"{rows} rows, residual", residual, rounded(1))
        rig.expect(f"{rows} rows, LayerNorm", out, rounded(1))


def patch_attention(size: int, rig: Rig) -> None:
    for grid in (Grid(3, 6, 10), Grid(1, 30, 38)):
        projected, out = rig.normal(grid.patches, 3 * 2 * size), rig.blank(grid.patches, 2 * size)
        rig.run(vision_ops.patch_attention, grid, projected, rig.frequencies(size // 4), out)
        rig.expect(f"{grid.patches} patches", out.view((grid.patches, 2, size)), attention.BOUND)


CHECKS = [
    Check("patches", patches),
    Check("affine layers", affine),
    *(Check(f"patch attention, heads of {size}", partial(patch_attention, size)) for size in PATCH_HEAD_SIZES),
]
