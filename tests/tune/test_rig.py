"""Settings that are changed on a running engine."""

from contextlib import closing
from dataclasses import replace

import pytest

from ninfer.backend.device import Device
from ninfer.engine.options import EngineOptions
from ninfer.engine.request import TokenRequest
from ninfer.engine.startup import plan_only
from ninfer.tune import machine
from ninfer.tune.clock import Deadline, OutOfTimeError
from ninfer.tune.rig import Rig
from ninfer.weights.source import open_source
from tests.engine.serving import generate

PATIENT = Deadline(1e6)


@pytest.fixture(params=["memory", "disk"])
def loaded(request, backend, tmp_path):
    options = EngineOptions(
        device=backend,
        threads=1,
        spec="none",
        prefix_reuse=False,
        max_context=700,
        max_concurrency=2,
        prefill_chunk=640,
        expert_cache=0,
        expert_folder=tmp_path,
        host_expert_share=0,
    )
    source = open_source("random:tiny-moe")
    if request.param == "disk":
        options = replace(options, host_expert_capacity=plan_only(source, options).experts.store.least_host_bytes)
    with closing(Rig(source, options)) as rig:
        assert bool(rig.core.plan.experts.store.folder) == (request.param == "disk")
        yield rig, options


def test_the_share_changes_without_a_load_and_the_totals_go_on(loaded):
    rig, options = loaded
    core, request = rig.core, TokenRequest([3, 1, 4], max_tokens=4)
    [expected] = generate(core, request)
    threads = 2 if core.device.is_gpu else 1
    rig.adopt(replace(options, host_expert_share=1, threads=threads), PATIENT)
    run = rig.decode(0, PATIENT)
    assert run.experts.computed_bytes and not run.experts.fetched_bytes
    assert run.experts.misses == run.experts.lookups == run.tokens * 4 * 8
    rig.adopt(options, PATIENT)
    assert rig.request(3, 4, PATIENT).experts.fetched_bytes
    assert generate(core, request)[0].tokens == expected.tokens
    assert rig.core is core
    assert (totals := core.expert_stats()).misses == totals.lookups


@pytest.mark.parametrize("loaded", ["memory"], indirect=True)
def test_each_chunk_of_the_new_size_streams_every_expert(loaded):
    rig, options = loaded
    whole = rig.core.plan.experts.store.host_bytes
    for chunk, passes in (320, 2), (640, 1):
        rig.adopt(replace(options, prefill_chunk=chunk), PATIENT)
        assert rig.request(640, 1, PATIENT).experts.streamed_bytes == passes * whole


@pytest.mark.parametrize("loaded", ["memory"], indirect=True)
def test_the_deadline_ends_a_trial_and_frees_its_lanes(loaded):
    rig, _ = loaded
    ticks = iter(range(1000))
    with pytest.raises(OutOfTimeError):
        rig.decode(1e6, Deadline(600, lambda: 100 * next(ticks)))
    rig.core.inspect(lambda _: None)
    assert rig.core.running == 0


def test_the_link_is_timed_both_ways(backend):
    with Device(backend) as device:
        link = machine.measure_link(device, PATIENT)
    assert link.to_device > 0 and link.to_host > 0 and link.pinned
