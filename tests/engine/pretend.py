"""A device, a host and a disk without a model: a token depends on all that its slot's pages and state hold."""

import zlib

import numpy as np

from ninfer.cache.tree import Tier
from ninfer.engine.job import Job
from ninfer.engine.request import TokenRequest
from ninfer.engine.scheduler import Draw

PAGE = 64
TOKENS = 250
POISON = 255


def next_token(history):
    return zlib.crc32(bytes(history)) % TOKENS


def random_tokens(count, seed):
    return np.random.default_rng(seed).integers(TOKENS, size=count).tolist()


def job_for(prompt, max_tokens, context=10_000, stop=(), **fields):
    request = TokenRequest(prompt, max_tokens=max_tokens, stop_tokens=frozenset(stop), **fields)
    return Job.checked(request, print, TOKENS, context, reuse=True)


def output_alone(job):
    history, output = job.prompt.tolist(), []
    while len(output) < job.max_tokens and not job.stop_tokens.intersection(output):
        output.append(next_token(history + output))
    return output


class PretendDevice:
    """Runs a step as soon as it is queued, which is the worst case for results that are read late.

    A round accepts any number of its drafts, and spoils the places of the others. A slot's state is a checksum of its
    tokens, repeated over `state_blocks` blocks, which lacks the tokens of a wide round until it is settled.
    """

    def __init__(self, limits, chance, state_blocks=0):
        self.limits, self.chance = limits, chance
        self.pages = np.full((limits.blocks, PAGE), POISON, np.uint8)
        self.states = np.full((limits.lanes, state_blocks, PAGE), POISON, np.uint8)
        self.tables, self.unsettled = {}, {}
        self.histories, self.processed, self.final, self.stops = {}, {}, {}, {}
        self.ring = 3 * limits.width + 1  # short, so that collisions are likely
        self.outputs, self.produced = {}, {}
        self.rows_read = 0  # in prefills
        self.prefills = []

    def run(self, step):
        assert 0 < sum(rows for _, rows in step.spans) <= (len(step.spans) if step.decode else self.limits.chunk)
        for slot, job, start in step.admissions:
            self.histories[slot], self.processed[slot] = [*job.prompt.tolist(), *job.output], start
            self.tables[slot], self.final[slot], self.stops[slot] = [], job.final_length, job.device_stops
            self.unsettled[slot] = []
            if not start:
                self.states[slot] = 0
        for slot, first, pages in step.new_pages:
            self.tables[slot][first:] = pages
        self.prefills += [] if step.decode else [step]
        for index, (slot, rows) in enumerate(step.spans):
            assert self.processed[slot] or not step.decode, "a lane decodes before its first draw"
            self.rows_read += 0 if step.decode else rows
            self.settle(slot)
            if crossing := step.crossings.get(index):
                assert 0 < crossing.rows < rows and not step.decode
                self.cross(slot, crossing)
            for position in range(self.processed[slot], self.processed[slot] + rows + step.kind.width - 1):
                self.write(slot, position, POISON)
            history = self.histories[slot]
            first = len(history)
            for _ in range(self.chance.choice([1, step.kind.width, self.chance.randint(1, step.kind.width)])):
                if len(history) < self.final[slot]:
                    self.process(slot, rows)
            if step.kind.width == 1:
                self.settle(slot)
            if len(history) > first:
                self.produced[slot, first % self.ring] = len(history) - first
            assert len(history) <= self.limits.context

    def cross(self, slot, crossing):
        passed = bytes(self.histories[slot][self.processed[slot] :][: crossing.rows])
        for spare, block in zip(self.states[crossing.spare_slot], self.states[slot], strict=True):
            spare.view(np.uint32)[:] = zlib.crc32(passed, self.checksum(block, slot))

    def process(self, slot, rows):
        history, start, end = self.histories[slot], self.processed[slot], self.processed[slot] + rows
        for position in range(start, end):
            self.write(slot, position, history[position])
        self.unsettled[slot] += history[start:end]
        self.processed[slot] = end
        if end == len(history):
            seen = self.pages[self.tables[slot]].reshape(-1)[:end]
            assert all(self.checksum(block, slot) == zlib.crc32(bytes(seen)) for block in self.states[slot])
            history.append(next_token(seen))
            self.outputs[slot, end % self.ring] = history[-1]
            if history[-1] in self.stops[slot]:
                self.final[slot] = len(history)

    def checksum(self, block, slot):
        return zlib.crc32(bytes(self.unsettled[slot]), int(block.view(np.uint32)[0]))

    def settle(self, slot):
        for block in self.states[slot]:
            block.view(np.uint32)[:] = self.checksum(block, slot)
        self.unsettled[slot] = []

    def write(self, slot, position, token):
        self.pages[self.tables[slot][position // PAGE], position % PAGE] = token

    def results(self, step):
        return [self.draw(lane.slot, lane.job.length) for lane in step.draws]

    def draw(self, slot, first):
        positions = range(first, first + self.produced.get((slot, first % self.ring), 0))
        return Draw([self.outputs[slot, position % self.ring] for position in positions])


class PretendCopier:
    """A background copy spoils its target when it starts, and reads its source only when it is told to finish."""

    def __init__(self, device, host_blocks):
        self.device = device
        self.host = np.full((host_blocks, PAGE), POISON, np.uint8)
        self.disk = {}
        self.under_way = []

    def settle(self, slot):
        self.device.settle(slot)

    def copy(self, source, target):
        sources, targets, pages = self.blocks(None, source), self.blocks(None, target), len(source.pages)
        for index in [*range(pages, len(sources)), *range(pages)]:
            targets[index][:] = sources[index]

    def start(self, path, source, target, done):
        if target.tier is not Tier.DISK:
            for block in self.blocks(path, target):
                block[:] = POISON
        self.under_way.append((path, source, target, done))

    def finish(self, index=0, *, fails=False):
        path, source, target, done = self.under_way.pop(index)
        if fails or (source.tier is Tier.DISK and path.key not in self.disk):
            return done(None)
        blocks = self.blocks(path, source)
        if target.tier is Tier.DISK:
            self.disk[path.key] = np.array(blocks)
        else:
            for block, content in zip(self.blocks(path, target), blocks, strict=True):
                block[:] = content
        return done(len(blocks) * PAGE)

    def is_on_disk(self, path):
        return path.key in self.disk

    def note_use(self, path):
        pass

    def blocks(self, path, end):
        memory = self.disk[path.key] if end.tier is Tier.DISK else self.host if end.tier is Tier.HOST else None
        memory = self.device.pages if memory is None else memory
        state = self.device.states[end.state] if isinstance(end.state, int) else [memory[block] for block in end.state]
        return [*(memory[page] for page in end.pages), *state]
