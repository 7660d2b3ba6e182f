"""An engine whose settings can be changed, and the requests that are timed on it."""

import logging
import os
import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ..engine.benchmark import SAMPLING, checked
from ..engine.core import Core
from ..engine.options import EngineOptions
from ..engine.request import TokenRequest, Update
from ..engine.workspace import Workspace
from ..host.placed_device import PlacedDevice, place_expert_workers
from ..host.placement import Workers
from ..host.topology import Cpus
from ..offload.stats import ExpertStats
from ..weights.source import Source
from .clock import Deadline, OutOfTimeError
from .sweep import Run

log = logging.getLogger("ninfer")

_WARM_UP_SHARE = 0.3  # of a run's time, before it; new workers have to learn their speed
_FEWEST_ROUNDS = 2

Arrivals = queue.SimpleQueue[tuple[int, float, Update]]  # the lane, and when


class Rig:
    """Its waits raise OutOfTimeError at the deadline."""

    core: Core
    _load_seconds: float
    _options: EngineOptions

    def __init__(self, source: Source, options: EngineOptions) -> None:
        self._source = source
        self._random = np.random.default_rng(0)
        self._placements: dict[int | None, tuple[Workers, Cpus]] = {}  # reading the topology takes as long as a run
        self._load(options)

    def close(self) -> None:
        self.core.close()

    def placement(self, threads: int | None) -> tuple[Workers, Cpus]:
        """The expert workers that a start with this setting would have, and the CPUs of the engine's thread."""
        if threads not in self._placements:
            device = self.core.device
            workers = place_expert_workers(device, threads)
            cpus = device.placement.cpus if device.is_gpu and isinstance(device, PlacedDevice) else None
            self._placements[threads] = workers, cpus or frozenset(os.sched_getaffinity(0))
        return self._placements[threads]

    def adopt(self, options: EngineOptions, deadline: Deadline) -> None:
        """They may differ in threads and share, and have a chunk up to the one that was loaded."""
        if options.threads != self._options.threads and not self.core.device.is_gpu:
            # The CPU backend's kernels are planned for their threads.
            deadline.need(self._load_seconds)
            self.core.close()
            with _quietly():
                self._load(replace(options, prefill_chunk=self.core.plan.limits.chunk))
        if (options.threads, options.host_expert_share) != (self._options.threads, self._options.host_expert_share):
            self.core.inspect(partial(_employ, options, *self.placement(options.threads)))
        self.core.limit_chunk(options.prefill_chunk or self.core.plan.limits.chunk)
        self._options = options

    def decode(self, seconds: float, deadline: Deadline) -> Run:
        """In every lane. The prompts are one token, so that a real model writes text and routes as it would."""
        lanes, before = self.core.plan.limits.lanes, self._settled_stats()
        times: list[float] = []  # of the first lane's rounds
        produced, warm_at = 0, time.perf_counter() + seconds * _WARM_UP_SHARE
        with self._requests([1] * lanes, None) as arrivals:
            unstarted = set(range(lanes))
            while len(times) <= _FEWEST_ROUNDS or times[-1] - times[0] < seconds:
                lane, at, update = _next(arrivals, deadline)
                unstarted.discard(lane)
                produced += len(update.tokens)
                if lane == 0 and not unstarted:
                    if not times or (len(times) == 1 and times[0] < warm_at and not update.finish):
                        times, produced = [at], 0
                    else:
                        times.append(at)
                if update.finish:  # a short context is full
                    break
        if len(times) < 2:
            return self.request(1, self.core.max_context - 1, deadline)
        return self._run(produced / (times[-1] - times[0]), before)

    def request(self, prompt: int, reply: int, deadline: Deadline) -> Run:
        """The rate is that of the prompt's and the reply's tokens together."""
        before = self._settled_stats()
        with self._requests([prompt], reply) as arrivals:
            while not (update := _next(arrivals, deadline)[2]).finish:
                pass
        tokens = prompt + reply - 1  # the last one never enters the model
        return self._run(tokens / (update.prompt_seconds + update.decode_seconds), before, tokens)

    def _load(self, options: EngineOptions) -> None:
        start = time.perf_counter()
        self.core, self._options = Core(self._source, options), options
        self._load_seconds = time.perf_counter() - start

    @contextmanager
    def _requests(self, prompts: Sequence[int], reply: int | None) -> Iterator[Arrivals]:
        arrivals: Arrivals = queue.SimpleQueue()

        def listen(lane: int, update: Update) -> None:
            arrivals.put((lane, time.perf_counter(), update))

        tickets = []
        try:
            for lane, length in enumerate(prompts):
                prompt = self._random.integers(self.core.token_count, size=length).tolist()
                sampling = replace(SAMPLING, seed=prompt[0])
                tickets.append(self.core.submit(TokenRequest(prompt, sampling, reply), partial(listen, lane)))
            yield arrivals
        finally:
            for ticket in tickets:
                ticket.cancel()

    def _run(self, rate: float, before: ExpertStats | None, tokens: int | None = None) -> Run:
        after = self._settled_stats()
        if not before or not after:
            return Run(rate)
        stats = after - before
        return Run(rate, tokens or stats.lookups // self.core.inspect(_lookups_per_token), stats)

    def _settled_stats(self) -> ExpertStats | None:
        self.core.inspect(lambda workspace: workspace.device.synchronize())
        return self.core.expert_stats()


def _employ(options: EngineOptions, workers: Workers, cpus: Cpus, workspace: Workspace) -> None:
    assert workspace.offload, "no experts are offloaded"
    with suppress(OSError):  # where pinning is forbidden, the start has said so
        os.sched_setaffinity(0, cpus)
    workspace.offload.employ(workers, options.host_expert_share, portable=options.portable_kernels)


def _lookups_per_token(workspace: Workspace) -> int:
    return sum(layer.chosen for layer in workspace.model.mixtures)


def _next(arrivals: Arrivals, deadline: Deadline) -> tuple[int, float, Update]:
    deadline.need()
    try:
        lane, at, update = arrivals.get(timeout=deadline.left)
    except queue.Empty:
        raise OutOfTimeError from None
    return lane, at, checked(update)


@contextmanager
def _quietly() -> Iterator[None]:
    """The first load has given the report and the notices."""
    level = log.level
    log.setLevel(max(level, logging.ERROR))
    try:
        yield
    finally:
        log.setLevel(level)
