import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from ninfer.chat.relay import Relay
from ninfer.chat.request import ChatRequest
from ninfer.chat.template import Template
from ninfer.chat.worker import Worker
from ninfer.errors import NInferError, RequestError

from .fakes import PATIENCE, ScriptedCore, scripted_service, tokens, user, write_checkpoint


def caller():
    return lambda function, *args: function(*args)


def test_a_worker_that_dies_fails_one_job_and_is_replaced():
    with closing(Worker(caller)) as worker:
        first = worker.submit(os.getpid).result()
        with pytest.raises(NInferError, match="has stopped"):
            worker.submit(os._exit, 1).result()
        second = worker.submit(os.getpid).result()
    assert len({os.getpid(), first, second}) == 3
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


def test_an_unguarded_script_runs_once_and_its_busy_worker_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time\n"
        "from ninfer.chat.worker import Worker\n"
        "from tests.chat.test_worker import caller\n"
        "print('started', flush=True)\n"
        "Worker(caller).submit(exec, 'import os, time; os.kill(os.getppid(), 9); time.sleep(600)').result()\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    # The worker shares the script's stderr, so this returns only when both are gone.
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (result.returncode, result.stdout, result.stderr) == (-signal.SIGKILL, "started\n", "")


def test_large_requests_are_prepared_elsewhere_with_the_same_results(tmp_path):
    core, text = ScriptedCore(""), "é" * 5000
    (template := tmp_path / "own.jinja").write_text("<|im_start|>{{ messages[0].content }}")
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with (
        scripted_service(write_checkpoint(tmp_path), core, template=template) as service,
        mock.patch.object(Template, "render", side_effect=AssertionError("prepared in this process")),
    ):
        list(service.stream(ChatRequest([user(text)])))
        assert core.next_submission().request.prompt == tokens(f"<|im_start|>{text}")
        with pytest.raises(RequestError) as caught:
            next(service.stream(ChatRequest([user(text), user(1)])))
        assert caught.value.field == "messages[1].content"
        with pytest.raises(RequestError, match="depth"):
            next(service.stream(ChatRequest([user(deep)])))


def test_the_relay_wakes_a_loop_once_a_round_and_survives_its_closing():
    relay, queues = Relay(), [asyncio.Queue() for _ in range(8)]
    with closing(asyncio.new_event_loop()) as loop:
        with mock.patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as wake:
            for round_ in range(3):
                for lane, queue in enumerate(queues):
                    relay.post(loop, queue, (round_, lane))
                loop.run_until_complete(asyncio.sleep(0))
        assert wake.call_count == 3
    relay.post(loop, queues[5], "too late")
    assert [queues[5].get_nowait() for _ in range(queues[5].qsize())] == [(0, 5), (1, 5), (2, 5)]
