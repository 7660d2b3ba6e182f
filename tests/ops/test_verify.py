"""The sampler with drafts: what it accepts, and that drafts never change what is sampled."""

import itertools

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import OUTPUT_RING, Logits

from .lanes import FILTERS, Slots, fits, padded_logits, probabilities, vocabularies
from .layout import Layout
from .reference import normal

WIDTHS = [2, 4, 8, 16]


def give_drafts(slots, logits, right, drafted):
    """Each lane gets `drafted` drafts, of which only the one after the first `right` is not what its row will draw."""
    for slot, rows, wrong, count in zip(slots.layout.slots, logits, right, drafted, strict=True):
        drafts = []
        for j, row in enumerate(itertools.islice(itertools.cycle(rows), count)):
            drafts.append((slots.draw(slot, row, j, drafts) + (j == wrong)) % len(row))
        slots.set_drafts(slot, drafts)


def check_round(rig, slots, logits):
    """Returns each sequence's new tokens. `logits` is [sequence, row, token]."""
    layout, expected, produced = slots.layout, slots.copy(), []
    for slot, rows in zip(layout.slots, logits, strict=True):
        lane, drafts, kept = expected.lanes[slot], slots.drafts(slot)[: layout.width - 1], []
        while kept == drafts[: len(kept)] and lane["known"] + len(kept) < lane["limit"]:
            kept.append(slots.draw(slot, rows[len(kept)], len(kept), kept))
            if kept[-1] in lane["stops"][: lane["stop_count"]]:
                lane["limit"] = lane["known"] + len(kept)
        expected.publish(slot, kept, verified=len(drafts))
        lane["processed"] += len(kept)
        lane["unsettled"] = len(kept) if layout.width > 1 else 0
        produced.append(kept)
    lanes, batch, values = slots.on_device(rig), rig.batch(layout), rig.input(padded_logits(layout, logits))
    for _ in rig.runs(lambda program: ops.sample(program, batch, values, lanes)):
        expected.check(lanes)
    return produced


def random_round(rng, count, width, tokens=1000, **fields):
    """The lanes start just short of the end of the output ring, so that most rounds wrap."""
    layout = Layout.decode([OUTPUT_RING - 1 - index % 5 for index in range(count)], width, unused=1)
    logits = normal(rng, count, width, tokens, deviation=3, dtype=np.float32)
    return Slots(layout, tokens, unsettled=3, copied=np.arange(count) % 2, **fields), logits


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_every_accepted_length(rig, rng, width, temperature):
    slots, logits = random_round(rng, width, width, temperature=temperature, top_k=20)
    give_drafts(slots, logits, right=range(width), drafted=[width - 1] * width)
    assert [len(kept) for kept in check_round(rig, slots, logits)] == list(range(1, width + 1))


@pytest.mark.parametrize("width", [1, *WIDTHS])
def test_fewer_or_more_drafts_than_rows(rig, rng, width):
    """The history holds 15 right drafts, whatever the lane says, and the rows past the lane's last one are NaN."""
    slots, logits = random_round(rng, 16, width)
    give_drafts(slots, logits, right=[15] * 16, drafted=[15] * 16)
    slots.lanes["drafted"][slots.layout.slots] = np.arange(16)
    logits[np.arange(16)[:, None] < np.arange(width)] = np.nan
    assert [len(kept) for kept in check_round(rig, slots, logits)] == [min(count + 1, width) for count in range(16)]


@pytest.mark.parametrize("width", [1, 4, 16])
def test_a_limit_cuts_an_accepted_run(rig, rng, width):
    room = np.arange(width + 2)
    slots, logits = random_round(rng, len(room), width)
    slots.lanes["limit"][slots.layout.slots] = slots.lanes["known"][slots.layout.slots] + room
    give_drafts(slots, logits, right=[width] * len(room), drafted=[width - 1] * len(room))
    assert [len(kept) for kept in check_round(rig, slots, logits)] == np.minimum(room, width).tolist()


@pytest.mark.parametrize("width", [1, 8])
def test_a_stop_token_cuts_an_accepted_run_and_ends_the_lane(rig, width):
    """Row j draws 10 + j. Stops count only as far as `stop_count`, and only if their row is kept."""
    stops = [[10, 0, 0, 0], [1, 2, 3, 13], [17, 0, 0, 0], [1, 10, 11, 12], [15, 0, 0, 0], [14, 12, 0, 0]]
    slots = Slots(Layout.decode([60] * 6, width), 1000, temperature=0, stops=stops, stop_count=[1, 4, 1, 1, 1, 2])
    logits = np.tile(np.eye(width, 1000, 10, np.float32), (6, 1, 1))
    give_drafts(slots, logits, right=[7, 7, 7, 7, 1, 7], drafted=[width - 1] * 6)
    assert [len(kept) for kept in check_round(rig, slots, logits)] == np.minimum([1, 4, 8, 8, 2, 3], width).tolist()


def test_penalties_count_earlier_drafts(rig):
    penalties = {"presence_penalty": [2.5, 0, 0], "frequency_penalty": [0, 0.7, 0.7]}
    slots = Slots(Layout.decode([9, 9, 9], width=6), 1000, temperature=0, **penalties)
    slots.counts[slots.layout.slots[2], 5] = 2
    logits = np.zeros((3, 6, 1000), np.float32)
    logits[..., [5, 999, 7]] = 10, 9, 8
    wanted = [[5, 999, 7, 5, 5, 5], [5, 5, 999, 5, 999, 7], [999, 5, 999, 7, 5, 999]]
    for slot, tokens in zip(slots.layout.slots, wanted, strict=True):
        slots.set_drafts(slot, tokens[:-1])
    assert check_round(rig, slots, logits) == wanted


@vocabularies
def test_each_row_is_drawn_with_its_lanes_options(rig, rng, tokens):
    slots, logits = random_round(rng, 10, 3, tokens, counts=rng.integers(0, 2, (10, tokens)), **FILTERS)
    logits[:, 1:] = logits[:, :1]  # so that rows compete for the same tokens, and the drafts' penalties matter
    give_drafts(slots, logits, right=[2] * 10, drafted=[2] * 10)
    assert [len(kept) for kept in check_round(rig, slots, logits)] == [3] * 10


def generate(rig, model, widths, guess):
    """Runs ten lanes to their limits, and returns their tokens, as the host reads them from the rings.

    `model` has the logits that follow each token. `guess(sequence, position)` gives a draft.
    """
    layouts = {width: Layout.decode(range(10), width, unused=2) for width in widths}
    slots = Slots(layouts[widths[0]], len(model), limit=140 + np.arange(10), **FILTERS)
    lanes, used = slots.on_device(rig), slots.layout.slots

    def prepare(layout):
        logits = rig.variable(padded_logits(layout, model[:0]))
        return logits, rig.program(lambda program: ops.sample(program, rig.batch(layout), logits, lanes), capture=True)

    steps = {width: prepare(layout) for width, layout in layouts.items()}
    texts = [slots.histories[slot, : slots.lanes["known"][slot]].tolist() for slot in used]
    for width in itertools.islice(itertools.cycle(widths), 150):
        for index, slot in enumerate(used):
            slots.set_drafts(slot, [guess(index, len(texts[index]) + j) for j in range(width - 1)])
        rows = [[text[-1], *slots.drafts(slot)] for text, slot in zip(texts, used, strict=True)]
        logits, program = steps[width]
        logits.upload(padded_logits(layouts[width], model[rows]))
        lanes.lanes.upload(slots.lanes)
        lanes.histories.upload(slots.histories)
        program.run()
        slots.lanes, slots.histories = lanes.lanes.download(), lanes.histories.download()
        for text, slot in zip(texts, used, strict=True):
            if len(text) < slots.lanes["limit"][slot]:
                places = len(text) + np.arange(lanes.rounds.host_array()["produced"][slot, len(text) % OUTPUT_RING])
                text += lanes.outputs.host_array()[slot, places % OUTPUT_RING].tolist()
        if (slots.lanes["known"] == slots.lanes["limit"]).all():
            break
    assert [len(text) for text in texts] == slots.lanes["limit"][used].tolist()
    return texts


def test_rounds_with_any_drafts_give_the_tokens_of_plain_sampling(rig, rng):
    model = normal(rng, 50, 50, deviation=2, dtype=np.float32)
    plain = generate(rig, model, [1], guess=None)

    def guess(index, position):
        return plain[index][position] if position < len(plain[index]) and rng.random() < 0.85 else rng.integers(50)

    assert generate(rig, model, [4, 16, 1, 2, 8, 3], guess) == plain


class Trials:
    """Rounds of two drafts from NinferDraft, on 64 lanes at once, each with a seed of its own."""

    def __init__(self, rig, drafter_logits, **options):
        self.layout = Layout.decode([0] * 64, width=3)
        self.slots = Slots(self.layout, drafter_logits.shape[1], history=20, **options)
        self.lanes, batch = self.slots.on_device(rig), rig.batch(self.layout)
        values = padded_logits(self.layout, np.tile(drafter_logits[[0, 0, 1]], (64, 1)))
        drafter, self.logits = Logits(rig.input(values)), rig.variable(values)
        self.draft = rig.program(lambda program: ops.draft(program, batch, drafter, self.lanes, skipped_rows=1))
        self.verify = rig.program(lambda program: ops.sample(program, batch, self.logits, self.lanes))

    def chances(self, logits):
        return probabilities(self.slots.scores(self.layout.slots[0], logits))

    def run(self, batches, first_logits, second_logits):
        """Returns [trial, 2] drafts and tokens, and how many each round produced. `second_logits` is by first token."""
        used, results = self.layout.slots, []
        for index in range(batches):
            self.slots.lanes["seed"][used] = 64 * index + np.arange(64)
            self.lanes.lanes.upload(self.slots.lanes)
            self.draft.run()
            drafts = self.lanes.histories.download()[used, 1:3]
            rows = np.stack(np.broadcast_arrays(first_logits, second_logits[drafts[:, 0]], 0), axis=1)
            self.logits.upload(padded_logits(self.layout, rows))
            self.verify.run()
            results.append((drafts, self.lanes.histories.download()[used, 1:3], self.lanes.lanes.download()[used]))
        drafts, tokens, lanes = map(np.concatenate, zip(*results, strict=True))
        return drafts, tokens, lanes["known"] - 1


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_k": 6, "top_p": 0.9}], ids=["plain", "filtered"])
@pytest.mark.large
def test_the_distribution_is_the_targets_and_broken_rules_are_caught(rig, rng, options):
    first, second = normal(rng, 8, dtype=np.float32), normal(rng, 8, 8, deviation=0.7, dtype=np.float32)
    trials = Trials(rig, np.stack([first, second.mean(axis=0)]) + normal(rng, 2, 8, dtype=np.float32), **options)
    drafts, tokens, produced = trials.run(100, first, second)
    first_chances, second_chances = trials.chances(first), np.array([trials.chances(row) for row in second])

    def first_fits(tokens):
        return fits(np.bincount(tokens, minlength=8), first_chances)

    def second_fits(pairs):
        return fits(np.bincount(pairs @ [8, 1], minlength=64).reshape(8, 8), second_chances)

    accepted = produced > 1
    assert 0.3 < accepted.mean() < 0.9, "both ways to a token must be common"
    assert first_fits(tokens[:, 0])
    assert second_fits(tokens[accepted])

    assert not first_fits(drafts[:, 0]), "keeping every draft went unnoticed"
    assert not second_fits(drafts[accepted]), "keeping every second draft went unnoticed"
    redrawn = np.where(accepted, tokens[:, 0], rng.choice(8, len(tokens), p=first_chances))
    assert not first_fits(redrawn), "drawing afresh after a rejection went unnoticed"


@pytest.mark.parametrize("error", [0, 0.5, 2])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}], ids=["plain", "filtered"])
@pytest.mark.large
def test_acceptance_is_close_to_the_optimum(rig, rng, options, error):
    target = -1.5 * np.log1p(np.arange(100, dtype=np.float32))
    drafter = target + normal(rng, 100, deviation=error, dtype=np.float32)
    trials = Trials(rig, np.stack([drafter, drafter]), **options)
    _, _, produced = trials.run(30, target, np.zeros((100, 100)))
    rate, distance = np.mean(produced > 1), abs(trials.chances(target) - trials.chances(drafter)).sum() / 2
    # Shared Gumbel noise agrees at least this often, and no exact rule more often than sum(min(p, q)).
    least, most = (1 - distance) / (1 + distance), 1 - distance
    chance_error = 4 * np.sqrt(rate * (1 - rate) / len(produced))
    assert least - chance_error <= rate <= most + chance_error
