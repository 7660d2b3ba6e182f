import json

import pytest

from ninfer.cli.bench import main
from ninfer.engine.benchmark import Benchmark
from tests.engine.serving import start

FLAGS = "--prefill none --depths 8 --lanes 4 --tokens 8 --json"


def decode(backend, capsys, *words):
    """Half of the experts are cached."""
    assert main(["random:tiny-moe", "--device", str(backend), "--expert-cache", "1", *FLAGS.split(), *words]) == 0
    return json.loads(capsys.readouterr().out)["decode"][0]


def test_the_measured_hit_rate_is_near_the_one_that_was_asked_for(backend, capsys):
    even, skewed = decode(backend, capsys), decode(backend, capsys, "--hit-rate", "0.85")
    assert even["offload"]["hit_rate"] == pytest.approx(0.5, abs=0.1)
    assert skewed["offload"]["hit_rate"] == pytest.approx(0.85, abs=0.07)
    assert 8 < skewed["experts"] < even["experts"]


def test_a_hit_rate_needs_offload(backend, capsys):
    assert main(["random:tiny-moe", "--device", str(backend), *FLAGS.split(), "--hit-rate", "0.9"]) == 1
    assert "needs offloaded experts" in capsys.readouterr().err


def test_rounds_whose_experts_are_tallied_count_as_lookups(backend):
    with start("random:tiny-moe", backend, 200, expert_cache=0, max_context=128, spec="none") as core:
        assert Benchmark(core, 3).decode(1, 8, 4).experts == 8
        stats = core.expert_stats()
    assert stats.lookups == stats.misses > 0
