"""Takes the luck out of comparing sparse attention, as routing.py does for experts.

transformers' indexer still computes every score, but is made to take the blocks that the engine selected.
"""

from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from ninfer.backend import index_ops
from ninfer.backend.program import Program
from ninfer.models.sparse_attention import SparseAttention

from .routing import assert_choices_are_fair, set_apart

BLOCK = 4


@contextmanager
def watching_indexers():
    """Yields the blocks that are selected meanwhile, as a {(slot, position): blocks} for each layer that has run."""
    selections, buffers = defaultdict(dict), {}
    record, index, run = SparseAttention.record, index_ops.index, Program.run

    def record_apart(layer, step, state, next_norm):
        record(layer, set_apart(layer, step, buffers) if step.inner.arena.live else step, state, next_norm)

    def index_and_note(program, batch, projected, heads, pages, ring, selected, **options):
        if selected:
            vars(program).setdefault("indexers", {})[id(heads)] = batch.rows, selected
        index(program, batch, projected, heads, pages, ring, selected, **options)

    def run_and_read(program):
        run(program)
        for layer, (rows, selected) in vars(program).get("indexers", {}).items():
            for (slot, position, *_), blocks in zip(rows.download().tolist(), selected.download(), strict=True):
                selections[layer][slot, position] = blocks[: (position + 1) // BLOCK]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SparseAttention, "record", record_apart)
        patch.setattr(index_ops, "index", index_and_note)
        patch.setattr(Program, "run", run_and_read)
        yield selections.values()


def in_turn(layers, slot, length):
    """One text's selections, in the order that transformers makes them. Its own stands for any that was not seen."""
    return [layer.get((slot, position)) for layer in layers for position in range(BLOCK - 1, length)]


class Selector:
    """Stands in for the indexers' `topk`, and keeps the scores of the queries that had a choice."""

    def __init__(self):
        self.offered, self.taken = [], []

    @contextmanager
    def following(self, selections):
        selections, topk = iter(selections), torch.Tensor.topk

        def select(scores, count, dim):
            blocks = next(selections)
            if blocks is None:
                return topk(scores, count, dim)
            assert len(blocks) == count and blocks[0] >= 0 and blocks[-1] < len(scores) and (np.diff(blocks) > 0).all()
            indices = torch.from_numpy(blocks).to(scores.device).long()
            if len(scores) > count:
                self.offered.append(scores)
                self.taken.append(scores[indices])
            return SimpleNamespace(indices=indices)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "topk", select)
            yield
        assert not list(selections), "the oracle made fewer selections than the engine"

    def assert_fair(self, bf16):
        """No score is negative, so padding with zeros changes no cut."""
        rows = self.offered, self.taken, bf16.offered
        assert_choices_are_fair(*(pad_sequence(each, batch_first=True).cpu().numpy() for each in rows))
