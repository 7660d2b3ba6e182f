"""Digests, budgets and threads."""

import pickle
import subprocess
import sys
import threading
import time

import pytest

from ninfer.media import MediaError, Preprocessing, images
from ninfer.media import library as library_module

from .samples import data_uri, noise, opened, refusal, saved

FILE = saved(noise(256, 256), "BMP")
PIXELS = 256 * 256 * 3


def settle(library, live_bytes):
    """A pool's thread drops its references just after it has given its result."""
    for _ in range(6000):
        if library.live_bytes == live_bytes:
            return
        time.sleep(0.01)
    pytest.fail(f"{library.live_bytes} bytes are live")


def test_the_digest_covers_the_bytes_and_the_settings(library, library_with):
    digests = [
        opened(library, FILE).digest,
        opened(library, FILE[:-1] + bytes([FILE[-1] ^ 1])).digest,
        opened(library, FILE, detail="low").digest,
        opened(library_with(image_tokens=16), FILE).digest,
        opened(library_with(Preprocessing.parse('{"max_pixels": 4096}', None)), FILE).digest,
    ]
    assert len(set(digests)) == len(digests)
    assert opened(library_with(preprocess_threads=3), data_uri(FILE), detail="high", salt="x").digest == digests[0]


def test_detail_and_the_token_budget(library, library_with):
    screen = saved(noise(1080, 1920), "BMP")
    assert opened(library, screen).grid == (1, 68, 120)
    assert opened(library, screen, detail="low").grid == (1, 24, 42)
    assert opened(library_with(image_tokens=100), screen, detail="low").grid == (1, 14, 26)
    assert "detail must be one of" in refusal(library, screen, detail="medium")


def test_a_known_file_is_not_probed_again_and_all_work_is_on_the_pools(library, monkeypatch):
    calls = []

    def note(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: calls.append((name, threading.current_thread())) or real(*a))

    note(library_module, "read_data_uri"), note(images, "probe"), note(images, "decode")
    opened(library, data_uri(FILE))
    opened(library, FILE).pixels().result()
    opened(library, FILE, salt="another")
    assert [name for name, _ in calls] == ["read_data_uri", "probe", "decode", "probe"]
    assert threading.current_thread() not in [thread for _, thread in calls]


def test_memory_is_counted_until_it_is_dropped(library):
    media = opened(library, data_uri(FILE))
    row = media.pixels().result()[0, 0, 0]
    settle(library, len(FILE) + PIXELS)
    del media
    settle(library, PIXELS)
    del row
    settle(library, 0)


def test_files_beyond_the_live_capacity_are_turned_away(library_with):
    library = library_with(live_capacity=2 << 20)
    held = [opened(library, FILE) for _ in range(5)]
    assert refusal(library, data_uri(FILE)).startswith("server_overloaded: other media fills")
    assert held[0].pixels().result(60).size == PIXELS  # which stops no decoding
    held.pop()
    settle(library, 4 * len(FILE))
    assert opened(library, FILE)


def test_what_could_never_be_decoded_is_refused_on_opening(library_with):
    cause = refusal(library_with(live_capacity=1 << 20), FILE)
    assert cause.startswith("media_budget_exceeded: it needs") and "--media-live-capacity" in cause


def test_decoding_waits_for_memory(library_with):
    media = opened(library_with(live_capacity=2 << 20, preprocess_threads=1), FILE)
    first, cancelled, last = media.pixels(), media.pixels(), media.pixels()
    first.result(60)
    with pytest.raises(TimeoutError):
        cancelled.result(0.1)
    assert cancelled.cancel()
    del first
    assert last.result(60).size == PIXELS


def test_but_not_for_ever(library_with):
    media = opened(library_with(live_capacity=2 << 20, decode_seconds=0.05), FILE)
    (first := media.pixels()).result(60)
    assert media.pixels().exception(60).code == "server_overloaded"
    assert first.done()


def test_video_without_pyav(library, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'ninfer[video]'" in refusal(library, b"\0\0\0\x08free", "video")


def test_importing_loads_no_decoder():
    code = "import sys, ninfer.media; sys.exit('PIL' in sys.modules or 'av' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_error_crosses_processes():
    error = pickle.loads(pickle.dumps(MediaError("why", "media_fetch_failed")))
    assert (str(error), error.code) == ("why", "media_fetch_failed")
