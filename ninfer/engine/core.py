"""The engine's thread, and the door through which other threads reach it."""

import logging
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, TypeVar

from ..cache.stats import CacheStats
from ..cache.tree import Tier
from ..errors import DeviceError, NInferError, OverloadedError, QueueTimeout
from ..ngrams.records import DiskRecords
from ..ngrams.table_files import BLOCK
from ..offload.stats import ExpertStats
from ..weights.source import Source
from .caching import Caching
from .job import Job
from .options import EngineOptions
from .policy import AdaptivePolicy
from .request import Listener, TokenRequest, Update
from .runner import Runner
from .scheduler import Scheduler
from .sight import Sight
from .startup import load_model, open_device
from .stats import EngineStats, Facts, NgramStats, Tally
from .stats_reader import ExpertReader
from .watchdog import Signs, blocks_read, keep_watch, native_seconds
from .workspace import Workspace

log = logging.getLogger("ninfer")
T = TypeVar("T")

_WRECK_SECONDS = 5.0  # to free a device that has failed, which may never answer
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Ticket:
    """`cancel()` frees the request's lane. Any thread may call it, at any time and more than once."""

    cancel: Callable[[], None]


class Core:
    """Serves token requests from one model on one device. Tokens from `token_count` up are never drawn."""

    def __init__(self, source: Source, options: EngineOptions, *, token_count: int | None = None) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends the thread
        self._caching: Caching | None = None
        with ExitStack() as on_failure:
            self.device = on_failure.enter_context(open_device(options))
            self.plan, self._workspace = load_model(self.device, source, options, token_count)
            on_failure.callback(self._workspace.close)
            self._runner = Runner(self._workspace, capture=options.cuda_graph)
            self._runner.warm_up()
            policy = self._policy()
            if self.plan.reuses:
                self._caching = Caching(source, options, self.plan, self._workspace, self._runner, self._inbox.put)
            reuse = self._caching.reuse if self._caching else None
            self._scheduler = Scheduler(self.plan.limits, policy, reuse, self._sight())
            on_failure.pop_all()
        self.max_context = self.plan.limits.context
        self.max_picture_tokens = self.plan.optics.picture_tokens if self.plan.optics else 0
        self.token_count = self._workspace.lanes.counts.shape[1]
        lanes, window = self.plan.limits.lanes, self.plan.limits.width - 1
        self.facts = Facts(self.device.name, lanes, options.max_pending_requests, self.plan.drafts, window)
        self._tally = Tally()
        self._experts = ExpertReader(self._workspace.offload.stats) if self._workspace.offload else None
        self._is_resting = False  # its thread waits for the inbox
        self._ended = threading.Event()
        self._pending_timeout = options.pending_timeout
        self._when_quiet: list[Callable[[], None]] = []  # to run once no copy is under way
        self._lock = threading.Lock()  # guards the three below
        self._unfinished: set[Job] = set()
        self._refusal: str | None = None
        self.failure: DeviceError | None = None  # what has ended the engine for good
        self._thread = threading.Thread(target=self._serve_nearby, name="ninfer-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._refusal is None

    @property
    def running(self) -> int:
        return min(len(self._scheduler.running), len(self._unfinished))

    @property
    def waiting(self) -> int:
        return max(len(self._unfinished) - len(self._scheduler.running), 0)

    def submit(self, request: TokenRequest, listener: Listener) -> Ticket:
        """Unless this raises, the listener gets exactly one update with `finish`."""
        plan = self.plan
        job = Job.checked(request, listener, self.token_count, self.max_context, reuse=plan.reuses, optics=plan.optics)
        with self._lock:
            self.check_room()
            self._post(partial(self._scheduler.add, job))
            self._unfinished.add(job)
        return Ticket(partial(self._inbox.put, partial(self._cancel, job)))

    def check_room(self, ahead: int = 0) -> None:
        """Raises if the queue would be full once so many more requests had been submitted."""
        facts = self.facts
        if facts.max_pending is not None and len(self._unfinished) + ahead >= facts.lanes + facts.max_pending:
            raise OverloadedError("Every lane and every place in the queue is taken. Try again later.")

    def watch(self, seconds: float) -> None:
        """From now on, the engine fails if requests wait for so long with no sign of work on any."""

        def run() -> None:
            if keep_watch(seconds, self._signs, self._ended):
                self._fail(f"it is stuck, and has made no progress for {seconds:g} s")
                if frame := sys._current_frames().get(self._thread.ident or 0):
                    log.error("Its thread is at:\n%s", "".join(traceback.format_stack(frame)).rstrip())

        threading.Thread(target=run, name="ninfer-watchdog", daemon=True).start()

    def inspect(self, function: Callable[[Workspace], T]) -> T:
        """Runs `function` between two steps on the engine's thread, the only one that may use the device."""
        return self._call(partial(function, self._workspace))

    def record_short_prefills(self) -> None:
        """Or else the first prompt of each size waits for its program to be recorded."""
        self._call(self._runner.record_short_prefills)

    def limit_chunk(self, rows: int) -> None:
        """From now on, prompts are read in chunks of at most so many rows. The memory stays as it was planned."""
        self._call(partial(self._scheduler.limit_chunk, rows))

    def stats(self) -> EngineStats:
        """A snapshot that never waits for the engine's thread, and only briefly for the device."""
        stats = self._tally.read(self._unfinished.copy(), self._scheduler.running.copy())
        stats.experts = self._experts.read() if self._experts else None
        stats.ngrams = self._ngram_stats()
        return stats

    def cache_stats(self) -> CacheStats:
        """A snapshot that does not wait for the engine's thread."""
        stats, pages = self._caching.stats() if self._caching else CacheStats(), self._scheduler.pages
        stats.pauses = self._scheduler.pauses
        stats.running_bytes = (pages.most - pages.spare) * self._workspace.pages.block_bytes
        return stats

    def expert_stats(self) -> ExpertStats | None:
        """None unless experts are offloaded. It does not wait for the engine's thread, but may for a brief copy."""
        return self._workspace.offload.stats() if self._workspace.offload else None

    def flush_cache(self) -> None:
        """Waits until the lower tiers have every checkpoint that they will take."""
        self._call(lambda: None, when_quiet=True)

    def demote_cache(self, tier: Tier | Literal["host", "disk"]) -> None:
        """Flushes, and then drops whatever is idle above the tier. For benchmarks and tests."""
        if not self._caching or Tier(tier) not in self._caching.tiers.lower:
            raise ValueError(f"the cache has no {tier} tier")
        self._call(partial(self._caching.tiers.drop_above, Tier(tier)), when_quiet=True)

    def close(self) -> None:
        """Cancels every request, completes the disk cache, and frees the device."""
        with self._lock:
            self._refusal = self._refusal or "the engine is closed"
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self.failure:
                self._thread.join(_POLL_SECONDS)
            self._thread.join(_WRECK_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _policy(self) -> AdaptivePolicy | None:
        limits = self.plan.limits
        if len(limits.kinds) == 1:
            return None
        return AdaptivePolicy(limits, self._runner.measure_rounds(), fickle=self.plan.experts is not None)

    def _sight(self) -> Sight | None:
        if not (optics := self.plan.optics):
            return None
        post = self._inbox.put
        return Sight(optics.pool_tokens, partial(post, lambda: None), lambda *why: post(partial(self._cancel, *why)))

    def _ngram_stats(self) -> NgramStats | None:
        records = self._workspace.ngrams and self._workspace.ngrams.records
        if not isinstance(records, DiskRecords):
            return None
        return NgramStats(records.lookups, records.misses, records.files.blocks_read * BLOCK)

    def _signs(self) -> Signs | None:
        jobs = self._unfinished.copy()
        if not jobs or (self._is_resting and any(job.pictures for job in jobs)):  # decoding them may take long
            return None
        stats = self.stats()
        progress = stats.steps, stats.experts, stats.ngrams, blocks_read()
        # A GPU's steps are short, and the threads that serve it may spin while they wait.
        return Signs(progress, 0.0 if self.device.is_gpu else native_seconds())

    def _fail(self, reason: str, *, with_trace: bool = False) -> None:
        """Ends every request at once. The watchdog calls it too, since the engine's thread may never come back."""
        with self._lock:
            failure = self.failure = self.failure or DeviceError(f"the engine has failed: {reason}")
            self._refusal = str(failure)
            jobs, self._unfinished = self._unfinished, set()
            self._inbox.put(None)
        for job in jobs:
            self._tell(job, job.abort("error", failure))
        log.error("%s", failure, exc_info=with_trace)

    def _tell(self, job: Job, update: Update) -> None:
        try:
            job.listener(update)
        except Exception:
            log.exception("A listener failed, so its request is cancelled")
            self._inbox.put(partial(self._cancel, job))

    def _call(self, function: Callable[[], T], *, when_quiet: bool = False) -> T:
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        with self._lock:
            self._post(partial(self._when_quiet.append, run) if when_quiet else run)
        return result.result()

    def _post(self, command: Callable[[], None]) -> None:
        if self._refusal:
            raise DeviceError(self._refusal)
        self._inbox.put(command)

    # ---- On the engine's thread ----

    def _serve_nearby(self) -> None:
        with self.device.nearby():
            self._serve()
        self._ended.set()

    def _serve(self) -> None:
        try:
            is_idle = True
            while self._obey(wait=is_idle):
                is_idle = not self._turn()
            if not self.failure:
                self._wind_down()
        except BaseException as error:  # a panic in a library of Rust's is no Exception
            self._fail(str(error), with_trace=not isinstance(error, NInferError))
        if self.failure:
            self._runner.guidance.abort()
        self._workspace.close()  # first, so that no copy waits behind a step that waits for experts
        if self._caching:
            self._caching.close()
        while not self._inbox.empty():  # no caller of inspect() is left waiting
            self._obey(wait=False)
        self._run_waiting()
        self.device.close()

    def _wind_down(self) -> None:
        for job in list(self._unfinished):
            self._cancel(job)
        while self._caching and Tier.DISK in self._caching.tiers.lower and not self._flush():
            self._obey(wait=True)

    def _flush(self) -> bool:
        """True once nothing is left to write."""
        if not self._caching:
            return True
        self._caching.tiers.write_behind()
        return self._caching.tiers.is_quiet

    def _run_waiting(self) -> None:
        while self._when_quiet:
            self._when_quiet.pop(0)()

    def _obey(self, *, wait: bool) -> bool:
        """Carries out what other threads have asked for. False means that it is time to end."""
        while wait or not self._inbox.empty():
            self._is_resting = wait
            command = self._inbox.get()
            self._is_resting = False
            if command is None:
                return False
            command()
            wait = False
        return True

    def _turn(self) -> bool:
        """False means that nothing can happen until the inbox has something."""
        if self._when_quiet and self._flush():
            self._run_waiting()
        while self._runner.has_room and (step := self._scheduler.next_step()):
            self._runner.launch(step)
            self._scheduler.launched(step)
            self._tally.launched(step)
        is_busy = self._runner.steps_in_flight > 0
        for job, update in self._await_device() if is_busy else ():
            self._deliver(job, update)
        if self._pending_timeout and self._expire(self._pending_timeout):
            return True  # those behind them may now fit
        return is_busy

    def _expire(self, seconds: float) -> bool:
        """Turns away the jobs that have waited longer than this. True if there were any."""
        overdue = [job for job in self._scheduler.waiting if job.seconds_queued > seconds]
        for job in overdue:
            self._scheduler.remove(job)
            error = QueueTimeout(f"The request was not admitted within {seconds:g} s. Try again later.")
            self._deliver(job, job.abort("error", error))
        return bool(overdue)

    def _await_device(self) -> list[tuple[Job, Update]]:
        """Completes the oldest step, or answers a round that waits for masks.

        That answer comes before all else: the round may still use the guide of a job that has just ended.
        """
        runner, scheduler = self._runner, self._scheduler
        if not runner.guidance.owes_masks:
            return self._complete_step()
        updates = []
        with scheduler.holding_departures():
            while runner.steps_in_flight > 1:
                updates += self._complete_step()
            runner.guidance.answer()
        return updates

    def _complete_step(self) -> list[tuple[Job, Update]]:
        step, draws, seconds = self._runner.collect()
        updates = self._scheduler.complete(step, draws, seconds)
        self._tally.completed(step, updates)
        return updates

    def _cancel(self, job: Job, error: NInferError | None = None) -> None:
        if job in self._unfinished:
            self._scheduler.remove(job)
            self._deliver(job, job.abort("error" if error else "cancelled", error))

    def _deliver(self, job: Job, update: Update) -> None:
        if update.finish:
            with self._lock:
                if self.failure:  # which has ended it already
                    return
                self._unfinished.remove(job)
            self._tally.finished(job)
        elif self.failure:
            return
        self._tell(job, update)
