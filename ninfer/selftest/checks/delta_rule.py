"""Gated DeltaNet: in chunks with and without marks, token by token, and with drafts that are partly accepted."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...backend import ops
from ...backend.memory import BF16
from ...backend.operands import CONV_WIDTH, DELTA_UPDATE_BYTES, MARK, MAX_WIDTH, DeltaHeads, DeltaState, StateFormat
from ...backend.operands import DELTA_HEAD_SIZE as SIZE
from ..compare import EXACT, FP32, rounded
from ..rig import Check, Rig

_KEY_HEADS, _VALUE_HEADS, _SLOTS = 2, 6, 6
_CHANNELS = (2 * _KEY_HEADS + _VALUE_HEADS) * SIZE
_EPS = 1e-4  # as large as a head's usual mean square, or the norm would magnify the errors of one that cancels
_TYPES = {StateFormat.FP32: np.dtype(np.float32), StateFormat.FP16: np.dtype(np.float16), StateFormat.BF16: BF16}
_CHUNKED = rounded(6, gain=3)  # a term passes the tensor cores so often, and terms cancel
_MARKS = [(2, 4), (31, 5), (0, 0), (0, 0)]  # the first needs a row of its sequence's ring. Slots 1 to 3 have the lanes


def delta_rule(format: StateFormat, width: int, rig: Rig, *, marked: bool = False) -> None:
    """A step of this width, and then a decoding step that depends on all that it left."""
    heads = DeltaHeads(
        _KEY_HEADS,
        _VALUE_HEADS,
        conv_weight=rig.floats(CONV_WIDTH, _CHANNELS, deviation=0.5),
        decay_rate=rig.put(np.geomspace(0.01, 0.3, _VALUE_HEADS), np.float32),
        dt_bias=rig.floats(_VALUE_HEADS, deviation=0.5),
        norm_weight=rig.weights(SIZE),
        eps=_EPS,
        state_format=format,
        sigmoid_gate=format is StateFormat.FP16,
    )
    parts = (
        (rig.noise(_SLOTS, _VALUE_HEADS, SIZE * SIZE, dtype=np.float32) * 0.05).astype(_TYPES[format]),
        rig.noise(_SLOTS, CONV_WIDTH - 1 + MAX_WIDTH, _CHANNELS),
        np.zeros((_SLOTS, MAX_WIDTH * _VALUE_HEADS * DELTA_UPDATE_BYTES), np.uint8),
    )
    slots = rig.put(np.concatenate([part.reshape(_SLOTS, -1).view(np.uint8) for part in parts], axis=1))
    offsets = np.cumsum([0, *(part[0].nbytes for part in parts)]).tolist()
    recurrent, ring, updates = (slots.view(p.shape[1:], p.dtype, at) for p, at in zip(parts, offsets, strict=False))
    state = DeltaState(recurrent, ring, updates, slots[0].nbytes)
    bound = _CHUNKED if not width else 3 * FP32 if format is StateFormat.FP32 else rounded(1)

    def step(name: str, spans: list[tuple[int, int]], width: int, unsettled: list[int], held: bool) -> None:
        batch = rig.batch(spans, width, unsettled=unsettled, held=[0, 0, held])
        if marked and not width:
            batch = replace(batch, marks=rig.put(_MARKS, MARK))
        projected = rig.noise(batch.rows.shape[0], _CHANNELS + _VALUE_HEADS * SIZE + 16).copy()
        projected[:, _CHANNELS:-16] = projected[:, _CHANNELS:-16] / 4 + 1.5  # gates of one size keep errors so too
        out = rig.blank(len(projected), _VALUE_HEADS, SIZE)
        rig.run(ops.delta_rule, batch, rig.put(projected), heads, state, out)
        rig.expect(name, out[: sum(rows for _, rows in spans[: 3 - held])], bound, pooled=True)

    # 300 rows go three times round the ring of chunks.
    spans = [(100, width), (17, width), (2, width)] if width else [(100, 300), (0, 33), (7, 1)]
    step("first step", spans, width, [0, 0, 0], held=False)
    unsettled = [width, 1, 2] if width > 1 else [0, 0, 0]
    following = [(start + (kept or rows), width or 1) for (start, rows), kept in zip(spans, unsettled, strict=True)]
    step("second step", following, width or 1, unsettled, held=True)
    rig.expect("state", slots.download()[:, : recurrent.nbytes].view(recurrent.dtype).reshape(parts[0].shape), bound)
    if marked:
        rig.expect("the spare slots' rings", slots.download()[4:, offsets[1] : offsets[2]].view(BF16), EXACT)


_STEPS = {"prefill": 0, "decoding": 1, "3 drafts": 4, "15 drafts": MAX_WIDTH}
CHECKS = [
    Check(f"delta rule {format.name}, {name}", partial(delta_rule, format, width))
    for format in StateFormat
    for name, width in _STEPS.items()
]
CHECKS += [
    Check(f"delta rule {format.name}, prefill with marks", partial(delta_rule, format, 0, marked=True))
    for format in StateFormat
]
