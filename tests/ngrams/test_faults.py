"""A disk that fails or stalls under the table."""

import errno
import os
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from ninfer.cli.perplexity import main as perplexity
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.ngrams import provider
from ninfer.ngrams.hashing import entries_of
from ninfer.ngrams.table_files import Failure, TableFiles
from tests.engine.serving import PATIENCE, Reply, generate
from tests.engine.test_reuse import tokens, warnings_in

from .test_serving import MTP, ON_DISK, WARM, opened, outcomes


@pytest.fixture
def disk(monkeypatch):
    """Reads of the entries in `bad` fail, and every read first calls `before`."""
    disk, gather = SimpleNamespace(bad=[], before=lambda: None), TableFiles.gather

    def faulty(files, entries, out):
        disk.before()
        assert gather(files, entries, out) is None
        lost = np.isin(entries, disk.bad)
        return Failure(lost, OSError(errno.EIO, os.strerror(errno.EIO))) if lost.any() else None

    monkeypatch.setattr(TableFiles, "gather", faulty)
    return disk


def entry_after(core, three_tokens):
    hashing = core.inspect(lambda workspace: workspace.model.ngrams.hashing)
    return entries_of(np.array(three_tokens), 2, 3, hashing)[0, -1]


def test_a_file_that_is_cut_short_fails_requests_without_a_checkpoint_until_it_is_back(
    flash, backend, tmp_path, caplog
):
    shutil.copytree(flash.folder, tmp_path / "model")
    file, asked = tmp_path / "model/table.safetensors", TokenRequest(tokens(100), WARM, 6)
    content = file.read_bytes()
    with opened(file.parent, backend, prefill_chunk=32, checkpoint_interval=32, **ON_DISK) as core:
        os.truncate(file, len(content) // 2)
        [failed] = generate(core, asked)
        assert (failed.last.finish, failed.tokens) == ("error", []) and core.healthy
        assert str(failed.last.error).endswith("could not be read from the disk: the file ends too soon")
        file.write_bytes(content)
        [again], [resumed] = generate(core, asked), generate(core, asked)
    assert (again.last.finish, again.last.cached) == ("length", 0)
    assert resumed.last.cached and resumed.tokens == again.tokens
    assert warnings_in(caplog) == ["Cannot read from the n-gram table: the file ends too soon"]


@pytest.mark.parametrize("spec", [{}, MTP], ids=["plain", "mtp"])
@pytest.mark.parametrize("place", ["prompt", "reply"])
def test_only_the_request_that_needs_a_lost_row_fails(flash, backend, disk, place, spec):
    """The others share its steps, and one takes its slot while steps of its own may still be queued."""

    def repeating(token):
        return TokenRequest([token, 0] * 10, Sampling(logit_bias={token: 100.0}), 12)

    with opened(flash.folder, backend, max_concurrency=3, **spec, **ON_DISK) as core:
        disk.bad = [entry_after(core, [0, 2, 0] if place == "prompt" else [2, 2, 2])]
        replies = generate(core, *map(repeating, (1, 2, 3, 4)))
        assert [reply.last.finish for reply in replies] == ["length", "error", "length", "length"]
        assert str(replies[1].last.error).endswith("Input/output error")
        disk.bad = []
        [again] = generate(core, TokenRequest([2, 0] * 10 + [2] * 13, max_tokens=1))
    assert again.last.cached <= (0 if place == "prompt" else 22)


def test_a_read_that_fails_only_ahead_of_need_fails_nothing(flash, backend, disk, late_posts):
    asked = TokenRequest(tokens(200), WARM, 3)
    with opened(flash.folder, backend, prefill_chunk=40) as core:
        expected = outcomes(core, asked)
    with opened(flash.folder, backend, prefill_chunk=40, **ON_DISK) as core:
        fetcher = core.inspect(lambda workspace: workspace.ngrams._fetcher)
        read_ahead, failures = fetcher._read_some_ahead, []

        def failing():
            disk.bad = range(core.plan.ngrams.table.entries)
            failures.append(read_ahead())
            disk.bad = []
            return failures[-1]

        fetcher._read_some_ahead = failing
        assert outcomes(core, asked) == expected
    assert any(failures)


@pytest.fixture
def stalled(disk):
    """Call it to make the next read hang until the test is over. It returns an event for that read's start."""
    reached, over = threading.Event(), threading.Event()

    def stall():
        disk.before = lambda: (reached.set(), over.wait(PATIENCE))
        return reached

    yield stall
    over.set()
    for thread in threading.enumerate():
        if thread.name == "ninfer-ngrams":  # which must leave the freed memory alone
            thread.join(PATIENCE)


def test_a_disk_that_never_answers_fails_the_engine_and_leaves_no_checkpoint(
    flash, backend, stalled, monkeypatch, tmp_path
):
    monkeypatch.setattr(provider, "TIMEOUT_SECONDS", 1.0)
    with opened(flash.folder, backend, max_concurrency=2, disk_cache=tmp_path, **ON_DISK) as core:
        reached = stalled()
        replies = generate(core, *(TokenRequest(tokens(100, seed), WARM, 5) for seed in range(3)))
        assert reached.is_set() and not core.healthy
    assert all((reply.last.finish, reply.tokens) == ("error", []) for reply in replies)
    assert "waited more than 1 s for rows of the n-gram table" in str(replies[0].last.error)
    with opened(flash.folder, backend, disk_cache=tmp_path) as core:
        assert generate(core, TokenRequest([*tokens(100), 1], max_tokens=1))[0].last.cached == 0


def test_a_fault_in_the_thread_fails_the_engine_at_once(flash, backend, disk):
    with opened(flash.folder, backend, **ON_DISK) as core:
        disk.before = lambda: np.empty(1 << 60, np.uint8)
        reply = Reply(core, TokenRequest(tokens(30), WARM, 5)).finished()
    assert reply.tokens == [] and "cannot be fetched: Unable to allocate" in str(reply.last.error)


def test_perplexity_reports_a_lost_row_and_no_figure(backend, tmp_path, disk, capsys):
    from tests.models.flash import publish_flash
    from tests.perplexity.samples import PROSE, byte_tokenizer

    publish_flash(tmp_path)
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (text := tmp_path / "text.txt").write_bytes(PROSE.encode())
    disk.bad = range(50)
    assert perplexity([str(tmp_path), "--text", str(text), "--device", str(backend), "--ngram-residency", "stream"])
    out, err = capsys.readouterr()
    assert not out and "Input/output error" in err
