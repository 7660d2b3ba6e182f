"""Flash-Next under the engine's own thread: wherever its table is, and with everything that handles its state."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest

from ninfer.backend import transfers
from ninfer.cli.bench import main as bench
from ninfer.cli.perplexity import main as perplexity
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.engine.runner import Runner
from ninfer.errors import DeviceError
from ninfer.ngrams import provider
from ninfer.ngrams.fetcher import Fetcher
from ninfer.ngrams.records import DiskRecords, UnpinnedRecords
from tests.engine.seeing import Shown, showing
from tests.engine.serving import PATIENCE, Reply, generate, start, watch_resumptions
from tests.engine.test_guidance import Cycle, follows_the_cycle
from tests.engine.test_reuse import HOST, TIERS, TOKENS, bytes_of, move_to, odds_after, tokens

# The noise decides, so even a random drafter's drafts are often accepted, but not always.
WARM = Sampling(temperature=4.0, seed=1)
ON_DISK = {"ngram_residency": "stream"}
MTP = {"spec": "mtp", "draft_tokens": 3}


def opened(model, backend, **options):
    return start(model, backend, TOKENS, **{"max_context": 512, "spec_length_policy": "fixed"} | options)


def outcomes(core, *requests):
    replies = generate(core, *(replace(request, top_logprobs=0) for request in requests))
    assert all(reply.last.finish == "length" for reply in replies)
    return [(reply.tokens, reply.last.odds[-1].drawn) for reply in replies]


def records_of(core):
    return core.inspect(lambda workspace: workspace.ngrams.records)


def limit_pinning(monkeypatch, pieces):
    """Returns the set of those that are pinned."""
    pinned, pin, unpin = set(), transfers.pin, transfers.unpin

    def limited(device, address, nbytes):
        if len(pinned) == pieces:
            raise DeviceError("out of memory")
        pin(device, address, nbytes)
        pinned.add(address)

    monkeypatch.setattr(transfers, "pin", limited)
    monkeypatch.setattr(transfers, "unpin", lambda device, address: (unpin(device, address), pinned.remove(address)))
    return pinned


def assert_close(ours, expected, backend):
    """A CPU's kernels do not depend on the chunks or the lanes. A GPU's may, which now and then changes a choice."""
    assert np.array_equal(ours, expected) if backend == "cpu" else np.median(np.abs(ours - expected)) < 0.05


@pytest.mark.parametrize("spec", [{}, MTP], ids=["plain", "mtp"])
def test_every_residency_gives_the_same_bits(flash, backend, monkeypatch, spec, caplog):
    monkeypatch.setattr(provider, "_PINNED_AT_ONCE", 1 << 16)  # so that records cross from one piece into the next
    lengths = [(1, 20), (130, 12), (2, 25), (64, 9), (37, 9), (3, 9)]  # more requests than lanes
    requests = [TokenRequest(tokens(prompt, prompt), WARM, reply) for prompt, reply in lengths]
    options = spec | {"max_concurrency": 4, "prefill_chunk": 48, "prefix_reuse": False}

    def served(kind, **residency):
        with opened(flash.folder, backend, **options, **residency) as core:
            assert isinstance(records_of(core), kind)
            return outcomes(core, *requests)

    expected = served(type(None))
    assert served(DiskRecords, **ON_DISK) == expected
    assert served(DiskRecords, **ON_DISK, ngram_cache=2000) == expected
    pinned = limit_pinning(monkeypatch, pieces=3)
    assert served(UnpinnedRecords) == expected and not pinned
    assert sum("the n-gram table will be slower" in message for message in caplog.messages) == 1


def test_a_random_table_gives_the_same_bits_from_disk_and_pictures_are_reused(backend, tmp_path):
    def request_of(seed):
        return showing([300, Shown.noise(4, 5, seed), 9], TOKENS, sampling=WARM, max_tokens=4)

    results = []
    for residency in ({}, ON_DISK | {"expert_folder": tmp_path}):
        with opened("random:tiny-flash:nvfp4", backend, vision=True, **MTP, **residency) as core:
            results.append([outcomes(core, request_of(seed)) for seed in (1, 2)])
            assert core.plan.disk_total == bool(residency) * core.plan.ngrams.table.nbytes
            longer = replace(request_of(1), prompt=[*request_of(1).prompt, 3, 4])
            (warm, cached), (cold, _) = (
                odds_after(core, longer.prompt, media=longer.media, cache_salt=salt) for salt in ("", "cold")
            )
            assert cached > 320
            assert_close(warm, cold, backend)
    assert results[0] == results[1] and results[0][0] != results[0][1]


def test_a_prompt_is_read_a_chunk_ahead_of_the_device(flash, backend, monkeypatch, late_posts):
    """The host's hash must be the device's, or the steps would read again."""
    answer, read_by_steps = Fetcher._answer, []

    def counted(fetcher, order, turn):
        files = fetcher._records.files
        before = files.blocks_read
        if not order.spans:  # the warm-up
            return answer(fetcher, order, turn)
        going_on = answer(fetcher, order, turn)
        read_by_steps.append((before, files.blocks_read - before, order.spans[0].stay.foreseen))
        return going_on

    prompt = [
        flash.separator if position % 37 in (5, 6, 20, 22) else token for position, token in enumerate(tokens(200))
    ]
    with opened(flash.folder, backend, prefill_chunk=40, prefix_reuse=False, **ON_DISK) as core:
        monkeypatch.setattr(Fetcher, "_answer", counted)
        monkeypatch.setattr(Runner, "has_room", property(lambda runner: not runner.steps_in_flight))
        generate(core, TokenRequest(prompt, max_tokens=1))
    before, by_steps, foreseen = zip(*read_by_steps, strict=True)
    assert before[0] > 0 and not any(by_steps) and foreseen == (80, 120, 160, 200, 200)


@pytest.mark.parametrize("kv_dtype", ["bf16", "int8", "fp8", "nvfp4", "k8v4"])
def test_a_next_turn_from_each_tier_equals_a_cold_one(flash, backend, kv_dtype, tmp_path):
    """The turns end in the middle of the indexer's blocks and of rounds, and the device is spoiled in between."""
    options = {"bf16": MTP, "int8": {"spec": "ngram"}, "fp8": MTP | ON_DISK, "nvfp4": ON_DISK}.get(kv_dtype, {})
    with opened(
        flash.folder, backend, kv_dtype=kv_dtype, disk_cache=tmp_path, host_cache_capacity=HOST, **options
    ) as core:
        for seed, tier in enumerate(TIERS):
            first = TokenRequest(tokens(70, seed), replace(WARM, seed=seed), max_tokens=6 + seed)
            history = [*first.prompt, *generate(core, first)[0].tokens]
            move_to(core, tier)
            warm, cached = odds_after(core, [*history, 5])
            cold, none = odds_after(core, [*history, 5], cache_salt="cold")
            assert (cached, none, core.cache_stats().tiers[tier].hits) == (len(history) - 1, 0, 1)
            assert_close(warm, cold, backend)


def test_state_comes_back_from_disk_after_a_restart_byte_for_byte(flash, backend, tmp_path, monkeypatch):
    """The residency is no part of a checkpoint's identity."""
    prompt, restored, launch = tokens(150), [], Runner.launch

    def spy(runner, step):
        if step.admissions:
            restored.append(bytes_of(runner._workspace, step.new_pages[0][2][:3]))
        launch(runner, step)

    with opened(flash.folder, backend, disk_cache=tmp_path, **MTP) as core:
        generate(core, TokenRequest(prompt, max_tokens=0))
        computed = core.inspect(lambda workspace: bytes_of(workspace, workspace.page_tables[0].download()[:3]))
        expected = odds_after(core, [*prompt, 1, 2])
    monkeypatch.setattr(Runner, "launch", spy)
    with opened(flash.folder, backend, disk_cache=tmp_path, **MTP, **ON_DISK) as core:
        odds, cached = odds_after(core, [*prompt, 2, 1])
    assert cached == expected[1] == 150 and np.array_equal(restored[0], computed)
    assert not np.array_equal(odds, expected[0])


@pytest.mark.parametrize(
    "options", [MTP, {"spec": "ngram"}, {"spec": "auto", "spec_length_policy": "adaptive"}], ids=lambda o: o["spec"]
)
def test_drafts_that_are_rolled_back_leave_no_trace(flash, backend, options):
    # With three tokens to choose from, copies match all the time and are mostly wrong.
    few = replace(WARM, logit_bias=dict.fromkeys((1, 2, flash.separator), 100.0))
    requests = [TokenRequest([1, 2, 2, 1] * 12 + tokens(lane), replace(few, seed=lane), 60) for lane in range(3)]
    with opened(flash.folder, backend, max_concurrency=3, **options, **ON_DISK) as core:
        drafted = generate(core, *requests)
        prompts = [[*request.prompt, *reply.tokens, 5] for request, reply in zip(requests, drafted, strict=True)]
        warm = [odds_after(core, prompt) for prompt in prompts]
    with opened(flash.folder, backend, prefix_reuse=False) as core:
        for prompt, (odds, cached) in zip(prompts, warm, strict=True):
            assert cached == len(prompt) - 2
            assert_close(odds, odds_after(core, prompt)[0], backend)
        if backend == "cpu":
            assert [generate(core, request)[0].tokens for request in requests] == [reply.tokens for reply in drafted]
    if options["spec"] != "auto":  # whose drafts depend on the clock
        assert 0 < sum(reply.accepted for reply in drafted) < sum(reply.drafted for reply in drafted)


@pytest.mark.parametrize("reuse", [True, False], ids=["from-a-checkpoint", "read-again"])
def test_a_paused_request_says_what_it_would_alone(flash, backend, monkeypatch, reuse):
    hot = Sampling(temperature=4.0 if backend == "cpu" else 1e4)
    requests = [TokenRequest(tokens(40, seed), replace(hot, seed=seed), 100, priority=-seed) for seed in range(2)]
    options = {"max_context": 192, "kv_capacity": 256, "max_concurrency": 2, "host_cache_capacity": HOST}
    resumed = watch_resumptions(monkeypatch)
    with opened(flash.folder, backend, prefix_reuse=reuse, **options, **MTP, **ON_DISK) as core:
        alone = [outcomes(core, replace(request, cache_salt="alone"))[0] for request in requests]
        together = outcomes(core, *requests)
    assert resumed and [reply for reply, _ in together] == [reply for reply, _ in alone]
    assert_close(*(np.array([logprob for _, logprob in each]) for each in (together, alone)), backend)


def test_a_round_waits_for_rows_for_experts_and_for_a_grammar(flash, backend):
    options = MTP | {"max_concurrency": 2, "prefill_chunk": 320, "host_expert_share": 0}

    def served(**homes):
        with opened(flash.folder, backend, **options, **homes) as core:
            replies = outcomes(core, *(TokenRequest(tokens(length), WARM, 20, guide=Cycle()) for length in (300, 4)))
        return replies, core.expert_stats()

    expected, _ = served(expert_cache=1 << 30)
    replies, stats = served(expert_cache=0, **ON_DISK)
    assert replies == expected and all(follows_the_cycle(reply) for reply, _ in replies)
    assert stats.streamed_bytes and stats.fetched_bytes


def test_the_thread_sleeps_while_the_engine_is_idle_and_ends_with_it(flash, backend, monkeypatch):
    is_asleep, next_order = threading.Event(), Fetcher._next_order

    def watched(fetcher):
        is_asleep.set()  # it has nothing to read ahead, so it blocks until there is an order
        order = next_order(fetcher)
        is_asleep.clear()
        return order

    monkeypatch.setattr(Fetcher, "_next_order", watched)
    before = set(threading.enumerate())
    with opened(flash.folder, backend, max_context=4096, **ON_DISK) as core:
        generate(core, TokenRequest(tokens(30), WARM, 5))
        core.inspect(lambda workspace: workspace.device.synchronize())
        assert is_asleep.wait(PATIENCE)
        reply = Reply(core, TokenRequest(tokens(30), WARM))
        while len(reply.tokens) < 10:
            reply.next()
    assert reply.finished().last.finish == "cancelled"
    for thread in set(threading.enumerate()) - before:
        thread.join(PATIENCE)
        assert not thread.is_alive(), thread.name


def test_perplexity_is_that_of_transformers_from_either_residency(backend, tmp_path, capsys):
    import torch

    from tests.models.flash import FLASH, publish_flash
    from tests.models.published import loaded_model
    from tests.perplexity.samples import PROSE, byte_tokenizer

    values, tokenizer = publish_flash(tmp_path), byte_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (text := tmp_path / "text.txt").write_bytes(PROSE[:120].encode())
    flags = ["--text", str(text), "--device", str(backend), "--json", "--context", "256", "--prefill-chunk", "50"]
    losses = []
    for residency in ("mapped", "stream"):
        assert perplexity([str(tmp_path), *flags, "--ngram-residency", residency]) == 0
        losses.append(json.loads(capsys.readouterr().out)["mean_nll"])
    ids = torch.tensor(tokenizer.encode(PROSE[:120]).ids)
    with torch.no_grad():
        logits = loaded_model(FLASH, values, torch.float32)(ids[None]).logits[0]
    assert (
        losses[0]
        == losses[1]
        == pytest.approx(torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).item(), abs=0.02)
    )


def test_the_benchmark_says_how_large_the_table_is_and_where(backend, tmp_path, capsys):
    sizes = ["--prefill", "none", "--depths", "8", "--lanes", "1", "--tokens", "2", "--device", str(backend)]
    assert (
        bench(["random:tiny-flash:nvfp4:2mb", *sizes, "--ngram-residency=stream", f"--expert-folder={tmp_path}"]) == 0
    )
    assert "N-gram table: 1.9 MiB, on disk." in capsys.readouterr().out
