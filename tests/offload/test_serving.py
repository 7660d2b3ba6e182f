"""Offload under the engine's own thread, which queues steps ahead while experts move."""

import json
import threading

import numpy as np
import pytest

from ninfer.cli.perplexity import main as perplexity
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.offload.offload import Offload
from tests.engine.serving import Reply, generate, start
from tests.engine.test_guidance import Cycle, follows_the_cycle
from tests.models.published_drafters import publish_dflash
from tests.models.test_mixture_logits import MIXTURE
from tests.models.test_rounds import DFLASH
from tests.perplexity.samples import PROSE, write_model

from .restless import stir_the_cache

TOKENS = 200
TEXT = np.random.default_rng(0).integers(TOKENS, size=900).tolist()
HOT = Sampling(temperature=1e12, seed=1)  # so that even a random drafter's guesses are accepted
# The device computes every miss, so that where an expert is changes no bit.
EXACT = {"host_expert_share": 0, "max_context": 1024, "prefill_chunk": 320}
ALL_CACHED = {"expert_cache": 1 << 30}


def outcomes(core, *requests):
    replies = generate(core, *requests)
    assert all(reply.last.finish == "length" for reply in replies)
    return [(reply.tokens, reply.last.odds[-1].drawn) for reply in replies]


@pytest.mark.parametrize("spec", ["none", "mtp", "dflash"])
def test_a_restless_cache_changes_no_bit_in_eight_lanes(mixture, sizes, backend, monkeypatch, tmp_path, spec):
    """The requests outnumber the lanes, so that prompts are streamed while the windows hold experts."""
    lengths = [(1, 20), (30, 26), (5, 33), (64, 40), (9, 50), (17, 50), (70, 50), (2, 50), (300, 9), (290, 9)]
    requests = [
        TokenRequest(TEXT[index * 50 :][:prompt], HOT if index % 2 else Sampling(), reply, top_logprobs=0)
        for index, (prompt, reply) in enumerate(lengths)
    ]
    options = EXACT | {"max_concurrency": 8, "spec": spec, "spec_length_policy": "fixed", "prefix_reuse": False}
    if spec != "none":
        options["draft_tokens"] = 2
    if spec == "dflash":
        publish_dflash(tmp_path / spec, DFLASH | {"intermediate_size": 96})
        options["draft_model"] = tmp_path / spec
    with start(mixture.folder, backend, TOKENS, **options, **ALL_CACHED) as core:
        expected = outcomes(core, *requests)
    stir_the_cache(monkeypatch)
    with start(mixture.folder, backend, TOKENS, expert_cache=6 * sizes.slot, **options) as core:
        assert outcomes(core, *requests) == expected
    stats = core.expert_stats()
    assert stats.promoted_bytes > 6 * sizes.slot and stats.streamed_bytes and stats.fetched_bytes


def test_the_cache_follows_the_work(backend):
    request = TokenRequest([7] * 20, Sampling(logit_bias={7: 100}), 150)  # one token, and so the same few experts
    with start("random:tiny-moe", backend, TOKENS, expert_cache=1, max_context=256) as core:
        assert core.plan.experts.cached == 64  # of 128, all in the windows

        def hit_rate():
            before = core.expert_stats()
            generate(core, request)
            return (core.expert_stats() - before).hit_rate

        assert any(hit_rate() > 0.9 for _ in range(20))  # steps do not wait for promotions
        assert core.expert_stats().promoted_bytes


def test_grammars_drafts_and_a_resumed_prefix(mixture, sizes, backend, monkeypatch, tmp_path):
    stir_the_cache(monkeypatch)
    homes = {"expert_cache": 6 * sizes.slot, "host_expert_capacity": sizes.least_on_host, "expert_folder": tmp_path}
    drafts = {"spec": "mtp", "draft_tokens": 2, "spec_length_policy": "fixed"}  # an adaptive one may never draft
    with start(mixture.folder, backend, TOKENS, max_context=512, max_concurrency=2, **drafts, **homes) as core:
        guided = [TokenRequest(TEXT[:length], HOT, 30, guide=Cycle()) for length in (300, 4)]
        first, second = generate(core, *guided)
        [resumed] = generate(core, TokenRequest([*TEXT[:300], *first.tokens, 1, 2], HOT, 10, guide=Cycle()))
    assert all(follows_the_cycle(reply.tokens) for reply in (first, second, resumed))
    assert (len(first.tokens), len(second.tokens), len(resumed.tokens)) == (30, 30, 10)
    assert first.drafted and resumed.last.cached > 300


def test_closing_in_mid_reply_leaves_no_thread(mixture, sizes, backend, monkeypatch, tmp_path):
    stir_the_cache(monkeypatch)
    before = set(threading.enumerate())
    homes = {"expert_cache": sizes.slot, "host_expert_capacity": sizes.least_on_host, "expert_folder": tmp_path}
    with start(mixture.folder, backend, TOKENS, max_context=4096, **homes) as core:
        reply = Reply(core, TokenRequest(TEXT[:300], HOT))
        while len(reply.tokens) < 10:
            reply.next()
    assert reply.finished().last.finish == "cancelled"
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive(), thread.name
    assert not list(tmp_path.iterdir())


def test_perplexity_is_that_of_resident_experts(backend, tmp_path, capsys, monkeypatch):
    write_model(tmp_path, MIXTURE)
    (text := tmp_path / "text.txt").write_bytes(PROSE.encode())
    losses, close, stats = [], Offload.close, []
    monkeypatch.setattr(Offload, "close", lambda offload: (close(offload), stats.append(offload.stats())))
    for flags in ([], ["--expert-cache", "0"]):
        windows = ["--context", "330", "--stride", "200", "--prefill-chunk", "300"]
        assert (
            perplexity([str(tmp_path), "--text", str(text), "--device", str(backend), "--json", *windows, *flags]) == 0
        )
        losses.append(json.loads(capsys.readouterr().out)["mean_nll"])
    [offloaded] = stats
    assert offloaded.streamed_bytes and offloaded.misses
    assert losses[1] == pytest.approx(losses[0], abs=0.005)
