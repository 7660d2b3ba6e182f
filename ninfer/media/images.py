"""Still images, through Pillow. Of an animation, the first frame."""

import io
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, cast

import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ImageFile import ImageFile

from .content import PIECE, Collector, let_others_run
from .error import TOO_LARGE, MediaError
from .formats import identify
from .preprocessing import Layout, Rules, check_shape
from .resize import Pixels, resize_into

MAX_PIXELS = 1 << 27
_MOST_HEADER_READS = 20_000
_MOST_PNG_CHUNKS = 100_000
_MOST_GIF_BLOCKS = 1 << 20
_LARGEST_RUN_LENGTH_BMP = 1 << 22  # in pixels and in bytes; Pillow decodes those in Python
_MOST_JPEG_SCANS = 100  # each is a pass over the whole image; encoders write about ten
_LOADING = threading.Lock()  # a caller's image may load lazily, and be in a request twice

# Not Image.open, whose own bomb check is a global setting and a warning.
_READERS: dict[str, type[ImageFile]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}
_TURNS = {  # by EXIF orientation; from 5 on, the sides swap
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImagePlan:
    layout: Layout
    format: str
    orientation: int


def probe(data: bytes, rules: Rules) -> ImagePlan:
    """Decodes no pixel, but finds most truncation, so that a request fails before it is queued."""
    name = identify(data, "image")
    with _as_media_errors(name):
        exif = _check_png(data) if name == "PNG" else None
        image = _READERS[name](file := _Header(data))
        width, height = image.size
        _check_size(width, height)
        if name == "JPEG":
            _check_jpeg(data, file.tell())
        elif name == "GIF":
            _check_gif(data, image.tile[0].offset)
        elif name == "BMP":
            _check_bmp(data, image)
        orientation = _orientation(image, exif)
    if orientation >= 5:
        width, height = height, width
    new_height, new_width = rules.image_size(height, width)
    resizing = 4 * new_width * (height + new_height)
    working = width * height * _bytes_per_pixel(image, orientation) + resizing
    return ImagePlan(Layout(1, new_height, new_width, working), name, orientation)


def decode(data: bytes, plan: ImagePlan, out: Pixels) -> None:
    with _as_media_errors(plan.format):
        image = _as_rgb(_READERS[plan.format](io.BytesIO(data)))
        resize_into(out[0, 0], image, _TURNS.get(plan.orientation))


def serialize(image: object, into: Collector) -> None:
    """Writes a caller's Pillow image as a file, which then has a digest like any other."""
    if not isinstance(image, Image.Image):
        raise MediaError(f"it must be a URL, a path, bytes or a Pillow image, not {type(image).__name__}")
    with _as_media_errors("image"):
        _check_size(*image.size)
        with _LOADING:
            flat = _as_rgb(image).copy()
        turn = _TURNS.get(_orientation(image, None))
        (flat if turn is None else flat.transpose(turn)).save(cast(IO[bytes], _Sink(into)), "BMP")


class _Sink:
    def __init__(self, into: Collector) -> None:
        self._into = into

    def write(self, piece: bytes) -> None:
        self._into.add(piece)
        let_others_run()


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise MediaError(f"it has {width}x{height} pixels, and the limit is {MAX_PIXELS:,}", TOO_LARGE)
    check_shape(height, width)


@contextmanager
def _as_media_errors(name: str) -> Iterator[None]:
    try:
        yield
    except MediaError:
        raise
    except (Image.DecompressionBombError, MemoryError):
        raise MediaError(f"it has too many pixels; the limit is {MAX_PIXELS:,}", TOO_LARGE) from None
    except Exception as error:  # Pillow's parsers raise a dozen types
        raise MediaError(f"it is a corrupt or truncated {name} file: {error}") from None


class _Header(io.BytesIO):
    """Pillow parses headers in Python, and would spend minutes on millions of empty segments."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MOST_HEADER_READS:
            raise ValueError("its header does not end")
        return super().read(size)


def _check_png(data: bytes) -> bytes | None:
    """Checks every chunk's sum. Returns the EXIF, which Pillow would decode the pixels to look for."""
    view, at, exif = memoryview(data), 8, None
    for _ in range(_MOST_PNG_CHUNKS):
        length = int.from_bytes(view[at : at + 4])
        kind, end = data[at + 4 : at + 8], at + 8 + length
        if end + 4 > len(data):
            raise ValueError("it ends early")
        if kind == b"IEND":
            return exif
        if zlib.crc32(view[at + 4 : end]) != int.from_bytes(view[end : end + 4]):
            raise ValueError("a checksum is wrong")
        if kind == b"eXIf":
            exif = data[at + 8 : end]
        at = end + 4
    raise ValueError("it has too many chunks")


def _check_jpeg(data: bytes, start: int) -> None:
    """From the first scan on, 0xFF is escaped everywhere but in markers."""
    scans = 1
    for at in range(start, len(data), PIECE):
        end = data.find(b"\xff\xd9", at, at + PIECE + 1)
        scans += data.count(b"\xff\xda", at, at + PIECE + 1 if end < 0 else end)
        if scans > _MOST_JPEG_SCANS:
            raise ValueError("it has too many scans")
        if end >= 0:
            return
        let_others_run()
    raise ValueError("it ends early")


def _check_gif(data: bytes, at: int) -> None:
    """A frame is a chain of blocks, each with its length in front."""
    for block in range(_MOST_GIF_BLOCKS):
        if at >= len(data):
            raise ValueError("it ends early")
        if not data[at]:
            return
        at += 1 + data[at]
        if block % 4096 == 4095:
            let_others_run()
    raise ValueError("it has too many blocks")


def _check_bmp(data: bytes, image: ImageFile) -> None:
    decoder, _, start, arguments = image.tile[0]
    if decoder != "raw":
        if max(len(data), image.width * image.height) > _LARGEST_RUN_LENGTH_BMP:
            raise MediaError("it is too large for a run-length encoded BMP; send it as PNG", TOO_LARGE)
    elif isinstance(arguments, tuple) and start + arguments[1] * image.height > len(data) + 3:  # less a row's padding
        raise ValueError("it ends early")


def _orientation(image: Image.Image, exif: bytes | None) -> int:
    if exif:
        image.info["exif"] = exif
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # the PNG class's override decodes
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return 1  # viewers show such a picture as it is stored
    return value if isinstance(value, int) and value in _TURNS else 1


def _bytes_per_pixel(image: Image.Image, orientation: int) -> int:
    """The most that is held at once, of the decoder's buffers and of copies, which have 4 bytes a pixel."""
    if image.format == "WEBP":
        return 20
    if image.has_transparency_data or image.mode.startswith("I") or image.info.get("progressive"):
        return 12
    return 4 if image.mode == "RGB" and orientation == 1 else 8


def _as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode.startswith("I"):
        image = _high_bytes(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Dropping the alpha would lose a black drawing on a clear ground, whose hidden colour is usually black too.
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _high_bytes(image: Image.Image) -> Image.Image:
    """Pillow does this for 16-bit colour, but clips 16-bit grey to white."""
    width, height = image.size
    grey, rows = np.empty((height, width), np.uint8), max(1, PIECE // width)
    for top in range(0, height, rows):
        strip = np.asarray(image.crop((0, top, width, min(top + rows, height))))
        grey[top : top + rows] = np.where(strip == image.info.get("transparency", -1), 255, strip >> 8)
    return Image.fromarray(grey)
