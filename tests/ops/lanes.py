"""The lanes on the host, and how tokens are drawn for them, in float64 and plain Python."""

import copy

import numpy as np
import pytest

from ninfer.backend.operands import IN_PROMPT, LANE, MAX_WIDTH, OUTPUT_RING, ROUND, Lanes

from .compare import assert_same_bits, poison
from .reference import random_bits

vocabularies = pytest.mark.parametrize("tokens", [1000, pytest.param(248_077, marks=pytest.mark.large)])

# Ten lanes that sample in different ways.
FILTERS = {
    "temperature": [1, 0.6, 0.7, 1.3, 2, 1, 1, 1e-4, 1, 0],
    "top_k": [0, 20, 20, 0, 700, 0, 1005, 0, 333, 0],
    "top_p": [1, 0.95, 0.8, 0.3, 1, 1, 0.9, 1, 0.5, 1],
    "min_p": [0, 0, 0, 0, 0, 0.4, 0.01, 0, 0, 0],
    "presence_penalty": [0, 0, 1.5, 0, -0.5, 0, 0.3, 0, 0, 0.7],
    "frequency_penalty": [0, 0, 0, 0.4, -0.2, 0, 0.3, 0, 0, 0.4],
}


class Slots:
    """What the ops keep for each slot. Fields are one value for all the used lanes, or one for each sequence."""

    def __init__(self, layout, tokens, *, history=200, counts=0, **fields):
        self.layout = layout
        defaults = {
            "processed": layout.starts,
            "known": [start + (1 if layout.width else rows) for start, rows in layout.spans],
            "limit": history - MAX_WIDTH,
            "seed": np.arange(len(layout.spans)),
            "temperature": 1,
            "top_p": 1,
        }
        self.lanes = np.zeros(layout.slot_count, LANE)
        for name, value in (defaults | fields).items():
            self.lanes[name][layout.slots] = value
        known = np.arange(history) < self.lanes["known"][:, None]
        self.histories = np.where(known, np.random.default_rng(1).integers(0, tokens, known.shape, np.int32), -1)
        self.counts = np.zeros((layout.slot_count, tokens), np.int32)
        self.counts[layout.slots] = counts
        self.biases = poison(self.counts.shape, np.float32)
        self.outputs = poison((layout.slot_count, OUTPUT_RING), np.int32)
        self.rounds = poison((layout.slot_count, OUTPUT_RING), ROUND)
        self.copy_lengths = poison((layout.slot_count,), np.int32)

    def copy(self):
        return copy.deepcopy(self)

    def on_device(self, rig):
        return Lanes(
            *(rig.variable(array.copy()) for array in (self.lanes, self.histories, self.counts)),
            *(rig.variable(array.copy(), mapped=True) for array in (self.outputs, self.rounds, self.copy_lengths)),
            rig.input(self.biases),
        )

    def check(self, lanes):
        """The device holds the same."""
        __tracebackhide__ = True
        order = f"; the sequences have slots {self.layout.slots}"
        assert_same_bits(f"histories [slot, position]{order}", lanes.histories.download(), self.histories)
        for kind, actual, expected in (
            ("lanes", lanes.lanes.download(), self.lanes),
            ("rounds", lanes.rounds.host_array(), self.rounds),
        ):
            for name in expected.dtype.names:
                assert_same_bits(f"`{name}` of the {kind}{order}", actual[name], expected[name])
        assert_same_bits(f"counts [slot, token]{order}", lanes.counts.download(), self.counts)
        assert_same_bits(f"outputs [slot, place]{order}", lanes.outputs.host_array(), self.outputs)
        assert_same_bits(f"copy lengths{order}", lanes.copy_lengths.host_array(), self.copy_lengths)

    def drafts(self, slot):
        known, drafted = self.lanes[slot][["known", "drafted"]].tolist()
        return self.histories[slot, known : known + drafted].tolist()

    def set_drafts(self, slot, drafts):
        lane = self.lanes[slot]
        self.histories[slot, lane["known"] : lane["known"] + len(drafts)] = drafts
        lane["drafted"] = len(drafts)

    def publish(self, slot, tokens, verified):
        lane = self.lanes[slot]
        if tokens:
            self.rounds[slot, lane["known"] % OUTPUT_RING] = len(tokens), verified, lane["copied"]
        for token in tokens:
            self.histories[slot, lane["known"]] = self.outputs[slot, lane["known"] % OUTPUT_RING] = token
            self.counts[slot, token] += 1
            lane["known"] += 1
        lane["drafted"] = lane["copied"] = 0

    def penalised(self, slot, logits, earlier=(), column_tokens=None):
        """`earlier` are tokens that count as generated too. Unused columns get -inf."""
        lane, counts = self.lanes[slot], self.counts[slot].copy()
        np.add.at(counts, list(earlier), 1)
        tokens = np.arange(len(logits)) if column_tokens is None else column_tokens
        seen, generated = counts[tokens] > 0, counts[tokens] % IN_PROMPT
        logits = logits.astype(np.float64) + (self.biases[slot, tokens] if lane["biased"] else 0)
        logits = logits / np.float64(lane["repetition_penalty"] or 1) ** (seen * np.sign(logits))
        penalties = (generated > 0) * lane["presence_penalty"] + generated * lane["frequency_penalty"]
        return np.where(tokens < 0, -np.inf, logits - penalties)

    def scores(self, slot, logits, earlier=(), column_tokens=None):
        """The logits over the temperature, with -inf for the columns that the lane's filters drop."""
        lane, scores = self.lanes[slot], self.penalised(slot, logits, earlier, column_tokens)
        if lane["temperature"] == 0:
            return scores
        scores = (scores - scores.max()) / lane["temperature"]
        ranked = np.sort(scores)[::-1]
        ranked = ranked[ranked >= ranked[: lane["top_k"] or None][-1]]
        mass = np.cumsum(np.exp(ranked))
        cut = ranked[np.searchsorted(mass, lane["top_p"] * mass[-1])] if lane["top_p"] < 1 else ranked[-1]
        return np.where((scores >= cut) & (np.exp(scores) >= lane["min_p"]), scores, -np.inf)

    def choose(self, slot, scores, tokens, distance):
        """The token that wins with the noise of position `known` + `distance`, or without noise if greedy."""
        lane, tokens, scores = self.lanes[slot], tokens[scores > -np.inf], scores[scores > -np.inf]
        bits = random_bits(lane["seed"], (int(lane["known"]) + distance << 32) + tokens.astype(np.int64))
        gumbel = -np.log(-np.log1p(-((bits >> 1) + 1.0) / 2**63))
        return int(tokens[np.argmax(scores + gumbel * (lane["temperature"] > 0))])

    def draw(self, slot, logits, distance=0, earlier=(), column_tokens=None):
        tokens = np.arange(len(logits)) if column_tokens is None else column_tokens
        return self.choose(slot, self.scores(slot, logits, earlier, column_tokens), tokens, distance)


def padded_logits(layout, logits):
    """The used rows, beside padding columns that would win if they were read, and above rows of NaN."""
    columns = logits.shape[-1]
    rows = logits.reshape(-1, columns)
    whole = np.full((layout.sequence_count * max(layout.width, 1), columns // 8 * 8 + 16), 1e30, np.float32)
    whole[: len(rows), :columns] = rows
    whole[len(rows) :] = np.nan
    return whole


def probabilities(scores):
    weights = np.exp(scores)
    return weights / weights.sum(axis=-1, keepdims=True)


def fits(seen, chances):
    """Pearson's test, at four deviations, that each row of counts comes from its row of probabilities."""
    expected = seen.sum(axis=-1, keepdims=True) * chances
    possible = expected > 0
    freedom = possible.sum() - possible.any(axis=-1).sum()
    chi_square = np.sum((seen - expected)[possible] ** 2 / expected[possible])
    return not seen[~possible].any() and chi_square < freedom + 4 * np.sqrt(2 * freedom)
