"""However requests are batched, chunked or paused, the trained model says what it says under transformers."""

import json

import pytest

from ninfer.engine.request import TokenRequest

from .serving import generate, start, watch_resumptions


@pytest.fixture
def model(test_data):
    return test_data / "models/tiny-qwen3.5"


@pytest.fixture
def cases(model):
    return json.loads((model / "expected.json").read_text())["cases"]


def assert_expected(core, cases):
    requests = [TokenRequest(case["prompt_ids"], stop_tokens=frozenset(case["output_ids"][-1:])) for case in cases]
    replies = generate(core, *requests)
    assert [reply.tokens for reply in replies] == [case["output_ids"] for case in cases]
    assert {reply.last.finish for reply in replies} == {"stop"}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="alone"),
        pytest.param({"max_concurrency": 12}, id="all-at-once"),
        pytest.param({"max_concurrency": 3, "prefill_chunk": 7}, id="tiny-chunks"),
        pytest.param({"max_concurrency": 4, "cuda_graph": False, "portable_kernels": True}, id="portable"),
        pytest.param({"max_concurrency": 4, "quantize": "fp8"}, id="fp8"),
        pytest.param({"max_concurrency": 4, "quantize": "nvfp4"}, id="nvfp4"),
    ],
)
def test_greedy_output(model, cases, backend, options):
    with start(model, backend, max_context=1024, **options) as core:
        assert_expected(core, cases)


def test_greedy_output_in_a_pool_that_forces_pauses(model, cases, backend, monkeypatch):
    resumed = watch_resumptions(monkeypatch)
    wordiest = max(cases, key=lambda case: len(case["output_ids"]))
    with start(model, backend, kv_capacity=832, max_concurrency=8) as core:
        assert_expected(core, [wordiest] * 6 + cases)
    assert resumed
