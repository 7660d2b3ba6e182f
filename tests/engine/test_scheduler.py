"""The scheduler and the cache against a pretend device."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ninfer.cache.prefixes import Sizes
from ninfer.cache.tree import Tier
from ninfer.engine.scheduler import PLAIN, Draw, Limits, RoundKind, Scheduler

from .pretend import PAGE, job_for, random_tokens
from .rig import Rig


def make_job(length, max_tokens, seed=0, **fields):
    return job_for(random_tokens(length, seed), max_tokens, **fields)


class Serving(RuleBasedStateMachine):
    @initialize(
        lanes=st.integers(1, 4),
        context=st.integers(2, 400) | st.integers(200, 400),
        spare=st.integers(0, 4),
        cache_blocks=st.integers(0, 20),
        chunk=st.integers(8, 99),
        widths=st.just({1}) | st.sets(st.integers(1, 16), min_size=1, max_size=3),
        state=st.sampled_from([2, 0, 1, None]),
        host=st.sampled_from([30, 0, 7]),
        has_disk=st.booleans(),
        interval=st.sampled_from([8192, 100, 30]),
        seed=st.integers(0, 99),
        can_cross=st.sampled_from([True, False]),
    )
    def start(
        self, lanes, context, spare, cache_blocks, chunk, widths, state, host, has_disk, interval, seed, can_cross
    ):
        kinds = tuple(RoundKind(width, 0) for width in sorted(widths))
        pages = -(-(context + max(widths) - 1) // PAGE) + spare
        limits = Limits(lanes, context, pages, chunk, chunk // 2, kinds, cache_blocks)
        sizes = None if state is None else Sizes(state, host, has_disk)
        self.rig = Rig(limits, sizes, interval, seed, can_cross=can_cross)
        self.jobs = []

    def pick(self, items):
        return self.rig.chance.choice(list(items))

    @rule(
        history=st.sampled_from(["turn", "fork", "retry", "new"]),
        added=st.integers(1, 140),
        max_tokens=st.integers(0, 90),
        stop=st.sets(st.integers(0, 9)),
        priority=st.integers(0, 1),
        copies=st.integers(1, 3),
        turns=st.integers(0, 30),
    )
    def submit(self, history, added, max_tokens, stop, priority, copies, turns):
        chance, context = self.rig.chance, self.rig.limits.context
        earlier = self.pick(self.jobs) if self.jobs and history != "new" else None
        known = [*earlier.prompt.tolist(), *earlier.output] if earlier else []
        known = known[: chance.randint(0, len(known))] if history == "fork" else known
        prompt = (
            earlier.prompt.tolist() if earlier and history == "retry" else known + random_tokens(added, len(self.jobs))
        )
        prompt = prompt[: context - 1]
        places = [[chance.randint(0, len(prompt)) for _ in range(chance.randint(0, 2))] for _ in range(2)]
        for _ in range(copies):
            job = job_for(prompt, max_tokens, context, stop, priority=priority, boundaries=places[0], hints=places[1])
            self.jobs.append(job)
            self.rig.add(job)
        self.turn(turns, depth=3, copying=0.3)

    @precondition(lambda self: self.rig.received)
    @rule()
    def cancel(self):
        self.rig.cancel(self.pick(self.rig.received))

    @rule(turns=st.integers(1, 90), depth=st.integers(1, 3), copying=st.sampled_from([0.5, 0]))
    def turn(self, turns, depth, copying):
        for _ in range(turns):
            self.rig.turn(depth)
            if self.rig.copier.under_way and self.rig.chance.random() < copying:
                self.finish_copy(fails=False)
            self.rig.check_owners()

    @precondition(lambda self: self.rig.copier.under_way)
    @rule(fails=st.booleans())
    def finish_copy(self, fails):
        self.rig.copier.finish(self.rig.chance.randrange(len(self.rig.copier.under_way)), fails=fails)

    @precondition(lambda self: self.rig.copier.disk)
    @rule()
    def evict_from_the_disk(self):
        del self.rig.copier.disk[self.pick(self.rig.copier.disk)]

    @precondition(lambda self: self.rig.cache and self.rig.cache.tiers.lower)
    @rule()
    def evict_to_a_lower_tier(self):
        while self.rig.copier.under_way:
            self.rig.copier.finish()
        self.rig.cache.tiers.drop_above(self.pick(self.rig.cache.tiers.lower))

    @invariant()
    def no_block_is_leaked_or_doubly_owned(self):
        self.rig.check_owners()

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.run()
            self.rig.check_owners()
            if self.rig.cache:
                self.rig.cache.tiers.drop_above(Tier.DISK)
                assert all(pool.free == pool.size for pool in self.rig.cache.tiers.pools.values())
            assert self.rig.scheduler.pages.pool.free == self.rig.limits.blocks


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=60, stateful_step_count=25, deadline=None)


def scheduler_with(*jobs, pages=100, kind=PLAIN):
    scheduler = Scheduler(Limits(4, min(1000, pages * PAGE), pages, chunk=100, shared_chunk=30, kinds=(kind,)))
    for job in jobs:
        scheduler.add(job)
    return scheduler


def test_shared_chunks_shrink_as_the_prompt_gets_deeper_but_only_while_another_lane_decodes():
    scheduler = Scheduler(Limits(2, 1000, 100, chunk=100, shared_chunk=80, halving_depth=200))
    scheduler.add(make_job(900, 9))
    scheduler.add(short := make_job(20, 99))
    steps = [scheduler.next_step() for _ in range(16)]
    # From positions 80, 140, 190, 230, 270, 300 and 330.
    assert [step.spans for step in steps[2::2]] == [[(0, rows)] for rows in (60, 50, 40, 40, 30, 30, 30)]
    scheduler.remove(short)
    assert scheduler.next_step().spans == [(0, 100)]


@pytest.mark.parametrize(("shared_chunk", "rows"), [(1024, 128), (3, 1)])
def test_no_depth_shrinks_a_shared_chunk_to_nothing(shared_chunk, rows):
    assert Limits(2, 10**7, 100, 4096, shared_chunk, halving_depth=1000).shared_rows(10**7) == rows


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


@pytest.mark.parametrize(("priorities", "paused"), [((0, 0), 1), ((1, 0), 0), ((0, 1), 1)])
def test_the_lowest_in_priority_or_else_the_youngest_pauses_once_and_waits_for_room(priorities, paused):
    jobs = [make_job(10, 180, priority=priority) for priority in priorities]
    scheduler, admitted = scheduler_with(jobs[0], pages=4), []
    while step := scheduler.next_step():
        if not admitted:
            scheduler.add(jobs[1])
        admitted += [(jobs.index(job), bool(job.output)) for _, job, _ in step.admissions]
        scheduler.complete(step, [Draw([7])] * len(step.draws))
    assert admitted == [(0, False), (1, False), (paused, True)]
    assert [len(job.output) for job in jobs] == [180, 180]
    assert scheduler.pauses == 1


def test_a_lane_keeps_its_draws_in_flight_when_it_pauses():
    old, young = make_job(PAGE, 9), make_job(10, 9)
    scheduler = scheduler_with(old, young, pages=3)
    first = scheduler.next_step()
    scheduler.pages.take(1)  # with the spare page gone, `old` grows at the expense of `young`
    assert scheduler.next_step() is None
    scheduler.complete(first, [Draw([1]), Draw([2])])
    assert scheduler.next_step().spans == [(0, 1)]
    assert (young.output, list(scheduler.waiting)) == ([1], [young])
