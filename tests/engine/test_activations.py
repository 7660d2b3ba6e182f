"""Which matrices get narrow activations on which card, the check that they must pass, and the steps that use them."""

import logging
from collections import Counter

import pytest

from ninfer.backend.device import Device
from ninfer.backend.narrowing import Narrowing
from ninfer.backend.program import Program
from ninfer.engine.narrow_check import find_fault
from ninfer.engine.options import EngineOptions
from ninfer.engine.request import TokenRequest
from ninfer.engine.shapes import Shape, prefill_shape
from ninfer.engine.startup import plan_model
from ninfer.errors import DeviceError, RequestError
from ninfer.weights.source import open_source

from .serving import generate, start

TYPES = [Narrowing.FP8, Narrowing.INT8, Narrowing.NVFP4]
TINY = "random:tiny:nvfp4"


@pytest.fixture
def card():
    """The CPU passing for a GPU of some compute capability, or with 0 as itself."""
    with Device("cpu", processors=1) as device:

        def card(capability, cublaslt="found"):
            device.is_gpu, device.compute_capability, device.cublaslt = capability > 0, capability, cublaslt
            device.name, device.free_bytes = "card", lambda: 200 << 30
            return device

        yield card


def planned(device, model, **options):
    options = EngineOptions(**{"spec": "none", "max_context": 512, "prefix_reuse": False} | options)
    return plan_model(device, open_source(str(model)), options, None)[:2]


def types_of(workspace):
    """Of the matrices of the first block."""
    return [matrix.narrowing.name for layer in workspace.model.layers[:2] for matrix in layer.streamed]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """FP8 attention that was calibrated for 8 bits, and NVFP4 MLPs for 4."""
    from tests.models.published import publish  # transformers is slow to import, and no test on a GPU needs it
    from tests.models.test_logits import LLAMA

    folder = tmp_path_factory.mktemp("calibrated")
    publish(folder, LLAMA, "nvidia")
    return folder


@pytest.mark.parametrize(
    ("capability", "wish", "attention", "mlp"),
    [
        (120, "auto", "FP8", "NVFP4"),
        (90, "auto", "FP8", "FP8"),
        (89, "auto", "FP8", "FP8"),
        (86, "auto", "WIDE", "WIDE"),
        (0, "auto", "WIDE", "WIDE"),
        (120, "a16", "WIDE", "WIDE"),
        (120, "a8", "FP8", "FP8"),
        (86, "a8", "INT8", "INT8"),
        (80, "a8", "INT8", "INT8"),
        (90, "a8-int8", "INT8", "INT8"),
        (120, "a4", "FP8", "NVFP4"),
        (0, "a4", "FP8", "NVFP4"),
    ],
)
def test_each_matrix_of_a_calibrated_checkpoint(card, calibrated, capability, wish, attention, mlp):
    plan, workspace = planned(card(capability), calibrated, activations=wish, max_context=None)
    assert types_of(workspace) == [attention, attention, mlp, mlp]
    assert not workspace.model.head.narrowing
    assert any("activations for" in line for line in plan.describe()) == (mlp != "WIDE")


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "mixed"])
def test_what_was_not_calibrated_keeps_16_bits_by_default(card, format):
    assert planned(card(120), f"random:tiny:{format}")[0].narrowed == {}


def test_without_cublaslt_the_default_is_16_bits(card, calibrated):
    assert planned(card(120, cublaslt=None), calibrated, max_context=None)[0].narrowed == {}


def test_gates_routers_experts_and_drafters_keep_16_bits(card):
    _, dense = planned(card(90), "random:tiny:bf16", activations="a8", spec="mtp")
    assert types_of(dense) == ["FP8", "WIDE", "FP8", "FP8", "FP8"]
    assert dense.model.layers[0].project[1].outputs == 2 * 16
    plan, mixture = planned(card(90), "random:tiny-moe:nvfp4", activations="a8", spec="mtp")
    assert types_of(mixture) == ["FP8", "WIDE", "FP8", "WIDE", "WIDE", "WIDE"]
    assert plan.narrowed == {"FP8": 2 * mixture.model.blocks}


@pytest.mark.parametrize(
    ("capability", "cublaslt", "wish", "complaint"),
    [
        (90, "found", "a4", "a4 cannot run here: NVFP4 takes a Blackwell GPU .* the card is sm_90; use a8 or a16$"),
        (75, "found", "a8", "INT8 takes an Ampere GPU .* sm_75; use a16$"),
        (90, None, "a8", "takes cuBLASLt, which was not found; use a16$"),
    ],
)
def test_what_the_card_cannot_do_is_refused(card, capability, cublaslt, wish, complaint):
    with pytest.raises(DeviceError, match=complaint):
        planned(card(capability, cublaslt), TINY, activations=wish)


def test_4_bits_need_nvfp4_weights(card):
    with pytest.raises(RequestError, match="needs dense matrices in NVFP4"):
        planned(card(120), "random:tiny:fp8", activations="a4")


def test_chunks_that_are_too_short_get_a_notice(card, caplog):
    planned(card(90), TINY, activations="a8", prefill_chunk=256)
    assert [message for message in caplog.messages if "has no effect" in message]


@pytest.mark.parametrize("model", [TINY, "random:tiny-moe:nvfp4", "random:tiny-flash:nvfp4"])
def test_only_long_prefills_narrow_and_every_matrix_that_is_counted_does(card, monkeypatch, model):
    plan, workspace = planned(card(120), model, activations="a8", spec="mtp", max_concurrency=2)
    seen, record = [], Program.record

    def spy(program, op, **fields):
        seen.append(Narrowing(fields.get("narrowing", 0)))
        record(program, op, **fields)

    def narrowed(shape):
        seen.clear()
        workspace.record(shape)
        return Counter(narrowing.name for narrowing in seen if narrowing)

    monkeypatch.setattr(Program, "record", spy)
    assert narrowed(Shape(288, 1, 0)) == plan.narrowed != {}
    assert narrowed(Shape(256, 1, 0)) == narrowed(Shape(2, 2, 1)) == {}
    workspace.device.has_warpgroup_mma = True
    assert narrowed(Shape(480, 1, 0)) == plan.narrowed and narrowed(Shape(448, 1, 0)) == {}


def test_decoding_never_narrows_however_many_rows_it_has(card, monkeypatch):
    _, workspace = planned(card(90), TINY, activations="a8", max_concurrency=264, max_context=64)
    monkeypatch.setattr(Program, "record", lambda _, op, narrowing=0, **fields: narrowing and pytest.fail(op))
    assert workspace.record(Shape(264, 264, 1)).scratch_bytes == 0


@pytest.mark.parametrize(
    ("format", "wish", "chunk"),
    [("int4", "a8", 512), ("int4", "a8-int8", 512), ("int4", "a16", 1024), ("nvfp4", "a16", 2048)],
)
def test_the_plan_has_scratch_memory_for_every_prefill(backend, format, wish, chunk):
    with Device(backend) as device:
        options = {"activations": wish, "prefill_chunk": chunk, "max_context": chunk}
        _, workspace = planned(device, f"random:qwen3.5-0.8b:{format}", **options)
        shapes = {prefill_shape(workspace.limits, rows, 1) for rows in range(1, chunk + 1)}
        assert max(workspace.record(shape).scratch_bytes for shape in shapes) <= workspace.scratch.nbytes


# ---- The check at start ----


@pytest.mark.parametrize("narrowing", TYPES, ids=lambda type: type.name)
@pytest.mark.parametrize("portable", [False, True])
def test_a_sound_path_passes(backend, narrowing, portable):
    with Device(backend, portable=portable) as device:
        fault = find_fault(device, narrowing)
        assert (fault is not None) == (narrowing.obstacle(device) is not None), fault


def inject(monkeypatch, broken, fault):
    record = Program.record

    def faulty(program, op, **fields):
        record(program, op, **fields | (fault(fields) if fields.get("narrowing") in broken else {}))

    monkeypatch.setattr(Program, "record", faulty)


def loses_a_row(op):
    return {"rows": op["rows"] - 1}


def has_no_kernel(op):
    raise DeviceError("cuBLASLt has no kernel")


def test_an_error_no_larger_than_that_of_rounding_is_found(card, monkeypatch):
    """FP8 is closer to any real activations than NVFP4 is, so comparing with unrounded ones could never show this."""
    inject(monkeypatch, [Narrowing.NVFP4], lambda op: {"narrowing": Narrowing.FP8})
    assert "results differ from the portable path's" in find_fault(card(120), Narrowing.NVFP4)


@pytest.mark.parametrize("fault", [loses_a_row, has_no_kernel])
@pytest.mark.parametrize("wish", ["auto", "a4"])
@pytest.mark.parametrize(
    ("broken", "left"),
    [(["NVFP4"], ["FP8", "FP8"]), (["FP8"], ["WIDE", "NVFP4"]), (["FP8", "NVFP4"], ["WIDE", "WIDE"])],
)
def test_a_path_that_disagrees_is_dropped_with_one_notice(
    card, calibrated, monkeypatch, caplog, fault, wish, broken, left
):
    inject(monkeypatch, [Narrowing[name] for name in broken], fault)
    _, workspace = planned(
        card(120), calibrated, activations=wish, max_context=None, expert_cache=0
    )  # which plans twice
    assert types_of(workspace)[1:3] == left
    assert [message.split()[0] for message in caplog.messages if "failed their check" in message] == broken


# ---- Whole steps ----


def first_odds(backend, **options):
    """Of the likeliest tokens after a prompt that is long enough, with what the plan narrows."""
    with start(TINY, backend, 200, max_context=512, prefix_reuse=False, **options) as core:
        [reply] = generate(core, TokenRequest([7 * i % 200 for i in range(470)], max_tokens=1, top_logprobs=20))
        return dict(reply.last.odds[0].best), core.plan.narrowed


@pytest.fixture(scope="module")
def wide_odds(backend):
    return first_odds(backend, activations="a16")[0]


@pytest.mark.parametrize(("wish", "name"), [("a8", "FP8"), ("a8-int8", "INT8"), ("a4", "NVFP4")])
def test_a_prefill_changes_a_little(backend, wide_odds, wish, name):
    with Device(backend) as device:
        if obstacle := Narrowing[name].obstacle(device):
            pytest.skip(obstacle)
    odds, narrowed = first_odds(backend, activations=wish)
    assert list(narrowed) == [name] and odds != wide_odds
    assert len(odds.keys() & wide_odds.keys()) >= 10, "unrelated lists of 20 tokens in 200 would share about 2"


def test_after_a_disagreement_the_engine_answers_as_with_16_bits(backend, wide_odds, monkeypatch, caplog):
    inject(monkeypatch, TYPES, loses_a_row)
    with caplog.at_level(logging.WARNING):
        assert first_odds(backend, activations="a8") == (wide_odds, {})
    assert sum("failed their check" in message for message in caplog.messages) == 1
