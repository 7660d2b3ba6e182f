"""The disk tier's faults across restarts of a real engine: a recomputation, one warning, and the same reply."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ninfer.engine.request import TokenRequest
from ninfer.errors import RequestError
from ninfer.host.extents import Progress
from tests.engine.serving import generate, start

from .rig import files, warnings
from .test_faults import DAMAGE

ROOT = Path(__file__).parents[3]
PROMPT = [number * 7 % 18 for number in range(100)]


def serve(backend, directory):
    """Starts an engine for one request. Returns the reply with its odds, and the cached tokens."""
    with start("random:tiny:nvfp4", backend, 18, max_context=256, disk_cache=directory) as core:
        [reply] = generate(core, TokenRequest(PROMPT, max_tokens=1, top_logprobs=18))
    return (reply.tokens, sorted(reply.last.odds[0].best)), reply.last.cached


@pytest.fixture(scope="module")
def cold(backend):
    return serve(backend, None)[0]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.block", "last byte"),
        ("*.block", "long foreign"),
        ("*.checkpoint", "cut"),
        ("*.checkpoint", "version"),
    ],
)
def test_bad_files(backend, cold, tmp_path, caplog, pattern, damage):
    spoil, words, _ = DAMAGE[damage]
    serve(backend, tmp_path)
    for path in files(tmp_path, pattern):
        spoil(path)
    assert serve(backend, tmp_path) == (cold, 0)
    [warning] = warnings(caplog)
    assert words in warning
    assert serve(backend, tmp_path) == (cold, len(PROMPT) - 1)


def test_a_full_disk(backend, cold, tmp_path, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        advance = Progress.advance
        patch.setattr(Progress, "advance", lambda self, result: advance(self, -errno.ENOSPC))
        assert (serve(backend, tmp_path), files(tmp_path)) == ((cold, 0), [])
    assert serve(backend, tmp_path) == (cold, 0)
    [warning] = warnings(caplog)
    assert "No space left on device" in warning


DIE_IN_MID_WRITE = """
import os, signal
from ninfer.host.file_io import FileIO
from tests.cache.disk.test_engine import serve
write = FileIO.write
FileIO.write = lambda self, extents: (write(self, extents[:1]), os.kill(os.getpid(), signal.SIGKILL))
serve({backend!r}, {directory!r})
"""


def test_kill_in_mid_write(backend, cold, tmp_path, caplog):
    code = DIE_IN_MID_WRITE.format(backend=backend, directory=str(tmp_path))
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -signal.SIGKILL
    debris = files(tmp_path)
    assert {path.suffix for path in debris} == {".block", ".pending"}
    assert serve(backend, tmp_path) == (cold, 0)
    assert serve(backend, tmp_path) == (cold, len(PROMPT) - 1)
    [warning] = warnings(caplog)
    assert "left unfinished" in warning
    assert not any(path.exists() for path in debris)


def test_a_folder_that_cannot_be_used(backend, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RequestError, match=r"for --disk-cache: \S+ is not a folder$"):
        serve(backend, tmp_path / "file")
