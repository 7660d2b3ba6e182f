"""Memory, the queue and programs, and the sizes that they refuse."""

import gc

import numpy as np
import pytest

from ninfer.backend import ops
from ninfer.backend.device import Device, Event
from ninfer.backend.library import ffi, pointer
from ninfer.backend.memory import BF16, Arena
from ninfer.backend.operands import SIGNAL, Format, Packing, Slab
from ninfer.backend.program import Program
from ninfer.errors import DeviceError

from .compare import assert_same_bits
from .offload import await_true


def test_the_device_describes_itself(device):
    assert device.name
    assert device.processors > 0
    assert 0 < device.free_bytes() <= device.total_bytes
    assert (device.compute_capability >= 80) == device.is_gpu


@pytest.mark.parametrize("mapped", [False, True])
def test_new_memory_is_zeroed_and_aligned(device, mapped):
    for _ in range(2):
        arena = Arena(device, mapped=mapped)
        tensor = arena.reserve((100_001,), np.uint8)
        arena.commit()
        assert arena.base % 256 == 0
        assert not tensor.download().any()
        tensor.fill_bytes(7)
        arena.release()


def test_collecting_an_arena_waits_for_no_op_and_the_next_commit_frees_it(rig):
    """The collector may run on the very thread that an op waits for."""
    signal = rig.allocate((1,), SIGNAL, mapped=True)
    stall = rig.program(lambda program: (ops.post(program, signal), ops.wait(program, signal, 30)))
    arena, state = Arena(rig.device), signal.host_array()[0]
    arena.commit()
    arena.cycle, freeing = arena, arena._allocation.release
    stall.run()
    await_true(lambda: state["posted"])
    del arena
    gc.collect()
    was_kept = freeing.alive
    state["answered"] = state["posted"]
    rig.device.synchronize()
    assert was_kept and not state["failed"]
    rig.allocate((1,), np.uint8)
    assert not freeing.alive


def test_an_impossible_allocation_fails_and_leaves_the_device_usable(rig):
    with pytest.raises(DeviceError):
        rig.allocate((1 << 60,), np.uint8)
    assert rig.input([1, 2], np.int32).download().tolist() == [1, 2]


@pytest.mark.parametrize("count", [16, 3_000_000])
def test_uploads_keep_their_place_in_the_queue_and_free_their_source(rig, count):
    tensor, signal = rig.allocate((count,), BF16), rig.allocate((1,), SIGNAL, mapped=True)

    def record(program):
        # The wait runs into its timeout, which keeps the queue busy while the host goes on.
        ops.post(program, signal)
        ops.wait(program, signal, 0.02)
        ops.random_fill(program, tensor, seed=0, deviation=1.0)

    rig.program(record).run()
    source = np.ones(count, BF16)
    tensor.upload(source)
    source[:] = 2
    tensor[:8].fill_bytes(0)
    assert_same_bits("the tensor", tensor.download(), np.arange(count) >= 8)


@pytest.mark.parametrize("capture", [False, True])
def test_queued_runs_outlive_their_program(rig, capture):
    signal = rig.allocate((1,), SIGNAL, mapped=True)
    program = rig.program(lambda program: ops.post(program, signal), capture=capture)
    start = Event(rig.device).record()
    for _ in range(100):
        program.run()
    program.release()
    end = Event(rig.device).record()
    end.wait()
    assert signal.host_array()["posted"] == 100
    assert end.seconds_since(start) > 0


@pytest.mark.parametrize("size", [16, 1_000_016])
def test_reading_memory_changes_nothing(rig, rng, size):
    values = rng.integers(0, 256, size, np.uint8)
    source = rig.input(values)
    for _ in rig.runs(lambda program: ops.read_memory(program, source)):
        assert_same_bits("the source", source.download(), values)


def test_far_more_threads_than_cores_lose_no_work():
    with Device("cpu", processors=48) as device:
        arena = Arena(device)
        source = arena.reserve((200, 16), BF16)
        slab = Slab(Format.FP8, arena.reserve((200, 16), np.uint8), arena.reserve((200,), np.float32))
        arena.commit()
        program = Program(device)
        ops.quantize(program, source, slab)
        program.finish()
        for turn in range(1, 200):
            source.upload(np.full(source.shape, turn))
            program.run()
            assert_same_bits("row scales", slab.row_scales.download(), np.float32(turn) / np.float32(448))


def matrix(outputs=32, inputs=32, format=Format.BF16, **encoding):
    return {"format": format, "outputs": outputs, "inputs": inputs} | encoding


def integers(format=Format.INT4, rows=16, group=32, **fields):
    return {"format": format, "rows": rows, "inputs": 32, "group": group} | fields


BATCH = {"sequence_count": 2, "row_count": 8, "width": 4}
PREFILL = BATCH | {"width": 0}
SINGLE_ROWS = {"sequence_count": 2, "row_count": 2, "width": 1}
DRAWS = {"batch": BATCH, "columns": 32, "token_count": 32, "logits_stride": 32}
SOMEWHERE = pointer(256)  # never read, since the programs do not run
ACCEPTED = {
    "NinferPack": {"source": {"rows": 16, "inputs": 32}, "target": matrix()},
    "NinferQuantize": {"target": {"format": Format.FP8, "rows": 1, "inputs": 16}},
    "NinferMatmul": {"rows": 1, "weights": [matrix(), matrix()], "weight_count": 1, "out_stride": 64},
    "NinferAttention": {"batch": BATCH, "query_heads": 4, "kv_heads": 2, "head_size": 64, "projected_stride": 512},
    "NinferDeltaRule": {
        "batch": BATCH,
        "key_heads": 2,
        "value_heads": 4,
        "conv_ring_rows": 7,
        "updates": SOMEWHERE,
        "projected_stride": 1544,
    },
    "NinferBeginStep": {"batch": BATCH, "members": SOMEWHERE},
    "NinferNorm": {"rows": 1, "width": 32, "out_stride": 32},
    "NinferKeepRow": {"batch": BATCH, "width": 16, "stride": 16},
    "NinferBlockConv": {"batch": BATCH, "width": 32},
    "NinferSample": {"draws": DRAWS},
    "NinferDraft": {"draws": DRAWS, "first_draft": 11},
    "NinferSelectDrafts": {"draws": DRAWS, "predecessors": matrix(), "successors": matrix()},
    "NinferFindCopy": {"batch": BATCH},
    "NinferCopyDraft": {"batch": BATCH, "least_length": 1, "least_agreed_length": 1},
    "NinferWait": {"timeout_microseconds": 1},
}
REFUSED = [
    ("NinferPack", {"first_row": 17}, "does not fit"),
    ("NinferPack", {"first_row": 9, "interleaved": 1}, "does not fit"),
    ("NinferPack", {"target": matrix(format=Format.FP8)}, "format and width"),
    ("NinferQuantize", {"target": {"format": Format.BF16, "rows": 1, "inputs": 16}}, "not a quantized format"),
    ("NinferPack", {"source": integers(), "target": matrix(format=Format.INT4, group=64)}, "format and width"),
    ("NinferPack", {"source": integers(), "target": matrix(format=Format.INT4, group=32, has_zeros=1)}, "format and"),
    ("NinferPack", {"source": integers(rows=12, packing=Packing.AWQ)}, "cannot be packed"),
    ("NinferPack", {"source": integers(Format.INT5, packing=Packing.GPTQ)}, "cannot be packed"),
    ("NinferQuantize", {"target": integers(zeros=SOMEWHERE)}, "without zeros"),
    ("NinferMatmul", {"weights": [matrix(format=Format.INT8, group=16)]}, "no groups of this size"),
    ("NinferMatmul", {"weights": [matrix(format=Format.FP8, has_zeros=1)]}, "only integers"),
    ("NinferMatmul", {"rows": 0}, "at least one row"),
    ("NinferMatmul", {"weights": [matrix(inputs=24)]}, "multiple of 16"),
    ("NinferMatmul", {"weights": [matrix(format=99)]}, "unknown weight format"),
    ("NinferMatmul", {"weights": [matrix(), matrix(inputs=16)], "weight_count": 2}, "same width"),
    ("NinferMatmul", {"weight_count": 5}, "1 to 4"),
    ("NinferMatmul", {"weight_count": 2, "epilogue": 2}, "one matrix"),
    ("NinferMatmul", {"weight_count": 2, "epilogue": 4}, "one matrix"),
    ("NinferMatmul", {"epilogue": 5}, "unknown epilogue"),
    ("NinferMatmul", {"out_stride": 24}, "stride"),
    ("NinferMatmul", {"out_stride": 36}, "stride"),
    ("NinferAttention", {"head_size": 96}, "head size"),
    ("NinferAttention", {"kv_heads": 3}, "multiple of the key-value heads"),
    ("NinferAttention", {"rotary_pairs": 33}, "rotary"),
    ("NinferAttention", {"gated": 1}, "stride"),
    ("NinferAttention", {"batch": PREFILL, "bidirectional": 1}, "only decoding"),
    ("NinferAttention", {"ring_pages": 1}, "hold its window"),
    ("NinferAttention", {"ring_pages": 1, "window": 33}, "hold its window"),
    ("NinferAttention", {"batch": PREFILL, "ring_pages": 1, "window": 32}, "only append"),
    ("NinferDeltaRule", {"updates": ffi.NULL}, "room for its updates"),
    ("NinferDeltaRule", {"key_heads": 3}, "multiple of the key heads"),
    ("NinferDeltaRule", {"conv_ring_rows": 6}, "ring is too short"),
    ("NinferDeltaRule", {"marks": SOMEWHERE}, "only for a prefill"),
    ("NinferKeepRow", {"marks": SOMEWHERE, "save": 1}, "saving in a prefill"),
    ("NinferKeepRow", {"marks": SOMEWHERE, "batch": PREFILL}, "saving in a prefill"),
    ("NinferBeginStep", {"batch": PREFILL}, "decoding batch"),
    ("NinferBeginStep", {"batch": {"sequence_count": 1, "row_count": 17, "width": 17}}, "at most 16 rows"),
    ("NinferNorm", {"width": 24}, "multiple of 16"),
    ("NinferNorm", {"out_stride": 24}, "stride"),
    ("NinferKeepRow", {"width": 12}, "multiples of 8"),
    ("NinferKeepRow", {"stride": 8}, "multiples of 8"),
    ("NinferBlockConv", {"width": 24}, "multiple of 16"),
    ("NinferBlockConv", {"batch": PREFILL}, "decoding batch"),
    ("NinferSample", {"draws": DRAWS | {"logits_stride": 31}}, "cover every token"),
    ("NinferSample", {"draws": DRAWS | {"token_count": 31}}, "more columns"),
    ("NinferSample", {"draws": DRAWS | {"batch": BATCH | {"row_count": 7}}}, "rows for each sequence"),
    ("NinferDraft", {"first_draft": 12}, "at most 15 drafts"),
    ("NinferDraft", {"first_draft": -1}, "at most 15 drafts"),
    ("NinferDraft", {"skipped_rows": 4}, "a row for each draft"),
    ("NinferSelectDrafts", {"draws": DRAWS | {"batch": SINGLE_ROWS}}, "a row for each draft"),
    ("NinferSelectDrafts", {"draws": DRAWS | {"columns": 15}}, "each candidate"),
    ("NinferSelectDrafts", {"predecessors": matrix(format=Format.FP8)}, "one format and rank"),
    ("NinferSelectDrafts", {"predecessors": matrix(inputs=16)}, "one format and rank"),
    ("NinferSelectDrafts", {"successors": matrix(outputs=31)}, "every token"),
    ("NinferFindCopy", {"batch": BATCH | {"sequence_count": 0}}, "cannot be empty"),
    ("NinferCopyDraft", {"batch": SINGLE_ROWS}, "a row for each draft"),
    ("NinferCopyDraft", {"least_agreed_length": 0}, "at least one token"),
    ("NinferWait", {"timeout_microseconds": 0}, "timeout"),
]


@pytest.mark.parametrize(("op", "change", "reason"), REFUSED, ids=[f"{op}-{'-'.join(c)}" for op, c, _ in REFUSED])
def test_sizes_outside_the_contract_are_refused(device, op, change, reason):
    program = Program(device)
    program.record(op, **ACCEPTED[op])
    with pytest.raises(DeviceError, match=reason):
        program.record(op, **ACCEPTED[op] | change)


def test_a_program_is_recorded_then_finished_then_run(rig):
    signal = rig.allocate((1,), SIGNAL, mapped=True)
    program = Program(rig.device)
    ops.post(program, signal)
    with pytest.raises(DeviceError, match="not finished"):
        program.run()
    program.finish()
    with pytest.raises(DeviceError, match="already finished"):
        ops.post(program, signal)
