"""`return_progress` and `timings_per_token`, from the real engine."""

import urllib.request

import orjson
import pytest

from tests.chat.fakes import PATIENCE, user
from tests.server.harness import ninfer_serve


@pytest.fixture(scope="module")
def stream():
    flags = ["--device", "cpu", "--max-context", "1024", "--prefill-chunk", "128", "--spec", "none", "--model-id", "m"]
    flags += ["--no-prefix-reuse"]  # every test sends the same prompt
    with ninfer_serve("random:tiny", *flags) as (_, url):

        def chunks(**fields):
            body = {"model": "m", "messages": [user("7 " * 200)], "max_tokens": 6, "stream": True, "seed": 1}
            with urllib.request.urlopen(f"{url}/chat/completions", orjson.dumps(body | fields), PATIENCE) as lines:
                return [orjson.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

        yield chunks


def text_chunks(chunks):
    return [chunk for chunk in chunks if chunk["choices"][0]["delta"].get("reasoning_content")]


def test_progress_follows_the_chunks_of_the_prompt_and_ends_before_the_text(stream):
    chunks = stream(return_progress=True)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    total = chunks[-1]["timings"]["prompt_n"]
    assert total > 128 and {report["total"] for report in reports} == {total}
    assert [report["processed"] for report in reports] == [*range(128, total, 128), total]
    assert [report["time_ms"] for report in reports] == sorted(report["time_ms"] for report in reports)
    assert not any("prompt_progress" in chunk for chunk in chunks[chunks.index(text_chunks(chunks)[0]) :])
    assert not any("timings" in chunk for chunk in chunks[:-1])


def test_each_piece_of_text_has_the_timings_so_far(stream):
    chunks = stream(timings_per_token=True)
    counts = [chunk["timings"]["predicted_n"] for chunk in text_chunks(chunks)]
    assert counts == sorted(set(counts)) and counts[-1] == 6
    assert text_chunks(chunks)[-1]["timings"] == chunks[-1]["timings"]
    assert not any("prompt_progress" in chunk for chunk in chunks)


def test_neither_changes_the_text_nor_comes_unasked(stream):
    plain, reported = stream(), stream(return_progress=True, timings_per_token=True)
    assert [chunk["choices"] for chunk in text_chunks(plain)] == [chunk["choices"] for chunk in text_chunks(reported)]
    assert not any({"timings", "prompt_progress"} & chunk.keys() for chunk in plain[:-1])
