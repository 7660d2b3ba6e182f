"""Planning allocates nothing, so these plan the real Flash-Next, for a GPU even where there is none."""

import logging
import os
import shutil
from types import SimpleNamespace

import pytest

from ninfer.backend.control_groups import ControlGroups
from ninfer.backend.device import Device
from ninfer.engine import caching, startup
from ninfer.engine.options import EngineOptions
from ninfer.errors import DeviceError, RequestError
from ninfer.offload import store_plan
from ninfer.weights.source import open_source

GIB = 1 << 30
FULL = "random:qwen3.8-flash-next:nvfp4"
ON_A_5090 = {"vram_budget": 30 * GIB}


@pytest.fixture
def planned(backend, monkeypatch, tmp_path):
    def planned(model=FULL, memory=128, disk=500, **options):
        """On an H100, with so many GiB."""
        monkeypatch.setattr(store_plan, "free_memory", lambda: int(memory * GIB))
        monkeypatch.setattr(ControlGroups, "limit_memory", lambda *_: (int(memory * GIB),) * 2)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk * GIB))
        options = EngineOptions(**{"spec": "none", "expert_folder": tmp_path} | options)
        with Device(backend) as device:
            device.is_gpu, device.total_bytes, device.free_bytes = True, int(79.6 * GIB), lambda: int(79.1 * GIB)
            return startup.plan_model(device, open_source(model), options, 248077)[0]

    return planned


def test_an_h100_holds_every_expert_and_the_drafter(planned):
    plan = planned(f"{FULL}:4gb", spec="auto", max_context=26_000)
    assert plan.experts is None and "mtp" in plan.drafts
    assert plan.ngrams.cache_bytes is None and plan.ngrams.host_bytes == pytest.approx(4e9, rel=0.001)
    assert plan.host_total == pytest.approx(4e9 + plan.host_cache, rel=0.01) and plan.host_cache > 8 * GIB
    assert "GiB of host memory, and no disk space" in "\n".join(plan.describe())


def test_30_gib_read_25k_in_one_pass_at_no_cost_to_the_expert_cache(planned):
    plan, halved = (planned(**ON_A_5090, prefill_chunk=chunk) for chunk in (None, 16384))
    assert plan.limits.context > plan.limits.chunk == caching._interval(EngineOptions(), plan) == 32768
    assert plan.experts.cached == pytest.approx(halved.experts.cached, abs=2)
    assert plan.total < 30 * GIB
    assert planned(vram_budget=16 * GIB).limits.chunk == 16384


def test_the_table_gets_what_the_experts_and_the_host_cache_leave(planned, tmp_path):
    roomy, usual, uncached = (planned(**ON_A_5090, memory=m, prefix_reuse=r) for m, r in ((128, 1), (120, 1), (120, 0)))
    assert roomy.ngrams.cache_bytes is uncached.ngrams.cache_bytes is roomy.ngrams.notice is None
    assert (usual.ngrams.cache_bytes, usual.experts.store.folder) == (256 << 20, None)
    assert "takes 47.68 GiB" in usual.ngrams.notice and usual.disk_total == usual.ngrams.table.nbytes
    assert f"47.68 GiB  in {tmp_path}: all 320,001,536 rows" in "\n".join(usual.describe())
    assert roomy.host_total < 124 * GIB and uncached.host_total < 116 * GIB


def test_a_table_that_is_asked_into_memory_sends_experts_to_disk(planned):
    plan = planned(**ON_A_5090, memory=96, ngram_residency="mapped", prefix_reuse=False)
    assert plan.ngrams.cache_bytes is None and plan.disk_total == plan.experts.store.disk_bytes > 0
    assert 90 * GIB < plan.host_total < 96 * GIB


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (
            {"memory": 60, "ngram_residency": "mapped", "host_cache_capacity": 20 * GIB},
            r"mapped needs 47.68 GiB of host memory, and 39.9\d GiB is left for it. Try --ngram-residency stream",
        ),
        (
            {"memory": 50, "ngram_residency": "mapped", **ON_A_5090},
            r"the experts need at least .* --ngram-residency stream would free 47.68 GiB",
        ),
        ({"memory": 8, "ngram_cache": 8 * GIB}, r"needs 8.03 GiB of host memory at least.*a smaller --ngram-cache"),
        (
            {"memory": 32, "disk": 100, **ON_A_5090},
            r"needs 111.\d+ GiB in all, but .* has 100.00 GiB free. Try --expert-f",
        ),
    ],
    ids=["mapped", "experts", "cache", "disk"],
)
def test_a_machine_that_is_too_small_is_refused_with_the_flags_that_help(planned, machine, message, tmp_path):
    with pytest.raises((DeviceError, RequestError), match=message):
        planned(**machine)
    assert not os.listdir(tmp_path)


def test_a_model_without_a_table_ignores_the_options(planned, caplog):
    with caplog.at_level(logging.WARNING, "ninfer"):
        assert planned("random:tiny", ngram_residency="stream").ngrams is None
    assert caplog.messages == ["random:tiny has no n-gram table, so the options for that are ignored"]


@pytest.mark.parametrize(
    "options", [{"ngram_residency": "gpu"}, {"ngram_cache": -1}, {"ngram_cache": 0, "ngram_residency": "mapped"}]
)
def test_impossible_options_are_refused(options):
    with pytest.raises(RequestError) as refusal:
        EngineOptions(**options)
    assert refusal.value.field == next(iter(options))
