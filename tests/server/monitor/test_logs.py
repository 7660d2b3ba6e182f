"""The request log and the line of statistics."""

import errno
import json
import os
import re
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from ninfer.errors import DeviceError, OverloadedError
from ninfer_server.main import main
from ninfer_server.monitor import request_log
from ninfer_server.monitor.ledger import Ledger
from ninfer_server.monitor.request_log import RequestLog
from tests.chat.fakes import PATIENCE, user
from tests.server.harness import ninfer_serve, scripted_server
from tests.server.wire import CHAT, MESSAGES, connect, exchange, post, response_on

from .reading import get, records_in, scrape, until


def logging_server(log, script=None):
    return scripted_server(script, context={"ledger": Ledger(log)})


def test_no_output_holds_a_prompt_or_a_key(tmp_path):
    file, key, secret = tmp_path / "log.jsonl", "key-xyzzy", "plugh"
    flags = f"--device cpu --max-context 2048 --vision --log-level debug --stats-interval 20ms --api-key {key}"
    asked = {"model": "random:tiny", "headers": f"x-api-key: {key}\r\n", "messages": [user(secret)], "max_tokens": 3}
    tool = {"type": "function", "function": {"name": secret, "parameters": {"type": "object"}}}
    picture = {"type": "image_url", "image_url": {"url": f"{secret}.png"}}
    requests = [
        post(MESSAGES, **asked, system=secret, stop_sequences=[secret], metadata={"user_id": secret}),
        post(f"{CHAT}?{secret}={key}", **asked, tools=[tool], user=secret, cache_salt=secret),
        post("/v1/completions", **asked, prompt=secret),
        post("/v1/responses", **asked, input=secret, instructions=secret, max_output_tokens=3),
        post(CHAT, **asked | {"messages": [user(secret * 2000)]}),
        post(CHAT, **asked | {"messages": [user([picture])]}),
        post(CHAT, **asked, response_format={"type": "json_schema", "json_schema": {"schema": {"$ref": secret}}}),
        post(CHAT, **asked | {"model": secret}),
        post(CHAT, **asked | {"headers": f"x-api-key: {secret}\r\n"}),
        post(f"/{secret}", **asked),
    ]
    with ninfer_serve("random:tiny", *flags.split(), "--request-log-jsonl", str(file)) as (process, url):
        port = urlsplit(url).port
        responses = [exchange(port, request) for request in requests]
        assert [response.status for response in responses] == [200] * 4 + [400] * 3 + [404, 401, 404]
        assert secret.encode() in responses[6].content, "an error's message does quote the request"
        until(lambda: "throughput" in file.read_text())
        told = [
            get(port, path, asked["headers"]).content for path in ("/metrics", "/monitor/info", "/monitor/snapshot")
        ]
        process.terminate()
        stderr = process.stderr.read()
        assert process.wait(PATIENCE) == 0
    assert not re.search(f"{secret}|{key}", stderr + file.read_text() + b"".join(told).decode())
    assert re.search(r"^prefill [\d,]+ tok/s, output [\d,.]+ tok/s \| \d running, \d waiting", stderr, re.MULTILINE)

    records = records_in(file)
    events = [record["event"] for record in records if record["event"] != "throughput"]
    assert events == ["server_start", *["request_start", "request_done"] * 4, *["request_rejected"] * 3, "server_stop"]
    done = next(record for record in records if record["event"] == "request_done")
    usage, seconds = json.loads(responses[0].content)["usage"], done["timings_seconds"]
    assert (done["request_id"], done["route"]) == (responses[0].getheader("x-request-id"), MESSAGES)
    assert (done["result"]["prompt_tokens"], done["result"]["completion_tokens"]) == (usage["input_tokens"], 3)
    assert 0 < seconds["prefill"] < seconds["ttft"] == pytest.approx(seconds["total"] - seconds["decode"])
    intervals = [record for record in records if record["event"] == "throughput"]
    assert all(each["steps"] or any([*each["lanes"].values(), *each["requests"].values()]) for each in intervals)


def test_each_way_to_end_has_one_record(tmp_path):
    file = tmp_path / "log.jsonl"
    file.write_text('{"event": "earlier"}\n')
    with closing(RequestLog(file)) as log, logging_server(log) as served:
        for error in (None, DeviceError("the card fell off the bus")):
            with connect(served.port) as client:
                client.sendall(post(stream=True))
                with closing(response_on(client)) as response:
                    submission = served.core.next_submission()
                    submission.send("abc")
                    if error:
                        submission.send("", "error", error)
                        response.read()
            assert submission.cancelled()
        served.core.refusal = OverloadedError("full")
        assert exchange(served.port, post(CHAT)).status == 429
        found = scrape(served.port)
    assert [found["requests_total", way] for way in ("completed", "cancelled", "failed", "rejected")] == [0, 1, 1, 1]
    records = records_in(file)
    events = ["earlier", "request_start", "request_done", "request_start", "request_error", "request_rejected"]
    assert [record["event"] for record in records] == events
    assert (records[2]["result"]["finish_reason"], records[2]["result"]["completion_tokens"]) == ("cancelled", 3)
    assert records[4]["error"] == {"type": "DeviceError", "code": None, "message": "the card fell off the bus"}


def test_a_full_disk_costs_only_lines_and_one_warning(caplog):
    with closing(RequestLog("/dev/full")) as log, logging_server(log, "Yes.") as served:
        assert [exchange(served.port, post()).status for _ in range(3)] == [200] * 3
        until(lambda: scrape(served.port)["request_log_lost_lines_total"] == 6)
    assert caplog.messages == ["the request log is losing lines, 1 so far: No space left on device"]


def test_a_disk_that_does_not_answer_stalls_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(request_log, "MOST_UNWRITTEN", 4)
    monkeypatch.setattr(request_log, "_CLOSING_SECONDS", 0.01)
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with closing(RequestLog(pipe)) as log, logging_server(log, "Yes.") as served:
            log.write("more than a pipe holds", padding="x" * (2 << 20))
            until(reader.peek)
            assert [exchange(served.port, post()).status for _ in range(5)] == [200] * 5
            assert scrape(served.port)["request_log_lost_lines_total"] == 10 - 4
        os.set_blocking(reader.fileno(), True)
        assert len([json.loads(line) for line in reader]) == 1 + 4


def test_a_line_that_the_disk_cut_short_does_not_spoil_the_next(tmp_path, monkeypatch):
    write = os.write

    def filling(file, data):
        if data.startswith(b'"torn"'):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data.partition(b'"torn"')[0])

    monkeypatch.setattr(os, "write", filling)
    with closing(RequestLog(file := tmp_path / "log.jsonl")) as log:
        for event in ("first", "torn", "last"):
            log.write(event)
    first, torn, last = file.read_text().splitlines()
    assert (json.loads(first)["event"], torn, json.loads(last)["event"], log.lost) == ("first", '{"event":', "last", 1)


@pytest.mark.parametrize("name", ["absent/log.jsonl", ".", "pipe", "model.ninfer"])
def test_a_bad_place_for_the_log_is_reported_before_the_model_is_opened(tmp_path, capsys, name):
    os.mkfifo(tmp_path / "pipe")
    (model := tmp_path / "model.ninfer").write_text("weights")
    assert main([str(model), "--port", "0", "--request-log-jsonl", str(tmp_path / name)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"--request-log-jsonl {tmp_path / name}" in line and model.read_text() == "weights"
