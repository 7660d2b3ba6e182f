"""Each fault costs a miss and one warning, and the entry can then be stored again."""

import errno
import functools
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from ninfer.cache.disk import folder, store
from ninfer.host.extents import Progress
from ninfer.host.file_io import FileIO

from .rig import bytes_on_disk, file_of, files, load, open_store, room, save, turn, warnings, write

ROOT = Path(__file__).parents[3]
VICTIM, BYSTANDER = turn("victim", 3), turn("bystander", 2)


@pytest.fixture(params=[True, False], ids=["uring", "threads"])
def both_paths(request, monkeypatch):
    monkeypatch.setattr(store, "FileIO", functools.partial(FileIO, uring=request.param))


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def flip(offset):
    return edit(lambda data: data[:offset] + bytes([data[offset] ^ 1]) + data[offset:][1:])


def replace(create):
    return lambda path: (path.unlink(), create(path))


# What happens to a file, the words of the warning, and whether the file is then somebody else's.
DAMAGE = {
    "last byte": (flip(-1), "is damaged", False),
    "key": (flip(60), "is damaged", False),
    "byte 130": (flip(130), "is damaged", False),
    "cut": (edit(lambda data: data[:-1]), "is truncated", False),
    "cut to the signature": (edit(lambda data: data[:9]), "is truncated", False),
    "emptied": (edit(lambda data: b""), "is truncated", False),
    "short foreign": (edit(lambda data: b"my notes"), "is not a cache file", True),
    "long foreign": (edit(lambda data: b"x" * len(data)), "is not a cache file", True),
    "version": (edit(lambda data: data[:12] + b"\2" + data[13:]), "has format version 2", True),
    "folder": (replace(os.mkdir), "", True),
    "pipe": (replace(os.mkfifo), "", True),
    "link": (replace(lambda path: path.symlink_to("elsewhere")), "cannot be read", True),
}


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("kind", ["block", "record"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file(tmp_path, caplog, kind, damage):
    spoil, words, foreign = DAMAGE[damage]
    save(open_store(tmp_path), VICTIM)
    path = file_of(tmp_path, VICTIM.blocks[1]) if kind == "block" else files(tmp_path, "*.checkpoint")[0]
    save(open_store(tmp_path), BYSTANDER)
    spoil(path)
    before = path.lstat()

    cache = open_store(tmp_path)
    assert not load(cache, VICTIM) and VICTIM.key not in cache
    assert save(cache, VICTIM) and load(cache, VICTIM) and load(cache, BYSTANDER)
    [warning] = warnings(caplog)
    assert str(path) in warning and words in warning and "\n" not in warning

    open_store(tmp_path, capacity=1)
    assert files(tmp_path) == [path] * foreign
    assert not foreign or path.lstat().st_ctime_ns == before.st_ctime_ns


def test_every_byte_of_a_record_is_checked(tmp_path):
    save(open_store(tmp_path), turn("a", 0))
    saved = {path: path.read_bytes() for path in files(tmp_path)}
    [record] = files(tmp_path, "*.checkpoint")
    for offset in range(len(saved[record])):
        for path, data in saved.items():
            path.write_bytes(data)
        flip(offset)(record)
        assert open_store(tmp_path).checkpoints() == []


@pytest.mark.parametrize("stranger", ["another block", "another identity"])
def test_an_intact_block_in_the_wrong_place(tmp_path, caplog, stranger):
    cache = open_store(tmp_path)
    save(cache, VICTIM)
    save(open_store(tmp_path / "other", identity=b"fine-tune"), VICTIM)
    source = (tmp_path, VICTIM.blocks[0]) if stranger == "another block" else (tmp_path / "other", VICTIM.blocks[1])
    file_of(tmp_path, VICTIM.blocks[1]).write_bytes(file_of(*source).read_bytes())
    assert not load(cache, VICTIM)
    [warning] = warnings(caplog)
    assert "holds another entry" in warning


@pytest.mark.parametrize("restart", [False, True])
def test_a_lost_block_takes_just_the_checkpoints_that_need_it(tmp_path, caplog, restart):
    cache = open_store(tmp_path)
    for pages in (2, 4, 6):
        save(cache, turn("a", pages))
    file_of(tmp_path, turn("a", 4).blocks[3]).unlink()
    cache = open_store(tmp_path) if restart else cache
    assert not load(cache, turn("a", 6))
    assert cache.checkpoints() == [turn("a", 2)]
    assert bytes_on_disk(tmp_path) == room(3, 1)
    assert len(warnings(caplog)) == 1


def test_a_write_that_counted_on_a_bad_block_is_not_committed(tmp_path):
    cache = open_store(tmp_path)
    save(cache, turn("a", 2))
    with cache.writer(turn("a", 4)) as writer:
        flip(-1)(file_of(tmp_path, turn("a", 2).blocks[0]))
        assert not load(cache, turn("a", 2))
        assert write(writer, writer.missing) and not writer.commit()
    assert files(tmp_path) == []


def test_many_bad_files_are_one_warning(tmp_path, caplog):
    cache = open_store(tmp_path)
    for checkpoint in (VICTIM, BYSTANDER):
        save(cache, checkpoint)
    for path in files(tmp_path, "*.block"):
        flip(-1)(path)
    assert not load(cache, VICTIM) and not load(cache, BYSTANDER)
    assert (len(warnings(caplog)), files(tmp_path)) == (1, [])


def test_other_files_are_left_alone(tmp_path, caplog):
    save(open_store(tmp_path), VICTIM)
    places = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    theirs = {place / name: b"" for place in places for name in ("notes.txt", "a.block", "a.checkpoint")}
    theirs |= {path.with_name(f"{path.name}.bak"): path.read_bytes() for path in files(tmp_path)}
    theirs[tmp_path / "ninfer-cache" / "blocks" / f"{'0' * 32}.block"] = b"named like an orphan"
    for path, data in theirs.items():
        path.write_bytes(data)
    open_store(tmp_path, capacity=1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == theirs
    assert warnings(caplog) == []


@contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def free_space(nbytes):
    return lambda path: os.statvfs_result((1, 1, 1 << 40, nbytes, nbytes, 0, 0, 0, 0, 255))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("where", ["free space", "create", "write", "rename"])
def test_a_full_disk(tmp_path, caplog, monkeypatch, where):
    cache, long = open_store(tmp_path), turn("long", 20)
    save(cache, long)
    advance = Progress.advance
    faults = {
        "free space": (os, "statvfs", free_space(0)),
        "create": (folder.Folder, "create_block", no_space),
        "write": (Progress, "advance", lambda self, result: advance(self, -errno.ENOSPC if self.writing else result)),
        "rename": (os, "rename", no_space),
    }
    with monkeypatch.context() as patch:
        patch.setattr(*faults[where])
        assert not save(cache, VICTIM) and not save(cache, BYSTANDER)
        assert load(cache, long)
    [warning] = warnings(caplog)
    assert "No space left on device" in warning
    assert cache.nbytes == bytes_on_disk(tmp_path) == room(21, 1)
    assert save(cache, VICTIM) and load(cache, VICTIM)


def test_a_disk_that_others_filled_still_turns_over(tmp_path, monkeypatch):
    cache = open_store(tmp_path)
    for name in "ab":
        save(cache, turn(name, 2))
    monkeypatch.setattr(os, "statvfs", free_space(64 << 20))
    assert save(cache, turn("c", 5))
    assert cache.checkpoints() == [turn("c", 5)]


SIZE_LIMIT = """
import functools, resource, sys
from ninfer.cache.disk import store
from tests.cache.disk.rig import *
FileIO = store.FileIO
for size in (BLOCK_FILE - 1, 4096, 100):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    for uring in (True, False):
        store.FileIO = functools.partial(FileIO, uring=uring)
        cache = open_store(f"{sys.argv[1]}/{size}-{uring}")
        assert not save(cache, turn("a", 3)) and not save(cache, turn("b", 3))
"""


def test_a_limit_on_the_size_of_files(tmp_path):
    # In a child, because the limit would also hit pytest's own files.
    child = subprocess.run([sys.executable, "-c", SIZE_LIMIT, tmp_path], cwd=ROOT, capture_output=True, text=True)
    directories = list(tmp_path.iterdir())
    assert (child.returncode, len(directories), len(child.stderr.splitlines())) == (0, 6, 6), child.stderr
    for directory in directories:
        [warning] = [line for line in child.stderr.splitlines() if str(directory) in line]
        assert "File too large" in warning
        assert files(directory) == []


def test_running_out_of_descriptors_destroys_nothing(tmp_path, caplog):
    cache = open_store(tmp_path)
    save(open_store(tmp_path), BYSTANDER)
    with limit(resource.RLIMIT_NOFILE, 0):
        saved = save(cache, VICTIM)
    assert not saved and save(cache, VICTIM) and load(cache, BYSTANDER)
    [warning] = warnings(caplog)
    assert "Too many open files" in warning


def test_a_suspended_process_does_not_hang_the_others(tmp_path, caplog, monkeypatch):
    cache = open_store(tmp_path)
    save(cache, BYSTANDER)
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)
    with folder.Folder(tmp_path).locked():
        assert not save(cache, VICTIM) and load(cache, BYSTANDER)
    [warning] = warnings(caplog)
    assert "another process keeps it locked" in warning


STOP_IN_MID_WRITE = """
import sys
from tests.cache.disk.rig import *
cache = open_store(sys.argv[1])
assert save(cache, turn("a", 2))
writer = cache.writer(turn("a", 30))
assert write(writer, writer.missing[:20])
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("restart", [False, True])
def test_kill_in_mid_write(tmp_path, caplog, restart):
    command = [sys.executable, "-c", STOP_IN_MID_WRITE, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        cache = open_store(tmp_path)
        assert (len(files(tmp_path, "*.block")), warnings(caplog)) == (23, [])  # while it lives, they are its own
        child.kill()
    assert child.returncode == -signal.SIGKILL
    os.truncate(file_of(tmp_path, turn("a", 30).blocks[21]), 5000)

    cache = open_store(tmp_path) if restart else cache
    assert cache.checkpoints() == [turn("a", 2)]
    assert save(cache, turn("a", 30)) and load(cache, turn("a", 30)) and load(cache, turn("a", 2))
    assert bytes_on_disk(tmp_path) == room(32, 2)
    open_store(tmp_path)
    [warning] = warnings(caplog)
    assert "left unfinished" in warning


DIE_AT_A_STEP = """
import itertools, os, signal, sys
from tests.cache.disk.rig import *
for step in itertools.count():
    if os.fork() == 0:
        cache, steps = open_store(f"{sys.argv[1]}/{step}", room(5, 2)), itertools.count()
        assert save(cache, turn("old", 2))
        def die(event, arguments):
            if event in ("open", "os.remove", "os.rename", "fcntl.flock") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        os._exit(not save(cache, turn("new", 3)))
    if (status := os.wait()[1]) != signal.SIGKILL:
        sys.exit(status != 0)
"""


def test_kill_at_every_step_of_an_eviction_and_a_write(tmp_path, caplog):
    subprocess.run([sys.executable, "-c", DIE_AT_A_STEP, tmp_path], cwd=ROOT, check=True)
    outcomes = set()
    for directory in tmp_path.iterdir():
        caplog.clear()
        cache = open_store(directory)
        assert all(load(cache, checkpoint) for checkpoint in cache.checkpoints())
        assert bytes_on_disk(directory) == cache.nbytes
        outcomes.add((*(checkpoint.extra for checkpoint in cache.checkpoints()), len(warnings(caplog))))
    assert outcomes == {(b"old", 0), (0,), (1,), (b"new", 0)}
