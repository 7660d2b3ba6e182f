"""Takes the luck out of comparing mixtures of experts.

Where two experts nearly tie, any rounding may pick the other, and the row's logits then change by far more than
rounding does. So the oracles are made to take the experts that the engine chose, and those choices are checked apart.
"""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from ninfer.backend.memory import Arena
from ninfer.backend.program import Program
from ninfer.models.layers import Mixture, row_stride


def set_apart(layer, step, buffers):
    """Gives the layer a buffer of its own, where what it chose outlasts the step."""
    if id(layer) not in buffers:
        arena = Arena(step.inner.arena.device)
        buffers[id(layer)] = arena.reserve((step.inner.shape[0], layer.inner_width), step.inner.dtype)
        arena.commit()
    return replace(step, inner=buffers[id(layer)])


@contextmanager
def watching_routers():
    """Yields the experts that are chosen meanwhile, as {(slot, position): [those of each layer]}."""
    choices, buffers = {}, {}
    record, run = Mixture.record, Program.run

    def record_apart(layer, step, state, next_norm):
        if step.inner.arena.live:
            step = set_apart(layer, step, buffers)
            vars(step.program).setdefault("routers", []).append((layer, step.batch.rows, step.inner))
        record(layer, step, state, next_norm)

    def run_and_read(program):
        run(program)
        chosen = defaultdict(list)
        for layer, rows, buffer in vars(program).get("routers", ()):
            count = len(layer.routed)
            logits = buffer.view((rows.shape[0], row_stride(count + 1)), np.float32).download()[:, :count]
            best = np.argsort(-logits, axis=1, kind="stable")[:, : layer.chosen]
            for (slot, position, *_), experts in zip(rows.download().tolist(), best, strict=True):
                chosen[slot, position].append(experts)
        choices.update(chosen)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mixture, "record", record_apart)
        patch.setattr(Program, "run", run_and_read)
        yield choices


@torch.no_grad()
def run_as_routed(model, texts, places, choices, inputs_of=None):
    """The logits at `places`; every token's router logits in every layer; and those of them that were chosen."""
    logits, offered, taken = [], [], []

    def reroute(router, inputs, outputs):
        experts = next(routes)
        offered.append(outputs[0].float())
        taken.append(offered[-1].gather(1, experts))
        return outputs[0], taken[-1].softmax(1).to(outputs[0].dtype), experts

    hooks = [layer.mlp.gate.register_forward_hook(reroute) for layer in model.get_decoder().layers]
    for slot, text in enumerate(texts):
        chosen = np.array([choices[slot, position] for position in range(len(text))])
        routes = iter(torch.tensor(chosen, device=model.device).unbind(1))
        inputs = inputs_of(text) if inputs_of else {"input_ids": torch.tensor([text], device=model.device)}
        logits.append(model(**inputs, use_cache=False).logits[0])
    for hook in hooks:
        hook.remove()
    logits = torch.stack([logits[text][position] for text, position in places]).float()
    return [tensor.cpu().numpy() for tensor in (logits, torch.cat(offered), torch.cat(taken))]


def assert_choices_are_fair(offered, taken, bf16_offered):
    """What the engine took in place of the oracle's own choice is as good, but for rounding."""
    shortfalls = np.sort(offered, axis=1)[:, -taken.shape[1]] - taken.min(axis=1)
    print(f"{np.mean(shortfalls > 0):.2%} of the choices differ, by at most {shortfalls.max():.4f} in a score")
    assert shortfalls.max() <= 2 * np.abs(bf16_offered - offered).max()
