"""Small files, made on the spot."""

import base64
import io
import struct
import zlib
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from ninfer.media import MediaError, Source


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def quarters(height=256, width=320):
    """Red and green over blue and white."""
    colours = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
    return colours.repeat(height // 2, 0).repeat(width // 2, 1)


def corners(pixels):
    """The middle of each quarter, away from what lossy formats do to edges."""
    height, width = pixels.shape[:2]
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def saved(image, format="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_uri(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, depth, colour_type, rows):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")


def numbered(count, height=64, width=128):
    """Frames that show their numbers, as eight black or white bars."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1) * np.uint8(255)
    return np.broadcast_to(bits.repeat(width // 8, 1)[:, None, :, None], (count, height, width, 3))


def numbers_of(pixels):
    frames = pixels.reshape(-1, *pixels.shape[2:])
    step = frames.shape[2] // 8
    return np.packbits(frames[:, 8, step // 2 :: step, 0] > 127, axis=1).ravel().tolist()


def video(frames, format="mp4", codec="libx264", rate=10, times=None, prepare=None, muxer=None, **options):
    """`times` are in milliseconds, and `prepare` may change the stream."""
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", format, options=muxer) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = options.pop("pix_fmt", "yuv420p")
        stream.options = options
        stream.codec_context.thread_count = 1
        stream.codec_context.time_base = tick = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def opened(library, location, kind="image", **settings):
    return library.open(Source(kind, location, **settings)).result(60)


def decoded(library, location, kind="image", **settings):
    return opened(library, location, kind, **settings).pixels().result(60)


def refusal(library, location, kind="image", **settings):
    """The code and the message with which opening fails, before anything is decoded."""
    error = library.open(Source(kind, location, **settings)).exception(60)
    assert isinstance(error, MediaError), error
    return f"{error.code}: {error}"
