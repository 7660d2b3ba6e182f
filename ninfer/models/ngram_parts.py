"""Builds the n-gram layer, and finds the constants of its hash."""

import math
from itertools import accumulate, count, islice

from ..backend.operands import CONV_WIDTH, NVFP4_GROUP
from ..backend.stream_ops import (
    MOST_NGRAM_HEADS,
    NGRAM_DILATION,
    NGRAM_TOKENS,
    STREAMS,
    NgramGate,
    NgramHash,
)
from ..errors import ModelError
from ..weights.ngram_table import HashConstants, NgramCheckpoint
from .config import Config
from .ngram_layer import NgramLayer
from .parts import Parts

_WORD = (1 << 64) - 1
_LARGEST_HEAD = 1 << 40  # keeps the search for primes short


def ngram_layer(parts: Parts, block: str) -> NgramLayer:
    module, config, loader, checkpoint = f"{block}.ple", parts.config, parts.loader, parts.loader.checkpoint
    assert isinstance(checkpoint, NgramCheckpoint), "only a drafter's checkpoint lacks these methods"
    config.choice("ngram_size", NGRAM_TOKENS)
    config.choice("ple_conv_kernel_size", CONV_WIDTH)
    config.choice("ple_conv_dilation", NGRAM_DILATION)
    heads = (NGRAM_TOKENS - 1) * config.at_most("heads_per_ngram", MOST_NGRAM_HEADS // (NGRAM_TOKENS - 1), 8)
    inputs, wide = config.size("ple_embed_dim", parts.hidden), STREAMS * parts.hidden
    if inputs % (heads * NVFP4_GROUP):
        raise ModelError(f"config.json: ple_embed_dim ({inputs}) must be a multiple of {heads * NVFP4_GROUP}")

    owner = f"{module}.ple_embedding"
    constants = checkpoint.hash_constants(owner, heads) or _derived_constants(config, heads)
    if min(constants.sizes) <= 0 or min(constants.offsets) < 0:
        raise ModelError(f"{owner} has a head whose size is not positive, or whose offset is negative")
    entries = max(map(sum, zip(constants.sizes, constants.offsets, strict=True)))
    key_norm, query_norm, conv_norm = (parts.norm(f"{module}.norm_{name}", wide) for name in ("key", "query", "conv"))
    taps = loader.constant(checkpoint.array(f"{module}.conv1d.weight", (wide, 1, CONV_WIDTH))[:, 0].T)
    return NgramLayer(
        norm=query_norm,
        eps=parts.eps,
        project=loader.joined({f"{module}.key_proj": wide, f"{module}.value_proj": parts.hidden}, inputs),
        gate=NgramGate(key_norm, query_norm, conv_norm, taps, parts.eps),
        hashing=NgramHash(*constants, separator=_separator(config)),
        table=checkpoint.ngram_table(owner, entries, inputs // heads),
    )


def _separator(config: Config) -> int:
    ends = config.get("eos_token_id")
    first = ends[0] if isinstance(ends, list) and ends else ends
    if type(first) is not int or not 0 <= first < config.size("vocab_size"):
        raise ModelError("config.json: eos_token_id must be a token, since n-grams do not reach across it")
    return first


def _derived_constants(config: Config, heads: int) -> HashConstants:
    """As in training: odd multipliers that cannot overflow, and consecutive primes."""
    if type(seed := config.get("seed", 1234)) is not int:
        raise ModelError("config.json: seed must be an integer")
    bound = max(1, (_WORD >> 1) // config.size("vocab_size") // 2)
    multipliers = tuple(2 * (_splitmix(seed, index + 2) % bound) + 1 for index in range(NGRAM_TOKENS))
    candidates = count(max(config.at_most("ngram_vocab_size_base", _LARGEST_HEAD, 20_000_000), 2))
    primes = (n for n in candidates if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    sizes = tuple(islice(primes, heads))
    return HashConstants(multipliers, sizes, (0, *accumulate(sizes[:-1])))


def _splitmix(seed: int, steps: int) -> int:
    """What SplitMix64 returns after so many steps."""
    value = seed + steps * 0x9E3779B97F4A7C15 & _WORD
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31
