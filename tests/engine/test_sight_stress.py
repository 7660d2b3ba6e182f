"""Random jobs with pictures on the pretend device, with a tiny pool and little memory for pixels."""

import random
import weakref
from concurrent.futures import Future

import numpy as np
import pytest

from ninfer.backend.vision_ops import Patching
from ninfer.cache.prefixes import Sizes
from ninfer.engine.job import Job
from ninfer.engine.pictures import Optics
from ninfer.engine.request import MediaItem, TokenRequest
from ninfer.engine.scheduler import Limits
from ninfer.engine.sight import Sight

from .pretend import TOKENS, random_tokens
from .rig import Rig

OPTICS = Optics(Patching(1, 2, (1.0,) * 3, (0.0,) * 3), picture_tokens=64, piece_tokens=24, pool_tokens=96)


class Decoder:
    """Finishes in any order, and has memory for one item's pixels. Those name their item and picture."""

    def __init__(self, chance):
        self.chance, self.asked, self.alive = chance, [], lambda: None

    def item(self, number, starts, columns):
        def pixels():
            self.asked.append((future := Future(), number, len(starts), columns))
            return future

        return MediaItem(bytes([number]), (len(starts), 2, 2 * columns), starts, pixels)

    def finish_one(self):
        self.asked = [entry for entry in self.asked if not entry[0].cancelled()]
        if self.alive() is not None or not self.asked:
            return False
        future, number, count, columns = self.asked.pop(self.chance.randrange(len(self.asked)))
        pixels = np.full((count, 1, 2, 2 * columns, 3), number, np.uint8)
        pixels[..., 1] = np.arange(count)[:, None, None, None]
        self.alive = weakref.ref(pixels)
        future.set_result(pixels)
        return True


class Pool:
    """Checks that each row of a prefill, and the one after its last, finds the feature that belongs there."""

    def __init__(self, run):
        self.run_text, self.rows, self.charts, self.expected, self.checked = run, {}, {}, {}, 0

    def run(self, step):
        if step.encoding:
            pixels, first = step.encoding
            features = [(*picture[0, 0, 0, :2], at) for picture in pixels for at in range(picture.shape[2] // 2)]
            self.rows |= enumerate(features, first + 1)
            assert max(self.rows) <= OPTICS.pool_tokens
            return
        for slot, job, start in step.admissions:
            self.charts[slot] = job, start
        shown = {slot: (job.pictures.chart.entries["feature"], positions) for slot, job, positions in step.charts}
        for slot, rows in () if step.decode else step.spans:
            job, start = self.charts[slot]
            for position in self.expected[job].keys() & range(start, start + rows + 1):
                features, positions = shown[slot]
                assert positions.start <= position < positions.stop
                assert self.rows[features[position]] == self.expected[job][position]
                self.checked += 1
            self.charts[slot] = job, start + rows
        self.run_text(step)


def random_job(chance, decoder, pool):
    prompt, media, expected = random_tokens(chance.choice([0, 5, 70]), chance.randrange(2)), [], {}
    for number in chance.choices(range(8), k=chance.randrange(5)):
        starts, (count, columns) = [], [(1, 60), (7, 5), (1, 9), (3, 30)][number % 4]
        for picture in range(count):
            starts.append(len(prompt))
            expected |= {len(prompt) + at: (number, picture, at) for at in range(columns)}
            prompt += [0] * columns + [1]
        media.append(decoder.item(number, starts, columns))
    request = TokenRequest([*prompt, 2], max_tokens=chance.choice([1, 150]), priority=chance.randrange(2), media=media)
    job = Job.checked(request, print, TOKENS, 640, reuse=True, optics=OPTICS)
    pool.expected[job] = expected
    return job


@pytest.mark.parametrize("seed", range(12))
def test_every_row_finds_its_feature_and_nothing_is_stuck_or_left(seed):
    chance, sight = random.Random(seed), Sight(OPTICS.pool_tokens, lambda: None, lambda *why: pytest.fail(str(why)))
    limits = Limits(lanes=3, context=640, pages=11, chunk=chance.choice([17, 200]), shared_chunk=11, cache_blocks=9)
    rig = Rig(limits, chance.choice([None, Sizes(0), Sizes(2, host=30)]), interval=50, seed=seed, sight=sight)
    decoder, pool = Decoder(chance), Pool(rig.device.run)
    rig.device.run, rig.unblock = pool.run, decoder.finish_one
    for _ in range(40):
        rig.add(random_job(chance, decoder, pool))
        for _ in range(chance.randrange(30)):
            rig.turn()
            if chance.random() < 0.3:
                decoder.finish_one()
        if rig.received and chance.random() < 0.2:
            rig.cancel(chance.choice(list(rig.received)))
    rig.run()
    assert pool.checked > 1000 and not decoder.finish_one() and decoder.alive() is None
    assert sight._features.add("all", OPTICS.pool_tokens)
