"""A scheduler with its cache, on the pretend device."""

import random
from collections import Counter, deque

from ninfer.cache.pool import BlockPool, LanePages
from ninfer.cache.prefixes import PrefixCache, Sizes
from ninfer.cache.tree import Tier
from ninfer.engine.reuse import Reuse
from ninfer.engine.scheduler import Scheduler

from .pretend import PretendCopier, PretendDevice, output_alone


class AnyKind:
    def __init__(self, kinds, chance):
        self.kinds, self.chance, self.lanes_in_flight = kinds, chance, deque()

    def choose(self, lanes):
        self.lanes_in_flight.append(len(lanes))
        return self.chance.choice(self.kinds)

    def learn(self, produced, seconds):
        assert len(produced) == self.lanes_in_flight.popleft()


class Rig:
    """Checks every reply against what its job would get alone. Without `sizes`, nothing is reused."""

    def __init__(self, limits, sizes=Sizes(state=2), interval=8192, seed=0, sight=None, can_cross=True):  # noqa: B008
        self.limits, self.chance = limits, random.Random(seed)
        self.device = PretendDevice(limits, self.chance, sizes.state if sizes else 0)
        self.copier = PretendCopier(self.device, sizes.host if sizes else 0)
        self.cache = sizes and PrefixCache(LanePages(BlockPool(limits.blocks), limits.pages), sizes, self.copier)
        policy = AnyKind(limits.kinds, self.chance) if len(limits.kinds) > 1 else None
        self.scheduler = Scheduler(limits, policy, sizes and Reuse(self.cache, interval, can_cross=can_cross), sight)
        self.in_flight = deque()
        self.received = {}
        self.unblock = lambda: False  # is called when nothing else can happen, and says whether it helped

    def add(self, job):
        self.received[job] = []
        self.scheduler.add(job)

    def cancel(self, job):
        self.scheduler.remove(job)
        received = self.received.pop(job)
        assert received == output_alone(job)[: len(received)]

    def turn(self, depth=3):
        while len(self.in_flight) < depth and (step := self.scheduler.next_step()):
            self.device.run(step)
            self.scheduler.launched(step)
            self.in_flight.append(step)
        if self.in_flight:
            step = self.in_flight.popleft()
            for job, update in self.scheduler.complete(step, self.device.results(step)):
                self.received[job] += update.tokens
                if update.finish:
                    assert self.received.pop(job) == output_alone(job)
        elif self.copier.under_way:
            self.copier.finish()
        else:
            assert not self.received or self.unblock(), "jobs are left, but nothing runs"

    def run(self, *jobs):
        """To the end of all work. Returns the tokens that each job found in the cache."""
        for job in jobs:
            self.add(job)
        for _ in range(100_000):
            if not (self.received or self.in_flight or self.copier.under_way):
                return [job.cached for job in jobs]
            self.turn()
        raise AssertionError("the work does not end")

    def positions(self, tier=Tier.DEVICE):
        return sorted(checkpoint.position for checkpoint in self.cache.tiers.tree if tier in checkpoint.places)

    def check_owners(self):
        """The holds on each block are those of its owners, and a block that may be written has only one."""
        scheduler, lanes = self.scheduler, list(self.scheduler.running.values())
        for _, source, _, _ in self.copier.under_way:
            if pool := self.cache.tiers.pools.get(source.tier):
                assert all(pool.holds[block] for block in source.pages + source.state), "a copy reads a free block"
        loading = [done for _, _, target, done in self.copier.under_way if target.tier is Tier.DEVICE]
        if len(loading) > sum(lane.table.is_loading for lane in lanes):
            return  # a cancelled lane's pages are the cache's for now, and known only to its callback
        assert sorted([lane.slot for lane in lanes] + scheduler._free_slots) == list(range(self.limits.lanes))
        in_lanes = [page for lane in lanes for page in lane.table.pages]
        assert len(set(in_lanes)) == self.limits.pages - scheduler.pages.spare <= self.limits.pages
        for tier, pool in (self.cache.tiers.pools if self.cache else {Tier.DEVICE: scheduler.pages.pool}).items():
            owners, private = Counter(), []
            for checkpoint in self.cache.tiers.tree if self.cache else ():
                assert checkpoint.places
                if place := checkpoint.places.get(tier):
                    owners.update(place.pages + place.state)
                    private += place.pages[len(checkpoint.path.keys) :] + place.state
            if tier is Tier.DEVICE:
                owners.update(in_lanes)
                private += [page for lane in lanes for page in lane.table.pages[lane.processed // 64 :]]
            assert all(owners[block] == 1 for block in private)
            if tier is Tier.DEVICE or all(target.tier is not tier for _, _, target, _ in self.copier.under_way):
                assert pool.holds == [owners[block] for block in range(pool.size)]
                assert pool.free == pool.size - len(owners)
