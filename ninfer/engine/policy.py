"""Chooses the kind of each decode round. There is no I/O here."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from ..models.speculation import LEAST_MATCH_ALONE, LEAST_MATCH_BESIDE_DRAFTER
from .costs import RoundCosts
from .lane import Lane
from .scheduler import PLAIN, Limits, RoundKind
from .shapes import Shape, decode_shape, decode_shapes, offered_kinds

_MEMORY = 0.92  # what is left of a round's evidence after the next round
_FIRST_RATE, _FIRST_WEIGHT = 0.7, 2.0
_BORROWED_WEIGHT = 1.5
# The share of the time that probes may add. It halves with each one that fails.
_MOST_PROBING, _LEAST_PROBING = 0.04, 0.005


class Acceptance:
    """For each position, the running chance that its draft is accepted once those before it are."""

    def __init__(self, positions: int) -> None:
        self._rates = [_FIRST_RATE] * positions
        self._weights = [_FIRST_WEIGHT] + [0.0] * (positions - 1)

    def age(self) -> None:
        self._weights = [weight * _MEMORY for weight in self._weights]

    def observe(self, drafted: int, accepted: int) -> None:
        for position in range(min(accepted + 1, drafted)):
            self._weights[position] += 1
            self._rates[position] += ((position < accepted) - self._rates[position]) / self._weights[position]

    def expected(self) -> list[float]:
        """How many of 0, 1, 2... drafts will be accepted. A position with little evidence follows the one before."""
        chances = self._rates[:1]
        for rate, weight in zip(self._rates[1:], self._weights[1:], strict=True):
            chances.append((weight * rate + _BORROWED_WEIGHT * chances[-1]) / (weight + _BORROWED_WEIGHT))
        return list(accumulate(accumulate(chances, mul), initial=0.0))


class AdaptivePolicy:
    """Takes the kind with the most expected tokens a second. While that is the plain step, nothing is learned about
    drafts, so it tries the cheapest other kind now and then."""

    def __init__(self, limits: Limits, measured: Mapping[Shape, float], *, fickle: bool = False) -> None:
        """The last two are as in RoundCosts."""
        self._shapes = {
            lanes: {kind: decode_shape(limits, lanes, kind) for kind in offered_kinds(limits, lanes)}
            for lanes in range(1, limits.lanes + 1)
        }
        self._costs = RoundCosts(decode_shapes(limits), measured, fickle=fickle)
        self._positions = limits.width - 1
        self._least_match = (
            LEAST_MATCH_BESIDE_DRAFTER if any(kind.drafts for kind in limits.kinds) else LEAST_MATCH_ALONE
        )
        self._acceptances: WeakKeyDictionary[Lane, tuple[Acceptance, Acceptance]] = WeakKeyDictionary()
        self._in_flight: deque[tuple[RoundKind, Sequence[Lane], list[bool]]] = deque()
        self._previous_lanes: Sequence[Lane] = ()
        self._probing_share = _MOST_PROBING
        self._plain_rounds = 0  # in a row

    def choose(self, lanes: Sequence[Lane]) -> RoundKind:
        copying = [lane.copy_length >= self._least_match for lane in lanes]
        outlooks = [
            (self._acceptance(lane)[copies].expected(), copies) for lane, copies in zip(lanes, copying, strict=True)
        ]
        costs = {kind: self._costs[shape] for kind, shape in self._shapes[len(lanes)].items()}

        def rate(kind: RoundKind) -> float:
            accepted = sum(expected[kind.width - 1] for expected, copies in outlooks if copies or kind.drafts)
            return (len(lanes) + accepted) / costs[kind]

        # Without a match, a round of copies is a plain step with idle rows, and teaches nothing.
        useful = [kind for kind in costs if kind.drafts or (kind.width > 1 and any(copying))]
        kind = max([PLAIN, *useful], key=rate)
        if kind != PLAIN and self._costs.wants_check(self._shapes[len(lanes)][kind]):
            kind = PLAIN
        elif kind == PLAIN and useful:
            informative = [kind for kind in useful if kind.drafts and not all(copying)] or useful
            probe = min(informative, key=costs.__getitem__)
            if self._plain_rounds * self._probing_share >= costs[probe] - 1:
                kind = probe
                self._probing_share = max(self._probing_share / 2, _LEAST_PROBING)
        self._plain_rounds = self._plain_rounds + 1 if kind == PLAIN else 0
        self._in_flight.append((kind, lanes, copying))
        return kind

    def learn(self, produced: Sequence[int], seconds: float) -> None:
        kind, lanes, copying = self._in_flight.popleft()
        self._costs.observe(self._shapes[len(lanes)][kind], seconds, same_lanes=lanes == self._previous_lanes)
        self._previous_lanes = lanes
        for lane, copies, tokens in zip(lanes, copying, produced, strict=True):
            acceptances = self._acceptance(lane)
            for acceptance in acceptances:
                acceptance.age()
            # A match that had ended by the time of the round counts against copies: it is what acting on it yields.
            if copies or kind.drafts:
                acceptances[copies].observe(kind.width - 1, tokens - 1)
        if 2 * sum(tokens > 1 for tokens in produced) >= len(lanes):
            self._probing_share = _MOST_PROBING

    def _acceptance(self, lane: Lane) -> tuple[Acceptance, Acceptance]:
        """Of the drafter's drafts, and of copies."""
        if lane not in self._acceptances:
            self._acceptances[lane] = Acceptance(self._positions), Acceptance(self._positions)
        return self._acceptances[lane]
