"""A blocking client for the tests of Core."""

import queue

from ninfer.engine.core import Core
from ninfer.engine.options import EngineOptions
from ninfer.engine.runner import Runner
from ninfer.weights.source import open_source

PATIENCE = 120  # seconds; only so that a bug fails instead of hanging


def start(model, backend, token_count=None, spec="none", **options):
    return Core(open_source(str(model)), EngineOptions(device=backend, spec=spec, **options), token_count=token_count)


class Reply:
    def __init__(self, core, request):
        self.updates = queue.SimpleQueue()
        self.ticket = core.submit(request, self.updates.put)
        self.tokens = []
        self.drafted = self.accepted = 0

    def next(self):
        self.last = self.updates.get(timeout=PATIENCE)
        self.tokens += self.last.tokens
        self.drafted += self.last.drafted
        self.accepted += self.last.accepted
        return self.last

    def finished(self):
        while not self.next().finish:
            pass
        return self


def generate(core, *requests):
    """Submits the requests between the same two steps, so that the schedule is the same in every run."""
    return [reply.finished() for reply in core.inspect(lambda _: [Reply(core, request) for request in requests])]


def watch_resumptions(monkeypatch):
    """A list that gains each job that comes back from a pause."""
    resumed, launch = [], Runner.launch

    def spy(runner, step):
        resumed.extend(job for _, job, _ in step.admissions if job.output)
        launch(runner, step)

    monkeypatch.setattr(Runner, "launch", spy)
    return resumed
