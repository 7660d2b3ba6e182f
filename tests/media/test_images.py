"""Images as people have them, and bad ones."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from ninfer.media import MediaError

from .samples import corners, decoded, noise, opened, png, png_chunk, quarters, refusal, saved

FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]
PICTURE = quarters()  # needs no resizing


def shown(library, data):
    pixels = decoded(library, data)
    assert pixels.shape[:2] == (1, 1) and pixels.dtype == np.uint8
    return pixels[0, 0]


@pytest.mark.parametrize(
    ("format", "mode", "options", "error"),
    [
        *[(format, "RGB", {}, 0) for format in ("PNG", "GIF", "BMP")],
        *[(format, "P", {}, 0) for format in ("PNG", "GIF", "BMP")],
        ("WEBP", "RGB", {"lossless": True}, 0),
        ("WEBP", "RGB", {}, 3),
        ("JPEG", "RGB", {}, 3),
        ("JPEG", "RGB", {"progressive": True}, 3),
        ("JPEG", "CMYK", {}, 3),
        ("BMP", "RGBA", {}, 0),
    ],
)
def test_colour(library, format, mode, options, error):
    data = saved(Image.fromarray(PICTURE).convert(mode), format, **options)
    assert np.abs(corners(shown(library, data)) - corners(PICTURE)).max() <= error


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "BMP"])
def test_grey_and_bilevel(library, format):
    grey = PICTURE[..., 0] // 2
    assert (corners(shown(library, saved(grey, format))) == corners(grey)[..., None]).all()
    assert (corners(shown(library, saved(grey > 0, format))) == 255 * corners(grey > 0)[..., None]).all()


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (2, 3)])
def test_sixteen_bits_are_scaled_and_not_clipped(library, colour_type, channels):
    high = noise(256, 256, channels)
    rows = b"".join(b"\0" + row.tobytes() for row in np.stack([high, noise(256, 256, channels, 1)], -1))
    assert (shown(library, png(256, 256, 16, colour_type, rows)) == high).all()


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA")])
def test_alpha_is_laid_on_white(library, format, mode):
    layer = np.zeros((256, 256, 4), np.uint8)
    layer[..., 3] = np.arange(256)
    data = saved(Image.fromarray(layer).convert(mode), format, lossless=True)
    assert (shown(library, data) == 255 - layer[..., 3:]).all()


@pytest.mark.parametrize(
    ("format", "mode", "key"), [("PNG", "P", 0), ("GIF", "P", 0), ("PNG", "RGB", (0, 0, 0)), ("PNG", "I;16", 0)]
)
def test_a_transparent_colour_is_white(library, format, mode, key):
    assert (shown(library, saved(Image.new(mode, (256, 256)), format, transparency=key)) == 255).all()


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_is_its_first_frame(library, format):
    data = saved(PICTURE, format, save_all=True, append_images=[Image.fromarray(255 - PICTURE)])
    assert np.abs(corners(shown(library, data)) - corners(PICTURE)).max() <= 3


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


UPRIGHT = {  # from the standard's words: which side of the scene the first row and the first column are
    1: PICTURE,
    2: PICTURE[:, ::-1],
    3: PICTURE[::-1, ::-1],
    4: PICTURE[::-1],
    5: PICTURE.swapaxes(0, 1),
    6: PICTURE.swapaxes(0, 1)[:, ::-1],
    7: PICTURE.swapaxes(0, 1)[::-1, ::-1],
    8: PICTURE.swapaxes(0, 1)[::-1],
    9: PICTURE,
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation(library, format):
    for orientation, upright in UPRIGHT.items():
        pixels = shown(library, saved(PICTURE, format, exif=exif_of(orientation)))
        assert pixels.shape == upright.shape
        assert np.abs(corners(pixels) - corners(upright)).max() <= 3


def test_exif_after_the_pixels_counts_and_broken_exif_does_not(library):
    plain = saved(PICTURE)
    for exif, orientation in ((exif_of(6)[6:], 6), (b"nonsense", 1)):
        assert (shown(library, plain[:-12] + png_chunk(b"eXIf", exif) + plain[-12:]) == UPRIGHT[orientation]).all()


def test_a_motion_photos_trailer_is_ignored(library):
    assert opened(library, saved(PICTURE, "JPEG") + b"\xff\xda" * 1000).grid == (1, 16, 20)


def test_a_pillow_image_is_taken_as_its_file_would_be(library):
    data = saved(noise(100, 150, 4), exif=exif_of(6))
    assert (decoded(library, Image.open(io.BytesIO(data))) == decoded(library, data)).all()
    assert "not int" in refusal(library, 7)


@pytest.mark.parametrize("format", FORMATS)
def test_opening_decodes_nothing(library, format, monkeypatch):
    data = saved(PICTURE, format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert opened(library, data).tokens == 80


@pytest.mark.parametrize("format", FORMATS)
def test_truncation_is_found_on_opening(library, format):
    data = saved(noise(64, 64), format)
    for size in (20, len(data) // 2, len(data) - 30):
        assert "invalid_media: it is a corrupt or truncated" in refusal(library, data[:size])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_gives_pixels_or_a_media_error(library_with, format):
    library, random = library_with(image_tokens=4, live_capacity=1 << 24), np.random.default_rng(0)
    good, refused = np.frombuffer(saved(noise(24, 24), format, exif=exif_of(6)), np.uint8), 0
    for _ in range(100):
        data = good.copy()
        data[random.integers(0, 200, 3)] = random.integers(0, 256, 3)
        try:
            assert decoded(library, data.tobytes()).size <= 4 * 1024 * 3
        except MediaError:
            refused += 1
    assert refused


def test_damage_that_only_decoding_finds(library):
    media = opened(library, png(64, 64, 8, 0, b"\x09" * 65 * 64))  # there is no filter 9
    with pytest.raises(MediaError, match="corrupt or truncated PNG"):
        media.pixels().result()


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"%PDF-1.7", "PDF"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"\0\0\0\x18ftypisom", "MP4"),
        (saved(PICTURE, "TIFF"), "TIFF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "unknown"),  # for which Pillow would run Ghostscript
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_types_are_named(library, data, name):
    assert refusal(library, data).startswith(f"invalid_media: its type is {name}, and an image must be PNG")


def claiming(format, width, height):
    """A tiny file whose header gives this size."""
    if format == "PNG":
        return png(width, height, 8, 2, b"\0")
    data = bytearray(saved(noise(8, 8), format, lossless=True))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    elif format == "WEBP":
        struct.pack_into("<I", data, 21, (width - 1) | (height - 1) << 14)
    else:
        struct.pack_into(*{"GIF": ("<HH", data, 6), "BMP": ("<ii", data, 18)}[format], width, height)
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
def test_bombs_and_absurd_ratios_are_refused_from_the_header(library, format):
    assert re.fullmatch(
        "media_budget_exceeded: .* limit is 134,217,728", refusal(library, claiming(format, 16000, 16000))
    )
    assert "aspect ratio is over 200 to 1: its size is 16000x8" in refusal(library, claiming(format, 16000, 8))


def test_run_length_bmp(library):
    def bmp(side):
        runs = b"\x80\x01\x80\x00\0\0" * 256 + b"\0\1"
        header = struct.pack("<2sI4xIIiiHHIIiiII", b"BM", 0, 62, 40, side, side, 1, 8, 1, len(runs), 0, 0, 2, 0)
        return header + b"\xff\0\0\0\0\0\xff\0" + runs

    assert corners(shown(library, bmp(256)))[0].tolist() == [[255, 0, 0], [0, 0, 255]]
    assert "too large for a run-length" in refusal(library, bmp(10_000))


def test_bombs_that_are_not_in_the_size(library):
    plain, jpeg = saved(PICTURE), saved(PICTURE, "JPEG", progressive=True)
    text = png_chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(1 << 24)))
    assert "too large" in refusal(library, plain[:33] + text + plain[33:])
    assert "too many chunks" in refusal(library, plain[:33] + png_chunk(b"prVt", b"") * 100_000 + plain[33:])
    assert "header does not end" in refusal(library, jpeg[:2] + b"\xff\xfe\0\2" * 100_000 + jpeg[2:])
    scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    assert "too many scans" in refusal(library, jpeg[:-2] + scan * 200 + jpeg[-2:])
