"""Slow is not stuck."""

import os
import threading
import time

import pytest

from ninfer.engine import core as core_module
from ninfer.engine import watchdog
from ninfer.engine.request import TokenRequest
from ninfer.engine.runner import Runner
from ninfer.engine.watchdog import LOOKS, Signs, Verdict
from ninfer.errors import DeviceError

from .seeing import Shown, showing
from .serving import PATIENCE, Reply, start

SHORT = TokenRequest([1, 2, 3], max_tokens=3)


@pytest.mark.parametrize(
    ("signs", "is_stuck"),
    [
        (lambda look: None, False),
        (lambda look: Signs((0,)), True),
        (lambda look: Signs((look // LOOKS,)), False),
        (lambda look: None if look % LOOKS == 0 else Signs((0,)), False),
        (lambda look: Signs((0,), 0.05 * look * 100 / LOOKS), False),  # a twentieth of one core
        (lambda look: Signs((0,), 0.005 * look * 100 / LOOKS), True),
    ],
    ids=["idle", "still", "slow steps", "pauses", "a starved CPU", "polling"],
)
def test_the_verdict(signs, is_stuck):
    verdict = Verdict(100)
    verdicts = [verdict.is_stuck(signs(look)) for look in range(3 * LOOKS)]
    assert verdicts == [False] * LOOKS + [is_stuck] * 2 * LOOKS


def is_stuck_after(core, work):
    """Holds a request's first step while it takes looks, each after a piece of work. So no clock decides."""
    verdict, verdicts, collect = Verdict(0.001), [], Runner.collect

    def slowly(runner):
        while len(verdicts) < 2 * LOOKS:
            work(runner)
            verdicts.append(verdict.is_stuck(core._signs()))
        return collect(runner)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "collect", slowly)
        assert Reply(core, TokenRequest([1, 2, 3], max_tokens=0)).finished().last.finish == "length"
    return verdicts[-1]


def test_a_step_that_goes_on_computing_is_not_stuck(monkeypatch):
    """It runs over and over, as it would take a far slower CPU."""
    monkeypatch.setattr(core_module, "blocks_read", lambda: 0)

    def compute(runner):
        runner._program_for(runner._in_flight[0][0]).run()
        core.device.synchronize()

    with start("random:tiny", "cpu", 200, max_context=64, threads=1) as core:
        assert not is_stuck_after(core, compute)


def test_a_step_that_goes_on_reading_a_disk_is_not_stuck(backend, monkeypatch, tmp_path):
    monkeypatch.setattr(core_module, "native_seconds", lambda: 0.0)
    (path := tmp_path / "weights").write_bytes(bytes(4096))

    def read_afresh(_):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.read()

    before = watchdog.blocks_read()
    read_afresh(None)
    if watchdog.blocks_read() == before:
        pytest.skip("the temporary folder is not on a disk")
    with start("random:tiny", backend, 200, max_context=64, threads=1) as core:
        assert not is_stuck_after(core, read_afresh)
        monkeypatch.setattr(core_module, "blocks_read", lambda: 0)
        assert is_stuck_after(core, read_afresh)


def test_a_stuck_engine_that_wakes_says_no_more(backend, monkeypatch):
    """The threads that poll for experts and rows are not taken for work."""
    wake, collect = threading.Event(), Runner.collect
    options = {"max_context": 64, "threads": 1, "expert_cache": 0, "ngram_residency": "stream"}
    with start("random:tiny-flash", backend, 200, **options) as core:
        assert core._signs() is None
        monkeypatch.setattr(Runner, "collect", lambda runner: wake.wait(PATIENCE) and collect(runner))
        replies = [Reply(core, SHORT) for _ in range(2)]
        core.watch(1)
        try:
            for reply in replies:
                assert reply.next().finish == "error" and "stuck" in str(reply.last.error)
            with pytest.raises(DeviceError, match="stuck"):
                Reply(core, SHORT)
        finally:
            wake.set()
    assert core._ended.wait(PATIENCE) and all(reply.updates.empty() for reply in replies)


def test_nothing_is_expected_of_an_engine_that_waits_for_pixels(backend):
    shown, deadline = Shown.noise(2, 2, slow=True), time.monotonic() + PATIENCE
    with start("random:tiny", backend, vision=True, max_context=512, threads=1) as core:
        reply = Reply(core, showing([3, shown, 3], 200, max_tokens=2))
        while not shown.decodes or core._signs():
            assert time.monotonic() < deadline
            time.sleep(0.005)
        shown.decodes[0].set_result(shown.pixels)
        assert reply.finished().last.finish == "length"
