"""What whoever runs the engine decides about media."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class MediaOptions:
    root: Path | None = None  # a path that is given as a string must be under this folder
    allow_private_addresses: bool = False
    image_tokens: int = 16_384  # a larger image, or picture of a video, is scaled down to this
    video_tokens: int = 16_384  # and a whole video to this
    cache_capacity: int = 1 << 30  # downloads, and what is known of each file
    live_capacity: int = 2 << 30  # half for the files of unfinished requests, and half for decoding and its pixels
    preprocess_threads: int | None = None  # None: half the cores, and at most 8

    max_file_size: int = 256 << 20
    connect_seconds: float = 5
    download_seconds: float = 60  # in all, with redirects
    decode_seconds: float = 300  # the wait for memory, and then a video's decoding
