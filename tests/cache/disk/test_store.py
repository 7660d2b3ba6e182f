import os
import random
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ninfer.cache.disk import Checkpoint, DiskStore
from ninfer.errors import RequestError

from .rig import BLOCK, bytes_on_disk, files, key, load, open_store, read, room, save, turn, warnings, write

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def nothing_warns(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "WARNING"] == []


def age(directory, seconds):
    for path in files(directory, "*.checkpoint"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def test_checkpoints_share_blocks_and_survive_a_restart(tmp_path):
    store, first, second = open_store(tmp_path), turn("a", 20), turn("a", 40)
    assert save(store, first)
    with store.writer(second) as writer:
        assert writer.missing == list(second.blocks[20:])
        assert write(writer, writer.missing[:5])
        assert not writer.commit() and second.key not in store
        assert write(writer, writer.missing[5:]) and writer.commit()
    assert store.writer(second) is None
    store.close()

    store = open_store(tmp_path)
    assert set(store.checkpoints()) == {first, second}
    assert (store.get(first.key), store.get(key("other")), store.reader(key("other"))) == (first, None, None)
    assert load(store, first) and load(store, second)
    assert store.nbytes == bytes_on_disk(tmp_path) == room(42, 2)


@pytest.mark.parametrize("blocks", [(), (key(1), key(2), key(1))])
def test_a_checkpoint_may_list_no_block_or_one_twice(tmp_path, blocks):
    checkpoint = Checkpoint(key("odd"), 0, blocks)
    assert save(open_store(tmp_path), checkpoint)
    assert load(open_store(tmp_path), checkpoint)
    assert open_store(tmp_path, capacity=1).nbytes == bytes_on_disk(tmp_path) == 0


def test_the_index_needs_neither_the_disk_nor_a_lock(tmp_path):
    store, checkpoint = open_store(tmp_path), turn("a", 1)
    save(store, checkpoint)
    shutil.rmtree(tmp_path / "ninfer-cache")
    with store._catalog._lock:
        store.touch(checkpoint.key)
        assert checkpoint.key in store and store.checkpoints() == [store.get(checkpoint.key)] == [checkpoint]


def test_an_abandoned_write_leaves_only_what_was_there(tmp_path):
    store = open_store(tmp_path)
    save(store, turn("a", 3))
    before = files(tmp_path)
    with store.writer(turn("a", 9)) as writer:
        assert write(writer, writer.missing[:4])
    assert (files(tmp_path), store.nbytes) == (before, room(4, 1))


def test_only_the_owner_can_read(tmp_path):
    umask = os.umask(0)
    try:
        save(open_store(tmp_path / "new" / "cache"), turn("a", 2))
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_the_users_folder_keeps_its_mode_and_a_copied_cache_is_made_private(tmp_path):
    (tmp_path / "ninfer-cache").mkdir()
    for folder in (tmp_path, tmp_path / "ninfer-cache"):
        folder.chmod(0o755)
    open_store(tmp_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / "ninfer-cache")] == [0o755, 0o700]


@pytest.mark.parametrize("directory", ["file", "file/below", "dangling"])
def test_a_folder_that_cannot_be_used_is_refused_in_one_line(tmp_path, directory):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(RequestError, match=rf"^cannot use \S+/{directory} for --disk-cache: \S+ is not a folder$"):
        open_store(tmp_path / directory)


def test_another_users_cache_is_refused(tmp_path, monkeypatch):
    open_store(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(RequestError, match="belongs to another user"):
        open_store(tmp_path)


@pytest.mark.parametrize(("free", "capacity"), [(10 << 30, 5 << 30), (1 << 40, 64 << 30)])
def test_the_automatic_capacity_follows_the_free_space(tmp_path, monkeypatch, free, capacity):
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((1, 1, 1 << 50, free, free, 0, 0, 0, 0, 255)))
    assert open_store(tmp_path, capacity=None).capacity == capacity


def test_identities_share_the_capacity_and_nothing_else(tmp_path):
    one, other = (open_store(tmp_path, room(12, 2), identity) for identity in (b"one", b"other"))
    assert save(one, turn("a", 4))
    with other.writer(turn("a", 4)) as writer:
        assert len(writer.missing) == 5
    assert open_store(tmp_path, identity=b"other").checkpoints() == []
    assert DiskStore(tmp_path, None, b"one", 2 * BLOCK).checkpoints() == []
    assert load(one, turn("a", 4))

    assert save(other, turn("b", 9))
    assert bytes_on_disk(tmp_path) == room(10, 1)
    assert not load(one, turn("a", 4)) and turn("a", 4).key not in one


def test_a_long_conversation_outlives_newer_one_offs(tmp_path):
    store, long = open_store(tmp_path, room(41 + 6, 3)), turn("long", 40)
    save(store, long)
    for number in range(10):
        age(tmp_path, 60)
        assert save(store, turn(number, 2))
        assert bytes_on_disk(tmp_path) <= store.capacity
    assert set(store.checkpoints()) == {long, turn(8, 2), turn(9, 2)}


def test_a_one_off_displaces_a_long_conversation_only_once_that_is_stale(tmp_path):
    store = open_store(tmp_path, room(41, 1))
    save(store, turn("long", 40))
    assert not save(store, turn("short", 2))
    assert load(store, turn("long", 40))
    age(tmp_path, 86400)
    assert save(store, turn("short", 2))
    assert bytes_on_disk(tmp_path) == room(3, 1)


def test_earlier_turns_go_before_other_conversations(tmp_path):
    store = open_store(tmp_path, room(11 + 39 + 2, 3))
    save(store, turn("other", 10))
    for pages in range(30, 40):
        assert save(store, turn("agent", pages))
    assert set(store.checkpoints()) == {turn("other", 10), turn("agent", 38), turn("agent", 39)}
    assert all(load(store, checkpoint) for checkpoint in store.checkpoints())


@pytest.mark.parametrize("use", [load, save, lambda store, checkpoint: store.touch(checkpoint.key)])
def test_a_use_is_remembered_across_a_restart(tmp_path, use):
    store = open_store(tmp_path)
    for name in "ab":
        save(store, turn(name, 5))
        age(tmp_path, 3600)
    use(store, turn("a", 5))
    store.close()
    assert open_store(tmp_path, room(6, 1)).checkpoints() == [turn("a", 5)]


def test_what_cannot_fit_evicts_nothing(tmp_path):
    store = open_store(tmp_path, room(10, 2))
    save(store, turn("a", 2))
    assert not save(store, turn("huge", 10))
    assert store.nbytes == room(3, 1) and load(store, turn("a", 2))


@pytest.mark.parametrize("same_store", [True, False])
def test_what_is_being_read_or_written_is_not_evicted(tmp_path, same_store):
    store = open_store(tmp_path, room(10, 2))
    rival = store if same_store else open_store(tmp_path, room(10, 2))
    save(store, turn("a", 2))
    with store.reader(turn("a", 2).key) as reader:
        assert not save(rival, turn("big", 9))
        assert read(reader)
    with store.writer(turn("a", 3)) as writer:
        assert write(writer, writer.missing)
        assert not save(rival, turn("big", 9))
        open_store(tmp_path, capacity=1)  # evicts the turn whose pages the writer counts on
        assert writer.commit()
    assert load(store, turn("a", 3)) and not load(store, turn("a", 2))
    assert save(rival, turn("big", 9))


def test_orphans_are_collected(tmp_path):
    store = open_store(tmp_path)
    for reopen in (lambda: store, lambda: open_store(tmp_path)):
        save(store, turn("a", 3))
        for record in files(tmp_path, "*.checkpoint"):
            record.unlink()
        assert save(reopen(), turn("b", 1))
        assert bytes_on_disk(tmp_path) == room(2, 1)


def test_the_cache_can_be_deleted_while_it_is_open(tmp_path):
    store = open_store(tmp_path / "cache")
    save(store, turn("a", 3))
    with store.writer(turn("b", 3)) as writer:
        write(writer, writer.missing)
        shutil.rmtree(tmp_path / "cache")
        assert not writer.commit()
    assert not load(store, turn("a", 3))
    assert save(store, turn("a", 4)) and load(store, turn("a", 4))


CHURN_CAPACITY = room(40, 6)


def churn(store, seed):
    """Returns how many checkpoints came back. A reader that was granted must find everything intact."""
    choices, loaded = random.Random(seed), 0
    for _ in range(60):
        save(store, turn(choices.randrange(6), choices.randrange(6, 12)))
        for checkpoint in store.checkpoints()[-2:]:
            if reader := store.reader(checkpoint.key):
                with reader:
                    assert read(reader)
                loaded += 1
        time.sleep(0.001)
    return loaded


def test_threads_and_processes_share_a_folder(tmp_path, caplog):
    code = f"""
from {__name__} import CHURN_CAPACITY, churn, open_store
store = open_store({str(tmp_path)!r}, CHURN_CAPACITY)
print(flush=True)
assert churn(store, 0)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as child, ThreadPoolExecutor(2) as pool:
        child.stdout.readline()
        store = open_store(tmp_path, CHURN_CAPACITY)
        assert all(pool.map(churn, [store] * 2, [1, 2]))
        assert (child.communicate()[1], child.returncode) == (b"", 0)
    left = bytes_on_disk(tmp_path)
    store = open_store(tmp_path, CHURN_CAPACITY)
    assert 0 < left == store.nbytes <= CHURN_CAPACITY
    assert all(load(store, checkpoint) for checkpoint in store.checkpoints())
    assert warnings(caplog) == []
