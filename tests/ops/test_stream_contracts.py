"""Sizes that the ops of streams, n-grams and sparse attention refuse. Both backends share the checks."""

import pytest

from ninfer.backend.device import Device
from ninfer.backend.library import pointer
from ninfer.backend.program import Program
from ninfer.errors import DeviceError

BATCH = {"sequence_count": 1, "row_count": 4, "width": 4}
STREAMS = {"rows": 4, "width": 32}
PRESENT = pointer(256)

# Each is as tight as it may be.
SOUND = {
    "NinferInject": {"streams": STREAMS, "gates": PRESENT, "gates_stride": 4},
    "NinferMix": {"streams": STREAMS, "lowered_stride": 16, "up": {"outputs": 128, "inputs": 16}},
    "NinferHashNgrams": {"batch": BATCH, "heads": 16, "sizes": [1] * 16},
    "NinferLookUp": {"count": 1, "width": 32, "record_bytes": 64, "shard_entries": 1},
    "NinferAddNgrams": {"batch": BATCH, "streams": STREAMS, "projected_stride": 160, "ring_rows": 13},
    "NinferIndex": {"batch": BATCH, "projected_stride": 640, "ring_rows": 7, "budget": 512, "selected": PRESENT},
    "NinferAttention": {"batch": BATCH, "projected_stride": 2048, "query_heads": 16, "kv_heads": 1, "head_size": 64}
    | {"budget": 1, "selected": PRESENT},
}

FAULTS = [
    ("NinferInject", {"streams": {"rows": 0, "width": 32}}, "at least one row"),
    ("NinferInject", {"streams": {"rows": 4, "width": 24}}, "multiple of 16"),
    ("NinferInject", {"streams": {"rows": 4, "width": 4112}}, "up to 4096"),
    ("NinferInject", {"gates_stride": 3}, "a gate for each stream"),
    ("NinferMix", {"up": {"outputs": 32, "inputs": 16}}, "a row for each channel"),
    ("NinferMix", {"lowered_stride": 8}, "holds every column"),
    ("NinferMix", {"lowered_stride": 20}, "multiple of 8"),
    ("NinferHashNgrams", {"heads": 15}, "even number"),
    ("NinferHashNgrams", {"heads": 18}, "up to 16"),
    ("NinferHashNgrams", {"sizes": [1] * 15}, "some entries"),
    ("NinferHashNgrams", {"offsets": [-1]}, "some entries"),
    ("NinferLookUp", {"count": 0}, "must be entries"),
    ("NinferLookUp", {"format": 3}, "unknown format"),
    ("NinferLookUp", {"width": 24}, "multiple of 16"),
    ("NinferLookUp", {"record_bytes": 62}, "room for its values"),
    ("NinferLookUp", {"record_bytes": 65}, "aligned"),
    ("NinferLookUp", {"shard_entries": 0}, "shard"),
    ("NinferAddNgrams", {"streams": {"rows": 3, "width": 32}}, "the batch's rows"),
    ("NinferAddNgrams", {"ring_rows": 12}, "too short"),
    ("NinferAddNgrams", {"projected_stride": 152}, "stride"),
    ("NinferIndex", {"budget": 513}, "1 to 512"),
    ("NinferIndex", {"ring_rows": 6}, "too short"),
    ("NinferIndex", {"rotary_pairs": 65}, "fit in a head"),
    ("NinferIndex", {"projected_stride": 632}, "stride"),
    ("NinferAttention", {"budget": 0}, "1 to 512"),
    ("NinferAttention", {"window": 64}, "no window"),
    ("NinferAttention", {"bidirectional": 1}, "causal"),
    ("NinferAttention", {"query_heads": 17}, "at most 16 query heads"),
]


@pytest.fixture(scope="module")
def cpu():
    device = Device("cpu")
    yield device
    device.close()


@pytest.mark.parametrize(("op", "fault", "rule"), FAULTS)
def test_a_broken_rule_is_named(cpu, op, fault, rule):
    program = Program(cpu)
    program.record(op, **SOUND[op])
    with pytest.raises(DeviceError, match=rule):
        program.record(op, **SOUND[op] | fault)
