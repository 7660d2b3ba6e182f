"""Pictures in the engine: when they are decoded and encoded, what is reused, and what does not change a reply."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from ninfer.engine import encoder
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.errors import ModelError, NInferError, RequestError
from ninfer.models.vision import Tower

from .seeing import Shown, Watch, showing
from .serving import Reply, generate, start, watch_resumptions
from .test_guidance import Cycle
from .test_reuse import HOST, HOT, TIERS, TOKENS, move_to

MODEL = "random:tiny"


def opened(backend, model=MODEL, **options):
    return start(
        model, backend, TOKENS, **{"vision": True, "max_context": 512, "spec_length_policy": "fixed"} | options
    )


def request_of(*parts, **fields):
    return showing(parts, TOKENS, **{"max_tokens": 1, "top_logprobs": TOKENS} | fields)


def mixture(**fields):
    parts = 9, Shown.noise(5, 7), 2, Shown.noise(2, 3, pictures=5), 70, Shown.noise(8, 4), 3
    return request_of(*parts, **fields)


def odds_of(update):
    return np.array([logprob for _, logprob in sorted(update.odds[0].best)])


def outcome(core, request):
    """The log-probability of each token, and the cached tokens."""
    last = generate(core, request)[0].last
    return odds_of(last), last.cached


def assert_same_odds(odds, expected):
    np.testing.assert_allclose(odds, expected, atol=0.03)


@pytest.fixture(scope="module")
def plain(backend):
    with opened(backend, prefix_reuse=False, max_concurrency=2) as core:
        yield core


@pytest.fixture
def short_pieces(monkeypatch):
    for name in ("_GPU_PIECE", "_CPU_PIECE"):
        monkeypatch.setattr(encoder, name, 12)


def test_a_picture_changes_the_odds_and_leaves_nothing_to_the_next_text(plain, backend):
    first, other = (outcome(plain, request_of(4, Shown.noise(4, 4, seed), 1))[0] for seed in (1, 2))
    assert np.abs(first - other).max() > 0.2
    text = replace(request_of(4, Shown.noise(4, 4), 1), media=())
    with opened(backend, prefix_reuse=False, max_concurrency=2, vision=False) as blind:
        assert np.array_equal(outcome(plain, text)[0], outcome(blind, text)[0])


@pytest.mark.parametrize(
    "options",
    [{"spec": "mtp", "prefill_chunk": 9}, {"spec": "dflash"}, {"spec": "dflash2"}, {"spec": "ngram"}],
    ids=lambda options: options["spec"],
)
def test_drafts_and_chunks_do_not_change_a_reply(plain, backend, options):
    request = mixture(max_tokens=40, sampling=HOT)
    [expected] = generate(plain, request)
    with opened(backend, **options) as core:
        reply = Reply(core, request)
        updates = [reply.next()]
        while not updates[-1].finish:
            updates.append(reply.next())
    assert reply.tokens == expected.tokens and reply.drafted
    # The noise decides those tokens, but the odds after them show the model's own view.
    grown = replace(request, prompt=[*request.prompt, *reply.tokens[:-1]], max_tokens=1)
    last = replace(updates[-1], odds=updates[-1].odds[-1:])
    assert_same_odds(odds_of(last), outcome(plain, grown)[0])


@pytest.mark.parametrize("tier", TIERS)
def test_an_earlier_turns_picture_is_reused_and_no_other(plain, backend, tier, tmp_path, monkeypatch):
    tiers = {"host_cache_capacity": HOST} | ({"disk_cache": tmp_path} if tier == "disk" else {})
    image, twin = Shown.noise(10, 10, seed=1), Shown.noise(10, 10, seed=2)
    first, other = request_of(20, image, 9), request_of(20, twin, 9, [1, 2, 3])
    second = replace(first, prompt=other.prompt)
    expected = [outcome(plain, request)[0] for request in (second, other)]
    core = opened(backend, spec="mtp", **tiers)
    try:
        outcome(core, first)
        move_to(core, tier)
        if tier == "disk":  # a restart also empties the pool of features
            core.close()
            core = opened(backend, spec="mtp", **tiers)
        watch, decodes = Watch(monkeypatch), len(image.decodes)
        odds, cached = outcome(core, second)
        assert cached >= 128 and len(image.decodes) == decodes and not watch.encoded_pictures
        assert_same_odds(odds, expected[0])
        odds, cached = outcome(core, other)
        assert (cached, watch.encoded_pictures) == (0, 1)
        assert_same_odds(odds, expected[1])
    finally:
        core.close()


@pytest.mark.parametrize(("position", "shared"), [(19, 19), (20, 0), (21, 0), (70, 0)])
def test_a_checkpoint_at_or_in_a_picture_serves_that_picture_alone(plain, backend, position, shared):
    requests = [request_of(20, Shown.noise(10, 10, seed), 30, hints=[position]) for seed in (1, 2)]
    branch = replace(requests[0], prompt=[*requests[0].prompt[:120], 5])
    with opened(backend, spec="mtp") as core:
        outcome(core, requests[0])
        for request, found in ((branch, position), (requests[1], shared)):
            odds, cached = outcome(core, request)
            assert cached == found
            assert_same_odds(odds, outcome(plain, request)[0])


def test_features_are_kept_by_digest_and_salt(plain, monkeypatch):
    image, watch = Shown.noise(3, 3, seed=7), Watch(monkeypatch)
    outcome(plain, request_of(5, image, 1, image, 2))
    outcome(plain, request_of(8, image, 2))
    assert (len(image.decodes), watch.encoded_pictures) == (1, 1)
    outcome(plain, request_of(8, image, 2, cache_salt="another"))
    assert (len(image.decodes), watch.encoded_pictures) == (2, 2)


def test_text_has_the_same_key_with_and_without_a_tower(backend, tmp_path):
    text = request_of(100)
    for vision, cached in ((False, 0), (True, 99)):
        with opened(backend, vision=vision, disk_cache=tmp_path) as core:
            assert outcome(core, text)[1] == cached


def test_several_replies_to_one_prompt_decode_and_encode_it_once(backend, monkeypatch):
    image, watch = Shown.noise(10, 10), Watch(monkeypatch)
    requests = [request_of(5, image, 9, max_tokens=4, sampling=Sampling(1, seed=seed)) for seed in range(3)]
    with opened(backend, max_concurrency=3) as core:
        replies = generate(core, *requests)
    assert [len(reply.tokens) for reply in replies] == [4] * 3 and len(image.decodes) == watch.encoded_pictures == 1


def test_lanes_with_more_media_than_the_pool_are_served_in_pieces(plain, backend, monkeypatch, short_pieces):
    requests = [
        request_of(3, Shown.noise(2, 3, seed, pictures=9), 2, Shown.noise(6, 7, seed), 1, Shown.noise(5, 5, seed), 4)
        for seed in range(3)
    ]
    expected = [outcome(plain, request)[0] for request in requests]
    monkeypatch.setattr(encoder, "_POOL_TOKENS", 96)
    with opened(backend, spec="mtp", max_concurrency=3) as core:
        for reply, odds in zip(generate(core, *requests), expected, strict=True):
            assert_same_odds(odds_of(reply.last), odds)


def test_a_piece_that_does_not_fit_is_encoded_in_parts(plain, monkeypatch):
    video, borrow = Shown.noise(2, 2, seed=3, pictures=5), Tower.borrow
    whole = outcome(plain, request_of(video, 2))[0]
    monkeypatch.setattr(Tower, "borrow", lambda t, grid, *rest: borrow(t, grid, *rest) if grid.pictures < 3 else None)
    assert_same_odds(outcome(plain, request_of(video, 2, cache_salt="afresh"))[0], whole)


@pytest.mark.parametrize("reuse", [False, True], ids=["recomputed", "from-a-checkpoint"])
def test_a_paused_job_comes_back_with_its_pictures(plain, backend, reuse, monkeypatch):
    requests = [request_of(9, Shown.noise(6, 6, seed), 5, max_tokens=100, sampling=HOT) for seed in (1, 2)]
    resumed = watch_resumptions(monkeypatch)
    with opened(backend, max_context=192, kv_capacity=256, max_concurrency=2, prefix_reuse=reuse) as core:
        replies = generate(core, *requests)
    assert resumed
    for request, reply in zip(requests, replies, strict=True):
        grown = replace(request, prompt=[*request.prompt, *reply.tokens[:-1]], max_tokens=1)
        assert_same_odds(odds_of(reply.last), outcome(plain, grown)[0])


@pytest.mark.parametrize("guided", [False, True], ids=["free", "guided"])
def test_a_lane_streams_between_the_encodes_of_a_long_video(backend, monkeypatch, short_pieces, guided):
    watch, video = Watch(monkeypatch), request_of(Shown.noise(2, 3, pictures=20), 2)
    with opened(backend, spec="mtp", max_concurrency=2) as core:
        text = TokenRequest([1, 2], max_tokens=60, guide=Cycle(below=TOKENS) if guided else None)
        replies = generate(core, text, video)
    assert [reply.last.finish for reply in replies] == ["length"] * 2
    encodes = [index for index, step in enumerate(watch.steps) if step == "encode"]
    assert len(encodes) == 10 and all(watch.steps[index + 1] == "decode" for index in encodes)


def test_others_run_while_a_job_waits_for_its_pixels(plain):
    image = Shown.noise(3, 4, seed=11, slow=True)
    waiting = Reply(plain, request_of(5, image, 2))
    assert generate(plain, mixture())[0].last.finish == "length" and waiting.updates.empty()
    image.decodes[0].set_result(image.pixels)
    assert waiting.finished().last.finish == "length"


def _raising():
    raise OSError("no thread")


def _giving(result):
    future = Future()
    future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
    return lambda: future


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (_giving(NInferError("it is truncated")), "^it is truncated$"),
        (_giving(np.zeros((1, 1, 32, 32, 3), np.uint8)), r"pixels of \(1, 1, 32, 32, 3\), not \(1, 1, 64, 64, 3\)"),
        (_raising, "could not be decoded: no thread"),
    ],
    ids=["fault", "wrong-size", "bug"],
)
def test_bad_pixels_fail_their_request_alone(plain, pixels, cause):
    request = request_of(3, Shown.noise(2, 2, seed=12), 2)
    failed, other = generate(plain, replace(request, media=[replace(request.media[0], pixels=pixels)]), mixture())
    assert (failed.last.finish, other.last.finish, plain.running) == ("error", "length", 0)
    with pytest.raises(NInferError, match=cause):
        raise failed.last.error


@pytest.mark.parametrize("by_ticket", [True, False], ids=["the-request", "its-pixels"])
def test_cancelling_ends_the_decoding_and_frees_the_lane(plain, by_ticket):
    image = Shown.noise(2, 2, seed=13, slow=True)
    reply = Reply(plain, request_of(3, Shown.noise(2, 2), 1, image, 2))
    generate(plain, request_of(3))
    reply.ticket.cancel() if by_ticket else image.decodes[0].cancel()
    assert reply.finished().last.finish == "cancelled" and image.decodes[0].cancelled() and not plain.running


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"starts": [8]}, "must lie in the prompt"),
        ({"starts": [-1]}, "must lie in the prompt"),
        ({"starts": [0, 4], "grid": (2, 4, 4)}, "with a token between any two"),
        ({"grid": (1, 3, 4)}, "cannot fill 1 pictures"),
        ({"grid": (2, 4, 4)}, "cannot fill 1 pictures"),
        ({"grid": (1, 2, 40_000)}, "has 20000 tokens, and this engine has memory to encode"),
    ],
    ids=str,
)
def test_media_that_does_not_fit_its_prompt_is_refused(plain, change, cause):
    request = request_of(3, Shown.noise(2, 2), 2)
    with pytest.raises(RequestError, match=cause):
        plain.submit(replace(request, media=[replace(request.media[0], **change)]), print)


def test_pictures_need_a_tower(llama):
    with opened("cpu", vision=False) as core, pytest.raises(RequestError, match="need --vision"):
        assert core.max_picture_tokens == 0
        core.submit(mixture(), print)
    with pytest.raises(ModelError, match="has no vision tower"):
        opened("cpu", llama)


def test_the_largest_picture_that_the_plan_names_can_be_encoded(plain):
    tokens = plain.max_picture_tokens
    assert tokens >= 2040 and f"at most {tokens:,} a picture" in "".join(plain.plan.describe())

    def fits(workspace, rows, columns):
        grid = encoder.Grid(1, 2 * rows, 2 * columns)
        return workspace.encoder._tower.borrow(grid, 2, workspace.encoder._lent) is not None

    assert plain.inspect(lambda workspace: all(fits(workspace, rows, tokens // rows) for rows in (1, 7, 45, tokens)))
