"""Base64 and local files."""

import base64
import os
import socket
from urllib.parse import quote

import pytest

from ninfer.media import Base64, files

from .samples import data_uri, noise, opened, refusal, saved

FILE = saved(noise(400, 400), "BMP") + b"odd!"  # several pieces long, and its base64 is padded
TEXT = base64.b64encode(FILE).decode()


@pytest.mark.parametrize(
    "location",
    [
        data_uri(FILE),
        "data:;base64," + TEXT,
        " DATA:image/jpeg;charset=utf-8;BASE64," + TEXT + "\n",
        "data:;base64," + TEXT.rstrip("="),
        "data:;base64," + quote(TEXT, safe=""),
        "data:;base64," + base64.urlsafe_b64encode(FILE).decode(),
        "data:;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        Base64(TEXT),
    ],
    ids=["plain", "untyped", "mistyped", "unpadded", "escaped", "url-safe", "wrapped", "bare"],
)
def test_every_spelling_of_base64_is_the_same_file(library, location):
    assert TEXT.endswith("=")
    assert opened(library, location).digest == opened(library, FILE).digest


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("data:image/png;base64", "has no comma"),
        ("data:image/png,abc", "is not base64"),
        ("data:;base64,", "it is empty"),
        *[(f"data:;base64,{text}", "not valid base64") for text in ("AAA*", "AAAAA", "AA==AAAA", "AAAé", "AA%", "%zz")],
        pytest.param(TEXT, "base64 needs a prefix", id="bare"),
        ("ftp://example.test/a.png", "ftp: URLs are not supported"),
        ("a.png", "local paths need --media-root"),
        ("file:///a.png", "local paths need --media-root"),
    ],
)
def test_bad_locations(library, location, cause):
    assert cause in refusal(library, location)


def test_the_size_limit_holds_for_every_source(library_with, tmp_path):
    (tmp_path / "a.bmp").write_bytes(FILE)
    for location in (FILE, data_uri(FILE), tmp_path / "a.bmp"):
        assert opened(library_with(max_file_size=len(FILE)), location)
        assert "media_budget_exceeded: it is larger" in refusal(library_with(max_file_size=len(FILE) - 1), location)


@pytest.fixture
def root(tmp_path):
    for name in ("root/in/a b.bmp", "root-too/secret.bmp"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(FILE)
    (tmp_path / "root/inner").symlink_to("in/a b.bmp")
    (tmp_path / "root/outer").symlink_to("../root-too/secret.bmp")
    (tmp_path / "root/door").symlink_to(tmp_path / "root-too")
    (tmp_path / "root/loop").symlink_to("loop")
    (tmp_path / "alias").symlink_to("root")
    return tmp_path / "root"


def test_paths_under_the_root(library_with, root):
    library, file = library_with(root=root.parent / "alias"), root / "in/a b.bmp"
    uris = file.as_uri(), file.as_uri().replace("//", "//localhost", 1)
    for location in ("in/a b.bmp", "in/../inner", str(file), str(root.parent / "alias/inner"), *uris):
        assert opened(library, location).digest == opened(library, FILE).digest
    assert "No such file" in refusal(library, "missing.png")
    assert "symbolic links" in refusal(library, "loop")
    assert "path is not valid" in refusal(library, "a\0b")


def test_whatever_is_outside_gets_one_answer(library_with, root):
    library, secret = library_with(root=root), root.parent / "root-too/secret.bmp"
    ways = "../root-too/secret.bmp", "../missing", "outer", "door/secret.bmp", "door/missing", "loop/../outer"
    answers = {refusal(library, way) for way in (*ways, str(secret), secret.as_uri(), f"file://{root}/%2e%2e/root-too")}
    assert answers == {"invalid_media: its path leads outside --media-root"}
    assert opened(library, secret)  # a Path is the program's own


def test_a_link_that_is_swapped_in_after_the_check(library_with, root, monkeypatch):
    real_open = os.open

    def swap_and_open(*args):
        (root / "in/a b.bmp").unlink()
        (root / "in/a b.bmp").symlink_to(root / "outer")
        return real_open(*args)

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "open", swap_and_open)
        assert "outside --media-root" in refusal(library_with(root=root), "in/a b.bmp")


def test_only_regular_files_are_opened(library_with, root, monkeypatch):
    library = library_with(root=root)
    os.mkfifo(root / "fifo")
    monkeypatch.chdir(root)
    primary, terminal = os.openpty()
    with socket.socket(socket.AF_UNIX) as listener, open(primary), open(terminal):
        listener.bind("socket")
        for location in ("fifo", "socket", "in", "", root / "fifo", root / os.ttyname(terminal)):
            assert "not a regular file" in refusal(library, location)


def test_a_changed_file_is_read_again(library, tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(FILE)
    before = opened(library, path)
    path.write_bytes(saved(noise(400, 400, seed=1), "BMP"))
    assert opened(library, path).digest != before.digest
    assert (before.pixels().result() == opened(library, FILE).pixels().result()).all()
