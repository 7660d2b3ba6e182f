"""Gives a random model favourite experts, as text gives a real one, so that a cache of them has a chosen hit rate.

Only the routers' weights change. The engine caches, misses and counts as it always does.
"""

import logging
from dataclasses import dataclass, fields, replace

import numpy as np

from ..engine.options import EngineOptions
from ..engine.startup import plan_only
from ..errors import RequestError
from ..models.config import Config
from ..weights.matrices import MatrixSource, Noise, Run, Stacked
from ..weights.random_model import RandomCheckpoint
from ..weights.source import Source

log = logging.getLogger("ninfer")

_TOKENS = 2048  # that stand for all
_HALVINGS = 12


@dataclass(frozen=True, kw_only=True)
class _SkewedCheckpoint(RandomCheckpoint):
    favoured: int  # the first of each layer, which are also those that the cache starts with
    damping: float  # of the others' logits

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource | Stacked:
        noise = super().matrix(module, outputs, inputs)
        if not module.endswith("mlp.gate"):
            return noise
        assert isinstance(noise, Noise), "routers are never quantized"
        damped = replace(noise, deviation=noise.deviation * self.damping)
        return Stacked((Run(noise, 0, self.favoured), Run(damped, self.favoured, outputs)))


def skew_routing(source: Source, options: EngineOptions, hit_rate: float) -> Source:
    """For the cache that these options give."""
    checkpoint = source.open_checkpoint() if source.path is None else None
    if not isinstance(checkpoint, RandomCheckpoint):
        raise RequestError("--hit-rate changes the routers' weights, so it is only for random: models")
    plan = plan_only(source, options).experts
    if not plan or not plan.store:
        raise RequestError("--hit-rate needs offloaded experts: give a mixture a --vram-budget or an --expert-cache")
    count, favoured = plan.store.expert_count, plan.cached // len(plan.store.expert_bytes)
    chosen = Config.of_text_model(source.config).size("num_experts_per_tok")
    least, most = (favoured_share(count, favoured, chosen, damping) for damping in (1, 0))
    if hit_rate <= least or not favoured:
        if hit_rate != least:
            log.warning("--hit-rate has no effect: even routing gives %.1f%% with this cache", 100 * favoured / count)
        return source
    if hit_rate > most:
        log.warning("--hit-rate cannot be met: a cache this small allows about %.1f%%", 100 * most)
    damping = damping_for(count, favoured, chosen, hit_rate)
    own = {field.name: getattr(checkpoint, field.name) for field in fields(checkpoint)}
    skewed = _SkewedCheckpoint(**own, favoured=favoured, damping=damping)
    # A random model's name is its fingerprint.
    name = f"{source.name} with {favoured} of {count} experts favoured {1 / damping:.3f} to 1"
    return replace(source, name=name, open_checkpoint=lambda: skewed)


def favoured_share(count: int, favoured: int, chosen: int, damping: float) -> float:
    """Of the choices, if logits are independent and normal."""
    logits = np.random.default_rng(0).standard_normal((_TOKENS, count), np.float32)
    logits[:, favoured:] *= damping
    return float(np.mean(np.argpartition(-logits, chosen - 1)[:, :chosen] < favoured))


def damping_for(count: int, favoured: int, chosen: int, share: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if favoured_share(count, favoured, chosen, middle) >= share else (low, middle)
    return (low + high) / 2
