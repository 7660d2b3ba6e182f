"""How often each expert will be chosen next, from how often it was, and how long ago.

Each expert has a moving average of its uses for each of a few half-lives. How much each of those says about the future
depends on the model and the work, so their mixture is fitted to the routing itself, by least squares. Where routing is
uniform they say nothing, their weights vanish, and every expert gets the same forecast.

The sums use einsum, because a matrix product would wake BLAS's threads beside the expert workers.
"""

import operator

import numpy as np
from numpy.typing import ArrayLike, NDArray

_HALF_LIVES = (8, 40, 200, 1000)  # in tokens
_FIRST_WEIGHTS = (0.05, 0.25, 0.35, 0.35)
_MOST_TOKENS = 96  # that one observation counts as, so that a prefill warms the averages without replacing them
_PRIOR_TOKENS = 32  # of uniform routing, which is all that is assumed at the start
_HORIZON = 16  # tokens, after which a forecast is compared with what came
_EVIDENCE_KEPT = 0.9  # at each comparison
_SWEEPS = 16


class Forecast:
    def __init__(self, layers: int, expert_count: int, chosen: int) -> None:
        self._chosen = chosen
        self._mean = chosen / expert_count
        self.rates = np.full(layers * expert_count, self._mean, np.float32)  # uses for each token, by number
        self._tokens_seen = np.full((layers, 1), _PRIOR_TOKENS, np.float32)
        # Everything below is less the mean.
        self._averages = np.zeros((len(_HALF_LIVES), layers, expert_count), np.float32)
        self._flat_averages = self._averages.reshape(len(_HALF_LIVES), -1)
        self._mixture = _Mixture()
        self._begin_trial()

    def observe(self, counts: ArrayLike) -> None:
        uses = np.asarray(counts, np.float32).reshape(self._averages.shape[1:])
        tokens = uses.sum(axis=1, keepdims=True) / self._chosen  # of each layer, since a step may be under way
        if not tokens.any():
            return
        surplus = uses / np.maximum(tokens, 1e-6) - self._mean
        tokens = np.minimum(tokens, _MOST_TOKENS)
        self._tokens_seen += tokens
        least_step = tokens / self._tokens_seen  # a young average is a plain mean
        for average, half_life in zip(self._averages, _HALF_LIVES, strict=True):
            step = np.maximum(1 - np.exp2(-np.minimum(tokens / half_life, 1)), least_step)
            average += (surplus - average) * step

        self._trial_uses += (surplus * tokens).reshape(-1)
        self._trial_tokens += float(tokens.mean())
        if trial_ends := self._trial_tokens >= self._trial_length:
            self._mixture.fit(self._trial_averages, self._trial_uses / self._trial_tokens, self._trial_importance)
        self.rates = np.maximum(self._mixture.of(self._flat_averages) + self._mean, 0)
        if trial_ends:
            self._begin_trial()

    def _begin_trial(self) -> None:
        self._trial_averages = self._flat_averages.copy()
        # Errors count in proportion. Otherwise the few favourites would decide the fit, and they are cached anyway.
        self._trial_importance = 1 / np.square(self.rates + self._mean)
        self._trial_uses = np.zeros_like(self.rates)
        self._trial_tokens = 0.0
        # The first are short, since the weights are a guess until then.
        self._trial_length = min(float(self._tokens_seen.mean()) - _PRIOR_TOKENS, _HORIZON)


class _Mixture:
    """Least squares with no weight below zero, over evidence that fades."""

    def __init__(self) -> None:
        self._weights = list(_FIRST_WEIGHTS)
        self._gram = np.zeros((len(_FIRST_WEIGHTS),) * 2)
        self._moments = np.zeros(len(_FIRST_WEIGHTS))

    def of(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        mixed: NDArray[np.float32] = np.einsum("k,kn->n", np.array(self._weights, np.float32), inputs)
        return mixed

    def fit(self, inputs: NDArray[np.float32], outcome: NDArray[np.float32], importance: NDArray[np.float32]) -> None:
        weighted = inputs * importance
        self._gram = _EVIDENCE_KEPT * self._gram + np.einsum("kn,jn->kj", weighted, inputs)
        self._moments = _EVIDENCE_KEPT * self._moments + np.einsum("kn,n->k", weighted, outcome)
        weights, gram, moments = self._weights, self._gram.tolist(), self._moments.tolist()
        for _ in range(_SWEEPS):  # of coordinate descent, from the weights so far
            for k, row in enumerate(gram):
                if row[k] > 0:
                    weights[k] = max(weights[k] + (moments[k] - sum(map(operator.mul, row, weights))) / row[k], 0.0)
