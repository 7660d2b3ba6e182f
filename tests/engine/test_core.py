import logging
import threading

import pytest

from ninfer.engine.request import Sampling, TokenRequest
from ninfer.engine.runner import Runner
from ninfer.engine.workspace import Workspace
from ninfer.errors import DeviceError, OverloadedError, RequestError

from .serving import PATIENCE, Reply, generate, start, watch_resumptions

MODEL = "random:tiny:nvfp4"
TOKENS = 200
PROMPT = list(range(10, 40))
ENDLESS = TokenRequest(PROMPT)


@pytest.fixture(scope="module")
def core(backend):
    with start(MODEL, backend, TOKENS, max_context=128, max_concurrency=3) as core:
        yield core


@pytest.fixture
def roomy_core(backend):
    """Its one lane does not reach the end of its context during a test."""
    with start(MODEL, backend, TOKENS, max_context=100_000, max_pending_requests=1) as core:
        yield core


def sampled(seed, **settings):
    return TokenRequest(PROMPT, Sampling(temperature=1.0, seed=seed), **({"max_tokens": 20} | settings))


def test_no_short_prompt_records_a_program_once_they_are_all_recorded(backend, monkeypatch):
    with start(MODEL, backend, TOKENS, max_context=512, max_concurrency=2, prefill_chunk=300) as core:
        core.record_short_prefills()
        monkeypatch.delattr(Workspace, "record")
        for length in (1, 9, 129, 299, 301):
            [reply] = generate(core, TokenRequest([length % TOKENS] * length, max_tokens=1))
            assert reply.last.finish == "length"


def test_a_seed_reproduces_its_reply_in_any_slot_and_others_differ(core):
    [alone] = generate(core, sampled(1))
    first = generate(core, sampled(-2), sampled(1), sampled(1))
    again = generate(core, sampled(1), sampled(-2), sampled(2**70 + 3))
    assert generate(core, sampled(1))[0].tokens == alone.tokens
    assert first[1].tokens == first[2].tokens == again[0].tokens
    assert first[0].tokens == again[1].tokens
    assert len({tuple(reply.tokens) for reply in again}) == 3
    assert max(alone.tokens) < TOKENS


@pytest.mark.parametrize(("prompt", "max_tokens", "count"), [(1, 5, 5), (30, 0, 0), (127, None, 1), (100, 999, 28)])
def test_a_reply_ends_at_its_limit_or_the_contexts(core, prompt, max_tokens, count):
    [reply] = generate(core, TokenRequest([5] * prompt, max_tokens=max_tokens))
    assert (len(reply.tokens), reply.last.finish) == (count, "length")
    assert reply.last.prompt_seconds > 0
    assert (reply.last.decode_seconds > 0) == (count > 1)
    assert (core.running, core.waiting) == (0, 0)


def test_a_stop_token_ends_the_reply_and_rounds_already_queued_add_nothing(core):
    [whole] = generate(core, sampled(4))
    stop = whole.tokens[6]
    [cut] = generate(core, sampled(4, stop_tokens=frozenset([stop])))
    assert (cut.tokens, cut.last.finish) == (whole.tokens[: whole.tokens.index(stop) + 1], "stop")
    assert generate(core, sampled(4))[0].tokens == whole.tokens
    assert cut.updates.empty()


@pytest.mark.parametrize("prompt", [[], [-1], [TOKENS], [2**80], [1.5], ["a"]])
def test_bad_token_ids_are_refused(core, prompt):
    with pytest.raises(RequestError) as refusal:
        core.submit(TokenRequest(prompt), print)
    assert refusal.value.field == "prompt"


def test_a_prompt_that_fills_the_context_is_refused(core):
    with pytest.raises(RequestError, match=r"^This model's maximum context length is 128 tokens") as refusal:
        core.submit(TokenRequest([1] * 128), print)
    assert refusal.value.code == "context_length_exceeded"


def test_a_listener_that_raises_loses_only_its_own_request(core, caplog):
    finishes, ended = [], threading.Event()

    def broken(update):
        finishes.append(update.finish)
        if update.finish:
            ended.set()
        raise RuntimeError("broken")

    core.submit(ENDLESS, broken)
    [reply] = generate(core, sampled(1))
    assert ended.wait(PATIENCE)
    assert (finishes, len(reply.tokens), core.healthy) == ([None, "cancelled"], 20, True)
    assert "listener failed" in caplog.text


def test_the_queue_is_bounded_and_cancelling_frees_a_place_or_a_lane(roomy_core):
    running, waiting = Reply(roomy_core, ENDLESS), Reply(roomy_core, ENDLESS)
    running.next()
    assert (roomy_core.running, roomy_core.waiting) == (1, 1)
    with pytest.raises(OverloadedError):
        Reply(roomy_core, ENDLESS)

    waiting.ticket.cancel()
    assert (waiting.finished().last.finish, waiting.tokens) == ("cancelled", [])
    successor = Reply(roomy_core, sampled(1))
    running.ticket.cancel()
    running.ticket.cancel()
    assert running.finished().last.finish == "cancelled"
    assert len(successor.finished().tokens) == 20
    assert running.updates.empty()


def test_closing_ends_every_request(roomy_core):
    replies = [Reply(roomy_core, ENDLESS) for _ in range(2)]
    roomy_core.close()
    assert [reply.finished().last.finish for reply in replies] == ["cancelled"] * 2
    with pytest.raises(DeviceError, match="closed"):
        Reply(roomy_core, ENDLESS)


def test_a_device_failure_ends_every_request_with_an_error(roomy_core, monkeypatch):
    def fail(runner):
        raise DeviceError("the card fell off the bus")

    replies = [Reply(roomy_core, ENDLESS) for _ in range(2)]
    monkeypatch.setattr(Runner, "collect", fail)
    for reply in replies:
        assert reply.finished().last.finish == "error"
        assert "fell off the bus" in str(reply.last.error)
    assert not roomy_core.healthy
    with pytest.raises(DeviceError, match="fell off the bus"):
        Reply(roomy_core, ENDLESS)


def test_penalties_start_afresh_in_a_used_slot_and_survive_a_pause(backend, monkeypatch):
    resumed = watch_resumptions(monkeypatch)
    never_twice = TokenRequest([1, 2, 3], Sampling(presence_penalty=1000.0), max_tokens=140)
    with start(MODEL, backend, token_count=140, kv_capacity=256, max_concurrency=2) as core:
        replies = generate(core, *[never_twice] * 3)
    assert resumed
    assert [sorted(reply.tokens) for reply in replies] == [list(range(140))] * 3


def test_the_plan_is_logged(backend, caplog):
    with caplog.at_level(logging.INFO, "ninfer"), start(MODEL, backend, max_context=100, max_concurrency=2):
        assert "256 tokens, at most 100 a request" in caplog.text


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("spec", ["none", "auto"])
def test_serving_takes_no_more_device_memory(spec):
    lengths = [1, 2, 9, 63, 100, 300, 513, 700, 1500, 3000, 5000]
    requests = [TokenRequest([7] * length, Sampling(temperature=1.0), max_tokens=40) for length in lengths]

    def growth():
        with start("random:qwen3.5-0.8b:mixed", 0, spec=spec, max_context=8192, max_concurrency=10) as core:
            before = core.inspect(lambda workspace: workspace.device.free_bytes())
            for request in requests:
                generate(core, request)
            generate(core, *requests)
            return before - core.inspect(lambda workspace: workspace.device.free_bytes())

    growth()  # the driver loads a kernel's code once for a process, and cuBLASLt has kernels for many sizes of prompt
    assert growth() == 0
