"""Guides, the further samplers, odds and priorities, through the engine."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ninfer.engine.request import Sampling, TokenRequest
from ninfer.errors import RequestError

from .serving import Reply, generate, start, watch_resumptions

TOKENS = 1000
PROMPT = list(range(10, 50))
HOT = Sampling(temperature=1.5, seed=3)
SETTINGS = {
    "plain": {},
    "mtp": {"spec": "mtp", "spec_length_policy": "fixed"},
    "copies": {"spec": "ngram", "spec_length_policy": "fixed"},
    "adaptive": {"spec": "auto"},
    "no-graphs": {"spec": "mtp", "spec_length_policy": "fixed", "cuda_graph": False},
}


class Cycle:
    """After token t it allows the tokens that are t + 1 modulo 5, below a limit. So its masks depend on the drafts."""

    def __init__(self, below=TOKENS, fails_after=None):
        self.below, self.fails_after, self.seen = below, fails_after, [0]

    def fill_masks(self, drafts, masks):
        if self.fails_after is not None and len(self.seen) > self.fails_after:
            raise RuntimeError("out of fuel")
        tokens = np.arange(masks.shape[1] * 32)
        for mask, previous in zip(masks, [self.seen[-1], *drafts], strict=True):
            mask[:] = np.packbits((tokens % 5 == (previous + 1) % 5) & (tokens < self.below), bitorder="little").view(
                np.uint32
            )
        return (1 << len(masks)) - 1

    def advance(self, tokens):
        self.seen += tokens


def follows_the_cycle(tokens):
    return [token % 5 for token in tokens] == [(index + 1) % 5 for index in range(len(tokens))]


@pytest.fixture(scope="module", params=SETTINGS)
def core(request, backend):
    with start("random:tiny", backend, TOKENS, max_concurrency=3, max_context=256, **SETTINGS[request.param]) as core:
        yield core


def test_guides_bind_their_own_lanes_alone(core):
    # Only two tokens are left to the free lane, and they are far apart, so that no rounding can change its reply.
    free = TokenRequest(PROMPT, Sampling(logit_bias={7: 100, 8: 60}, frequency_penalty=1.9), 30)
    [alone] = generate(core, free)
    guided = [TokenRequest(PROMPT, HOT, 25, guide=Cycle()), TokenRequest(PROMPT[:1], HOT, 40, guide=Cycle(below=5))]
    first, beside, second, after = generate(core, guided[0], free, guided[1], free)
    assert len(first.tokens) == 25 and follows_the_cycle(first.tokens) and len(set(first.tokens)) > 10
    assert second.tokens == [1, 2, 3, 4, 0] * 8
    assert set(alone.tokens) == {7, 8} and beside.tokens.count(7) > 20 and after.tokens.count(7) > 20
    assert {*beside.tokens, *after.tokens} == {7, 8}
    if core.plan.limits.kinds == ((8, 0),):
        assert second.accepted > 20


def test_a_failing_guide_ends_only_its_request(core):
    broken, sound = generate(core, *(TokenRequest(PROMPT, HOT, 30, guide=Cycle(fails_after=n)) for n in (5, None)))
    assert broken.last.finish == "error" and "out of fuel" in str(broken.last.error)
    assert 5 <= len(broken.tokens) < 30 and follows_the_cycle(broken.tokens)
    assert sound.last.finish == "length" and follows_the_cycle(sound.tokens) and core.healthy


def test_a_cancelled_guided_request_leaves_no_mask_behind(core):
    reply = Reply(core, TokenRequest(PROMPT, HOT, guide=Cycle(below=5)))
    reply.next()
    reply.ticket.cancel()
    reply.finished()
    free, _ = generate(core, TokenRequest(PROMPT, HOT, 10), TokenRequest(PROMPT, HOT, 10, guide=Cycle()))
    assert max(free.tokens) >= 5


def test_a_guide_carries_on_after_a_pause(backend, monkeypatch):
    resumed = watch_resumptions(monkeypatch)
    with start("random:tiny", backend, TOKENS, max_concurrency=3, max_context=256, kv_capacity=256) as core:
        replies = generate(core, *(TokenRequest(PROMPT, HOT, 100, guide=Cycle()) for _ in range(2)))
    assert resumed
    assert all(len(reply.tokens) == 100 and follows_the_cycle(reply.tokens) for reply in replies)


def test_the_repetition_penalty_counts_the_prompt_and_the_reply(core):
    sampling = Sampling(logit_bias={10: 100, 500: 80, 501: 60})
    plain, penalised = generate(
        core, *(TokenRequest(PROMPT, replace(sampling, repetition_penalty=r), 3) for r in (1, 2))
    )
    assert plain.tokens == [10, 10, 10]
    assert penalised.tokens == [500, 501, 10]


def test_odds_come_with_every_token(core):
    def odds_of(request):
        reply, odds = Reply(core, request), []
        while not (odds.extend(reply.next().odds) or reply.last.finish):
            pass
        return reply.tokens, odds

    tokens, odds = odds_of(TokenRequest(PROMPT, max_tokens=12, top_logprobs=3))
    assert [entry.best[0] for entry in odds] == [(t, entry.drawn) for t, entry in zip(tokens, odds, strict=True)]
    assert all(len(entry.best) == 3 and entry.best[0][1] >= entry.best[2][1] for entry in odds)

    tokens, odds = odds_of(TokenRequest(PROMPT, HOT, 30, guide=Cycle(below=10), top_logprobs=2))
    for token, entry in zip(tokens, odds, strict=True):
        assert dict(entry.best).keys() == {token % 5, token % 5 + 5} and dict(entry.best)[token] == entry.drawn
        assert np.exp([logprob for _, logprob in entry.best]).sum() == pytest.approx(1, abs=1e-5)
    assert odds_of(TokenRequest(PROMPT, max_tokens=2))[1] == []


def test_odds_equal_those_of_transformers(backend, test_data):
    cases = json.loads((test_data / "models/tiny-qwen3.5/expected.json").read_text())["cases"]
    with start(test_data / "models/tiny-qwen3.5", backend, spec="mtp", max_context=1024) as core:
        for case in cases:
            reply, drawn = (
                Reply(core, TokenRequest(case["prompt_ids"], Sampling(), len(case["output_ids"]), top_logprobs=0)),
                [],
            )
            while len(drawn) < len(case["output_ids"]):
                drawn += [entry.drawn for entry in reply.next().odds]
            # The file has four decimals, and BF16 moves a logit by up to 0.1.
            assert drawn == pytest.approx(case["output_logprobs"], rel=0.1, abs=1e-4)


def test_priority_orders_the_queue(backend):
    finished = []
    with start("random:tiny", backend, TOKENS, max_context=256) as core:

        def submit_all(_):
            for name, priority in zip("abcde", (0, 5, -1, 0, -1), strict=True):
                request = TokenRequest(PROMPT, max_tokens=1, priority=priority)
                core.submit(request, lambda _, name=name: finished.append(name))
            return Reply(core, TokenRequest(PROMPT, max_tokens=1, priority=9))

        core.inspect(submit_all).finished()
    assert "".join(finished) == "ceadb"


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (TokenRequest(PROMPT, Sampling(logit_bias={TOKENS: 1})), "logit_bias"),
        (TokenRequest(PROMPT, Sampling(logit_bias={-1: 1})), "logit_bias"),
        (TokenRequest(PROMPT, top_logprobs=21), "top_logprobs"),
    ],
)
def test_refusals(core, request_, field):
    with pytest.raises(RequestError) as refusal:
        Reply(core, request_)
    assert refusal.value.field == field
