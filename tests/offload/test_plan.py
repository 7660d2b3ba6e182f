"""Planning allocates nothing, so these plan the real 35B, for a GPU even where there is none."""

import logging

import pytest

from ninfer.backend.device import Device
from ninfer.engine import caching, startup
from ninfer.engine.options import EngineOptions
from ninfer.errors import DeviceError, RequestError
from ninfer.offload import store_plan
from ninfer.weights.source import open_source

GIB = 1 << 30
CUDA_CONTEXT = 768 << 20


@pytest.fixture
def planned(backend, monkeypatch):
    monkeypatch.setattr(store_plan, "free_memory", lambda: 64 * GIB)

    def planned(model="random:qwen3.6-35b-a3b:nvfp4", card=80 * GIB, is_gpu=True, **options):
        with Device(backend) as device:
            device.is_gpu, device.total_bytes, device.free_bytes = is_gpu, card, lambda: card - CUDA_CONTEXT
            return startup.plan_model(device, open_source(model), EngineOptions(**options), 248077)[0]

    return planned


def test_a_model_that_fits_is_not_offloaded(planned):
    assert planned(vram_budget=24 * GIB).experts is None


@pytest.mark.parametrize("limit", [{"vram_budget": 6 * GIB}, {"card": 6 * GIB, "memory_headroom": 0}])
def test_6_gib_hold_the_drafter_and_chunks_of_16k(planned, limit):
    plan = planned(**limit)
    assert 5.5 * GIB < plan.total + CUDA_CONTEXT <= 6 * GIB
    assert "mtp" in plan.drafts and plan.host_weights
    assert plan.limits.context >= plan.limits.chunk == 16384
    assert caching._interval(EngineOptions(), plan) == 16384
    assert caching._interval(EngineOptions(checkpoint_interval=4096), plan) == 4096
    report = "\n".join(plan.describe())
    assert f"offloaded, with {plan.experts.cached:,} of 10,240 cached" in report
    assert "GiB  in host memory: all of them" in report


def test_experts_get_most_of_what_is_spare(planned):
    small, large = (planned(vram_budget=budget * GIB, spec="none") for budget in (8, 16))
    assert large.experts.device_bytes - small.experts.device_bytes == pytest.approx(6 * GIB, rel=0.01)
    assert large.limits.context > 2 * small.limits.context


def test_a_given_cache_leaves_the_rest_to_the_context(planned):
    none, some = (planned(expert_cache=size, vram_budget=12 * GIB, spec="none") for size in (0, GIB))
    assert none.experts.cached == 0
    assert some.experts.cached == 2 * 256 + GIB // some.experts.store.expert_bytes[0]
    assert none.limits.context == some.limits.context == 262144


def test_a_cpu_leaves_its_memory_to_the_store(planned):
    plan = planned(is_gpu=False, card=16 * GIB, spec="none")
    assert plan.experts.cached == plan.experts.cached_in_windows
    assert plan.total < 6 * GIB


def test_the_refusal_says_what_is_needed(planned):
    with pytest.raises(DeviceError, match=r"even with its experts offloaded: it needs .* too little.*--expert-cache"):
        planned(vram_budget=6 * GIB, expert_cache=5 * GIB, spec="none")


def test_a_model_without_experts_ignores_the_options(planned, caplog):
    with caplog.at_level(logging.WARNING, "ninfer"):
        plan = planned("random:tiny", expert_cache=0)
    assert plan.experts is None and not plan.host_weights
    assert caplog.messages == ["random:tiny has no experts to offload, so the options for that are ignored"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("expert_cache", -1),
        ("host_expert_capacity", -1),
        ("host_expert_share", 1.5),
        ("host_expert_share", float("nan")),
        ("expert_folder", ""),
    ],
)
def test_impossible_options_are_refused(field, value):
    with pytest.raises(RequestError) as refusal:
        EngineOptions(**{field: value})
    assert refusal.value.field == field
