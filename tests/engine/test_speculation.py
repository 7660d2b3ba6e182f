"""Speculation with random models. At a high temperature the noise decides most draws, and since drafters share it,
even random ones have many drafts accepted."""

import json
import shutil
from dataclasses import replace

import pytest

from ninfer.cli.chat import main
from ninfer.engine.options import EngineOptions
from ninfer.engine.request import Sampling, TokenRequest
from ninfer.engine.runner import Runner
from ninfer.errors import DeviceError, RequestError
from ninfer.weights.source import open_source, random_drafter
from tests.chat.fakes import byte_tokenizer

from .serving import generate, start, watch_resumptions

MODEL = "random:tiny:nvfp4"
TOKENS = 18
HOT = Sampling(temperature=40.0, presence_penalty=20.0, frequency_penalty=15.0)
REQUESTS = [TokenRequest([3, 1, 4, 1, 5] * (1 + 3 * seed), replace(HOT, seed=seed), 130) for seed in range(2)]
REQUESTS.append(TokenRequest([2], HOT, 5))


@pytest.fixture(scope="module")
def plain_outputs(backend):
    with start(MODEL, backend, TOKENS, max_context=192, spec="none") as core:
        replies = generate(core, *REQUESTS)
    assert not any(reply.drafted for reply in replies)
    return [reply.tokens for reply in replies]


@pytest.mark.parametrize(
    "options",
    [
        {"spec": "mtp", "draft_tokens": 1},
        {"spec": "mtp", "draft_tokens": 7, "copy_drafts": True},
        {"spec": "dflash", "draft_tokens": 15},
        {"spec": "dflash2", "draft_tokens": 4},
        {"spec": "auto", "spec_length_policy": "adaptive"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_seeded_sampling_with_penalties_is_unchanged_even_by_pauses(backend, plain_outputs, options, monkeypatch):
    resumed = watch_resumptions(monkeypatch)
    options = {"spec_length_policy": "fixed"} | options
    with start(MODEL, backend, TOKENS, max_context=192, kv_capacity=256, max_concurrency=3, **options) as core:
        replies = generate(core, *REQUESTS)
    assert [reply.tokens for reply in replies] == plain_outputs
    assert resumed
    assert sum(reply.accepted for reply in replies) > 60 or options["spec_length_policy"] == "adaptive"


def test_a_stop_token_or_a_limit_cuts_an_accepted_run_at_every_offset(backend):
    distinct = TokenRequest([1, 2], Sampling(temperature=1e4, presence_penalty=1e8), max_tokens=11)
    with start(MODEL, backend, TOKENS, max_context=64, spec="mtp", draft_tokens=4, spec_length_policy="fixed") as core:
        [whole] = generate(core, distinct)
        assert (len(set(whole.tokens)), whole.drafted, whole.accepted) == (11, 8, 8)
        for count in range(1, 12):
            stop = frozenset([whole.tokens[count - 1]])
            cut, stopped = generate(core, replace(distinct, max_tokens=count), replace(distinct, stop_tokens=stop))
            assert cut.tokens == stopped.tokens == whole.tokens[:count]
            assert (cut.last.finish, stopped.last.finish) == ("length", "stop")
            # The token that ends a round is its own draw, even where a draft foresaw it.
            assert stopped.accepted == cut.accepted == count - 1 - (count + 3) // 5


def test_a_model_without_a_drafter_gets_copy_drafts(llama, backend):
    request, replies = TokenRequest([0, 1, 1], Sampling(temperature=50.0), max_tokens=100), {}
    for spec in ("none", "auto"):
        with start(llama, backend, 2, max_context=128, spec=spec, spec_length_policy="fixed") as core:
            [replies[spec]] = generate(core, request)
    assert core.plan.drafts == "7 copied a round, fixed"
    assert replies["auto"].tokens == replies["none"].tokens
    assert replies["auto"].accepted > 15  # with two tokens, every other guess is right


@pytest.mark.parametrize(
    ("options", "described"),
    [
        ({"spec": "auto"}, "up to 7 from mtp or up to 15 copied a round, adaptive"),
        ({"spec": "auto", "copy_drafts": False, "draft_tokens": 4}, "up to 4 from mtp a round, adaptive"),
        ({"spec": "mtp", "spec_length_policy": "fixed"}, "3 from mtp a round, fixed"),
        ({"spec": "dflash2"}, "up to 7 from dflash2 a round, adaptive"),
        ({"spec": "ngram", "draft_tokens": 5}, "up to 5 copied a round, adaptive"),
        ({"spec": "none"}, "none"),
    ],
)
def test_the_choice_is_reported_at_start(options, described, caplog):
    with caplog.at_level("INFO", "ninfer"), start(MODEL, "cpu", TOKENS, max_context=64, **options):
        assert f"  drafts   {described}" in caplog.messages


@pytest.mark.parametrize(("fitting", "left"), [("ngram", "up to 15 copied a round, adaptive"), ("none", "none")])
def test_auto_leaves_out_what_does_not_fit_but_a_named_drafter_must(fitting, left, caplog):
    options = {"max_context": 64, "prefill_chunk": 64, "embedding_memory": "device"}  # or moving it would make room
    with start(MODEL, "cpu", spec=fitting, **options) as core:
        budget = core.plan.total - core.plan.checkpoints
    options["vram_budget"] = budget
    with caplog.at_level("WARNING", "ninfer"), start(MODEL, "cpu", spec="auto", **options) as core:
        assert core.plan.drafts == left
        assert len(generate(core, TokenRequest([1], max_tokens=3))[0].tokens) == 3
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ["There is too little memory for the mtp drafter; running without"]
    with pytest.raises(DeviceError, match=r"does not fit.*--spec none"):
        start(MODEL, "cpu", spec="mtp", copy_drafts=True, **options)


@pytest.fixture(scope="module")
def folders(llama, tmp_path_factory):
    """A model that can chat, and the config of a DFlash drafter for another one."""
    model, drafter = shutil.copytree(llama, tmp_path_factory.mktemp("chat") / "model"), tmp_path_factory.mktemp("draft")
    byte_tokenizer().save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (drafter / "config.json").write_text(json.dumps(random_drafter(open_source(MODEL), "dflash").config))
    return {"LLAMA": str(model), "DRAFTER": str(drafter)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("LLAMA --spec mtp", "no MTP weights"),
        ("LLAMA --draft-model DRAFTER", "made for another model"),
        ("LLAMA --draft-model LLAMA", "is not a drafter"),
        ("LLAMA --spec dflash", "--spec dflash needs a drafter"),
        ("LLAMA --spec dflash2 --draft-model DRAFTER", "is a dflash drafter, not dflash2"),
        ("random:tiny --draft-tokens 8", "from 1 to 7 for mtp, not 8"),
        ("random:tiny --spec dflash --draft-tokens 16", "from 1 to 15"),
        ("random:tiny --spec mtp --draft-model DRAFTER", "--draft-model contradicts --spec mtp"),
        ("random:tiny --spec ngram --no-copy-drafts", "--no-copy-drafts contradicts --spec ngram"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(folders, arguments, cause, capsys):
    words = [folders.get(word, word) for word in arguments.split()]
    assert main([*words, "--prompt", "Hello", "--device", "cpu"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("name", ["spec", "draft_quantize", "proposal_head", "spec_length_policy"])
def test_an_unknown_choice_is_refused_in_python_too(name):
    with pytest.raises(RequestError, match="must be one of") as refusal:
        EngineOptions(**{name: "eagle"})
    assert refusal.value.field == name


def test_a_prompt_joins_the_shortlist_after_its_first_step_and_before_its_first_drafts(backend, monkeypatch):
    prompt, listed, program_for = list(range(1700, 1720)), [], Runner._program_for

    def spy(runner, step):
        tokens = runner._workspace.speculation.head.column_tokens.download()
        listed.append((step.decode, set(prompt) <= set(tokens.tolist())))
        return program_for(runner, step)

    monkeypatch.setattr(Runner, "_program_for", spy)
    with start(MODEL, backend, 2000, max_context=64, max_concurrency=2, spec="mtp") as core:
        generate(core, TokenRequest(prompt, max_tokens=3))
    assert listed[:2] == [(False, False), (True, True)]
