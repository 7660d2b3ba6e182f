"""Pictures in the engine: when they are decoded and encoded, what is reused, and what does not change a reply."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ninfer.engine import encoder, speculation
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.errors import ModelError, NInferError, RequestError
from ninfer.models.vision import Tower
from ninfer.weights.source import random_drafter
from tests.models.published import random_parameter
from tests.models.published_drafters import publish_mtp
from tests.models.test_logits import assert_rows_agree
from tests.models.test_vision_chart import IMAGE_PAD, TEXT, VIDEO_PAD
from tests.models.towers import SMALL_TOWER, patches_of

from .seeing import Shown, Watch, showing
from .serving import Reply, generate, start, watch_resumptions
from .test_guidance import Cycle
from .test_reuse import HOST, HOT, TIERS, TOKENS, move_to
from .test_sight_logits import inputs_of, published

MODEL = "random:tiny"
# About as small, and with TEXT's fast theta.
SAVED = TEXT | {"hidden_size": 64, "intermediate_size": 256}
SAVED_TOWER = SMALL_TOWER | {"depth": 2, "intermediate_size": 208}


def opened(backend, model=MODEL, **options):
    return start(
        model, backend, TOKENS, **{"vision": True, "max_context": 512, "spec_length_policy": "fixed"} | options
    )


def request_of(*parts, **fields):
    return showing(parts, TOKENS, **{"max_tokens": 1, "top_logprobs": TOKENS} | fields)


def mixture(**fields):
    parts = 9, Shown.noise(5, 7), 2, Shown.noise(2, 3, pictures=5), 70, Shown.noise(8, 4), 3
    return request_of(*parts, **fields)


def odds_of(place):
    return np.array([logprob for _, logprob in sorted(place.best)])


def outcome(core, request):
    """The log-probability of each token, and the cached tokens."""
    last = generate(core, request)[0].last
    return odds_of(last.odds[0]), last.cached


class Run(Reply):
    """A reply that keeps its request, and the log-probability of each token at each of its places."""

    def __init__(self, core, request):
        super().__init__(core, request)
        self.request, self.odds = request, []

    def next(self):
        self.odds += map(odds_of, super().next().odds)
        return self.last


def runs_of(core, *requests):
    return [run.finished() for run in core.inspect(lambda _: [Run(core, request) for request in requests])]


class PlainEngine:
    """Holds a run's last odds to those of an engine without drafts or reuse. The bound is for the CPU's arithmetic."""

    model, reply_length = MODEL, 1

    def __init__(self, plain):
        self.plain = plain

    def check(self, *runs):
        for run in runs:
            grown = replace(run.request, prompt=[*run.request.prompt, *run.tokens[:-1]], max_tokens=1, cache_salt="")
            np.testing.assert_allclose(run.odds[-1], outcome(self.plain, grown)[0], atol=0.03)


class Transformers:
    """Holds all of a run's odds to the definition of agreement, on a saved model."""

    reply_length = 8  # the errors of a single row of so few tokens are too much a matter of chance

    def __init__(self, plain, model, oracles):
        self.plain, self.model, self.oracles = plain, model, oracles

    def check(self, *runs):
        for run in runs:
            # Log-probabilities are logits but for a constant in each row.
            rows = np.array(run.odds), *(self.logits(oracle, run) for oracle in self.oracles)
            ours, exact, bf16 = (each - each.mean(axis=1, keepdims=True) for each in rows)
            assert ours.shape == exact.shape
            assert_rows_agree(dict(enumerate(ours)), exact, bf16)

    @staticmethod
    @torch.no_grad()
    def logits(oracle, run):
        tokens, images, videos = [*run.request.prompt, *run.tokens[:-1]], [], []
        for item in run.request.media:
            pixels, length = item.pixels().result(), item.grid[1] * item.grid[2] // 4
            items, pad = (videos, VIDEO_PAD) if pixels.shape[1] > 1 else (images, IMAGE_PAD)
            items.append(patches_of(pixels))
            for first in item.starts:  # transformers finds pictures by their tokens
                tokens[first : first + length] = [pad] * length
        logits = oracle(**inputs_of(oracle, tokens, images, videos), use_cache=False).logits
        return logits[0, -len(run.tokens) :, :TOKENS].float().numpy()


@pytest.fixture(scope="module")
def plain(backend):
    with opened(backend, prefix_reuse=False, max_concurrency=2) as core:
        yield core


@pytest.fixture(scope="module")
def by_transformers(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")

    def sharpened(name, *rest):
        """Attention that is spread evenly over a long prompt would hide a position that is off by one."""
        return random_parameter(name, *rest) + 2 * ("q_norm" in name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.models.published.random_parameter", sharpened)
        oracles = published(folder, SAVED, SAVED_TOWER)
    publish_mtp(folder, SAVED)
    with opened(backend, folder, prefix_reuse=False, max_concurrency=2) as core:
        yield Transformers(core, folder, oracles)


@pytest.fixture(params=["plain", "transformers"])
def judge(request, backend, plain, by_transformers):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, more spend these small models' time waiting for each other
    if request.param == "transformers":
        return by_transformers
    if backend != "cpu":
        pytest.skip("a GPU's rounding depends on how a prompt is cut, so transformers alone is its judge")
    return PlainEngine(plain)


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
def test_drafts_and_chunks_do_not_change_a_reply(judge, backend, options, monkeypatch):
    monkeypatch.setattr(speculation, "_own_drafter", random_drafter)  # for the saved model too
    request = mixture(max_tokens=40, sampling=HOT)
    [expected] = runs_of(judge.plain, request)
    with opened(backend, judge.model, **options) as core:
        [run] = runs_of(core, request)
    assert run.tokens == expected.tokens and run.drafted
    judge.check(run)  # the noise decides the tokens, but the odds show the model's own view


@pytest.mark.parametrize("tier", TIERS)
def test_an_earlier_turns_picture_is_reused_and_no_other(judge, backend, tier, tmp_path, monkeypatch):
    tiers = {"host_cache_capacity": HOST} | ({"disk_cache": tmp_path} if tier == "disk" else {})
    image, twin = Shown.noise(10, 10, seed=1), Shown.noise(10, 10, seed=2)
    first = request_of(20, image, 9)
    other = request_of(20, twin, 9, [1, 2, 3], max_tokens=judge.reply_length)
    second = replace(other, media=first.media)
    core = opened(backend, judge.model, spec="mtp", **tiers)
    try:
        outcome(core, first)
        move_to(core, tier)
        if tier == "disk":  # a restart also empties the pool of features
            core.close()
            core = opened(backend, judge.model, spec="mtp", **tiers)
        watch, decodes = Watch(monkeypatch), len(image.decodes)
        [reused] = runs_of(core, second)
        assert reused.last.cached >= 128 and len(image.decodes) == decodes and not watch.encoded_pictures
        [fresh] = runs_of(core, other)
        assert (fresh.last.cached, watch.encoded_pictures) == (0, 1)
    finally:
        core.close()
    judge.check(reused, fresh)


@pytest.mark.parametrize(("position", "shared"), [(19, 19), (20, 0), (21, 0), (70, 0)])
def test_a_checkpoint_at_or_in_a_picture_serves_that_picture_alone(judge, backend, position, shared):
    fields = {"hints": [position], "max_tokens": judge.reply_length}
    requests = [request_of(20, Shown.noise(10, 10, seed), 30, **fields) for seed in (1, 2)]
    branch = replace(requests[0], prompt=[*requests[0].prompt[:120], 5])
    with opened(backend, judge.model, spec="mtp") as core:
        outcome(core, requests[0])
        for request, found in ((branch, position), (requests[1], shared)):
            [run] = runs_of(core, request)
            assert run.last.cached == found
            judge.check(run)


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


def test_lanes_with_more_media_than_the_pool_are_served_in_pieces(judge, backend, monkeypatch, short_pieces):
    prompts = [
        (3, Shown.noise(2, 3, seed, pictures=9), 2, Shown.noise(6, 7, seed), 1, Shown.noise(5, 5, seed), 4)
        for seed in range(3)
    ]
    monkeypatch.setattr(encoder, "_POOL_TOKENS", 96)
    with opened(backend, judge.model, spec="mtp", max_concurrency=3) as core:
        judge.check(*runs_of(core, *(request_of(*parts, max_tokens=judge.reply_length) for parts in prompts)))


@pytest.mark.parametrize(("pool", "picture", "largest"), [(96, 2048, 81), (4096, 50, 49), (4096, 2048, 1024)])
def test_warming_up_keeps_within_the_pool_and_the_plan(backend, monkeypatch, pool, picture, largest):
    monkeypatch.setattr(encoder, "_POOL_TOKENS", pool)
    for name in ("_LEAST_PICTURE", "_LARGEST_PICTURE"):
        monkeypatch.setattr(encoder, name, picture)
    encoded, encode = [], Tower.encode

    def spy(tower, buffers, features):
        encoded.append(features.shape[0])
        return encode(tower, buffers, features)

    def warm_up(workspace):
        programs = workspace.encoder.warm_up()
        workspace.device.synchronize()
        return len(programs)

    with opened(backend) as core:
        monkeypatch.setattr(Tower, "encode", spy)
        assert core.inspect(warm_up) and encoded == [4, largest]


def test_a_piece_that_does_not_fit_is_encoded_in_parts(judge, monkeypatch):
    video, borrow = Shown.noise(2, 2, seed=3, pictures=5), Tower.borrow
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "borrow", lambda t, grid, *rest: borrow(t, grid, *rest) if grid.pictures < 3 else None)
        [run] = runs_of(judge.plain, request_of(video, 2, cache_salt="afresh", max_tokens=judge.reply_length))
    judge.check(run)


@pytest.mark.parametrize("reuse", [False, True], ids=["recomputed", "from-a-checkpoint"])
def test_a_paused_job_comes_back_with_its_pictures(judge, backend, reuse, monkeypatch):
    requests = [request_of(9, Shown.noise(6, 6, seed), 5, max_tokens=100, sampling=HOT) for seed in (1, 2)]
    resumed = watch_resumptions(monkeypatch)
    with opened(backend, judge.model, max_context=192, kv_capacity=256, max_concurrency=2, prefix_reuse=reuse) as core:
        runs = runs_of(core, *requests)
    assert resumed
    judge.check(*runs)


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
