import errno
import fcntl
import logging
import mmap
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from ninfer.host import file_io, uring
from ninfer.host.extents import EndOfFile, Extent, Progress, open_direct
from ninfer.host.file_io import FileIO

PAGE = 4096
CONTENT = np.random.default_rng(0).bytes(300 * PAGE)


@pytest.fixture(params=["uring", "threads"])
def io(request):
    io = FileIO(uring=request.param == "uring")
    if request.param == "uring" and not io.uses_uring:
        pytest.skip("io_uring is not available")
    yield io
    io.close()


@pytest.fixture(params=[os.open, open_direct])
def file(request, tmp_path):
    (tmp_path / "data").write_bytes(CONTENT)
    file = request.param(tmp_path / "data", os.O_RDWR)
    yield file
    os.close(file)


def pages(count):
    return np.frombuffer(mmap.mmap(-1, count * PAGE), np.uint8).reshape(count, PAGE)


def test_a_batch_deeper_than_the_ring_lands_in_the_callers_buffers(io, file):
    order, buffers, arrived = np.random.default_rng(1).permutation(300).tolist(), pages(300), []

    def check(index):
        assert buffers[index].tobytes() == CONTENT[order[index] * PAGE :][:PAGE]
        arrived.append(index)

    extents = [Extent(file, page * PAGE, [buffer]) for page, buffer in zip(order, buffers, strict=True)]
    assert io.read(extents, check) == [None] * 300
    assert sorted(arrived) == list(range(300))


def test_writes_gather_their_buffers(io, file, tmp_path):
    buffers = pages(3)
    buffers[:] = [[1], [2], [3]]
    assert (
        io.write([Extent(file, PAGE, [buffers[2], buffers[0]]), Extent(file, 300 * PAGE, [buffers[1]])]) == [None] * 2
    )
    expected = CONTENT[:PAGE] + b"\3" * PAGE + b"\1" * PAGE + CONTENT[3 * PAGE :] + b"\2" * PAGE
    assert (tmp_path / "data").read_bytes() == expected


def test_unaligned_empty_and_typed_buffers_work(io, file):
    odd, typed = memoryview(bytearray(11)), np.zeros((2, 3), ml_dtypes.bfloat16)
    extents = [Extent(file, 5, [odd, np.zeros(0), typed]), Extent(file, 1, []), Extent(file, 9, [pages(1)])]
    assert io.read(extents) == [None] * 3
    assert bytes(odd) + typed.tobytes() == CONTENT[5:28]
    assert io.read([]) == []


def test_aligned_transfers_stay_direct(io, tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    file = open_direct(tmp_path / "data", os.O_CREAT | os.O_RDWR)
    assert io.write([Extent(file, 0, [pages(2)])]) == io.read([Extent(file, PAGE, [pages(1)])]) == [None]
    assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT
    os.close(file)


def test_a_file_without_direct_io_is_opened_anyway(io):
    file, buffer = open_direct("/dev/zero", os.O_RDONLY), np.ones(9, np.uint8)
    assert io.read([Extent(file, 0, [buffer])]) == [None]
    assert not buffer.any()
    os.close(file)


def test_each_extent_has_its_own_error(io, file, tmp_path):
    os.ftruncate(file, PAGE + 10)
    folder, buffers, arrived = os.open(tmp_path, os.O_RDONLY), pages(5), []
    extents = [Extent(file, 0, [buffers[:2]]), Extent(file, 9 * PAGE, [buffers[2]]), Extent(folder, 0, [buffers[3]])]
    short, beyond, wrong, fine = io.read([*extents, Extent(file, 0, [buffers[4]])], arrived.append)
    os.close(folder)
    assert (type(short), type(beyond), wrong.errno, fine, arrived) == (EndOfFile, EndOfFile, errno.EISDIR, None, [3])
    assert buffers[4].tobytes() == CONTENT[:PAGE]


def test_a_full_device_is_an_error(io):
    file = os.open("/dev/full", os.O_WRONLY)
    [error] = io.write([Extent(file, 0, [memoryview(b"x")])])
    os.close(file)
    assert error.errno == errno.ENOSPC


def test_short_transfers_go_on_where_they_stopped(io, tmp_path, monkeypatch):
    advance = Progress.advance
    monkeypatch.setattr(Progress, "advance", lambda self, result: advance(self, min(result, 7)))
    file, parts = os.open(tmp_path / "data", os.O_CREAT | os.O_RDWR), [memoryview(bytearray(n)) for n in (7, 3, 30)]
    assert io.write([Extent(file, 2, [memoryview(CONTENT[:9]), memoryview(CONTENT[9:40])])]) == [None]
    assert io.read([Extent(file, 2, parts)]) == [None]
    os.close(file)
    assert (tmp_path / "data").read_bytes()[2:] == b"".join(parts) == CONTENT[:40]


def test_misuse_is_refused(io, file):
    with pytest.raises(ValueError, match="read-only"):
        io.read([Extent(file, 0, [memoryview(b"constant")])])
    with pytest.raises(ValueError, match="negative"):
        io.read([Extent(file, -1, [pages(1)])])


def test_a_failing_callback_leaves_it_usable(io, file):
    extents = [Extent(file, 0, [page]) for page in pages(100)]
    with pytest.raises(ZeroDivisionError):
        io.read(extents, lambda index: 1 / 0)
    assert io.read(extents) == [None] * 100


def test_threads_share_it(io, file):
    def read(first):
        buffers = pages(30)
        assert not any(io.read([Extent(file, (first + n) * PAGE, [buffers[n]]) for n in range(30)]))
        return buffers.tobytes()

    with ThreadPoolExecutor(5) as pool:
        assert b"".join(pool.map(read, range(0, 300, 30))) == CONTENT


def test_it_still_works_once_closed(io, file):
    io.close()
    buffer = pages(1)
    assert io.read([Extent(file, 0, [buffer])]) == [None]
    assert buffer.tobytes() == CONTENT[:PAGE]


WAIT_FOR_ANOTHER_THREAD = """
import os, threading
from ninfer.host.extents import Extent
from ninfer.host.file_io import FileIO
io, (source, sink), buffer = FileIO(), os.pipe(), bytearray(2)
threading.Timer(0.2, os.write, (sink, b"ok")).start()
assert io.read([Extent(source, 0, [memoryview(buffer)])]) == [None]
print(buffer.decode())
"""


@pytest.mark.parametrize("io", ["uring"], indirect=True)
def test_python_runs_while_the_ring_waits(io):
    # In a child, because a wait that kept the interpreter lock would never end.
    child = subprocess.run([sys.executable, "-c", WAIT_FOR_ANOTHER_THREAD], capture_output=True, timeout=60)
    assert child.stdout == b"ok\n", child.stderr


@pytest.mark.parametrize("cause", ["Operation not permitted", "not installed"])
def test_threads_take_over_with_one_notice(cause, file, monkeypatch, caplog):
    if cause == "not installed":
        monkeypatch.setitem(sys.modules, "liburing", None)
        monkeypatch.setattr(uring, "_load", uring._load.__wrapped__)
    else:  # as Docker's default profile answers

        def forbid():
            raise OSError(errno.EPERM, cause)

        monkeypatch.setattr(file_io, "Ring", forbid)
    file_io._notice.cache_clear()
    with caplog.at_level(logging.INFO, "ninfer"):
        for io in (FileIO(), FileIO()):
            buffer = pages(1)
            assert io.read([Extent(file, 0, [buffer])]) == [None]
            assert buffer.tobytes() == CONTENT[:PAGE]
            assert any(thread.name.startswith("ninfer-io") for thread in threading.enumerate())
            io.close()
    [notice] = caplog.messages
    assert cause in notice


@pytest.mark.parametrize("count", [0, 1, 16, uring.BLOCK_DEPTH + 1, 2500])
def test_many_blocks_land_in_their_rows(io, file, count):
    numbers, blocks = np.random.default_rng(count).integers(300, size=count), pages(count + 1)[:count]
    for _ in range(3):  # so that the ring's queues wrap
        blocks[:] = 0
        moved, error = io.read_blocks(np.full(count, file, np.int32), numbers * PAGE, blocks)
        assert error is None and moved.tolist() == [PAGE] * count
        assert np.array_equal(blocks, np.frombuffer(CONTENT, np.uint8).reshape(-1, PAGE)[numbers])
        assert io.read([Extent(file, 0, [pages(1)])]) == [None]


def test_blocks_that_fall_short_say_how_far_they_got(io, file):
    os.ftruncate(file, 2 * PAGE + 10)
    files, offsets, blocks = (
        np.array([file, file, file, file, -1], np.int32),
        np.array([0, 2, 3, 0, 0]) * PAGE,
        pages(5),
    )
    offsets[3] = 7  # which direct I/O refuses
    moved, error = io.read_blocks(files, offsets, blocks)
    assert moved.tolist() == [PAGE, 10, 0, PAGE, 0] and error.errno == errno.EBADF
    assert blocks[1, :10].tobytes() == CONTENT[2 * PAGE :][:10] and blocks[3].tobytes() == CONTENT[7:][:PAGE]
    assert isinstance(io.read_blocks(files[:3], offsets[:3], blocks[:3])[1], EndOfFile)


def test_blocks_that_do_not_fit_their_reads_are_refused(io, file):
    files, offsets = np.full(2, file, np.int32), np.zeros(2, np.int64)
    for arguments in ((files, offsets, pages(1)), (files, offsets, pages(4)[::2]), (files, offsets - 1, pages(2))):
        with pytest.raises(ValueError, match=r"each read needs|negative"):
            io.read_blocks(*arguments)
