"""Records from files of every layout, whole and one by one."""

import os
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ninfer.backend.device import Device
from ninfer.backend.stream_ops import RecordFormat
from ninfer.errors import DeviceError, ModelError
from ninfer.host.extents import EndOfFile
from ninfer.host.file_io import FileIO
from ninfer.ngrams import loading, table_files
from ninfer.ngrams.loading import load_records, write_random_table
from ninfer.ngrams.records import DiskRecords
from ninfer.ngrams.row_cache import RowCache
from ninfer.ngrams.table_files import TableFiles
from ninfer.weights.ngram_table import RANDOM_CODE_MASK, Shard, StoredTable

from .tables import LAYOUTS, PAGE, write_table

RANDOM = StoredTable(RecordFormat.FP8, 48, (Shard(35_001, 1.0, ()),) * 2, seed=3)


@pytest.fixture(scope="module")
def cpu():
    with Device("cpu", processors=1) as device:
        yield device


@pytest.fixture(params=["uring", "threads"])
def either_io(request, monkeypatch):
    monkeypatch.setattr(table_files, "FileIO", partial(FileIO, uring=request.param == "uring"))


def got(get, entries, record_bytes):
    out = np.full((len(entries), record_bytes), 0xAA, np.uint8)
    return out, get(np.asarray(entries), out)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loading_gives_every_record(cpu, tmp_path, layout, monkeypatch):
    monkeypatch.setattr(loading, "RUN", 256)
    table, records = write_table(tmp_path, layout)
    assert np.array_equal(load_records(cpu, table), records)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gathering_gives_any_records(tmp_path, layout, either_io):
    table, records = write_table(tmp_path, layout)
    shuffled = np.random.default_rng(0).permutation(len(records))
    with closing(TableFiles(table)) as files:
        for entries in (shuffled, shuffled[:16], [0], [len(records) - 1], [5, 5], *np.arange(515, 530)[:, None]):
            out, failure = got(files.gather, entries, table.record_bytes)
            assert failure is None and np.array_equal(out, records[entries])


def test_a_block_is_read_once_however_many_want_it_and_then_not_again(tmp_path):
    table, records = write_table(tmp_path, "fp8", cuts=())
    entries = [3, 1, 3, 2, 25, 26, 1, 600]  # 25 runs from the first block into the second
    with closing(DiskRecords(TableFiles(table), RowCache(1 << 20, 160))) as disk:
        assert disk.get(np.array(entries), None) is None
        assert disk.files.blocks_read == 3
        assert np.array_equal(got(disk.get, entries, 160)[0], records[entries])
        assert disk.files.blocks_read == 3
        assert (disk.lookups, disk.misses) == (8, 0)
        got(disk.get, [3, 500], 160)
        assert (disk.lookups, disk.misses) == (10, 1)


@pytest.mark.parametrize("cache_bytes", [0, 1500, 40_000])
def test_a_small_cache_changes_no_record(tmp_path, cache_bytes):
    table, records = write_table(tmp_path, "planes")
    rng = np.random.default_rng(0)
    with closing(DiskRecords(TableFiles(table), RowCache(cache_bytes, 90))) as disk:
        for count in rng.integers(1, 900, size=30):
            entries = rng.zipf(1.2, count) % len(records)
            assert np.array_equal(got(disk.get, entries, 90)[0], records[entries])


@pytest.mark.parametrize("layout", ["fp8", "vast"])
def test_only_the_records_past_a_files_end_are_lost_and_they_are_read_again(tmp_path, layout, either_io):
    table, records = write_table(tmp_path, layout, shard_entries=(300,), cuts=())
    (extent,), size = table.shards[0].planes[0].extents, table.record_bytes
    content, entries = extent.path.read_bytes(), np.tile(np.arange(300), 2)
    with closing(DiskRecords(TableFiles(table), RowCache(8 << 20, size))) as disk:
        os.truncate(extent.path, extent.offset + 101 * size - 1)
        out, failure = got(disk.get, entries, size)
        assert isinstance(failure.error, EndOfFile) and np.array_equal(failure.lost, entries >= 100)
        assert np.array_equal(out, records[entries] * (entries < 100)[:, None])
        extent.path.write_bytes(content)
        out, failure = got(disk.get, entries, size)
    assert failure is None and np.array_equal(out, records[entries])


def test_a_record_is_lost_with_the_file_that_has_its_end(tmp_path):
    table, _ = write_table(tmp_path, "fp8", shard_entries=(100,), cuts=(0.5,))
    first, second = table.shards[0].planes[0].extents
    assert first.nbytes % 160
    with closing(TableFiles(table)) as files:
        os.truncate(second.path, 0)
        _, failure = got(files.gather, np.arange(100), 160)
    assert np.array_equal(failure.lost, np.arange(100) >= first.nbytes // 160)


@pytest.mark.parametrize(
    ("spoil", "reason"), [(os.unlink, "No such file"), (lambda p: os.truncate(p, PAGE), "too soon")]
)
def test_a_file_that_is_missing_or_short_is_refused_at_once(tmp_path, spoil, reason):
    table, _ = write_table(tmp_path, "fp8")
    spoil(tmp_path / "part2")
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(ModelError, match=f"cannot read the n-gram table from .*part2: .*{reason}"):
        TableFiles(table)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_random_table_is_the_same_in_memory_and_on_disk(cpu, tmp_path):
    records = load_records(cpu, RANDOM)
    assert set(np.unique(records).tolist()) == {code & RANDOM_CODE_MASK for code in range(256)}
    assert len(np.unique(records[:, :16].copy().view("V16"))) == len(records)
    assert not np.array_equal(records, load_records(cpu, replace(RANDOM, seed=4)))
    entries = np.append(np.arange(0, len(records), 19), len(records) - 1)
    with closing(write_random_table(cpu, RANDOM, tmp_path / "new")) as files:
        assert not list((tmp_path / "new").iterdir())
        assert np.array_equal(got(files.gather, entries, 48)[0], records[entries])


def test_a_folder_that_cannot_be_written_is_reported(cpu, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DeviceError, match=r"cannot write 3.2 MiB of n-gram table to .*file.*--expert-folder"):
        write_random_table(cpu, RANDOM, tmp_path / "file")
