"""Small images and videos, the parts that carry them, and a web server on loopback that has them."""

import io
import re
import threading
import zlib
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from .fakes import PATIENCE


def png(width=256, height=256, color="red"):
    """Sides that are multiples of 32 keep their size from 65,536 pixels on, and take a token for each 32x32."""
    Image.new("RGB", (width, height), color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def damaged_png(side=24):
    """Every chunk is whole and has its checksum, so only decoding shows that the pixels are nonsense."""
    sound, junk = png(side, side), b"IDAT" + b"\xff" * 20
    return sound[:33] + (20).to_bytes(4) + junk + zlib.crc32(junk).to_bytes(4) + sound[-12:]


def mp4(frames=20, rate=10, width=96, height=64):
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate, width=width, height=height)
        for index in range(frames):
            pixels = np.full((height, width, 3), index % 256, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


def data_uri(data):
    return f"data:image/png;base64,{b64encode(data).decode()}"


def image(source, **more):
    return {
        "type": "image_url",
        "image_url": {"url": data_uri(source) if isinstance(source, bytes) else source, **more},
    }


def video(source):
    return {"type": "video_url", "video_url": {"url": data_uri(source) if isinstance(source, bytes) else source}}


def abridged(prompt):
    """With `(image 64)` for the start, 64 image pads and the end."""
    pattern = r"<\|vision_start\|>((?:<\|(image|video)_pad\|>)+)<\|vision_end\|>"
    return re.sub(pattern, lambda match: f"({match[2]} {match[1].count('<')})", prompt)


class Site(ThreadingHTTPServer):
    """`/endless` trickles until its client leaves, and the paths under `/together/` wait for a second request."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.asked = files, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sending, self.abandoned, self.closing = threading.Event(), threading.Event(), threading.Event()
        self.together = threading.Barrier(2)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.asked.append(self.path)
        if self.path.startswith("/together/"):
            site.together.wait(PATIENCE)
        self.send_response(200 if self.path in (*site.files, "/endless") else 404)
        self.end_headers()
        self.wfile.write(site.files.get(self.path, b""))
        if self.path == "/endless":
            self.wfile.write(png()[:100])
            site.sending.set()
            with suppress(OSError):
                while not site.closing.wait(0.01):
                    self.wfile.write(b"\0")
            site.abandoned.set()

    def log_message(self, *_):
        pass


@contextmanager
def web_site(files):
    with Site(files) as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        try:
            yield site
        finally:
            site.closing.set()
            site.shutdown()
