"""A disk that fails or stalls, and machines that lack something."""

import errno
import logging
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from ninfer.backend import transfers
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.errors import DeviceError, RequestError
from ninfer.host import file_io
from ninfer.offload import link, store_plan
from ninfer.offload.expert_file import ExpertFile
from tests.engine.serving import generate, start

TOKENS = 200
TEXT = np.random.default_rng(0).integers(TOKENS, size=300).tolist()
SHORT, LONG = TokenRequest(TEXT[:40], Sampling(), 6), TokenRequest(TEXT, Sampling(), 6)  # one pleads, one streams


@pytest.fixture
def on_disk(mixture, sizes, backend, tmp_path):
    homes = {"expert_cache": 0, "host_expert_capacity": sizes.least_on_host, "expert_folder": tmp_path}
    return lambda **options: start(mixture.folder, backend, TOKENS, max_context=512, **homes | options)


@pytest.fixture
def disk(monkeypatch):
    """Reads of the experts in `bad` fail."""
    disk, extents = SimpleNamespace(bad=set()), ExpertFile._extents

    def misdirected(file, experts, buffers):
        found = zip(experts, extents(file, experts, buffers), strict=True)
        return [extent._replace(file=-1) if expert in disk.bad else extent for expert, extent in found]

    monkeypatch.setattr(ExpertFile, "_extents", misdirected)
    return disk


@pytest.mark.parametrize("asked", [SHORT, LONG], ids=["pleaded", "streamed"])
def test_a_failed_read_leaves_no_checkpoint_and_the_engine_serves_on(on_disk, disk, asked):
    with on_disk() as core:
        disk.bad = set(range(44))
        [failed] = generate(core, asked)
        assert (failed.last.finish, failed.tokens) == ("error", [])
        assert str(failed.last.error).endswith("could not be read from the disk: Bad file descriptor")
        assert core.healthy and core.expert_stats().failed_reads

        disk.bad = set()
        [again], [resumed] = generate(core, asked), generate(core, asked)
    assert (again.last.finish, again.last.cached) == ("length", 0)
    assert resumed.last.cached and resumed.tokens == again.tokens


def test_a_loss_in_mid_prompt_ends_the_request_before_the_rest_is_read(on_disk, disk):
    with on_disk(prefill_chunk=32) as core:
        disk.bad = set(range(44))
        [failed] = generate(core, LONG)
        assert "could not be read from the disk" in str(failed.last.error)
        core.inspect(lambda workspace: workspace.device.synchronize())
        layers, chosen = core.inspect(
            lambda workspace: (workspace.offload.layout.shape[0], workspace.offload.layout.chosen)
        )
        assert core.expert_stats().lookups <= 2 * 32 * layers * chosen  # the step that failed, and one behind it

        disk.bad = set()
        [again] = generate(core, LONG)
    assert (again.last.finish, again.last.cached) == ("length", 0)


def test_only_the_requests_that_need_a_lost_expert_fail(backend, tmp_path, disk):
    needs, spared = (TokenRequest([token], Sampling(logit_bias={token: 100}), 3) for token in (5, 6))
    with start("random:tiny-moe", backend, TOKENS, expert_cache=0, max_context=64) as core:
        least = core.plan.experts.store.least_host_bytes
    homes = {"expert_cache": 0, "host_expert_capacity": least, "expert_folder": tmp_path}
    with start("random:tiny-moe", backend, TOKENS, max_context=64, max_concurrency=2, **homes) as core:

        def chosen_by(request):
            counters = core.inspect(lambda workspace: workspace.offload.layout.usage.pleading)
            before = core.inspect(lambda _: counters.download())
            generate(core, request)
            return set(np.flatnonzero(core.inspect(lambda _: counters.download()) - before).tolist())

        disk.bad = chosen_by(needs) - chosen_by(spared)
        for _ in range(2):  # the second time, each has the other's slot
            replies = dict(zip((needs.prompt[0], spared.prompt[0]), generate(core, needs, spared), strict=True))
            assert (replies[5].last.finish, replies[6].last.finish, replies[6].tokens) == ("error", "length", [6] * 3)
            needs, spared = spared, needs


@pytest.mark.parametrize("asked", [SHORT, LONG], ids=["pleaded", "streamed"])
def test_a_disk_that_never_answers_ends_the_engine_without_a_hang(on_disk, monkeypatch, asked):
    monkeypatch.setattr(link, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("ninfer.offload.store._PATIENCE_SECONDS", 0)
    over, read = threading.Event(), ExpertFile.read
    try:
        with on_disk() as core:
            monkeypatch.setattr(ExpertFile, "read", lambda *arguments: over.wait() and read(*arguments))
            [reply] = generate(core, asked)
            assert "0.2 s" in str(reply.last.error) and not reply.tokens and not core.healthy
    finally:
        over.set()


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_too_little_ram_for_all_costs_one_notice(on_disk, sizes, monkeypatch, caplog):
    automatic_room = store_plan._automatic_room
    monkeypatch.setattr(store_plan, "_automatic_room", lambda whole, _: automatic_room(whole, sizes.least_on_host))
    with on_disk(host_expert_capacity=None) as core:
        assert [reply.last.finish for reply in generate(core, SHORT, LONG)] == ["length"] * 2
        assert core.expert_stats().disk_bytes
    [notice] = notices(caplog)
    assert "of host memory can be spared" in notice


def test_too_little_ram_for_two_layers_is_refused_with_the_figures(on_disk, sizes, monkeypatch):
    with pytest.raises(RequestError, match=f"needs at least {sizes.least_on_host} bytes"):
        on_disk(host_expert_capacity=sizes.least_on_host - 1)
    monkeypatch.setattr(store_plan, "free_memory", lambda: 0)
    least, whole = (re.escape(f"{nbytes / 2**20:.1f} MiB") for nbytes in (sizes.least_on_host, sizes.whole))
    figures = rf"need at least {least} of host memory.* their {whole} on disk, and 0\.0 MiB is free"
    with pytest.raises(DeviceError, match=figures):
        on_disk(host_expert_capacity=None)


def test_refused_pinning_costs_one_notice(on_disk, monkeypatch, caplog):
    def refuse(*arguments):
        raise DeviceError("out of memory")

    monkeypatch.setattr(transfers, "pin", refuse)
    with on_disk(host_expert_capacity=None, host_expert_share=0, host_cache_capacity=0) as core:
        assert [reply.last.finish for reply in generate(core, SHORT, LONG)] == ["length"] * 2
        stats = core.expert_stats()
    assert stats.computed_bytes and stats.streamed_bytes and not stats.fetched_bytes  # a GPU could not read them
    [notice] = notices(caplog)
    assert "ulimit -l" in notice


def test_blocked_io_uring_costs_one_notice(on_disk, monkeypatch, caplog):
    def refuse():
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(file_io, "Ring", refuse)
    file_io._notice.cache_clear()
    with caplog.at_level(logging.INFO, "ninfer"), on_disk() as core:
        assert [reply.last.finish for reply in generate(core, SHORT, LONG)] == ["length"] * 2
        assert core.expert_stats().disk_bytes
    assert sum(message.startswith("io_uring is not available") for message in caplog.messages) == 1


def test_a_disk_that_fills_during_the_load_is_named(on_disk, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(file_io.FileIO, "write", lambda _, extents: [full] * len(extents))
    with pytest.raises(DeviceError, match=r"cannot write .* of experts .*No space left"):
        on_disk()
