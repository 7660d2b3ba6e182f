"""The real command, with the real engine."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from ninfer_server.main import main
from tests.chat.fakes import PATIENCE, user

from .harness import ninfer_serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ["--device", "cpu", "--max-context", "4096", "--max-concurrency", "2", "--model-id", "smol"]
QUESTION = {"model": "smol", "messages": [user("What is the capital of France?")], "max_tokens": 16}


@pytest.fixture(scope="module")
def url():
    with ninfer_serve(SMOL, *FLAGS) as (_, url):
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        yield client


def test_smollm2_answers_whole_and_streamed(client):
    from transformers import AutoTokenizer

    whole = client.chat.completions.create(**QUESTION)
    with client.chat.completions.stream(**QUESTION, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    prompt = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(QUESTION["messages"], add_generation_prompt=True)
    assert whole.choices[0].message.content.startswith("The capital of France is Paris.")
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert whole.usage.prompt_tokens == streamed.usage.prompt_tokens == len(prompt["input_ids"])


def test_the_hub_id_also_names_the_model(client):
    assert client.chat.completions.create(**QUESTION | {"model": SMOL, "max_tokens": 1}).model == "smol"
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**QUESTION | {"model": "HuggingFaceTB/other"})


def test_timings_count_drafts():
    flags = ["--device", "cpu", "--max-context", "256", "--spec", "mtp", "--spec-length-policy", "fixed"]
    with ninfer_serve("random:tiny", *flags) as (_, url), openai.OpenAI(base_url=url, api_key="unused") as client:
        completion = client.chat.completions.create(model="random:tiny", messages=[user("Hi")], max_tokens=5, seed=0)
    assert (completion.timings["draft_n"], completion.timings["draft_n_accepted"]) == (4 * 3, 0)


def test_malformed_requests_disturb_no_other(client):
    def ask(fields):
        try:
            return client.chat.completions.create(**QUESTION | fields).choices[0].message.content[:31]
        except openai.BadRequestError as error:
            return error.param

    with ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(ask, [{}, {"top_p": 7}, {}, {"messages": [user("1" * 5000)]}, {}]))
    assert answers[1::2] == ["top_p", "messages"]
    assert answers[::2] == ["The capital of France is Paris."] * 3


def test_bench_http_reports_every_lane(url):
    script = Path(__file__).parents[2] / "scripts/bench-http"
    flags = "--lanes 2 --prompt-tokens 100 --tokens 12 --runs 1 --json"
    result = subprocess.run([sys.executable, script, url, *flags.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    [row] = json.loads(result.stdout)["results"]
    assert (row["lanes"], len(row["lane_tokens_per_second"])) == (2, 2)
    assert abs(row["prompt_tokens"] - 100) <= 10


def test_a_disconnect_gives_the_only_lane_to_the_next_request(backend):
    flags = f"--device {backend} --max-concurrency 1 --max-pending-requests 1 --temperature 0"
    ask = {"model": "random:tiny", "messages": [user("Hi")], "stream": True}
    with (
        ninfer_serve("random:tiny", *flags.split()) as (_, url),
        openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client,
    ):
        with client.chat.completions.create(**ask):  # would run for 262,144 tokens
            queued = client.chat.completions.create(**ask, max_tokens=3)
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(**ask)
        assert list(queued)[-1].timings["predicted_n"] == 3


def test_ctrl_c_in_mid_stream_gives_one_line():
    with ninfer_serve(SMOL, *FLAGS) as (process, url), openai.OpenAI(base_url=url, api_key="unused") as client:
        with client.chat.completions.create(model="smol", messages=[user("Tell a long story.")], stream=True) as stream:
            next(stream)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 130
        assert process.stderr.read() == "ninfer-serve: interrupted\n"


def test_a_taken_port_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["/no/such/model", "--port", str(port)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"ninfer-serve: cannot listen on 127.0.0.1:{port}: address already in use")
