"""The ops of a vision tower, with their operands. ninfer_vision.h says what they compute."""

import enum
from dataclasses import dataclass

from .library import constants
from .memory import Tensor
from .operands import Fields, Matrix
from .program import Program

PATCH_BLOCK: int = constants.NINFER_PATCH_BLOCK
PATCH_HEAD_SIZES = (64, 72)


class Activation(enum.IntEnum):
    IDENTITY = constants.NINFER_IDENTITY
    GELU = constants.NINFER_GELU
    GELU_TANH = constants.NINFER_GELU_TANH


@dataclass(frozen=True)
class Grid:
    """Pictures of one size, in patches."""

    pictures: int
    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.pictures * self.rows * self.columns


@dataclass(frozen=True)
class Patching:
    """How pixels become a patch's values: pixel * scale + offset, by channel."""

    size: int
    frames: int
    scale: tuple[float, ...]
    offset: tuple[float, ...]

    @property
    def values(self) -> int:
        return 3 * self.frames * self.size**2

    def grid_of(self, pixels: tuple[int, ...]) -> Grid:
        """From the shape [pictures, frames, height, width, 3]."""
        pictures, _, height, width, channels = pixels
        assert channels == 3 and height % self.size == width % self.size == 0, f"{pixels} is not made of patches"
        return Grid(pictures, height // self.size, width // self.size)


@dataclass(frozen=True)
class Affine:
    weight: Matrix
    bias: Tensor  # float32


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor  # float32, like the bias
    bias: Tensor
    eps: float


def patches(
    program: Program, pixels: Tensor, patching: Patching, places: Tensor, out: Tensor, residual: Tensor
) -> None:
    """`pixels` is uint8 [pictures, frames or 1, height, width, 3], and `places` is FP32 [side, side, width]."""
    grid, (side, _, width) = patching.grid_of(pixels.shape), places.shape
    assert out.shape == (grid.patches, patching.values), "the patches do not fit the pictures"
    assert residual.shape == (grid.patches, width), "the residual stream does not fit the pictures"
    program.record(
        "NinferPatches",
        grid=vars(grid),
        pixels=pixels.pointer,
        patch_size=patching.size,
        frames=patching.frames,
        given_frames=pixels.shape[1],
        scale=patching.scale,
        offset=patching.offset,
        patches=out.pointer,
        places=places.pointer,
        places_side=side,
        width=width,
        residual=residual.pointer,
    )


def _affine_fields(x: Tensor, layer: Affine, out: Tensor) -> Fields:
    rows, inputs = x.shape
    assert inputs == layer.weight.inputs, "the activations do not fit the matrix"
    assert out.shape == (rows, layer.weight.outputs), "the output does not fit the matrix"
    return {
        "x": x.pointer,
        "rows": rows,
        "weight": layer.weight.fields(),
        "bias": layer.bias.pointer,
        "out": out.pointer,
    }


def affine(
    program: Program, x: Tensor, layer: Affine, out: Tensor, activation: Activation = Activation.IDENTITY
) -> None:
    program.record("NinferAffine", **_affine_fields(x, layer, out), activation=activation)


def add_affine(program: Program, x: Tensor, layer: Affine, residual: Tensor, norm: LayerNorm, out: Tensor) -> None:
    """Adds to the FP32 residual stream, and writes its norm to `out`."""
    assert residual.shape == out.shape, "the residual stream does not fit the matrix"
    program.record(
        "NinferAffine",
        **_affine_fields(x, layer, out),
        activation=constants.NINFER_ADD_LAYER_NORM,
        residual=residual.pointer,
        norm_weight=norm.weight.pointer,
        norm_bias=norm.bias.pointer,
        eps=norm.eps,
    )


def patch_attention(program: Program, grid: Grid, projected: Tensor, frequencies: Tensor, out: Tensor) -> None:
    """A head has four dimensions for each of the FP32 `frequencies`."""
    head_size, (rows, width) = 4 * frequencies.shape[0], out.shape
    assert rows == grid.patches and width % head_size == 0, "the output does not fit the grid and the heads"
    assert projected.shape == (rows, 3 * width), "the projection does not fit the output"
    program.record(
        "NinferPatchAttention",
        grid=vars(grid),
        projected=projected.pointer,
        heads=width // head_size,
        head_size=head_size,
        frequencies=frequencies.pointer,
        out=out.pointer,
    )
