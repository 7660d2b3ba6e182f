"""Log-probabilities of given tokens, and the divergence from a reference's predictions."""

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.operands import TOKEN_SCORE

from .compare import assert_same_bits, assert_within
from .lanes import padded_logits
from .layout import Layout
from .reference import normal


def log_softmax(logits):
    logits = np.nan_to_num(logits.astype(np.float64), nan=-1e30, neginf=-1e30)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def check_scores(rig, logits, reference, tokens):
    rows, count = logits.shape
    layout, scores = Layout.decode([0] * rows), rig.output((rows,), TOKEN_SCORE)
    own, other = (
        None if values is None else rig.input(padded_logits(layout, values)) for values in (logits, reference)
    )
    wanted = rig.input(tokens, np.int32)
    for _ in rig.runs(lambda program: ops.score(program, own, wanted, scores, count, other)):
        found = scores.download()
        for prefix, values in (("", logits), ("reference_", reference)):
            logprobs = np.zeros_like(logits) if values is None else log_softmax(values)
            expected = logprobs[np.arange(rows), tokens]
            assert_within(f"{prefix}logprob", found[f"{prefix}logprob"], expected, 1e-5 + 1e-6 * abs(expected))
            assert_same_bits(f"{prefix}best", found[f"{prefix}best"], logprobs.argmax(axis=1))
        divergence = (np.exp(logprobs) * (logprobs - log_softmax(logits))).sum(axis=1) * (reference is not None)
        assert_within("divergence", found["divergence"], divergence, 1e-5 * (1 + divergence))


@pytest.mark.parametrize("compared", [False, True], ids=["alone", "compared"])
@pytest.mark.parametrize(
    ("rows", "count"), [(1, 1), (70, 13), (5, 4099), pytest.param(4, 248_077, marks=pytest.mark.large)]
)
def test_scores_match_a_log_softmax(rig, rng, rows, count, compared):
    logits, noise = normal(rng, 2, rows, count, deviation=3, dtype=np.float32)
    reference = logits + noise * np.linspace(0, 1, rows, dtype=np.float32)[:, None] ** 4
    check_scores(rig, logits, reference if compared else None, np.linspace(count - 1, 0, rows).astype(int))


def test_ties_offsets_and_logits_that_are_not_numbers(rig, rng):
    logits, reference = normal(rng, 2, 6, 3000, dtype=np.float32)
    logits[0, [2999, 1030, 77]] = reference[0, [2000, 2001]] = 9
    logits[1] += 500
    reference[1] -= 500
    logits[2, ::2] = reference[2, ::2] = -np.inf
    logits[3, 5] = reference[3, :9] = np.nan
    logits[4] = reference[4] = np.nan
    logits[5] = 0
    check_scores(rig, logits, reference, [77, 1, 3, 5, 9, 2999])
