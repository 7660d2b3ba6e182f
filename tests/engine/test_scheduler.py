"""The scheduler against a pretend device, on which a token depends on everything that its slot's pages hold."""

import random
import zlib
from collections import deque

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ninfer.engine.job import Job
from ninfer.engine.request import TokenRequest
from ninfer.engine.scheduler import PLAIN, Draw, Limits, RoundKind, Scheduler

PAGE = 64
TOKENS = 250
POISON = 255


def next_token(history):
    return zlib.crc32(bytes(history)) % TOKENS


def make_job(length, max_tokens, context=10_000, stop=(), seed=0):
    prompt = np.random.default_rng(seed).integers(TOKENS, size=length).tolist()
    return Job.checked(TokenRequest(prompt, max_tokens=max_tokens, stop_tokens=frozenset(stop)), print, TOKENS, context)


def output_alone(job):
    history, output = job.prompt.tolist(), []
    while len(output) < job.max_tokens and not job.stop_tokens.intersection(output):
        output.append(next_token(history + output))
    return output


class PretendDevice:
    """Runs a step as soon as it is queued, which is the worst case for results that are read late.

    A round accepts any number of its drafts, and spoils the places of the others.
    """

    def __init__(self, limits, chance):
        self.limits, self.chance = limits, chance
        self.pages = np.zeros((limits.pages, PAGE), np.uint8)
        self.tables = {}
        self.histories, self.processed, self.final = {}, {}, {}
        self.ring = 3 * limits.width + 1  # short, so that collisions are likely
        self.outputs, self.produced = {}, {}

    def run(self, step):
        assert 0 < sum(rows for _, rows in step.spans) <= (len(step.spans) if step.decode else self.limits.chunk)
        for slot, job in step.admissions:
            self.histories[slot], self.processed[slot] = [*job.prompt.tolist(), *job.output], 0
            self.tables[slot], self.final[slot] = [], job.final_length
        for slot, first, pages in step.new_pages:
            self.tables[slot][first:] = pages
        for slot, rows in step.spans:
            assert self.processed[slot] or not step.decode, "a lane decodes before its first draw"
            for position in range(self.processed[slot], self.processed[slot] + rows + step.kind.width - 1):
                self.write(slot, position, POISON)
            history = self.histories[slot]
            first = len(history)
            for _ in range(self.chance.choice([1, step.kind.width, self.chance.randint(1, step.kind.width)])):
                if len(history) < self.final[slot]:
                    self.process(slot, rows)
            if len(history) > first:
                self.produced[slot, first % self.ring] = len(history) - first
            assert len(history) <= self.limits.context

    def process(self, slot, rows):
        history, end = self.histories[slot], self.processed[slot] + rows
        for position in range(self.processed[slot], end):
            self.write(slot, position, history[position])
        self.processed[slot] = end
        if end == len(history):
            history.append(next_token(self.pages[self.tables[slot]].reshape(-1)[:end]))
            self.outputs[slot, end % self.ring] = history[-1]

    def write(self, slot, position, token):
        self.pages[self.tables[slot][position // PAGE], position % PAGE] = token

    def results(self, step):
        return [self.draw(lane.slot, lane.job.length) for lane in step.draws]

    def draw(self, slot, first):
        positions = range(first, first + self.produced.get((slot, first % self.ring), 0))
        return Draw([self.outputs[slot, position % self.ring] for position in positions])


class AnyKind:
    def __init__(self, kinds, chance):
        self.kinds, self.chance, self.lanes_in_flight = kinds, chance, deque()

    def choose(self, lanes):
        self.lanes_in_flight.append(len(lanes))
        return self.chance.choice(self.kinds)

    def learn(self, produced, seconds):
        assert len(produced) == self.lanes_in_flight.popleft()


class Serving(RuleBasedStateMachine):
    @initialize(
        lanes=st.integers(1, 4),
        context=st.integers(2, 300),
        spare=st.integers(0, 4),
        chunk=st.integers(8, 99),
        widths=st.just({1}) | st.sets(st.integers(1, 16), min_size=1, max_size=3),
        seed=st.integers(0, 99),
    )
    def start(self, lanes, context, spare, chunk, widths, seed):
        kinds, chance = tuple(RoundKind(width, 0) for width in sorted(widths)), random.Random(seed)
        self.limits = Limits(lanes, context, -(-(context + max(widths) - 1) // PAGE) + spare, chunk, chunk // 2, kinds)
        self.scheduler = Scheduler(self.limits, AnyKind(kinds, chance) if len(kinds) > 1 else None)
        self.device = PretendDevice(self.limits, chance)
        self.in_flight = deque()
        self.received = {}

    @rule(length=st.integers(1, 140), max_tokens=st.none() | st.integers(0, 40), stop=st.sets(st.integers(0, 3)))
    def submit(self, length, max_tokens, stop):
        context = self.limits.context
        job = make_job(min(length, context - 1), max_tokens, context, stop, seed=len(self.received))
        self.received[job] = []
        self.scheduler.add(job)

    @precondition(lambda self: self.received)
    @rule(data=st.data())
    def cancel(self, data):
        job = list(self.received)[data.draw(st.integers(0, len(self.received) - 1))]
        self.scheduler.remove(job)
        received = self.received.pop(job)
        assert received == output_alone(job)[: len(received)]

    @rule(turns=st.integers(1, 90), depth=st.integers(1, 3))
    def turn(self, turns, depth):
        for _ in range(turns):
            while len(self.in_flight) < depth and (step := self.scheduler.next_step()):
                self.device.run(step)
                self.in_flight.append(step)
                self.every_page_and_slot_has_one_owner()
            assert self.in_flight or not self.received, "jobs are left, but nothing runs"
            if self.in_flight:
                step = self.in_flight.popleft()
                for job, update in self.scheduler.complete(step, self.device.results(step)):
                    self.received[job] += update.tokens
                    if update.finish:
                        assert self.received.pop(job) == output_alone(job)

    @invariant()
    def every_page_and_slot_has_one_owner(self):
        lanes = self.scheduler.running.values()
        pages = [page for lane in lanes for page in lane.pages]
        assert sorted(pages + self.scheduler.pool._free) == list(range(self.limits.pages))
        assert sorted([lane.slot for lane in lanes] + self.scheduler._free_slots) == list(range(self.limits.lanes))

    def teardown(self):
        if hasattr(self, "scheduler"):
            self.turn(turns=2 * self.limits.context * len(self.received), depth=3)
            assert not self.received
            assert self.scheduler.pool.free == self.limits.pages


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=100, stateful_step_count=25, deadline=None)


def scheduler_with(*jobs, pages=100, kind=PLAIN):
    scheduler = Scheduler(Limits(4, min(1000, pages * PAGE), pages, chunk=100, shared_chunk=30, kinds=(kind,)))
    for job in jobs:
        scheduler.add(job)
    return scheduler


def test_prompts_share_a_step_and_then_take_turns_with_decoding_in_shorter_chunks():
    scheduler = scheduler_with(make_job(150, 9), make_job(20, 9))
    steps = [scheduler.next_step() for _ in range(8)]
    assert [(step.decode, step.spans) for step in steps] == [
        (False, [(1, 20), (0, 80)]),
        (True, [(1, 1)]),
        (False, [(0, 30)]),
        (True, [(1, 1)]),
        (False, [(0, 30)]),
        (True, [(1, 1)]),
        (False, [(0, 10)]),
        (True, [(0, 1), (1, 1)]),
    ]


def test_decoding_tells_the_device_of_nothing_but_new_pages_and_stops_at_the_limit():
    steps = list(iter(scheduler_with(make_job(60, 10)).next_step, None))
    assert [len(step.draws) for step in steps] == [1] * 10
    assert [step.new_pages for step in steps[1:]] == [[]] * 4 + [[(0, 1, [1])]] + [[]] * 4
    assert not any(step.admissions for step in steps[1:])


def test_pages_are_taken_for_every_draft_in_flight_and_rejections_lower_the_bound():
    scheduler = scheduler_with(make_job(10, 99), kind=RoundKind(16, 15))
    prefill, *rounds = (scheduler.next_step() for _ in range(5))
    assert [step.new_pages for step in rounds] == [[], [], [], [(0, 1, [1])]]  # up to positions 25, 41, 57 and 73
    for step in (prefill, *rounds):
        scheduler.complete(step, [Draw([7])])
    assert not any(scheduler.next_step().new_pages for _ in range(7))  # up to 14 + 7 * 16 - 1


def test_a_lane_that_may_have_finished_runs_until_that_is_known():
    scheduler = scheduler_with(make_job(10, 5), kind=RoundKind(4, 3))
    prefill, first, *later = iter(scheduler.next_step, None)
    assert len(later) == 3
    scheduler.complete(prefill, [Draw([1])])
    [(_, update)] = scheduler.complete(first, [Draw([2, 3, 4, 5], drafted=3)])
    assert (update.tokens, update.drafted, update.accepted, update.finish) == ([2, 3, 4, 5], 3, 3, "length")
    assert [scheduler.complete(step, [Draw([])]) for step in later] == [[]] * 3


def test_the_youngest_pauses_once_and_waits_for_room():
    old, young = make_job(10, 180), make_job(10, 180)
    scheduler = scheduler_with(old, young, pages=4)
    admitted = []
    while step := scheduler.next_step():
        admitted += [(job, len(job.output)) for _, job in step.admissions]
        scheduler.complete(step, [Draw([7])] * len(step.draws))
    assert admitted == [(old, 0), (young, 0), (young, 2 * PAGE + 1 - 10)]
    assert len(old.output) == len(young.output) == 180


def test_a_draw_from_before_a_pause_is_dropped_even_if_the_job_is_back():
    old, young = make_job(PAGE, 9), make_job(10, 9)
    scheduler = scheduler_with(old, young, pages=3)
    stale = scheduler.next_step()
    scheduler.pool.take(1)  # with the spare page gone, `old` grows at the expense of `young`
    assert scheduler.next_step().spans == [(0, 1)]
    scheduler.remove(old)
    again = scheduler.next_step()
    assert scheduler.complete(stale, [Draw([1]), Draw([2])]) == []
    assert [(job, update.tokens) for job, update in scheduler.complete(again, [Draw([3])])] == [(young, [3])]
