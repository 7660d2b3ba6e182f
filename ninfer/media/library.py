"""The one object that others use: it owns the threads, the cache and the memory budgets."""

import hashlib
import math
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from .budget import Budget, Lease
from .cache import Cache
from .content import Collector, Content
from .deadline import Checkpoint, Deadline
from .download import download
from .error import BUSY, FETCH_TIMEOUT, TOO_LARGE, MediaError
from .files import read_file, read_under_root
from .inline import read_base64, read_data_uri
from .network import Network
from .options import MediaOptions
from .pool import Pool
from .preprocessing import DETAILS, LOW_DETAIL_TOKENS, Kind, Preprocessing, Rules
from .source import Base64, Source

if TYPE_CHECKING:  # Pillow and PyAV are imported on first use, so that a text-only start does not wait for them
    from .images import ImagePlan
    from .resize import Pixels
    from .videos import VideoPlan

_PIXELS_VERSION = 1  # in every digest, which outlives the process on disk: raise it when a file's pixels change
_DOWNLOAD_THREADS = 16
_LONGEST_LOCATION = 1 << 14
_PLAN_BYTES_A_PICTURE = 400


@dataclass(frozen=True, eq=False)
class Media:
    """An item that has been read and measured, but not decoded. Its file counts as live memory until it is dropped."""

    kind: Kind
    digest: bytes  # of the file and of every setting that changes its pixels
    grid: tuple[int, int, int]  # pictures, patch rows, patch columns
    tokens: int  # of all its pictures
    timestamps: tuple[float, ...]  # for a video, each picture's time in seconds
    # Starts decoding, to [pictures, 1 or 2 frames, height, width, 3]. The array counts as live memory until it is
    # dropped, along with its future; other decoding may wait for that.
    pixels: Callable[[], "Future[Pixels]"] = field(repr=False)


@dataclass(frozen=True)
class _Download:
    content: Content
    fresh_until: float


class MediaLibrary:
    """Any thread may call it, and no call blocks. A future fails with MediaError, and cancelling it stops its work."""

    def __init__(
        self,
        options: MediaOptions | None = None,
        preprocessing: Preprocessing | None = None,
        network: Network | None = None,
    ) -> None:
        self.options = options = options or MediaOptions()
        self._preprocessing = preprocessing or Preprocessing()
        self._network = network or Network()
        self._cache = Cache(options.cache_capacity)
        # Apart, so that the files of queued requests can never starve the decoding that the running ones wait for.
        self._files = Budget(options.live_capacity // 2, "files")
        self._decoding = Budget(options.live_capacity // 2, "decoding")
        threads = options.preprocess_threads or min(8, max(1, len(os.sched_getaffinity(0)) // 2))
        # Apart too, so that neither a slow server nor long decoding holds up a request whose media is all cached.
        self._downloaders = Pool(_DOWNLOAD_THREADS, "ninfer-download")
        self._readers = Pool(threads, "ninfer-media")
        self._decoders = Pool(threads, "ninfer-decode")

    @property
    def live_bytes(self) -> int:
        return self._files.used + self._decoding.used

    @property
    def cached_bytes(self) -> int:
        return self._cache.used

    def open(self, source: Source) -> Future[Media]:
        """Reads and measures an item."""
        url = source.location
        if not isinstance(url, str) or _scheme(url) not in ("http", "https") or len(url) > _LONGEST_LOCATION:
            return self._readers.submit(partial(self._open, source, partial(self._read, source.location)))
        key = source.salt, url.strip()
        if (known := self._cache.find(key)) and _is_valid(known, source):
            return self._readers.submit(partial(self._open, source, lambda _: known.content))
        # The clock starts now, so that a request with a thousand slow URLs still ends in time.
        return self._downloaders.submit(partial(self._open_url, source, key, time.monotonic()))

    def close(self) -> None:
        """Work that has not ended fails soon after."""
        for pool in (self._downloaders, self._readers, self._decoders):
            pool.close()
        self._cache.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, location: object, into: Collector) -> Content:
        if isinstance(location, bytes):
            return into.adopt(location)
        if isinstance(location, Base64):
            read_base64(location.text, into)
        elif isinstance(location, os.PathLike):
            read_file(Path(location), into)
        elif not isinstance(location, str):
            from . import images

            images.serialize(location, into)
        elif (scheme := _scheme(location)) == "data":
            read_data_uri(location, into)
        elif len(location) > _LONGEST_LOCATION:
            raise MediaError("it is too long for a URL or a path; base64 needs a prefix like data:image/png;base64,")
        elif scheme not in ("", "file"):
            raise MediaError(f"{scheme}: URLs are not supported; use a data URI or an http(s) URL")
        else:
            read_under_root(location, self.options.root, into)
        return into.finish()

    def _open_url(self, source: Source, key: tuple[str, str], start: float, checkpoint: Checkpoint) -> Media:
        deadline = Deadline(start, self.options.download_seconds, "its download", FETCH_TIMEOUT, checkpoint)

        def fetch(into: Collector) -> tuple[_Download, int]:
            fresh = download(key[1], into, self._network, self.options, deadline)
            content = into.finish()
            return _Download(content, time.monotonic() + fresh), len(content.data) + sum(map(len, key))

        def read(into: Collector) -> Content:
            known: _Download = self._cache.obtain(key, partial(fetch, into), partial(_is_valid, source=source))
            return known.content

        return self._open(source, read, checkpoint, unusable=partial(self._cache.forget, key))

    def _open(
        self,
        source: Source,
        read: Callable[[Collector], Content],
        checkpoint: Checkpoint,
        unusable: Callable[[], None] = lambda: None,
    ) -> Media:
        rules = self._rules(source)
        with Lease(self._files) as lease:
            content = read(Collector(self.options.max_file_size, lease))
            lease.grow_to(len(content.data))
            digest = hashlib.sha256(content.sha256 + repr((_PIXELS_VERSION, source.kind, rules)).encode()).digest()
            probe = partial(self._probe, source.kind, content.data, rules, checkpoint)
            try:
                plan = self._cache.obtain((source.salt, digest), probe)
            except MediaError:
                unusable()  # an error page, say, which must not stand for the URL from now on
                raise
            layout = plan.layout
            self._decoding.check(layout.working_bytes + math.prod(layout.shape))
            decode = partial(self._decode, content.data, plan)
            lease.pass_to(decode, len(content.data))
        grid = layout.pictures, layout.height // rules.patch, layout.width // rules.patch
        pixels = partial(self._decoders.submit, decode)
        return Media(source.kind, digest, grid, math.prod(grid) // rules.merge**2, layout.timestamps, pixels)

    def _rules(self, source: Source) -> Rules:
        if source.detail not in DETAILS:
            raise MediaError(f"its detail must be one of {', '.join(DETAILS)}")
        if source.kind == "image":
            rules, tokens = self._preprocessing.image, self.options.image_tokens
        else:
            rules, tokens = self._preprocessing.video, self.options.video_tokens
        if source.detail == "low":
            tokens = min(tokens, LOW_DETAIL_TOKENS[source.kind])
        return rules.within(tokens, self.options.image_tokens)

    def _probe(
        self, kind: Kind, data: bytes, rules: Rules, checkpoint: Checkpoint
    ) -> tuple["ImagePlan | VideoPlan", int]:
        if kind == "image":
            from . import images

            return images.probe(data, rules), 0
        if not find_spec("av"):
            raise MediaError("video needs the PyAV package: pip install 'ninfer[video]'")
        from . import videos

        with Lease(self._decoding) as lease:
            reserve = partial(lease.grow_to, patience=self._patience(checkpoint))
            plan = videos.probe(data, rules, self._decoding_deadline(checkpoint), reserve)
        return plan, plan.layout.pictures * _PLAN_BYTES_A_PICTURE

    def _decode(self, data: bytes, plan: "ImagePlan | VideoPlan", checkpoint: Checkpoint) -> "Pixels":
        from . import images

        layout = plan.layout
        with Lease(self._decoding) as lease:
            lease.grow_to(layout.working_bytes + math.prod(layout.shape), self._patience(checkpoint))
            out = np.empty(layout.shape, np.uint8)
            if isinstance(plan, images.ImagePlan):
                images.decode(data, plan, out)
            else:
                from . import videos

                videos.decode(data, plan, out, self._decoding_deadline(checkpoint))
            lease.pass_to(out, out.nbytes)
        return out

    def _patience(self, checkpoint: Checkpoint) -> Deadline:
        work = "waiting for memory within --media-live-capacity"
        return Deadline(time.monotonic(), self.options.decode_seconds, work, BUSY, checkpoint)

    def _decoding_deadline(self, checkpoint: Checkpoint) -> Deadline:
        return Deadline(time.monotonic(), self.options.decode_seconds, "decoding it", TOO_LARGE, checkpoint)


def _scheme(location: str) -> str:
    found = re.match(r"\s*(data(?=:)|file(?=:)|[a-z][a-z0-9+.-]*(?=://))", location[:64].lower())
    return found[1] if found else ""


def _is_valid(known: _Download, source: Source) -> bool:
    return source.earlier_turn or time.monotonic() < known.fresh_until
