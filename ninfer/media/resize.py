"""The last step for images and frames alike."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .content import PIECE, let_others_run

Pixels = NDArray[np.uint8]


def resize_into(out: Pixels, image: Image.Image, turn: Image.Transpose | None, *, width_first: bool = False) -> None:
    """`image` is RGB or RGBX, and `out` is [height, width, 3].

    Each of a resize's two passes rounds and clips. Pillow chooses their order, but torchvision, which transformers uses
    for every video, takes the width first.
    """
    height, width, _ = out.shape
    if turn is not None:
        image = image.transpose(turn)
    if width_first and image.width != width:
        image = image.resize((width, image.height), Image.Resampling.BICUBIC)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    # Pillow keeps the interpreter lock while it exports bytes.
    rows = max(1, PIECE // width)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height))).tobytes("raw", "RGB")
        out[top : top + rows] = np.frombuffer(strip, np.uint8).reshape(-1, width, 3)
        let_others_run()
