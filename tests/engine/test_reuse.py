"""Prefix reuse with real models: what comes back from each tier, and what it costs when a tier fails."""

import json
import logging
import threading
from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend import transfers
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.engine.runner import Runner
from ninfer.errors import DeviceError, RequestError

from .serving import PATIENCE, Reply, generate, start

MODEL = "random:tiny:nvfp4"
TOKENS = 18
HOT = Sampling(temperature=1e4)  # the noise decides, so even a random drafter's drafts are accepted
HOST = 64 << 20
TIERS = ["device", "host", "disk"]


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(TOKENS, size=count).tolist()


def opened(backend, model=MODEL, **options):
    return start(model, backend, TOKENS, **{"max_context": 512, "spec_length_policy": "fixed"} | options)


def ask(core, prompt, max_tokens=1, **fields):
    return generate(core, TokenRequest(prompt, max_tokens=max_tokens, **fields))[0]


def odds_after(core, prompt, **fields):
    """The log-probability of each token, and the cached tokens."""
    update = ask(core, prompt, top_logprobs=TOKENS, **fields).last
    return np.array([logprob for _, logprob in sorted(update.odds[0].best)]), update.cached


def move_to(core, tier):
    """And spoils whatever is left on the device."""

    def spoil(workspace):
        workspace.slots.memory.fill_bytes(0xFF)
        if tier != "device":
            workspace.pages.memory.fill_bytes(0xFF)

    core.flush_cache() if tier == "device" else core.demote_cache(tier)
    core.inspect(spoil)


def bytes_of(workspace, pages):
    """Of slot 0."""
    slot = workspace.slots.memory[0].download()
    state = [slot[offset : offset + size] for offset, size in workspace.settled_parts]
    return np.concatenate([*state, *(workspace.pages.memory[page].download() for page in pages)])


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "options",
    [
        {"spec": "mtp", "kv_dtype": "fp8", "host_cache_capacity": HOST},
        {"spec": "dflash2", "kv_dtype": "k8v4", "linear_state_dtype": "bf16", "host_cache_capacity": 0},
        {"model": "llama", "host_cache_capacity": HOST},
    ],
    ids=["mtp", "dflash2-without-host", "llama"],
)
def test_state_comes_back_from_each_tier_byte_for_byte(backend, options, tmp_path, monkeypatch, request):
    options = options | ({"model": request.getfixturevalue("llama")} if "model" in options else {})
    restored, launch = [], Runner.launch

    def spy(runner, step):
        if step.admissions:
            restored.append(bytes_of(runner._workspace, step.new_pages[0][2][:3]))
        launch(runner, step)

    with opened(backend, disk_cache=tmp_path, **options) as core:
        for seed, tier in enumerate(tier for tier in TIERS if tier != "host" or options["host_cache_capacity"]):
            prompt = tokens(150, seed)
            ask(core, prompt, max_tokens=0)
            computed = core.inspect(lambda workspace: bytes_of(workspace, workspace.page_tables[0].download()[:3]))
            move_to(core, tier)
            with monkeypatch.context() as patch:
                patch.setattr(Runner, "launch", spy)
                assert ask(core, [*prompt, 1, 2]).last.cached == 150
            assert np.array_equal(restored.pop(), computed)
            stats = core.cache_stats().tiers[tier]
            assert (stats.hits, stats.hit_tokens) == (1, 150)
            assert tier == "device" or stats.bytes_read >= computed.nbytes


@pytest.mark.parametrize("spec", ["none", "ngram", "mtp", "dflash", "dflash2", "llama"])
def test_a_next_turn_agrees_with_a_cold_one_however_the_reply_ended(backend, spec, tmp_path, request, monkeypatch):
    """Rounds in flight at the end settle the state; without any, the cache must. A state that lacks one token is as
    far off as `astray` is."""
    options = {"model": request.getfixturevalue("llama"), "spec": "ngram"} if spec == "llama" else {"spec": spec}
    options |= {} if spec == "none" else {"draft_tokens": 3}
    with opened(backend, disk_cache=tmp_path, host_cache_capacity=HOST, **options) as core:
        for seed, (tier, ending) in enumerate(zip([*TIERS, "device"], ["length", "stop"] * 2, strict=True)):
            first = TokenRequest(tokens(58, seed), replace(HOT, seed=seed), max_tokens=7 + seed)
            if ending == "stop":
                [whole] = generate(core, replace(first, cache_salt="trial"))
                first = replace(first, max_tokens=99, stop_tokens=frozenset(whole.tokens[-1:]))
            with monkeypatch.context() as patch:
                if tier != "device":
                    patch.setattr(Runner, "has_room", property(lambda runner: not runner.steps_in_flight))
                [reply] = generate(core, first)
            assert reply.last.finish == ending
            history = [*first.prompt, *reply.tokens]
            move_to(core, tier)
            warm, cached = odds_after(core, [*history, 5])
            cold, none = odds_after(core, [*history, 5], cache_salt="cold")
            astray, _ = odds_after(core, [*history[:-2], history[-1], 5], cache_salt="astray")
            assert (cached, none) == (len(history) - 1, 0)
            assert np.abs(warm - cold).max() < np.abs(astray - cold).max() / 5
            assert backend != "cpu" or np.array_equal(warm, cold)  # its kernels do not depend on the chunks


def test_a_reply_that_ran_past_its_stop_on_the_device_leaves_only_its_prompt(backend):
    with opened(backend) as core:
        first = TokenRequest(tokens(50), replace(HOT, logit_bias=dict.fromkeys(range(4), -1e9)), max_tokens=30)
        [whole] = generate(core, replace(first, cache_salt="trial"))
        [reply] = generate(core, replace(first, stop_tokens=frozenset([0, 1, 2, 3, whole.tokens[3]])))
        assert ask(core, [*first.prompt, *reply.tokens, 5]).last.cached == 49


def test_requests_that_arrive_together_share_a_prefix_and_say_what_they_would_alone(backend):
    requests = [TokenRequest([*tokens(200), index, *tokens(20, index)], HOT, 8) for index in range(4)]
    with opened(backend, max_concurrency=3, spec="mtp") as core:
        together = generate(core, *requests)
        alone = [generate(core, replace(request, cache_salt=str(id(request))))[0] for request in requests]
    assert [reply.last.cached for reply in together + alone] == [0, 200, 200, 200, 0, 0, 0, 0]
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]


def test_a_disconnect_keeps_the_finished_prefill_for_the_retry(backend):
    with opened(backend, prefill_chunk=32) as core:
        request, tickets, ended = TokenRequest(tokens(300), max_tokens=1, reports_progress=True), [], threading.Event()

        def leave(update):
            ended.set() if update.finish else tickets[0].cancel()

        core.inspect(lambda _: tickets.append(core.submit(request, leave)))
        assert ended.wait(PATIENCE)
        warm, cached = odds_after(core, request.prompt)
        cold, _ = odds_after(core, request.prompt, cache_salt="cold")
        assert cached == 64  # the chunk that was reported, and the one in flight
        assert np.array_equal(warm, cold)

        decoding = Reply(core, TokenRequest(tokens(100, 1), boundaries=[90]))
        decoding.next()
        decoding.ticket.cancel()
        assert ask(core, tokens(100, 1)).last.cached == 90


def test_a_paused_request_resumes_from_its_checkpoint(backend):
    requests = [TokenRequest(tokens(40, seed), replace(HOT, seed=seed), 100, priority=-seed) for seed in range(2)]
    options = {"max_context": 192, "kv_capacity": 256, "max_concurrency": 2, "spec": "mtp", "host_cache_capacity": HOST}
    with opened(backend, **options) as core:
        alone = [generate(core, replace(request, cache_salt="alone"))[0].tokens for request in requests]
        [paused, urgent] = core.inspect(lambda _: [Reply(core, request) for request in requests])
        assert [urgent.finished().tokens, paused.finished().tokens] == alone[::-1]
        stats = core.cache_stats()
    assert (stats.pauses, stats.running_bytes, paused.last.cached) == (1, 0, 0)
    assert sum(tier.hit_tokens for tier in stats.tiers.values()) > 100


def test_nothing_is_reused_when_reuse_is_off(backend):
    with opened(backend, prefix_reuse=False) as core:
        assert [ask(core, tokens(100)).last.cached for _ in range(2)] == [0, 0]
        with pytest.raises(ValueError, match="no host tier"):
            core.demote_cache("host")


def test_a_host_tier_larger_than_the_machine_is_refused(backend):
    with pytest.raises(RequestError, match=r"--host-cache-capacity .* exceeds"):
        opened(backend, host_cache_capacity=1 << 50)


def test_refused_pinning_costs_one_notice(backend, tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise DeviceError("the limit is reached")

    monkeypatch.setattr(transfers, "pin", refuse)
    with opened(backend, host_cache_capacity=HOST, disk_cache=tmp_path) as core:
        cold, _ = odds_after(core, tokens(100))
        for tier in ("host", "disk"):
            move_to(core, tier)
            warm, cached = odds_after(core, tokens(100))
            assert (cached, warm.tolist()) == (99, cold.tolist())
    [notice] = warnings_in(caplog)
    assert "pinned" in notice


def test_a_failing_transfer_costs_a_recomputation_and_one_warning(backend, monkeypatch, caplog):
    def fail(*arguments):
        raise DeviceError("the link is down")

    with opened(backend, host_cache_capacity=HOST) as core:
        cold, _ = odds_after(core, tokens(100))
        move_to(core, "host")
        monkeypatch.setattr(transfers, "transfer", fail)
        again, cached = odds_after(core, tokens(100))
        core.flush_cache()
    assert (cached, again.tolist(), len(warnings_in(caplog))) == (0, cold.tolist(), 1)


def test_the_disk_survives_a_restart_for_the_same_weights_and_settings_alone(backend, tmp_path, caplog):
    with opened(backend, disk_cache=tmp_path) as core:
        cold, _ = odds_after(core, tokens(100))
    others = [{"kv_dtype": "int8"}, {"linear_state_dtype": "fp16"}, {"yarn_factor": 2}, {"model": "random:tiny:fp8"}]
    for other in [*others, {"spec": "mtp"}]:
        with opened(backend, disk_cache=tmp_path, **other) as core:
            assert core.cache_stats().tiers["disk"].checkpoints == 0
    with opened(backend, disk_cache=tmp_path, max_concurrency=2, max_context=256) as core:
        assert ask(core, tokens(100), cache_salt="other").last.cached == 0
        warm, cached = odds_after(core, tokens(100))
    assert (cached, warm.tolist(), warnings_in(caplog)) == (99, cold.tolist(), [])


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [flip_last_byte, lambda file: file.write_bytes(file.read_bytes()[:5000]), lambda file: file.unlink()],
    ids=["corrupt", "truncated", "missing"],
)
def test_damaged_blocks_cost_a_recomputation_and_one_warning(backend, tmp_path, caplog, damage):
    request = {"prompt": tokens(200), "hints": [70, 140]}
    with opened(backend, disk_cache=tmp_path, host_cache_capacity=0) as core:
        cold, _ = odds_after(core, **request)
        move_to(core, "disk")
        for file in [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size > 30_000]:
            damage(file)
        again, cached = odds_after(core, **request)
        assert (cached, again.tolist(), len(warnings_in(caplog))) == (0, cold.tolist(), 1)
        move_to(core, "disk")
        rewritten, cached = odds_after(core, **request)
        assert (cached, rewritten.tolist()) == (199, cold.tolist())


def test_a_disk_too_small_for_anything_costs_only_recomputation(backend, tmp_path):
    with opened(backend, disk_cache=tmp_path, disk_cache_capacity=100_000) as core:
        cold, _ = odds_after(core, tokens(100))
        move_to(core, "disk")
        again, cached = odds_after(core, tokens(100))
    assert (cached, again.tolist()) == (0, cold.tolist())


def test_the_trained_model_goes_on_from_mid_reply_as_under_transformers(test_data, backend, tmp_path):
    model = test_data / "models/tiny-qwen3.5"
    cases = json.loads((model / "expected.json").read_text())["cases"][:3]
    with start(model, backend, spec="mtp", max_context=1024, host_cache_capacity=HOST, disk_cache=tmp_path) as core:
        for index, case in enumerate(cases):
            prompt, output = case["prompt_ids"], case["output_ids"]
            first = ask(core, prompt, len(output) // 2).tokens
            move_to(core, TIERS[index])
            second = ask(core, prompt + first, len(output) - len(first))
            assert (first + second.tokens, second.last.cached) == (output, len(prompt + first) - 1)
