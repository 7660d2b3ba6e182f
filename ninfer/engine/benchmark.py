"""Times whole requests through a Core, sampling included. Each figure is the median of some runs after a warm-up."""

import queue
import statistics
import time
from dataclasses import dataclass

import numpy as np

from ..backend import ops
from ..backend.device import Event
from ..backend.memory import Tensor
from ..backend.operands import PAGE_TOKENS
from ..backend.program import Program
from ..cache.pool import pages_for
from ..errors import RequestError
from .core import Core, Ticket
from .request import Listener, Sampling, TokenRequest, Update
from .workspace import Workspace

SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)  # what Qwen recommends


@dataclass(frozen=True)
class Prefill:
    tokens: int
    tokens_per_second: float
    runs: list[float]


@dataclass(frozen=True)
class Decode:
    lanes: int
    context: int  # of each lane, when it starts to decode
    tokens_per_second: float  # of all lanes together
    runs: list[float]
    bytes_per_token: int  # a round's weights, KV and state, shared among its tokens
    ceiling_share: float


class Benchmark:
    def __init__(self, core: Core, runs: int) -> None:
        self._core = core
        self._runs = runs
        self._random = np.random.default_rng(0)
        self.read_ceiling = core.inspect(self._read_ceiling)  # bytes a second

    def prefill(self, tokens: int) -> Prefill:
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        rates = []
        for _ in range(1 + self._runs):
            self._submit(tokens, 1, updates.put)
            rates.append(tokens / _checked(updates.get()).prompt_seconds)
        return Prefill(tokens, statistics.median(rates[1:]), rates[1:])

    def decode(self, lanes: int, context: int, tokens: int) -> Decode:
        """The warm-up and the runs are successive stretches of one generation, so that prompts are read only once."""
        plan, rounds = self._core.plan, (1 + self._runs) * tokens
        if lanes * pages_for(context + rounds) > plan.limits.pages:
            raise RequestError(f"the KV cache cannot hold {lanes} x {context + rounds} tokens", "kv_capacity")
        times = self._round_times(lanes, context, rounds)
        rates = [float(lanes * tokens / seconds) for seconds in np.diff(times[tokens::tokens])]
        rate = statistics.median(rates)

        mean_context = context + (tokens + rounds) // 2
        kv = mean_context * plan.kv // (plan.limits.pages * PAGE_TOKENS)
        read = plan.streamed_weights // lanes + kv + plan.state // plan.limits.lanes
        return Decode(lanes, context, rate, rates, read, read * rate / self.read_ceiling)

    def other_memory(self) -> int | None:
        """The bytes in use on a GPU beyond weights, KV and state, by the driver's count. Other processes add to it."""
        device, plan = self._core.device, self._core.plan
        if not device.is_gpu:
            return None
        used = device.total_bytes - self._core.inspect(lambda _: device.free_bytes())
        return used - plan.weights - plan.kv - plan.state

    def _round_times(self, lanes: int, context: int, rounds: int) -> list[float]:
        """When the last lane to start got its first token and the next `rounds`. All lanes take part in those."""
        arrivals: queue.SimpleQueue[tuple[int, float, Update]] = queue.SimpleQueue()

        def listener_for(lane: int) -> Listener:
            return lambda update: arrivals.put((lane, time.perf_counter(), update))

        tickets = [self._submit(context, None, listener_for(lane)) for lane in range(lanes)]
        times: list[list[float]] = [[] for _ in tickets]
        try:
            while len(last := min(times, key=len)) <= rounds:
                lane, arrived_at, update = arrivals.get()
                times[lane].append(arrived_at)
                if _checked(update).finish:
                    raise RequestError("a lane reached --max-context before the measurement ended", "max_context")
        finally:
            for ticket in tickets:
                ticket.cancel()
            self._core.inspect(lambda workspace: workspace.device.synchronize())
        return last

    def _submit(self, length: int, max_tokens: int | None, listener: Listener) -> Ticket:
        prompt = self._random.integers(self._core.token_count, size=length).tolist()
        return self._core.submit(TokenRequest(prompt, SAMPLING, max_tokens), listener)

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


def _checked(update: Update) -> Update:
    if update.error:
        raise update.error
    return update
