"""Attention over each kind of cache, and the indexer that makes it sparse."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from ...backend import index_ops, ops
from ...backend.index_ops import BLOCK_TOKENS, INDEX_HEAD_SIZE, INDEX_HEADS, MOST_SELECTED, RAW_KEY_BYTES, IndexHeads
from ...backend.memory import BF16
from ...backend.operands import MAX_WIDTH, PAGE_TOKENS, AttentionHeads, KvFormat
from ...engine.options import KvDtype
from ...models.formats import StateFormats
from ..compare import EXACT, FP32, Array, rounded
from ..rig import EPS, Check, Rig, Span, rows_of, strided

# A GPU rounds the queries, the probabilities, and INT8's keys and values. The scores' spread and the gate magnify that.
BOUND = rounded(4, gain=2.5)
_HEAD_SIZES = (64, 128, 256)
_PREFILL_ROWS = (70, 27, 2)


@functools.cache
def _unambiguous_vectors(size: int) -> Array:
    """Once spread, these lie on NVFP4's codes, far from where FP32's rounding could choose another one."""
    random, index = np.random.RandomState(0), np.arange(size)
    codes = random.choice([0, 0.5, 1, 1.5, 2, 3, 4], (1021, size // 16, 16))
    codes[..., 0] = 6
    codes = np.take_along_axis(codes, random.rand(*codes.shape).argsort(), axis=-1)
    spread = codes * random.choice([-1, 1], codes.shape) * random.choice([0.125, 0.25, 0.5], (*codes.shape[:2], 1))
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)
    signs = (-1.0) ** np.bitwise_count(index & index >> 1)
    return np.asarray(spread.reshape(-1, size) @ hadamard * signs).astype(BF16)


@dataclass(frozen=True)
class Attention:
    """Appends each sequence's past, and then takes one step of each width from there."""

    kv: KvDtype
    size: int
    starts: Sequence[int] = (1100, 62, 0)
    widths: Sequence[int] = (1, 4, 8, 0)  # a KV head then has up to 16 queries, up to 32, and more. 0 is a prefill
    group: int = 6
    kv_heads: int = 2
    gates_apart: bool = False
    window: int = 0
    ring_pages: int = 0
    budget: int = 0

    def __call__(self, rig: Rig) -> None:
        heads, slots = self._heads(rig), len(self.starts) + 1
        slot_pages = self.ring_pages or (max(self.starts) + max(_PREFILL_ROWS)) // PAGE_TOKENS + 1
        tables = rig.page_tables(len(self.starts), slot_pages)
        shape = (slots, slot_pages * heads.page_bytes) if self.ring_pages else (slots * slot_pages, heads.page_bytes)
        pages = strided(rig.blank(*shape, dtype=np.uint8))

        def step(heads: AttentionHeads, spans: Sequence[Span], width: int) -> Array:
            batch = rig.batch(spans, width, tables)
            rows = batch.rows.shape[0]
            out = rig.blank(rows, max(heads.query_heads, 1), self.size)
            selected = rig.put(self._selection(rig, spans, rows)) if self.budget and heads.query_heads else None
            rig.run(ops.attention, batch, rig.put(self._projected(rig, heads, rows)), heads, pages, out, selected)
            return out[: len(rows_of(spans))].download()

        past = [min(start, 4 * self.ring_pages * PAGE_TOKENS or start) for start in self.starts]
        appending = replace(heads, query_heads=0, gated=False, bidirectional=False)
        step(appending, [(start - count, count or 1) for start, count in zip(self.starts, past, strict=True)], 0)
        for width in self.widths:
            counts = [width] * len(self.starts) if width else _PREFILL_ROWS
            out = step(heads, list(zip(self.starts, counts, strict=True)), width)
            rig.expect(f"decoding {width} rows a lane" if width else "prefill", out, BOUND)

    def _heads(self, rig: Rig) -> AttentionHeads:
        formats, sizes = StateFormats.named(self.kv, "fp32"), (self.group * self.kv_heads, self.kv_heads, self.size)
        heads = AttentionHeads(
            *sizes,
            frequencies=rig.put(np.zeros(32, np.float32)),
            scale=1.5 / self.size**0.5,
            gated=self.size == 256,
            gates_apart=self.gates_apart,
            window=self.window,
            ring_pages=self.ring_pages,
            bidirectional=bool(self.ring_pages),
            key_format=formats.keys,
            value_format=formats.values,
        )
        if formats.keys is not KvFormat.BF16:  # a norm or a turn would move the keys off their codes
            return heads
        heads = replace(heads, query_norm=rig.weights(self.size), key_norm=rig.weights(self.size), eps=EPS)
        return replace(heads, frequencies=rig.frequencies(32), rotary_scale=1.05, height_pairs=11, width_pairs=10)

    def _projected(self, rig: Rig, heads: AttentionHeads, rows: int) -> Array:
        vectors = _unambiguous_vectors(self.size)
        queries = rig.noise(rows, heads.query_heads * (1 + heads.gated) * self.size)
        cached = vectors[rig.random.randint(len(vectors), size=(rows, 2 * self.kv_heads))]
        return np.concatenate([queries, cached.reshape(rows, -1)], axis=1)

    def _selection(self, rig: Rig, spans: Sequence[Span], rows: int) -> Array:
        selected = np.zeros((rows, self.budget), np.int32)
        for row, position in enumerate(rows_of(spans)["position"]):
            blocks = np.sort(rig.random.permutation((position + 1) // BLOCK_TOKENS)[: self.budget])
            selected[row, : len(blocks)] = blocks
        return selected


def index(budget: int, rig: Rig) -> None:
    """With a budget, nothing turns and all numbers are small multiples of a half, so every score is exact."""
    starts, slot_pages, size = np.array([9000, 2040, 0]), 144, INDEX_HEAD_SIZE
    tables = rig.page_tables(len(starts), slot_pages)
    pages = rig.put(rig.noise(4 * slot_pages, PAGE_TOKENS // BLOCK_TOKENS, size, dtype=np.float32).round(), BF16)
    ring = strided(rig.blank(4, (BLOCK_TOKENS - 1 + MAX_WIDTH) * RAW_KEY_BYTES, dtype=np.uint8))
    query_norm, key_norm = (rig.put(rig.random.choice([0.5, 1, 1.5], size), np.float32) for _ in range(2))
    heads = IndexHeads(query_norm, key_norm, 1e-6, rig.frequencies(32), 1.05, 11, 10)
    if budget:
        heads = IndexHeads(query_norm, key_norm, 1e-6, rig.put(np.zeros(32, np.float32)))
    block_keys = rig.random.choice([-1, 1], (61, size))
    for width in (0, 1, 5, 16):
        counts = [width] * len(starts) if width else _PREFILL_ROWS
        spans = list(zip(starts.tolist(), counts, strict=True))
        batch, positions = rig.batch(spans, width, tables), rows_of(spans)["position"]
        rows, starts = batch.rows.shape[0], starts + counts
        projected = rig.noise(rows, size)
        if budget:
            projected = rig.random.choice([-1, 1], (rows, INDEX_HEADS + 1, size))
            projected[: len(positions), -1] = block_keys[positions // BLOCK_TOKENS % len(block_keys)]
        selected = rig.blank(rows, budget, dtype=np.int32) if budget else None
        rig.run(
            index_ops.index, batch, rig.put(projected.reshape(rows, -1), BF16), heads, strided(pages), ring, selected
        )
        if selected:
            is_set = np.arange(budget) < (positions[:, None] + 1) // BLOCK_TOKENS
            rig.expect(f"selection at width {width}", selected[: len(positions)].download() * is_set, EXACT)
    rig.expect("keys", pages, FP32)


_KV_DTYPES: tuple[KvDtype, ...] = get_args(KvDtype)
_SPARSE = Attention("bf16", 256, starts=(2300, 62, 0), widths=(1, 0), group=12, budget=MOST_SELECTED)
CHECKS = [
    *(
        Check(f"attention {kv}, heads of {size}", Attention(kv, size), True)
        for kv in _KV_DTYPES
        for size in _HEAD_SIZES
    ),
    Check("attention with gates apart", Attention("bf16", 256, widths=(1, 0), group=8, gates_apart=True)),
    Check("attention of 40 lanes", Attention("fp8", 128, starts=range(1, 280, 7), widths=(1, 3), group=4)),
    Check("attention to 16K tokens", Attention("fp8", 128, starts=(16_400,), widths=(1, 16), kv_heads=1), True),
    Check("attention in a window", Attention("bf16", 128, window=200)),
    Check("attention in a ring", Attention("bf16", 128, (200_000, 190, 5), (1, 8, 16), 4, window=150, ring_pages=3)),
    *(Check(f"sparse attention {kv}", replace(_SPARSE, kv=kv), True) for kv in _KV_DTYPES),
    *(Check(f"sparse attention, heads of {size}", replace(_SPARSE, size=size, budget=40)) for size in (64, 128)),
    Check("indexer's keys", functools.partial(index, 0)),
    Check("indexer's selection", functools.partial(index, MOST_SELECTED), True),
]
