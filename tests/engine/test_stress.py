"""A seeded crowd of mixed requests on the trained model, in a pool so small that it pauses and uses every tier.

NINFER_STRESS_REQUESTS and NINFER_STRESS_SEED give longer and other runs.
"""

import itertools
import json
import logging
import os
import queue
import random
from dataclasses import dataclass, field, replace

import numpy as np

from ninfer.backend import transfers
from ninfer.engine.request import TokenRequest

from .serving import PATIENCE, generate, start

REQUESTS = int(os.environ.get("NINFER_STRESS_REQUESTS", 30))
SEED = int(os.environ.get("NINFER_STRESS_SEED", 0))
CONTEXT, LANES, CROWD = 192, 4, 6
BLOCK_BYTES = 384 << 10
TOLERANCE = 0.3  # for log-probabilities, down to those near -10. A state that lacks a round's drafts is off by 0.9


class OpenGuide:
    """Allows everything, but makes its rounds wait for the host."""

    def __init__(self):
        self.seen = []

    def fill_masks(self, drafts, masks):
        masks[:] = 0xFFFFFFFF
        return (1 << len(masks)) - 1

    def advance(self, tokens):
        self.seen += tokens


@dataclass(eq=False)
class Client:
    case: int
    begun: int  # tokens of the case's reply that are in the prompt
    request: TokenRequest
    patience: int | None  # updates after which it leaves
    tokens: list = field(default_factory=list)
    odds: list = field(default_factory=list)


def clients(cases, chance):
    """Retries, next turns and forks of a few conversations, some of them several times at once."""
    for number in itertools.count():
        if number % 20 == 0:  # long replies, which outgrow the pool
            for salt in "abc":
                request = TokenRequest(cases[0]["prompt_ids"], max_tokens=120, top_logprobs=3, cache_salt=salt)
                yield Client(0, 0, replace(request, guide=chance.choice([None, OpenGuide()])), None)
        index = chance.choice([0, *range(len(cases))])
        prompt, output = cases[index]["prompt_ids"], cases[index]["output_ids"]
        begun = chance.choice([0, chance.randrange(0, len(output) - 1, 10)])
        most = min(len(output) - begun, chance.choice([1, 11, 31, 61]))
        salt, places = chance.choice("abc"), sorted(chance.sample(range(len(prompt) + begun), 2))
        for _ in range(chance.choice([1, 1, 1, 3])):
            request = TokenRequest(
                prompt + output[:begun],
                max_tokens=None if begun + most == len(output) else most,
                stop_tokens=frozenset(output[-1:]),
                guide=chance.choice([None, OpenGuide()]),
                top_logprobs=3,
                priority=chance.randrange(2),
                reports_progress=True,
                cache_salt=salt,
                boundaries=[places[0], len(prompt)],
                hints=places[1:],
            )
            yield Client(index, begun, request, chance.choice([None] * 6 + [0, 1, 3]))


def best_odds(odds):
    return np.array([[logprob for _, logprob in position.best] for position in odds]).reshape(-1, 3)


def serve(core, cases, chance):
    """Goes on until it has seen everything, which depends on timing. Returns the clients with their last updates."""
    arrivals, updates, tickets, ended = clients(cases, chance), queue.SimpleQueue(), {}, []
    is_enough = False
    while tickets or not is_enough:
        while len(tickets) < CROWD and not is_enough:
            client = next(arrivals)
            tickets[client] = core.submit(client.request, lambda update, to=client: updates.put((to, update)))
            if client.patience == 0:
                tickets[client].cancel()
        client, update = updates.get(timeout=PATIENCE)
        client.tokens += update.tokens
        client.odds += update.odds
        if client.patience:
            client.patience -= 1
        if client.patience == 0:
            tickets[client].cancel()
        if update.finish:
            del tickets[client]
            ended.append((client, update))
            if len(ended) % 9 == 0:
                core.demote_cache("host" if len(ended) % 2 else "disk")
            stats = core.cache_stats()
            is_enough = len(ended) >= REQUESTS and stats.pauses and all(tier.hits for tier in stats.tiers.values())
            assert len(ended) < REQUESTS + 500, stats
    return ended


def cold_odds(model, backend, cases):
    requests = [TokenRequest(case["prompt_ids"], max_tokens=len(case["output_ids"]), top_logprobs=3) for case in cases]
    odds = [[] for _ in cases]
    with start(model, backend, max_context=CONTEXT, max_concurrency=len(cases), prefix_reuse=False) as core:
        for request, known in zip(requests, odds, strict=True):
            core.submit(request, lambda update, known=known: known.extend(update.odds))
        generate(core, requests[0])  # the longest, behind all the others
    return list(map(best_odds, odds))


def test_every_reply_is_the_cold_one_and_nothing_is_left_behind(test_data, backend, tmp_path, monkeypatch, caplog):
    model = test_data / "models/tiny-qwen3.5"
    cases = json.loads((model / "expected.json").read_text())["cases"]
    cases = [case for case in cases if len(case["prompt_ids"] + case["output_ids"]) < CONTEXT]
    cases.sort(key=lambda case: -len(case["output_ids"]))
    cold = cold_odds(model, backend, cases)

    pool = {"max_context": CONTEXT, "kv_capacity": 320, "max_concurrency": LANES, "prefill_chunk": 32}
    tiers = {"host_cache_capacity": 60 * BLOCK_BYTES, "disk_cache": tmp_path, "disk_cache_capacity": 150 * BLOCK_BYTES}
    with start(model, backend, spec="mtp", spec_length_policy="fixed", **pool, **tiers) as core:
        copy, behind_a_stall = transfers.copy, []

        def watched_copy(*arguments):
            behind_a_stall.append(core._runner.guidance.owes_masks)
            copy(*arguments)

        monkeypatch.setattr(transfers, "copy", watched_copy)
        ended = serve(core, cases, random.Random(SEED))
        core.demote_cache("disk")
        stats = core.cache_stats()

    for client, last in ended:
        request, count = client.request, len(client.tokens)
        wanted = cases[client.case]["output_ids"][client.begun :][: request.max_tokens]
        assert last.finish in ("stop", "length") or (last.finish, client.patience) == ("cancelled", 0)
        assert client.tokens == (wanted[:count] if last.finish == "cancelled" else wanted)
        errors = np.abs(best_odds(client.odds) - cold[client.case][client.begun :][:count])
        assert errors.max(initial=0) <= TOLERANCE
        assert not request.guide or request.guide.seen == client.tokens[: len(request.guide.seen)]
    assert behind_a_stall and not any(behind_a_stall), "a GPU's queue can fill up, and the masks would never come"
    assert (stats.running_bytes, stats.tiers["device"].used_bytes, stats.tiers["host"].used_bytes) == (0, 0, 0)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
