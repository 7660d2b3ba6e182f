"""What is read is what was written, in every format, version and division into files."""

import numpy as np
import pytest

from ninfer.backend.operands import Format
from ninfer.weights import loader
from ninfer.weights.artifact import version2
from ninfer.weights.artifact.container import Artifact, Payload
from ninfer.weights.artifact.directory import Part
from ninfer.weights.artifact.layouts import planes_of
from ninfer.weights.artifact.tensors import runs_of
from ninfer.weights.matrices import Stacked
from ninfer.weights.source import open_source
from tests.models.forced import forced_logits

from .encoders import BLOCK_FP8, INTEGERS, NVFP4, Q4, Q5, Q6, Q8, ROW_FP8, encode, layout_of
from .rig import configs_of, plan, small
from .writer import split, write, write_version_2

FORMATS = {
    "bf16": Format.BF16,
    Q4: Format.INT4,
    Q5: Format.INT5,
    Q6: Format.INT6,
    Q8: Format.INT8,
    NVFP4: Format.NVFP4,
    ROW_FP8: Format.FP8,
    BLOCK_FP8: Format.FP8_GROUPS,
}
MIXTURES = ["qwen3_8_27b", "qwen3_8_27b_nvfp4"]


def assert_same(ours, written, exact, name=""):
    """NVFP4 is multiplied by its divisor's reciprocal, which rounds twice where a division rounds once."""
    np.testing.assert_allclose(ours, written, rtol=0 if exact else 2**-22, atol=0, err_msg=name, strict=True)


def assert_holds(path, values, exact):
    source = open_source(str(path))
    found = {}
    for prefix, each in {"": source, **{f"{kind}:": one for kind, one in source.drafters().items()}}.items():
        checkpoint = each.open_checkpoint()
        found |= {prefix + name: checkpoint.array(name, shape) for name, shape in each.tensor_shapes().items()}
    checkpoint = source.open_checkpoint()
    proposal = checkpoint.proposal(384)
    found["proposal:head.weight"] = checkpoint.matrix(proposal.module, proposal.rows, 128).decode(0, proposal.rows)
    found["proposal:tokens"] = proposal.tokens
    assert found.keys() == values.keys()
    for name, written in values.items():
        assert_same(found[name], written, exact, name)


def scattered(directory, count):
    """In files that end at odd places all over the payload. One is empty, and one has a single byte."""
    cuts = np.random.default_rng(0).integers(directory["files"][0]["payload_bytes"] - 1, size=count).tolist()
    return split(directory, "model.ninfer", sorted([*cuts, cuts[0], cuts[1] + 1]))


@pytest.mark.parametrize("recipe", [*FORMATS, *MIXTURES])
def test_every_tensor_of_a_model(tmp_path, monkeypatch, recipe):
    directory, payload, values = small(recipe)
    exact = "nvfp4" not in recipe
    assert_holds(write(tmp_path / "one.ninfer", directory, payload), values, exact)
    assert_holds(write(tmp_path / "model.ninfer", scattered(directory, 100), payload), values, exact)
    if recipe != BLOCK_FP8:  # it is newer than version 2
        monkeypatch.setitem(version2.MODELS, "small", configs_of(directory))
        assert_holds(write_version_2(tmp_path / "old.ninfer", directory, payload, "small"), values, exact)


def lone_object(path, format, shape, content, cuts=()):
    form = {"shape": shape, "format": format, "layout": layout_of(format, shape)}
    directory = {
        "components": {"text": {"config": {}}},
        "objects": [{"id": "w", "kind": "tensor", **form, "offset": 0, "bytes": len(content)}],
        "bindings": {},
        "files": [{"path": None, "payload_bytes": len(content)}],
    }
    artifact = Artifact.open(write(path, split(directory, path.name, cuts), content))

    def rows(first, last):
        part = Part(artifact.directory.objects["w"], first * shape[-1], last * shape[-1])
        return Stacked(tuple(runs_of(Payload(artifact), part, shape[-1], "w")))

    return rows


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        *((format, (150, 208)) for format in (*INTEGERS, ROW_FP8, "bf16")),
        *((format, shape) for format in (NVFP4, BLOCK_FP8) for shape in ((256, 384), (3, 128, 256))),
    ],
)
def test_any_rows_of_an_object_that_is_cut_in_every_plane(tmp_path, format, shape):
    generator = np.random.default_rng(0)
    weight = generator.standard_normal(shape, np.float32) * generator.uniform(1, 9, (*shape[:-1], 1)).astype(np.float32)
    content, values = encode(format, weight)
    values, cuts = values.reshape(-1, shape[-1]), [*range(777, len(content) - 9, 1001), len(content) - 3]
    rows = lone_object(tmp_path / "model.ninfer", format, shape, content, cuts)
    for first, last in [(0, len(values)), (1, 2), (127, 129), (33, 140)]:
        assert_same(rows(first, last).decode(0, last - first), values[first:last], format != NVFP4)


@pytest.mark.parametrize(
    ("format", "layout", "shape", "size"),
    [
        (Q5, "row_split_k128_v1", (2, 130), 528),
        (Q4, "row_split_k128_v1", (7168, 5120), 19_496_960),
        (NVFP4, "block_scale_k16_m128x4_v1", (1280, 2560), 1_843_204),
        (NVFP4, "batched_block_scale_k16_m128x4_v1", (512, 1280, 2560), 943_720_448),
        (BLOCK_FP8, "block_scale_m128_k128_v1", (512, 1280, 2560), 1_677_926_400),
        ("nf4_g16_e4m3fn", "row_paged_g16_4k_v1", (2500012, 160), 227_557_380),
    ],
)
def test_the_worked_sizes(format, layout, shape, size):
    assert planes_of(format, layout, shape).nbytes == size


def test_the_worked_offsets_of_q5(tmp_path):
    planes = planes_of(Q5, "row_split_k128_v1", (2, 130))
    assert (planes.high_bits, planes.scales) == (256, 512)

    content, expected = bytearray(528), np.zeros((2, 144), np.float32)
    index = 256 + 129  # of row 1, column 129
    content[index // 2], content[256 + index // 8] = 0x30, 0b10  # 3 + 16 is -13
    content[512 + index // 64 * 2 : 512 + index // 64 * 2 + 2] = np.float16(-0.5).tobytes()
    expected[1, 129] = 6.5
    assert_same(lone_object(tmp_path / "a.ninfer", Q5, (2, 144), content)(0, 2).decode(0, 2), expected, True)


def test_the_worked_offset_of_an_nvfp4_scale(tmp_path):
    scales = 256 * 128 // 2
    content = bytearray(b"\x7a" * scales + bytes(256 * 128 // 16) + np.float32(4).tobytes())  # codes of -1 and 6
    content[scales + 1558] = 0x40  # 2
    expected = np.zeros((256, 128), np.float32)
    expected[161, 6 * 16 : 7 * 16] = [-0.5, 3] * 8
    rows = lone_object(tmp_path / "a.ninfer", NVFP4, (256, 128), content)
    assert_same(rows(0, 256).decode(0, 256), expected, True)


def test_a_binding_may_join_any_ranges_of_any_objects(tmp_path):
    directory, payload, values = small("qwen3_8_27b")
    norms = [f"text/layers/{layer}/input_norm" for layer in (2, 0)]
    controls = [f"text/layers/0/gdn/{name}_projection" for name in "ab"]
    tables = ["text/output_head", "text/layers/0/mlp/gate_up"]

    def parts(objects, *ranges):
        return {"parts": [{"object": id, "range": ends} for id, ends in zip(objects, ranges, strict=True)]}

    directory["bindings"]["text/final_norm"] = parts(norms, [100, 128], [0, 100])
    directory["bindings"][controls[0]] = parts(controls, [0, 50], [50, 256])
    directory["bindings"]["text/token_embedding"] = parts(tables, [128, 101 * 128], [0, 284 * 128])
    read = open_source(str(write(tmp_path / "model.ninfer", directory, payload))).open_checkpoint().array

    def written(name):
        return values[f"model.language_model.layers.{name}.weight"].ravel()

    norm = np.r_[written("2.input_layernorm")[100:], written("0.input_layernorm")[:100]]
    control = np.r_[written("0.linear_attn.in_proj_a")[:50], written("0.linear_attn.in_proj_b")[50:]]
    table = np.r_[values["lm_head.weight"][1:101].ravel(), written("0.mlp.gate_proj"), written("0.mlp.up_proj")[:3584]]
    assert_same(read("model.language_model.norm.weight", (128,)), norm, True)
    assert_same(read("model.language_model.layers.0.linear_attn.in_proj_a.weight", (2, 128)).ravel(), control, True)
    assert_same(read("model.language_model.embed_tokens.weight", (384, 128)).ravel(), table, True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_keeps_its_width(tmp_path, format):
    model, _, _ = plan(write(tmp_path / "model.ninfer", *small(format)[:2]))
    attention, mlp = model.layers[6:]
    matrices = [model.embedding, model.head, *attention.project, attention.out, *mlp.project, mlp.out]
    assert [matrix.format for matrix in matrices] == [FORMATS[format]] * 6


@pytest.mark.parametrize(
    ("recipe", "text"),
    [*((recipe, {}) for recipe in (Q6, BLOCK_FP8, "qwen3_8_27b_nvfp4")), ("qwen3_8_27b", {"intermediate_size": 208})],
)
def test_logits_agree_with_transformers(tmp_path, monkeypatch, backend, recipe, text):
    import torch

    from tests.models.published import loaded_model
    from tests.models.test_logits import assert_agree

    monkeypatch.setattr(loader, "STAGING_BYTES", 60_000)  # so that a matrix takes several slabs
    directory, payload, values = small(recipe, (), None, **text)
    path = write(tmp_path / "model.ninfer", scattered(directory, 20), payload)
    texts = [np.random.default_rng(length).integers(384, size=length).tolist() for length in (7, 70)]
    ours = forced_logits(path, texts, chunks=[40, 9], decoded=6, device=backend)
    state = {name: torch.from_numpy(tensor) for name, tensor in values.items()}
    assert_agree(ours, texts, lambda dtype: loaded_model(configs_of(directory)["text"], state, dtype))
