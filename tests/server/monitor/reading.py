"""Reads what a server tells its operator."""

import json
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.chat.fakes import PATIENCE
from tests.server.wire import exchange, head


def get(port, path, headers=""):
    return exchange(port, head(path, headers, "GET"))


def snapshot(port):
    return json.loads(get(port, "/monitor/snapshot").content)


def scrape(port, headers=""):
    """By name without "ninfer_", or by that and the labels' values."""
    response = get(port, "/metrics", headers)
    assert (response.status, response.getheader("content-type")) == (200, "text/plain; version=0.0.4; charset=utf-8")
    found = {}
    for family in text_string_to_metric_families(response.content.decode()):
        for sample in family.samples:
            name = sample.name.removeprefix("ninfer_")
            found[(name, *sample.labels.values()) if sample.labels else name] = sample.value
    return found


def records_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.01)
    return found
