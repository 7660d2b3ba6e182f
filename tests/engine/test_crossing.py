"""Prefill steps that cross a mark: how they are scheduled, and what their checkpoints hold with real models."""

import numpy as np
import pytest

from ninfer.backend.memory import BF16
from ninfer.cache.prefixes import Sizes
from ninfer.cache.tree import Tier
from ninfer.engine.request import TokenRequest
from ninfer.engine.runner import Runner
from ninfer.engine.scheduler import Crossing

from .pretend import random_tokens
from .serving import generate
from .test_reuse import HOST, TIERS, ask, move_to, odds_after, opened, tokens
from .test_reuse_policy import asking, rig_with


def prefills_of(rig, *jobs):
    """For each prefill step, the rows of each lane, and how many of them come before a mark that it crosses."""
    earlier = len(rig.device.prefills)
    rig.run(*jobs)
    return [
        [(rows, step.crossings.get(index, Crossing(0, 0)).rows) for index, (_, rows) in enumerate(step.spans)]
        for step in rig.device.prefills[earlier:]
    ]


@pytest.mark.parametrize(
    ("lanes", "can_cross", "steps"),
    [(2, True, [[(103, 100)]]), (1, True, [[(100, 0)], [(3, 0)]]), (2, False, [[(100, 0)], [(3, 0)]])],
    ids=["crossing", "no-free-slot", "model-cannot"],
)
def test_a_step_crosses_a_mark_if_it_can_and_the_checkpoints_are_the_same(lanes, can_cross, steps):
    rig, history = rig_with(lanes, can_cross=can_cross), random_tokens(100, 0)
    assert prefills_of(rig, asking(history)) == steps
    assert rig.positions() == [100, 103, 122]
    assert rig.run(asking(history)) == [100]


def test_a_step_crosses_one_mark_and_ends_at_the_next_or_with_its_chunk():
    rig, history = rig_with(lanes=2), random_tokens(600, 0)
    steps = prefills_of(rig, asking(history, hints=[20, 50, 306, 400]))
    assert steps == [[(50, 20)], [(256, 0)], [(256, 94)], [(41, 38)]]
    for hint in (20, 50, 306, 400):
        assert rig.run(asking([*history[:hint], (history[hint] + 1) % 250])) == [hint]


def test_each_lane_of_a_step_needs_a_spare_slot_of_its_own():
    rig, histories = rig_with(lanes=5), [random_tokens(length, length) for length in (20, 30, 40)]
    assert prefills_of(rig, *map(asking, histories)) == [[(23, 20), (33, 30), (40, 0)], [(3, 0)]]
    assert rig.run(*map(asking, histories)) == [20, 30, 40]


def test_a_model_without_fixed_state_borrows_no_slot():
    assert prefills_of(rig_with(lanes=2, sizes=Sizes(0)), asking(random_tokens(100, 0))) == [[(103, 0)]]


def test_a_slot_is_not_borrowed_while_a_cancelled_request_is_restored_into_it():
    rig, history = rig_with(lanes=2, sizes=Sizes(2, host=100)), random_tokens(200, 0)
    rig.run(asking(history))
    rig.cache.tiers.drop_above(Tier.HOST)
    rig.add(job := asking(history))
    assert rig.scheduler.next_step() is None
    rig.cancel(job)
    assert prefills_of(rig, asking(random_tokens(50, 1))) == [[(50, 0)], [(3, 0)]]
    assert rig.run(asking(history)) == [200]


@pytest.fixture
def prefills(monkeypatch):
    """A list that gains the rows of each prefill step."""
    rows, launch = [], Runner.launch

    def spy(runner, step):
        rows.extend([] if step.decode else [sum(count for _, count in step.spans)])
        launch(runner, step)

    monkeypatch.setattr(Runner, "launch", spy)
    return rows


@pytest.mark.parametrize(
    "options",
    [{}, {"spec": "mtp"}, {"spec": "ngram", "linear_state_dtype": "bf16"}, {"model": "random:tiny-moe:nvfp4"}],
    ids=["plain", "mtp", "bf16-state", "moe"],
)
def test_a_chat_takes_one_step_and_its_checkpoint_gives_the_cold_result(backend, options, prefills, tmp_path):
    with opened(backend, max_concurrency=2, host_cache_capacity=HOST, disk_cache=tmp_path, **options) as core:
        for seed, tier in enumerate(TIERS):
            history = tokens(70, seed)
            prefills.clear()
            ask(core, [*history, 1, 2, 3, 4, 5], max_tokens=4, boundaries=[70])
            assert prefills == [75]
            move_to(core, tier)
            warm, cached = odds_after(core, [*history, 6, 7], boundaries=[70])
            cold, none = odds_after(core, [*history, 6, 7], boundaries=[70], cache_salt="cold")
            astray, _ = odds_after(core, [*history[:-1], 6, 7], cache_salt="astray")
            assert (cached, none) == (70, 0)
            assert np.abs(warm - cold).max() < np.abs(astray - cold).max() / 5
            assert backend != "cpu" or np.array_equal(warm, cold)  # its kernels do not depend on the chunks


def test_a_lane_resumes_from_a_crossed_mark_with_the_state_of_a_step_that_ended_there(backend, monkeypatch):
    """This takes in MTP's hidden row, which no reply shows."""
    states, launch, history = [], Runner.launch, tokens(70)

    def spy(runner, step):
        workspace = runner._workspace
        for slot, _, start in step.admissions:
            if start:
                memory, (offset, size) = workspace.slots.memory[slot].download(), workspace.settled_parts[-1]
                recurrent = memory[: workspace.model.layers[0].heads.value_heads * 128 * 128 * 4].view(np.float32)
                states.append([recurrent, memory[offset : offset + size].view(BF16).astype(np.float32)])
        launch(runner, step)

    monkeypatch.setattr(Runner, "launch", spy)
    with opened(backend, max_concurrency=2, spec="mtp") as core:
        ask(core, [*history, 1, 2], boundaries=[70], cache_salt="crossed")
        ask(core, history, max_tokens=0, cache_salt="ended")
        ask(core, history[:-1], max_tokens=0, cache_salt="astray")
        cached = [ask(core, [*history, 6], cache_salt=salt).last.cached for salt in ("crossed", "ended", "astray")]
    assert cached == [70, 70, 69]
    for crossed, ended, astray in zip(*states, strict=True):
        assert np.abs(crossed - ended).max() < np.abs(astray - ended).max() / 5
        assert backend != "cpu" or np.array_equal(crossed, ended)


def test_a_step_ends_at_its_marks_when_every_slot_is_taken(backend, prefills):
    requests = [TokenRequest([*tokens(40, seed), 1, 2, 3], max_tokens=4, boundaries=[40]) for seed in range(2)]
    with opened(backend, max_concurrency=2) as core:
        ask(core, tokens(30, 9), boundaries=[20])  # its mark must not linger on the device
        generate(core, *requests)
        assert prefills == [30, 80, 6]
        for request in requests:
            warm, cached = odds_after(core, request.prompt, boundaries=[40])
            cold, _ = odds_after(core, request.prompt, boundaries=[40], cache_salt="cold")
            astray, _ = odds_after(core, [*request.prompt[:39], 1, 2, 3], cache_salt="astray")
            assert cached == 40
            assert np.abs(warm - cold).max() < np.abs(astray - cold).max() / 5


@pytest.mark.parametrize(
    "options", [{"model": "random:tiny-flash:nvfp4"}, {"spec": "dflash2"}], ids=["flash", "dflash2"]
)
def test_other_kinds_of_fixed_state_end_the_step_at_a_mark(backend, options, prefills):
    with opened(backend, max_concurrency=2, **options) as core:
        assert [ask(core, tokens(75), boundaries=[70]).last.cached for _ in range(2)] == [0, 70]
    assert prefills == [70, 5, 5]
