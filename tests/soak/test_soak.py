"""A short soak, and proof that its checks can fail."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from ninfer.chat.request import ChatOptions, ChatRequest
from ninfer.chat.service import ChatService
from ninfer.engine.options import EngineOptions
from ninfer.errors import OverloadedError
from tests.chat import fakes
from tests.chat.scripted import thought, xml_call
from tests.server.harness import scripted_server
from tests.server.monitor.reading import until

from . import cases, oracle, verdict
from .apis import APIS, Question
from .audited import is_at_rest, stray_blocks
from .client import Client, Refused
from .errands import Errand, Expected
from .soak import soak

SAID = thought("Hm.") + "Look.\n\n" + xml_call("get_weather", city="Oslo", days=3)
RIGHT = Expected(content="Look.", reasoning="Hm.", calls=[["get_weather", {"city": "Oslo", "days": 3}]], finish="calls")
WRONG = {
    "content": "Look!",
    "reasoning": "Hm",
    "calls": [["get_weather", {"city": "Oslo", "days": "3"}]],
    "value": {"city": "Oslo"},
    "finish": "stop",
    "prompt_tokens": 1,
    "output_tokens": 1,
    "status": 400,
}
each_api = pytest.mark.parametrize("api", APIS, ids=lambda api: api.path)


def test_a_short_soak(test_data, backend):
    model = test_data / "models/tiny-qwen3.5"
    findings = soak(model, oracle.sure_cases(model, 0, each=2), requests=150, flags=["--device", str(backend)])
    assert findings.problems() == []
    assert min(findings.outcomes[outcome] for outcome in ("right", "left", "refused")) > 0


def test_the_oracle_refuses_a_wrong_answer_and_a_near_tie(test_data, monkeypatch):
    judge = oracle.Oracle(test_data / "models/tiny-qwen3.5")
    case = cases.Case("count", [cases.user("Count from 3 to 6.")], [cases.Answer("3, 4, 5, 6")])
    assert "".join(judge.vetted(case).pieces) == "3, 4, 5, 6<|im_end|>"
    assert judge.vetted(replace(case, answers=[cases.Answer("3, 4, 5")])) is None
    monkeypatch.setattr(oracle, "MARGIN", 30)
    assert judge.vetted(case) is None


@pytest.fixture(scope="module")
def served():
    with scripted_server(SAID) as served:
        yield served


def ask(served, api, expected, *, stream=True, manner="prompt"):
    question = Question([cases.user("Hi")], True, [cases.WEATHER], extras={"stream": stream})
    with closing(Client(served.port)) as client:
        return client.run(Errand(0, "test", api, question, expected, manner, patience=0.4))


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_each_part_of_a_reply_is_checked(served, api, stream):
    assert ask(served, api, RIGHT, stream=stream).is_complete
    for name, value in WRONG.items():
        with pytest.raises(AssertionError, match=f"wrong {name}:"):
            ask(served, api, replace(RIGHT, **{name: value}), stream=stream)


@each_api
def test_a_client_that_leaves_checks_what_it_got(served, api):
    assert not ask(served, api, RIGHT, manner="leaves mid-reply").is_complete
    with pytest.raises(AssertionError, match="wrong reasoning:"):
        ask(served, api, replace(RIGHT, reasoning="Oh."), manner="leaves mid-reply")


@each_api
@pytest.mark.parametrize(("error", "raised"), [(OverloadedError("Full"), Refused), (KeyError(), AssertionError)])
def test_only_a_full_queue_excuses_an_error(served, api, monkeypatch, error, raised):
    monkeypatch.setattr(served.core, "refusal", error)
    with pytest.raises(raised):
        ask(served, api, RIGHT)


def test_the_audit_sees_a_block_that_nothing_owns(backend):
    options = EngineOptions(device=backend, max_context=256, prefix_reuse=True)
    with closing(ChatService("random:tiny", options)) as service:
        list(service.stream(ChatRequest([fakes.user("Hi " * 30)], options=ChatOptions(max_tokens=2))))
        core = service.core
        until(lambda: is_at_rest(core))
        core.flush_cache()  # a copy to the host holds its blocks too
        assert core.cache_stats().tiers["device"].checkpoints and core.inspect(lambda _: stray_blocks(core)) == 0
        core._scheduler.pages.pool.hold(core._scheduler.pages.pool.take(1))
        assert stray_blocks(core) > 0


def sound_findings():
    """Its host memory grows for the first half, as when caches fill."""
    sizes = [dict.fromkeys(verdict.GROWTH, 5) | {"host bytes": min(wave, 3) << 30} for wave in range(8)]
    audits = [{"held": {"blocks": 0}, "sizes": each, "waits for readers": 1} for each in sizes]
    return verdict.Findings(Counter(right=1), [], audits, dict.fromkeys(verdict.MUST_HAPPEN.values(), 1))


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda it: it.faults.append("a wrong answer"), "a wrong answer"),
        (lambda it: it.metrics.update({("http_responses_total", "500"): 1}), "the server answered with 500"),
        (lambda it: it.metrics.update({("requests_total", "failed"): 1}), "there were failed requests"),
        (lambda it: it.metrics.update(preemptions_total=0), "there were no pauses"),
        (lambda it: it.audits[2]["held"].update(blocks=3), "leaked blocks: 3"),
        (lambda it: it.audits[-1]["sizes"].update({"device bytes": 6}), "device bytes grew by 1"),
        (lambda it: it.audits[-1]["sizes"].update({"host bytes": (3 << 30) + 10**7}), "host bytes grew by 10,000,000"),
        (lambda it: it.log.append("Traceback\n"), "the server logged: Traceback"),
        (lambda it: setattr(it, "status", -11), "the server ended with status -11"),
    ],
)
def test_each_kind_of_trouble_fails_the_run(spoil, problem):
    findings = sound_findings()
    assert findings.report().endswith("PASSED")
    spoil(findings)
    assert findings.problems() == [problem]
