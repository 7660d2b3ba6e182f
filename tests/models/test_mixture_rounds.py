"""A mixture of experts with drafters, lanes and the prefix cache."""

import pytest
import torch

from ninfer.engine.request import Sampling, TokenRequest
from tests.engine.serving import generate, start

from .drafter_reference import MixtureMtp
from .driver import driving
from .published import loaded_model, publish
from .published_drafters import publish_dflash, publish_mtp
from .test_logits import assert_rows_agree
from .test_mixture_logits import MIXTURE, SHALLOW
from .test_rounds import DFLASH, DFLASH2, PROMPTS, begin, decode_plainly, propose, verify

TOKENS = 18  # so few that a random DFlash2 has most of them among its candidates
TEXT = [token % TOKENS for token in PROMPTS[2]]
GREEDY, HOT = Sampling(temperature=0), Sampling(temperature=1e12, seed=1)


def test_mtp_agrees_with_transformers_layers(tmp_path, backend):
    config, count = SHALLOW | {"num_experts": 4, "num_experts_per_tok": 4}, 2  # no choice, so no near tie
    values, weights = publish(tmp_path, config), publish_mtp(tmp_path, config)
    with driving(backend, tmp_path, "mtp", width=count + 1, lanes=4) as driver:
        texts, _ = decode_plainly(driver, count + 2)
        begin(driver)
        proposals = propose(driver, count)
        verify(driver, texts, count + 1, [0, count, 1])
        proposals += propose(driver, count)

    ours = {(number, index): row for number, (*_, logits) in enumerate(proposals) for index, row in enumerate(logits)}
    references = (MixtureMtp(loaded_model(config, values, dtype), weights) for dtype in (torch.float32, torch.bfloat16))
    logits = ([reference.logits(known, drafts) for known, drafts, _ in proposals] for reference in references)
    assert_rows_agree(ours, *(torch.cat(rows).float().numpy() for rows in logits))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    publish(folder, MIXTURE, "nvidia")
    publish_mtp(folder, MIXTURE)
    publish_dflash(folder / "dflash", DFLASH | {"intermediate_size": 96})
    publish_dflash(folder / "dflash2", DFLASH2)
    return folder


def replies(core):
    """Greedy in two lanes; and in a third so hot that even a random drafter's guesses are accepted."""
    prompts = zip((TEXT[:119], TEXT[120:190], TEXT[-1:]), (GREEDY, GREEDY, HOT), strict=True)
    return generate(core, *(TokenRequest(prompt, sampling, 12) for prompt, sampling in prompts))


@pytest.fixture(scope="module")
def plain(model, backend):
    with start(model, backend, TOKENS, max_context=256, max_concurrency=3) as core:
        return [reply.tokens for reply in replies(core)]


@pytest.mark.parametrize("spec", ["mtp", "dflash", "dflash2"])
def test_drafts_change_no_token(model, backend, plain, spec):
    options = {"spec": spec, "draft_model": None if spec == "mtp" else model / spec, "proposal_head": "full"}
    options |= {"spec_length_policy": "fixed", "draft_tokens": 3}
    with start(model, backend, TOKENS, max_context=256, max_concurrency=3, **options) as core:
        *_, hot = drafted = replies(core)
    assert [reply.tokens for reply in drafted] == plain
    assert all(reply.drafted for reply in drafted) and hot.accepted


@pytest.mark.parametrize("spec", ["none", "mtp"])
def test_a_resumed_prefix_changes_no_token(model, backend, spec):
    options = {"spec": spec, "max_context": 256, "spec_length_policy": "fixed"}
    with start(model, backend, TOKENS, **options) as core:
        [first] = generate(core, TokenRequest(TEXT[:119], GREEDY, 6))
        longer = TokenRequest([*TEXT[:119], *first.tokens, *range(9)], GREEDY, 8)
        [resumed] = generate(core, longer)
    with start(model, backend, TOKENS, prefix_reuse=False, **options) as core:
        [cold] = generate(core, longer)
    assert resumed.tokens == cold.tokens
    assert resumed.last.cached > 119 and cold.last.cached == 0
