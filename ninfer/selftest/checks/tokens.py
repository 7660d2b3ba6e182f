"""Opening a step, drawing and scoring tokens, drafts, and the host's part in mid-step."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from ...backend import ops
from ...backend.memory import Tensor
from ...backend.operands import (
    CHARTED,
    IN_PROMPT,
    LANE,
    MARK,
    MOST_ODDS,
    ODDS,
    OUTPUT_RING,
    ROUND,
    SIGNAL,
    TOKEN_SCORE,
    Batch,
    Encoding,
    Format,
    Lanes,
    Logits,
    Masks,
)
from ..compare import EXACT, FP32
from ..rig import Check, Rig, rows_of, slots_of, strided
from ..weights import random_matrix

# A column for each lane. Penalties keep the logits on their grid, so that ties stay ties.
SAMPLERS = {
    "temperature": [0, 1, 0.6, 0.7, 1.3, 1.9, 0],
    "top_k": [0, 0, 20, 20, 0, 700, 0],
    "top_p": [1, 1, 0.95, 0.8, 0.3, 1, 1],
    "min_p": [0, 0, 0, 0, 0, 0.05, 0],
    "presence_penalty": [0, 0, 0, 1.5, 0, -0.5, 0.75],
    "frequency_penalty": [0, 0, 0, 0, 0.25, 0, 0.5],
    "repetition_penalty": [0, 0, 0, 2, 0, 0, 2],
    "biased": [0, 0, 0, 0, 1, 0, 1],
}
_STARTS = np.array([3, 62, 63, 64, 700, 20_000, 127])  # the output ring wraps after 63
_HISTORY = 20_100
_PATIENCE_SECONDS = 5


def _step(rig: Rig, width: int, tokens: int) -> tuple[Batch, Lanes]:
    spans = [(start, width or 5) for start in _STARTS.tolist()]
    slots, lanes = len(spans) + 1, np.zeros(len(spans) + 1, LANE)
    known = _STARTS + (1 if width else 5)
    limits = known + np.array([50, 50, 2, 50, 50, 50, 50])
    progress = {"processed": _STARTS, "known": known, "limit": limits, "seed": _STARTS, "odds": 1 + MOST_ODDS}
    for name, values in {**SAMPLERS, **progress, "charted": _STARTS + 2, "lag": 2}.items():
        lanes[name][slots_of(spans)] = values
    seen = np.resize(np.array([0, 1, 0, IN_PROMPT, 3, 0, 0], np.int32), 256)[rig.noise(slots, tokens, dtype=np.uint8)]
    return rig.batch(spans, width), Lanes(
        lanes=rig.put(lanes),
        histories=rig.put(rig.noise(slots, _HISTORY, dtype=np.uint8) % 5, np.int32),
        counts=rig.put(seen),
        outputs=rig.blank(slots, OUTPUT_RING, dtype=np.int32, mapped=True),
        rounds=rig.blank(slots, OUTPUT_RING, dtype=ROUND, mapped=True),
        copy_lengths=rig.blank(slots, dtype=np.int32, mapped=True),
        biases=_logits(rig, slots, tokens, deviation=1),
    )


def _logits(rig: Rig, rows: int, columns: int, deviation: int = 3) -> Tensor:
    """Multiples of a quarter, so that scores either tie exactly or lie far apart."""
    return rig.put((rig.noise(rows, columns, dtype=np.float32) * (4 * deviation)).round() / 4)


def _expect_lanes(rig: Rig, name: str, lanes: Lanes) -> None:
    for part in ("histories", "lanes", "outputs", "rounds", "counts", "copy_lengths"):
        rig.expect(f"{name}: {part}", getattr(lanes, part), EXACT)


def begin_step(rig: Rig) -> None:
    for width in (0, 4):
        like, lanes = _step(rig, width, 16)
        used = len(_STARTS) * (width or 5)
        charts = rig.put(rig.noise(*lanes.histories.shape, 4, dtype=np.uint8).astype(np.int32).view(CHARTED)[..., 0])
        batch = replace(like, rows=rig.blank(*like.rows.shape, dtype=like.rows.dtype))
        shown = rig.blank(*like.rows.shape, dtype=like.rows.dtype, mapped=True)
        members, mask_token = (rig.put(like.sequences.download()), 9) if width else (None, -1)
        lanes = replace(lanes, charts=charts)
        rig.run(ops.begin_step, batch, lanes, members=members, mask_token=mask_token, token_shift=1, shown_rows=shown)
        rig.expect(f"width {width}: sequences", batch.sequences[:-1], EXACT)
        rig.expect(f"width {width}: rows", batch.rows[:used], EXACT)
        rig.expect(f"width {width}: shown", shown[:used], EXACT)
        rig.expect(f"width {width}: padding", batch.rows[used:].download()["slot"], EXACT)


def keep_row(rig: Rig) -> None:
    batch, lanes = _step(rig, 0, 16)
    marks = np.zeros(batch.sequences.shape, MARK)
    marks[1] = 2, len(_STARTS) + 1
    batch = replace(batch, marks=rig.put(marks))
    kept, rows = rig.blank(len(_STARTS) + 2, 656), rig.normal(batch.rows.shape[0], 672)
    advanced = lanes.lanes.download()
    advanced["processed"] += 3
    lanes.lanes.upload(advanced)
    for save in (True, False):
        rig.run(ops.keep_row, batch, lanes, rows, strided(kept), save=save, column=16)
    rig.expect("kept", kept, EXACT)
    rig.expect("loaded", rows[: 5 * len(_STARTS)], EXACT)


def sample(width: int, tokens: int, rig: Rig) -> None:
    """Drafts come from the same logits, so most are accepted."""
    batch, lanes = _step(rig, width, tokens)
    logits = _logits(rig, batch.sequences.shape[0] * max(width, 1), tokens // 8 * 8 + 8)
    odds = rig.mapped.reserve(lanes.outputs.shape, ODDS)
    if width > 1:
        rig.run(ops.draft, batch, Logits(logits), lanes)
        rig.expect("drafts", lanes.histories, EXACT)
    with rig.program() as program:
        ops.sample(program, batch, logits, lanes)
        ops.find_odds(program, batch, logits, lanes, odds)
    _expect_lanes(rig, "drawn", lanes)
    rig.expect("odds", odds, FP32, pooled=True)


def select_drafts(format: Format, rig: Rig) -> None:
    batch, lanes = _step(rig, 8, 1000)
    rows, shortlist = batch.rows.shape[0], rig.put(rig.random.permutation(1000)[:600], np.int32)
    books = [random_matrix(rig, Encoding.of(format), 1000, 256, short_scales=True) for _ in range(2)]
    logits, hidden = Logits(_logits(rig, rows, 600), shortlist), rig.floats(rows, 256, deviation=30)
    rig.run(ops.select_drafts, batch, logits, lanes, hidden, *books)
    _expect_lanes(rig, "selected", lanes)


def copy_drafts(rig: Rig) -> None:
    batch, lanes = _step(rig, 8, 16)
    rig.run(ops.find_copy, batch, lanes)
    _expect_lanes(rig, "found", lanes)
    rig.run(ops.copy_draft, batch, lanes, least_length=3, least_agreed_length=2)
    _expect_lanes(rig, "copied", lanes)


def mask(rig: Rig) -> None:
    """The host writes the masks only once the program has asked for them, as it does for a grammar."""
    spans = [(5, 4), (9, 4)]
    batch, logits, bits = rig.batch(spans, 4), _logits(rig, 12, 1000), rig.noise(3, 4, 128, dtype=np.uint8)
    masked_rows, signal = rig.put([0, 0b0101, 0b1111], np.uint32, mapped=True), rig.mapped.reserve((1,), SIGNAL)
    masks = Masks(rig.put([1], np.int32), masked_rows, rig.mapped.reserve((3, 4, 32), np.uint32))
    rig.device.synchronize()

    def answer() -> None:
        deadline, flags = time.monotonic() + _PATIENCE_SECONDS, signal.host_array()
        while not flags["posted"][0] and time.monotonic() < deadline:
            time.sleep(0.001)
        masks.bits.host_array()[:] = bits.view(np.uint32)
        flags["answered"] = 1

    with ThreadPoolExecutor(1) as host:
        host.submit(answer)
        with rig.program() as program:
            ops.post(program, signal)
            ops.wait(program, signal, _PATIENCE_SECONDS)
            ops.mask(program, batch, logits, masks, 1000)
        rig.expect("logits", logits[: len(rows_of(spans))], EXACT)
    rig.expect("signal", signal, EXACT)


def score(rig: Rig) -> None:
    logits, tokens = _logits(rig, 9, 50_008), rig.put(rig.random.randint(50_001, size=9), np.int32)
    for name, reference in (("alone", None), ("against a reference", _logits(rig, 9, 50_008))):
        scores = rig.blank(9, dtype=TOKEN_SCORE)
        rig.run(ops.score, logits, tokens, scores, 50_001, reference)
        rig.expect(name, scores, FP32)


CHECKS = [
    Check("beginning a step", begin_step),
    Check("keeping a row", keep_row),
    Check("sampling after a prefill", partial(sample, 0, 1000)),
    Check("sampling from 248,077 tokens", partial(sample, 1, 248_077)),
    Check("sampling with 3 drafts", partial(sample, 4, 20_011)),
    Check("sampling with 14 drafts", partial(sample, 15, 1000)),
    *(Check(f"draft selector {format.name}", partial(select_drafts, format)) for format in Format),
    Check("copied drafts", copy_drafts),
    Check("masks from the host", mask),
    Check("scores", score),
]
