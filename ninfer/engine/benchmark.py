"""Times whole requests through a Core, sampling included. Each figure is the median of some runs after a warm-up."""

import queue
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from ..backend import ops
from ..backend.device import Event
from ..backend.memory import Tensor
from ..backend.operands import PAGE_TOKENS
from ..backend.program import Program
from ..cache.pool import pages_for
from ..errors import RequestError
from ..offload.stats import ExpertStats
from .core import Core, Ticket
from .expert_tally import ExpertTally, Touched
from .request import Guide, Listener, Sampling, TokenRequest, Update
from .workspace import Workspace

SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)  # what Qwen recommends
_MOST_TALLIED_ROUNDS = 16


@dataclass(frozen=True)
class Traffic:
    """Of offloaded experts, as in ExpertStats. The bytes are those of one round, or of one prompt."""

    hit_rate: float | None
    computed_bytes: int
    fetched_bytes: int
    streamed_bytes: int
    promoted_bytes: int
    disk_bytes: int

    @classmethod
    def between(cls, first: ExpertStats | None, last: ExpertStats | None, count: int) -> Self | None:
        if not first or not last:
            return None
        stats = last - first
        return cls(stats.hit_rate, *(getattr(stats, field.name) // count for field in fields(cls)[1:]))


@dataclass(frozen=True)
class Prefill:
    tokens: int
    tokens_per_second: float
    runs: list[float]
    offload: Traffic | None = None


@dataclass(frozen=True)
class Decode:
    lanes: int
    context: int  # of each lane, when it starts to decode
    round_seconds: float
    tokens_per_second: float  # of all lanes together
    runs: list[float]
    bytes_per_token: int  # a round's weights, KV and state in the device's memory, shared among its tokens
    ceiling_share: float
    experts: float | None  # of a mixture: the distinct routed ones that a round touches in a layer
    offload: Traffic | None = None


class Timed(NamedTuple):
    runs: list[float]  # the seconds of a round in each
    updates: list[Update]  # of every lane in those runs
    touched: Touched | None = None  # during the warm-up
    offload: Traffic | None = None

    def rate(self, lanes: int) -> float:
        """Tokens a second, of all lanes together."""
        return lanes * statistics.fmean(len(update.tokens) for update in self.updates) / statistics.median(self.runs)


@dataclass(frozen=True)
class Guided:
    """Decoding with a guide in every lane, beside the same without."""

    lanes: int
    context: int
    drafts: str  # their length policy, or "none"
    plain_tokens_per_second: float
    tokens_per_second: float
    cost: float  # the share of the plain rate that is lost


@dataclass(frozen=True)
class Rounds:
    """Decoding with drafts. How many are accepted depends on the weights, so a round's time is the figure."""

    lanes: int
    context: int
    policy: str
    round_seconds: float
    runs: list[float]
    plain_seconds: float  # of a step with the same lanes and no drafter loaded
    ratio: float
    drafts_per_round: float  # of one lane, like the next
    tokens_per_round: float
    acceptance: float | None  # the share of the drafts
    experts: float | None  # as in Decode; only if all rounds are alike
    offload: Traffic | None = None

    @classmethod
    def beside(cls, plain: Decode, policy: str, timed: Timed) -> Self:
        runs, updates, touched, offload = timed
        seconds, drafted = statistics.median(runs), sum(update.drafted for update in updates)
        return cls(
            lanes=plain.lanes,
            context=plain.context,
            policy=policy,
            round_seconds=seconds,
            runs=runs,
            plain_seconds=plain.round_seconds,
            ratio=seconds / plain.round_seconds,
            drafts_per_round=drafted / len(updates),
            tokens_per_round=statistics.fmean(len(update.tokens) for update in updates),
            acceptance=sum(update.accepted for update in updates) / drafted if drafted else None,
            experts=touched.experts if touched and policy == "fixed" else None,
            offload=offload,
        )


class Benchmark:
    def __init__(self, core: Core, runs: int) -> None:
        self._core = core
        self._runs = runs
        self._random = np.random.default_rng(0)
        self.read_ceiling = core.inspect(self._read_ceiling)  # bytes a second

    def prefill(self, tokens: int) -> Prefill:
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        rates, stats = [], []
        for _ in range(1 + self._runs):
            self._submit(tokens, 1, updates.put)
            rates.append(tokens / checked(updates.get()).prompt_seconds)
            stats.append(self._core.expert_stats())
        return Prefill(
            tokens, statistics.median(rates[1:]), rates[1:], Traffic.between(stats[0], stats[-1], self._runs)
        )

    def decode(self, lanes: int, context: int, tokens: int) -> Decode:
        plan, rounds = self._core.plan, (1 + self._runs) * tokens
        runs, _, touched, offload = self.time_rounds(lanes, context, tokens)
        rates = [lanes / seconds for seconds in runs]
        rate = statistics.median(rates)

        mean_context = context + (tokens + rounds) // 2
        kv = mean_context * plan.kv // (plan.limits.pages * PAGE_TOKENS)
        experts, expert_bytes = touched or (None, 0)
        if offload:
            expert_bytes = max(expert_bytes - offload.computed_bytes - offload.fetched_bytes, 0)
        read = (plan.streamed_weights + expert_bytes) // lanes + kv + plan.state // plan.limits.lanes
        return Decode(
            lanes, context, lanes / rate, rate, rates, read, read * rate / self.read_ceiling, experts, offload
        )

    def guided(
        self, lanes: int, context: int, rounds: int, drafts: str, new_guide: Callable[[], Guide | None]
    ) -> Guided:
        """The two are timed one straight after the other, because a card's clock drifts by as much as they differ."""
        plain = self.time_rounds(lanes, context, rounds).rate(lanes)
        rate = self.time_rounds(lanes, context, rounds, [new_guide() for _ in range(lanes)]).rate(lanes)
        return Guided(lanes, context, drafts, plain, rate, 1 - rate / plain)

    def other_memory(self) -> int | None:
        """The bytes in use on a GPU beyond weights, KV and state, by the driver's count. Other processes add to it."""
        device, plan = self._core.device, self._core.plan
        if not device.is_gpu:
            return None
        used = device.total_bytes - self._core.inspect(lambda _: device.free_bytes())
        return used - (plan.total - plan.buffers)

    def time_rounds(self, lanes: int, context: int, rounds: int, guides: Sequence[Guide | None] = ()) -> Timed:
        """The warm-up and the runs are successive stretches of one generation, so that prompts are read only once.
        They begin when the last lane has its first token."""
        limits, total = self._core.plan.limits, (1 + self._runs) * rounds
        if lanes * pages_for(longest := context + total * limits.width) > limits.pages:
            raise RequestError(f"the KV cache cannot hold {lanes} x {longest} tokens", "kv_capacity")
        arrivals: queue.SimpleQueue[tuple[int, float, Update]] = queue.SimpleQueue()

        def listener_for(lane: int) -> Listener:
            return lambda update: arrivals.put((lane, time.perf_counter(), update))

        self._core.inspect(lambda workspace: _open_tally(workspace, lanes, rounds))
        tickets = [
            self._submit(context, None, listener_for(lane), guides[lane] if guides else None) for lane in range(lanes)
        ]
        times: list[list[float]] = [[] for _ in tickets]
        updates: list[Update] = []
        first_stats = None
        try:
            while len(last := min(times, key=len)) <= total:
                measuring = len(last) > rounds
                if measuring and not updates:
                    first_stats = self._core.expert_stats()
                lane, arrived_at, update = arrivals.get()
                times[lane].append(arrived_at)
                if measuring:
                    updates.append(update)
                if checked(update).finish:
                    raise RequestError("a lane reached --max-context before the measurement ended", "max_context")
            offload = Traffic.between(first_stats, self._core.expert_stats(), self._runs * rounds)
        finally:
            for ticket in tickets:
                ticket.cancel()
            touched = self._core.inspect(_close_tally)
        return Timed([float(seconds / rounds) for seconds in np.diff(last[rounds::rounds])], updates, touched, offload)

    def _submit(self, length: int, max_tokens: int | None, listener: Listener, guide: Guide | None = None) -> Ticket:
        prompt = self._random.integers(self._core.token_count, size=length).tolist()
        return self._core.submit(TokenRequest(prompt, SAMPLING, max_tokens, guide=guide), listener)

    def _read_ceiling(self, workspace: Workspace) -> float:
        arena = workspace.model.head.data.arena  # that of all the weights
        device, weights = workspace.device, Tensor(arena, 0, (arena.nbytes,), np.dtype(np.uint8))
        program = Program(device)
        ops.read_memory(program, weights)
        program.finish(workspace.scratch)
        marks = []
        for _ in range(1 + self._runs):
            program.run()
            marks.append(Event(device).record())
        marks[-1].wait()
        return weights.nbytes / statistics.median(map(Event.seconds_since, marks[1:], marks))


def _open_tally(workspace: Workspace, lanes: int, warm_up: int) -> None:
    if mixtures := workspace.model.mixtures:  # counted rounds are slow, so they must end well before the warm-up does
        workspace.tally = ExpertTally(workspace.device, mixtures, lanes, min(-(-warm_up // 2), _MOST_TALLIED_ROUNDS))


def _close_tally(workspace: Workspace) -> Touched | None:
    workspace.device.synchronize()
    tally, workspace.tally = workspace.tally, None
    if tally and workspace.offload:  # whose misses include those rounds'
        workspace.offload.layout.usage.add(tally.uses().sum(axis=0))
    return tally.close() if tally else None


def checked(update: Update) -> Update:
    if update.error:
        raise update.error
    return update
