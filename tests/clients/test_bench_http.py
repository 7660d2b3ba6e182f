import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.chat.scripted import thought
from tests.server.harness import scripted_server

SCRIPT = Path(__file__).parents[2] / "scripts/bench-http"


@pytest.fixture(scope="module")
def bench():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_only_gaps_inside_the_window_count(bench):
    stream = bench.Stream([0, 10, 11, 13, 14, 30], {"completion_tokens": 12})
    assert stream.gaps(10, 14) == [1, 2, 1]
    assert stream.rate(10, 14) == pytest.approx(2 * 3 / 4)


@pytest.mark.parametrize(("pauses", "ratio"), [(2, 1), (3, 5)])
def test_pauses_in_any_run_show_once_they_pass_one_in_a_hundred(bench, pauses, ratio):
    smooth = bench.Run(8, [500.0], [0.002] * 50)
    halting = bench.Run(8, [400.0], [0.002] * (100 - pauses) + [0.01] * pauses)
    summary = bench.summarize([smooth, halting, smooth])
    assert (summary["tokens_per_second"], summary["gaps"], summary["median_gap_ms"]) == (500, 200, 2)
    assert summary["gap_ratio"] == pytest.approx(ratio)


def test_the_count_load_posts_a_megabyte_of_prompt(monkeypatch):
    sizes = []
    with scripted_server(thought() + "Once upon a time") as served:

        async def count_tokens(request):
            sizes.append(len(json.dumps(request.messages)))
            return 1

        monkeypatch.setattr(served.service, "count_tokens", count_tokens)
        command = [sys.executable, SCRIPT, served.url, "--count-load", "--json"]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    [row] = json.loads(result.stdout)["results"]
    assert row["count_requests"] < len(sizes)  # the first came before the measurement
    assert all(1_000_000 < size < 1_100_000 for size in sizes)
