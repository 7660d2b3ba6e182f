"""Runs the engine's own programs over given tokens, and keeps the logits."""

import itertools

import numpy as np

from ninfer.cache.pool import pages_for
from ninfer.engine.job import Job
from ninfer.engine.options import EngineOptions
from ninfer.engine.request import Sampling
from ninfer.engine.runner import Runner
from ninfer.engine.scheduler import Step
from ninfer.engine.startup import load_model, open_device
from ninfer.weights.source import open_source


def forced_logits(model, texts, *, chunks, decoded, **options):
    """The logits after each step, by (text, position).

    The texts are prefilled together, in steps of the sizes that `chunks` cycles through, and then their last `decoded`
    tokens are decoded together. Their pages are scattered over the pool.
    """
    context = max(map(len, texts)) + 1
    options = EngineOptions(max_concurrency=len(texts), max_context=context, prefill_chunk=max(chunks), **options)
    with open_device(options) as device:
        _, workspace = load_model(device, open_source(str(model)), options)
        runner = Runner(workspace, capture=True)
        pages = np.random.default_rng(0).permutation(workspace.limits.pages).reshape(len(texts), -1)
        steps = list(_steps([len(text) - decoded for text in texts], chunks, decoded))
        for slot, text in enumerate(texts):
            # With one more token in the history than is ever read, nothing is drawn.
            steps[0].admissions.append((slot, Job(np.array([*text, 0], np.int32), Sampling(), 1, frozenset(), print)))
            steps[0].new_pages.append((slot, 0, pages[slot, : pages_for(len(text))].tolist()))

        logits, processed = {}, [0] * len(texts)
        for step in steps:
            runner.launch(step)
            runner.collect()
            for (slot, rows), row in zip(step.spans, workspace.activations.logits.download(), strict=False):
                processed[slot] += rows
                logits[slot, processed[slot] - 1] = row[: workspace.model.head.outputs]
        assert processed == [len(text) for text in texts]
        return logits


def _steps(unread, chunks, decoded):
    sizes = itertools.cycle(chunks)
    while any(unread):
        step, room = Step(decode=False), next(sizes)
        for slot in range(len(unread)):
            if rows := min(unread[slot], room):
                step.spans.append((slot, rows))
                unread[slot] -= rows
                room -= rows
        yield step
    for _ in range(decoded):
        yield Step(decode=True, spans=[(slot, 1) for slot in reversed(range(len(unread)))])
