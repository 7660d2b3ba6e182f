"""Planning allocates nothing, so these plan the real 27B."""

import pytest

from ninfer.backend.device import Device
from ninfer.backend.operands import Format
from ninfer.engine import startup
from ninfer.engine.options import EngineOptions
from ninfer.engine.planner import plan_memory
from ninfer.engine.shapes import prefill_shape
from ninfer.errors import DeviceError, RequestError
from ninfer.models.architectures import builder_for
from ninfer.models.config import Config
from ninfer.weights.loader import Loader
from ninfer.weights.source import open_source

GIB = 1 << 30


@pytest.fixture(scope="module")
def cpu():
    with Device("cpu") as device:
        device.free_bytes = lambda: 200 * GIB
        yield device


def planned(device, model="random:qwen3.8-27b:nvfp4", **options):
    source = open_source(model)
    config, loader = Config.of_text_model(source.config), Loader(device, source.open_checkpoint())
    return plan_memory(builder_for(config)(config, loader), loader, EngineOptions(**options), 248077)


def test_with_memory_to_spare_every_lane_gets_the_models_context_and_no_more(cpu):
    plan, _ = planned(cpu, max_concurrency=2)
    assert plan.limits.context == 262144
    assert plan.kv == 2 * 262144 * 64 * 1024
    assert plan.state == 2 * (144 * 2**20 + 48 * 4 * 10240 * 2)


@pytest.mark.parametrize("limit", [{"vram_budget": 22 * GIB}, {"memory_headroom": 178 * GIB}])
def test_the_context_is_the_longest_that_fits(cpu, limit):
    plan, _ = planned(cpu, max_concurrency=4, **limit)
    assert 22 * GIB - (16 << 20) < plan.total <= 22 * GIB
    assert plan.limits.context == plan.limits.pages * 64 < 262144


def test_a_mixture_on_a_gpu_gets_longer_chunks_if_they_fit(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "is_gpu", True)
    model, options = "random:qwen3.6-35b-a3b:nvfp4", {"max_context": 16384, "prefix_reuse": False}
    plan, _ = planned(cpu, model, **options)
    assert (plan.limits.chunk, planned(cpu, **options)[0].limits.chunk) == (8192, 4096)
    assert planned(cpu, model, memory_headroom=200 * GIB - plan.total - GIB // 8, **options)[0].limits.chunk == 4096


def test_spare_memory_goes_to_the_prefix_cache_only_if_there_is_one(cpu):
    plan, workspace = planned(cpu, max_context=65536)
    assert plan.checkpoints > 2 * plan.kv + 16 * plan.state
    assert workspace.pages.memory.nbytes == plan.kv + plan.checkpoints
    assert "for checkpoints" in "".join(plan.describe())
    assert planned(cpu, max_context=65536, prefix_reuse=False)[0].checkpoints == 0


def test_checkpoints_never_shorten_the_context(cpu):
    plans = [planned(cpu, vram_budget=22 * GIB, prefix_reuse=reuse)[0] for reuse in (True, False)]
    assert plans[0].limits == plans[1].limits


@pytest.mark.parametrize(("options", "context"), [({}, 126336), ({"max_context": 4096}, 4096)])
def test_the_context_capacity_covers_pages_state_and_checkpoints(cpu, options, context):
    plan, _ = planned(cpu, context_capacity=8 * GIB, max_concurrency=2, **options)
    assert 8 * GIB - (4 << 20) < plan.kv + plan.state + plan.checkpoints <= 8 * GIB
    assert plan.limits.context == context


def test_a_240k_request_with_two_lanes_and_mtp_fits_31_gib(backend):
    options = {"max_context": 245760, "max_concurrency": 2, "spec": "mtp", "kv_dtype": "fp8", "vram_budget": 31 * GIB}
    with Device(backend) as device:
        if not device.is_gpu:
            device.free_bytes = lambda: 200 * GIB
        source = open_source("random:qwen3.8-27b:mixed")
        plan, *_ = startup.plan_model(device, source, EngineOptions(**options), 248077)
    assert plan.limits.context == 245760
    assert plan.total <= 31 * GIB


def fitted(backend, model, **options):
    with Device(backend) as device:
        if not device.is_gpu:
            device.free_bytes = lambda: 200 * GIB
        return startup.plan_model(device, open_source(model), EngineOptions(spec="mtp", **options), 248077)[0]


@pytest.mark.parametrize("format", ["int4", "int4-zeros", "nvfp4"])
def test_a_4_bit_27b_with_mtp_and_150k_of_context_fits_22_gib(backend, format):
    plan = fitted(backend, f"random:qwen3.8-27b:{format}", max_context=153600, kv_dtype="int8", vram_budget=22 * GIB)
    assert plan.limits.context == 153600
    assert plan.total <= 22 * GIB


def test_the_embedding_moves_to_the_host_only_if_that_makes_the_request_fit(backend):
    options = {"max_context": 240000, "kv_capacity": 240000, "max_concurrency": 2, "kv_dtype": "fp8", "draft_tokens": 3}
    model = "random:qwen3.8-27b:mixed"
    assert fitted(backend, model, vram_budget=31 * GIB, **options).limits.context == 240000
    assert not fitted(backend, model, vram_budget=40 * GIB, **options).host_weights
    moved = fitted(backend, model, vram_budget=28 * GIB, **options)
    assert moved.host_weights >= 248320 * 5120 * 2
    assert "2.37 GiB are in host memory" in moved.describe()[0]
    with pytest.raises(DeviceError, match="--quantize-head int4, --embedding-memory host"):
        fitted(backend, model, vram_budget=28 * GIB, embedding_memory="device", **options)


def test_the_tower_works_in_prefills_memory_and_240k_still_fits_31_gib(backend):
    options = {"max_context": 240000, "kv_capacity": 240000, "max_concurrency": 2, "kv_dtype": "fp8", "draft_tokens": 3}
    options |= {"vram_budget": 31 * GIB, "prefill_chunk": 4096}
    blind, seeing = (fitted(backend, "random:qwen3.8-27b:mixed", vision=vision, **options) for vision in (False, True))
    assert seeing.limits.context == 240000 and seeing.total <= 31 * GIB and seeing.optics.picture_tokens > 2048
    charts = 2 * 240000 * 16
    assert seeing.buffers - blind.buffers < charts + 4096 and seeing.features == 320 << 20


def test_the_shortest_chunk_still_leaves_room_for_a_screenshot(backend):
    plan = fitted(backend, "random:qwen3.8-27b:nvfp4", vision=True, prefill_chunk=1, max_context=4096)
    assert plan.optics.picture_tokens == 2048


def test_a_tied_head_stays_on_the_device(backend):
    plan = fitted(backend, "random:qwen3.5-0.8b", embedding_memory="host", quantize_embedding="int8", max_context=64)
    assert not plan.host_weights
    assert plan.weights_by_format[Format.INT8] > 248320 * 1024


def test_the_automatic_chunk_shrinks_before_the_model_is_refused(cpu):
    roomy, _ = planned(cpu, max_context=8192, prefix_reuse=False)
    tight, _ = planned(cpu, max_context=8192, vram_budget=roomy.total - 1)
    assert tight.limits.chunk < roomy.limits.chunk
    assert tight.limits.context == 8192


def test_a_model_that_does_not_fit_says_by_how_much_and_what_helps(cpu):
    options = {"model": "random:qwen3.8-27b", "max_context": 8192, "prefill_chunk": 256, "max_concurrency": 2}
    needed = planned(cpu, kv_capacity=8192, prefix_reuse=False, **options)[0].total
    with pytest.raises(DeviceError, match=r"^the model does not fit.* 3\.00 GiB too little; try .*$") as refusal:
        planned(cpu, vram_budget=needed - 3 * GIB, **options)
    for flag in ("--quantize nvfp4", "--max-context", "--max-concurrency", "--vram-budget"):
        assert flag in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"max_context": 262145}, "max_context"),
        ({"max_context": 4096, "kv_capacity": 2048}, "kv_capacity"),
        ({"max_context": 65536, "context_capacity": 4 * GIB}, "context_capacity"),
        ({"context_capacity": 1 << 20}, "context_capacity"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"prefill_chunk": -1}, "prefill_chunk"),
    ],
)
def test_impossible_options_are_refused(cpu, options, field):
    with pytest.raises(RequestError) as refusal:
        planned(cpu, **options)
    assert refusal.value.field == field


def test_the_scratch_memory_holds_every_prefill(backend):
    with Device(backend) as device:
        _, workspace = planned(device, "random:qwen3.5-0.8b:mixed", max_context=8192, max_concurrency=8)
        limits = workspace.limits
        shapes = {prefill_shape(limits, rows, count) for rows in range(1, limits.chunk + 1) for count in (1, 2, 4, 8)}
        assert max(workspace.record(shape).scratch_bytes for shape in shapes) <= workspace.scratch.nbytes


def test_auto_falls_back_to_the_cpu_but_a_named_gpu_must_exist(monkeypatch, caplog):
    monkeypatch.setattr(startup, "cuda_device_count", lambda: 0)
    with caplog.at_level("INFO", "ninfer"), startup.open_device(EngineOptions()) as device:
        assert not device.is_gpu
    assert "the CPU" in caplog.text
    with pytest.raises(DeviceError, match="cannot use GPU 1"):
        startup.open_device(EngineOptions(device=1))
