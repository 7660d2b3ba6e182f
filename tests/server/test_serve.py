"""The real command, with the real engine."""

import http.client
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from ninfer_server.main import main
from tests.chat.fakes import PATIENCE, user

from .harness import ninfer_serve
from .wire import HEALTH, MESSAGES, answer_on, connect, events_in, exchange, post, response_on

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
    assert client.chat.completions.create(**QUESTION | {"model": SMOL, "max_tokens": 1}).model == SMOL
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


@pytest.fixture
def tiny():
    """Flags under which a random model answers quickly, and for as long as it is let."""
    return ["random:tiny", "--device", "cpu", "--temperature", "0", "--spec", "none"]


def port_of(url):
    return urlsplit(url).port


def test_sigterm_finishes_open_requests_refuses_new_ones_and_exits_0(tiny):
    flags = ["--drain-timeout", f"{PATIENCE}s", "--max-concurrency", "1"]
    with ninfer_serve(*tiny, *flags) as (process, url), ExitStack() as clients:
        holder, queued, probe, late, idle = (clients.enter_context(connect(port_of(url))) for _ in range(5))
        for client in (probe, late, idle):
            client.sendall(HEALTH)
            assert answer_on(client)[0] == 200
        holder.sendall(post(stream=True, ignore_eos=True))
        held = response_on(holder)
        queued.sendall(post(stream=True, max_tokens=3, ignore_eos=True))
        events = events_in(response_on(queued))

        process.send_signal(signal.SIGTERM)
        assert process.stderr.readline().startswith("stopping")
        while probe.sendall(HEALTH) or (answer := answer_on(probe))[0] == 200:
            pass
        assert answer == (503, {"status": "unavailable"})
        late.sendall(post())
        assert answer_on(late)[1]["error"]["message"].startswith("the server is shutting down")
        with pytest.raises(ConnectionRefusedError):
            connect(port_of(url))

        held.close()
        holder.close()
        assert list(events)[-2]["usage"]["output_tokens"] == 3
        assert process.wait(PATIENCE / 2) == 0  # the idle connection does not hold it up
        assert process.stderr.read() == ""


def test_a_request_that_outlasts_the_drain_is_cut_off(tiny):
    with ninfer_serve(*tiny, "--drain-timeout", "100ms") as (process, url), connect(port_of(url)) as client:
        client.sendall(post(stream=True, ignore_eos=True))
        response = response_on(client)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read().splitlines()[1:] == ["requests that were cut off: 1"]


def test_the_flags_reach_the_server(tiny, monkeypatch):
    monkeypatch.setenv("NINFER_API_KEY", "from-the-environment")
    flags = "--cors --max-request-size 1KiB --max-connections 50 --response-store-max-records 1 --log-level debug"
    flags += " --responses-events open-responses"
    key = "x-api-key: from-the-environment\r\n"
    with ninfer_serve(*tiny, *flags.split()) as (process, url):
        requests = [post(), post(headers=key, max_tokens=1), post(headers=key, padding="x" * 1024)]
        responses = [exchange(port_of(url), request) for request in requests]
        assert [response.status for response in responses] == [401, 200, 413]
        assert responses[0].getheader("access-control-allow-origin") == "*"
        with openai.OpenAI(base_url=url, api_key="from-the-environment") as client:
            old, new = (client.responses.create(model="random:tiny", input="Hi", max_output_tokens=1) for _ in "12")
            assert client.responses.retrieve(new.id).id == new.id
            with pytest.raises(openai.NotFoundError):
                client.responses.retrieve(old.id)
            events = client.responses.create(model="random:tiny", input="Hi", max_output_tokens=4, stream=True)
            assert "response.reasoning.done" in {event.type for event in events}
        with ExitStack() as held:
            for _ in range(50):
                held.enter_context(connect(port_of(url)))
            assert exchange(port_of(url), HEALTH).status == 503
        process.terminate()
        assert "from-the-environment" not in process.stderr.read()


def test_a_prompt_that_fills_the_window_is_served_and_a_longer_one_stops_nothing(tiny):
    with ninfer_serve(*tiny, "--max-context", "512") as (_, url):

        def ask(path, length):
            response = exchange(port_of(url), post(path, messages=[user("\x01" * length)], ignore_eos=True))
            return json.loads(response.content)

        room = 512 - ask("/v1/messages/count_tokens", 1)["input_tokens"]
        assert ask(MESSAGES, 2 * room)["error"]["message"].startswith("prompt is too long")
        message = ask(MESSAGES, room)
    usage = message["usage"]
    assert (usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]) == (511, 1)
    assert message["stop_reason"] == "model_context_window_exceeded"


def test_a_request_that_waits_too_long_for_a_lane_is_turned_away(tiny):
    flags = ["--max-concurrency", "1", "--pending-timeout-ms", "50"]
    with ninfer_serve(*tiny, *flags) as (_, url), connect(port_of(url)) as holder:
        holder.sendall(post(stream=True, ignore_eos=True))
        held = events_in(response_on(holder))
        late = [exchange(port_of(url), post(path, model="random:tiny")) for path in ("/v1/chat/completions", MESSAGES)]
        assert [response.status for response in late] == [503, 504]
        openai_error, anthropic_error = (json.loads(response.content)["error"] for response in late)
        assert (openai_error["code"], anthropic_error["type"]) == ("request_queue_timeout", "timeout_error")
        streamed = exchange(port_of(url), post(stream=True))
        assert b"timeout_error" in streamed.content
        assert "error" not in {event["type"] for event in islice(held, 20)}, "a running request has no deadline"


@pytest.mark.parametrize("flags", [["--api-key", ""], ["--api-key", "secret "], ["--drain-timeout", "30"]])
def test_a_bad_flag_is_named(capsys, flags):
    with pytest.raises(SystemExit):
        main(["random:tiny", *flags])
    assert flags[0] in (complaint := capsys.readouterr().err) and "secret" not in complaint


def test_a_taken_port_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["/no/such/model", "--port", str(port)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"ninfer-serve: cannot listen on 127.0.0.1:{port}: address already in use")
