"""What a conversion writes, judged by the libraries that own the layout."""

import functools
import json
import tracemalloc

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, CompressedTensorsConfig

import ninfer
from tests.weights.artifact import rig, writer

from .models import (
    FORMATS,
    LLAMA,
    QWEN,
    config_of,
    converted,
    decoded,
    edited,
    matrix_shapes,
    relative_errors,
    tensors_of,
    write_model,
)

# For a normal distribution: FP8's relative step is 2^-3, and integers cover 5.5 deviations in 2^bits steps.
MOST_ERROR = {"nvfp4": 0.1, "fp8": 0.03, "int4": 0.1, "int8": 0.007}
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


def through_transformers(folder, kind=AutoModelForCausalLM):
    """FP32 holds every product of a code and its scales exactly."""
    pytest.importorskip("compressed_tensors")
    settings = {"dtype": torch.float32, "quantization_config": CompressedTensorsConfig(dequantize=True)}
    model, report = kind.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(report.values())
    return model


def assert_transformers_agrees(folder, shapes, kind=AutoModelForCausalLM):
    model = through_transformers(folder, kind)
    for module, ours in decoded(folder, shapes).items():
        assert torch.equal(model.get_submodule(module).weight.float(), ours), module


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
class TestTransformersDecodesWhatWeDo:
    @pytest.mark.parametrize("format", FORMATS)
    def test_in_each_format(self, qwen, tmp_path, format):
        assert_transformers_agrees(converted(qwen, format, tmp_path, "--shard-size", "100KiB"), matrix_shapes(qwen))

    def test_with_a_quantized_head_and_embedding(self, qwen, tmp_path):
        converted(qwen, "int4", tmp_path, "--quantize-head", "nvfp4", "--quantize-embedding", "fp8")
        assert {"lm_head.weight_scale", "model.embed_tokens.weight_scale"} <= set(tensors_of(tmp_path))
        assert config_of(tmp_path)["quantization_config"]["format"] == "mixed-precision"
        assert_transformers_agrees(tmp_path, matrix_shapes(qwen))

    def test_with_a_tied_head_and_widths_that_need_smaller_groups(self, llama, tmp_path):
        config = config_of(converted(llama, "int8", tmp_path))
        groups = config["quantization_config"]["config_groups"].values()
        assert sorted(group["weights"]["group_size"] for group in groups) == [32, 64]
        assert config["tie_word_embeddings"] and not any("lm_head" in name for name in tensors_of(tmp_path))
        assert_transformers_agrees(tmp_path, matrix_shapes(llama))

    def test_with_a_tied_head_that_is_quantized(self, llama, tmp_path):
        shapes = matrix_shapes(llama)
        assert not config_of(converted(llama, "nvfp4", tmp_path, "--quantize-head", "fp8"))["tie_word_embeddings"]
        assert_transformers_agrees(tmp_path, shapes | {"lm_head": shapes["model.embed_tokens"]})

    @pytest.mark.parametrize("format", FORMATS)
    def test_with_zeros_and_extreme_magnitudes(self, llama, tmp_path, format):
        def edit(tensors):
            tensors[f"{DOWN}.weight"].zero_()
            up = tensors[f"{UP}.weight"]
            up[0], up[1, :64] = 0, 0
            up[2] *= 2**-40
            up[3, :64] *= 2**20

        out = converted(edited(llama, tmp_path / "odd", edit), format, tmp_path / "out")
        assert_transformers_agrees(out, matrix_shapes(llama))
        values = decoded(out, matrix_shapes(llama))
        assert not values[DOWN].any() and not values[UP][0].any() and not values[UP][1, :64].any()
        assert through_transformers(out).float()(torch.tensor([[1, 2, 3]])).logits.isfinite().all()

    def test_with_a_vision_tower_and_mtp(self, test_data, tmp_path):
        model = test_data / "models/tiny-qwen3.5"
        shapes = {module: shape for module, shape in matrix_shapes(model).items() if not module.startswith("mtp.")}
        assert_transformers_agrees(converted(model, "nvfp4", tmp_path), shapes, AutoModelForImageTextToText)

    def test_from_an_artifact(self, tmp_path):
        directory, payload, values = rig.small("qwen3_8_27b_nvfp4")
        writer.write(tmp_path / "model.ninfer", directory, payload)
        out = converted(tmp_path / "model.ninfer", "nvfp4", tmp_path / "out")
        shapes = {name.removesuffix(".weight"): t.shape for name, t in values.items() if t.ndim == 2}
        shapes = {module: shape for module, shape in shapes.items() if module.startswith(("model.", "lm_head"))}
        model = through_transformers(out, AutoModelForImageTextToText)
        for module, ours in decoded(out, shapes).items():
            # The MLPs keep the artifact's global scales, and for those the library rounds its weights to BF16.
            assert torch.equal(model.get_submodule(module).weight.bfloat16(), ours.bfloat16()), module


@pytest.mark.parametrize("format", ["nvfp4", "int4", "int8"])
def test_compressed_tensors_decodes_a_packed_embedding(qwen, tmp_path, format):
    """transformers cannot load one, whoever wrote it."""
    library, module = pytest.importorskip("compressed_tensors"), "model.embed_tokens"
    converted(qwen, "fp8", tmp_path, "--quantize-embedding", format)
    config = library.QuantizationConfig.model_validate(config_of(tmp_path)["quantization_config"])
    matching = functools.partial(library.utils.is_match, module, torch.nn.Embedding(1, 1), ignore=config.ignore)
    [scheme] = [scheme for scheme in config.config_groups.values() if matching(scheme.targets)]
    parts = {name.rpartition(".")[2]: tensor for name, tensor in tensors_of(tmp_path).items() if module in name}
    parts["weight_scale"] = parts["weight_scale"].float()
    theirs = library.BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
    assert torch.equal(theirs.float(), decoded(tmp_path, {module: (320, 128)})[module])


@pytest.mark.parametrize("recipe", ["qwen3_8_27b", "qwen3_8_27b_nvfp4"])
def test_an_artifact_becomes_the_checkpoint_that_it_stands_for(tmp_path, recipe, caplog):
    directory, payload, values = rig.small(recipe)
    writer.write(tmp_path / "model.ninfer", directory, payload)
    out = converted(tmp_path / "model.ninfer", "int8", tmp_path / "out")
    assert "dflash2, dflash" in caplog.text
    assert all((out / name).read_bytes() == content for name, content in rig.RESOURCES.items())

    originals = {name: torch.tensor(array) for name, array in values.items() if ":" not in name}  # no drafter's
    shapes = {name.removesuffix(".weight"): tuple(t.shape) for name, t in originals.items() if t.dim() == 2}
    written = tensors_of(out) | {f"{module}.weight": matrix for module, matrix in decoded(out, shapes).items()}
    assert any("visual" in name for name in originals) and "mtp.fc.weight" in originals
    assert max(relative_errors(written, originals).values()) < MOST_ERROR["int8"]
    with ninfer.Engine(out, device="cpu", threads=1, max_context=128, spec="mtp") as engine:
        assert len(engine.chat("Hi", max_tokens=3, ignore_eos=True).output_ids) == 3


@pytest.mark.parametrize("format", FORMATS)
def test_the_search_beats_plain_rounding_in_every_matrix(qwen, tmp_path, backend, format):
    shapes = {module: shape for module, shape in matrix_shapes(qwen).items() if module.endswith(("proj", "qkv", "_z"))}
    originals = decoded(qwen, shapes)
    searched, plain = (
        relative_errors(decoded(converted(qwen, format, tmp_path / name, *flags, device=backend), shapes), originals)
        for name, flags in (("searched", []), ("plain", ["--no-search"]))
    )
    assert len(shapes) == 13
    for module in shapes:
        assert searched[module] < plain[module] < MOST_ERROR[format], module


def test_projections_that_engines_fuse_share_a_global_scale(qwen, tmp_path):
    def edit(tensors):
        for name, tensor in tensors.items():
            tensor *= 8 if any(module in name for module in ("up_proj", "v_proj", "in_proj_z")) else 1

    tensors = tensors_of(converted(edited(qwen, tmp_path / "uneven", edit), "nvfp4", tmp_path / "out"))

    def scales(block, *modules):
        return {float(tensors[f"model.layers.{block}.{module}.weight_global_scale"]) for module in modules}

    for block, fused, apart in [
        ("0.mlp", ("gate_proj", "up_proj"), "down_proj"),
        ("1.self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj"),
        ("0.linear_attn", ("in_proj_qkv", "in_proj_z"), "out_proj"),
    ]:
        assert len(scales(block, *fused)) == 1
        assert max(scales(block, *fused)) < max(scales(block, apart))


def test_shards_are_within_their_size_and_the_index_lists_them(qwen, tmp_path):
    converted(qwen, "int4", tmp_path, "--shard-size", "90KiB")
    index, homes = json.loads((tmp_path / "model.safetensors.index.json").read_text()), {}
    for path in tmp_path.glob("*.safetensors"):
        with safe_open(path, "pt") as shard:
            names = shard.keys()
            assert sum(shard.get_tensor(name).nbytes for name in names) <= 90 << 10
            homes |= dict.fromkeys(names, path.name)
    assert index["weight_map"] == homes and len(set(homes.values())) > 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors_of(tmp_path).values())


def test_all_else_is_kept_bit_for_bit_and_no_code_comes_along(qwen, tmp_path):
    extras = {
        "model.visual.blocks.0.attn.qkv.weight": torch.randn(48, 20).bfloat16(),
        "model.visual.blocks.0.attn.qkv.bias": torch.randn(48).half(),
        "model.layers.0.linear_attn.dt_bias": torch.randn(2),  # which BF16 would round
        "scalar": torch.tensor(3),
    }
    source = edited(qwen, tmp_path / "source", lambda tensors: tensors.update(extras))
    kept = ["tokenizer.json", "chat_template.jinja", "preprocessor_config.json", "generation_config.json", "LICENSE"]
    for name in [*kept, "modeling.py", "hf_quant_config.json"]:
        (source / name).write_text(f"this is {name}")
    out = converted(source, "fp8", tmp_path / "out")

    written = tensors_of(out)
    for name, tensor in tensors_of(source).items():
        if not name.endswith(("proj.weight", "proj_qkv.weight", "proj_z.weight")):
            assert torch.equal(written[name].double(), tensor.double()), name
    assert {path.name for path in out.iterdir() if "safetensors" not in path.name} == {*kept, "config.json"}
    assert all((out / name).read_text() == f"this is {name}" for name in kept)


def test_a_width_that_no_group_divides_stays_bf16(tmp_path):
    source = write_model(tmp_path / "source", LLAMA | {"intermediate_size": 48})
    tensors = tensors_of(converted(source, "int4", tmp_path / "out", "--group-size", "32"))
    assert tensors[f"{DOWN}.weight"].dtype == torch.bfloat16
    assert tensors[f"{UP}.weight_scale"].shape == (48, 192 // 32)


def test_a_quantized_source_is_rounded_again_and_its_head_stays_narrow(tmp_path, qwen, caplog):
    source, shapes = write_model(tmp_path / "source", QWEN, "unsloth"), matrix_shapes(qwen)
    out = converted(source, "int8", tmp_path / "out")
    assert "quantized already" in caplog.text
    errors = relative_errors(decoded(out, shapes), decoded(source, shapes))
    assert errors.pop("lm_head") == 0 and tensors_of(out)["lm_head.weight"].dtype == torch.float8_e4m3fn
    assert max(errors.values()) < MOST_ERROR["int8"]
    assert not any("input" in name and "scale" in name for name in tensors_of(out))


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_converting_to_the_same_format_loses_nothing(qwen, tmp_path, format):
    once, shapes = converted(qwen, format, tmp_path / "once"), matrix_shapes(qwen)
    twice = converted(once, format, tmp_path / "twice")
    assert max(relative_errors(decoded(twice, shapes), decoded(once, shapes)).values()) == 0


def test_memory_is_less_than_one_large_tensor(llama, tmp_path):
    rows = 1 << 17

    def edit(tensors):
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:256].repeat(rows // 256, 1).half()

    source = edited(llama, tmp_path / "source", edit)
    (source / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": rows}))
    tracemalloc.start()  # which sees NumPy's arrays. The device has one slab, and files are only mapped
    try:
        converted(source, "fp8", tmp_path / "out", "--quantize-head", "nvfp4", "--no-search")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows * 192 * 2 / 2
    # The rows repeat, so any slab that was misplaced would show.
    head = tensors_of(tmp_path / "out")["lm_head.weight_packed"].view(rows // 256, 256, -1)
    assert head.any() and (head == head[0]).all()


def test_a_random_model_becomes_a_folder_that_says_what_it_did(tmp_path, backend):
    def reply(model, **options):
        with ninfer.Engine(model, device=backend, threads=1, max_context=128, spec="mtp", **options) as engine:
            return engine.chat("Hello", temperature=0, max_tokens=4, enable_thinking=False).output_ids

    out = converted("random:tiny", "int4", tmp_path, device=backend)
    assert list(reply(out)) == list(reply("random:tiny", quantize="int4"))


@pytest.mark.parametrize("format", FORMATS)
def test_the_trained_model_keeps_its_answers_and_its_mtp(test_data, tmp_path, backend, format):
    model = test_data / "models/tiny-qwen3.5"
    flags = ["--quantize-head", format, "--quantize-embedding", format]
    out = converted(model, format, tmp_path, *flags, device=backend)
    written = tensors_of(out)
    kept = {name: tensor for name, tensor in tensors_of(model).items() if name.startswith(("mtp.", "model.visual."))}
    assert len(kept) > 30 and all(torch.equal(written[name], tensor) for name, tensor in kept.items())

    drafts = {"spec": "mtp", "draft_tokens": 3, "spec_length_policy": "fixed"}
    with ninfer.Engine(out, device=backend, threads=1, max_context=1024, **drafts) as engine:
        for case in json.loads((model / "expected.json").read_text())["cases"]:
            thinking = case["enable_thinking"]
            reply = engine.chat(case["messages"], tools=case["tools"], enable_thinking=thinking, temperature=0)
            assert list(reply.output_ids) == case["output_ids"]
            assert reply.draft_n_accepted > len(case["output_ids"]) / 2


def test_a_terminal_gets_a_progress_bar(llama, tmp_path, capsys, monkeypatch):
    converted(llama, "int4", tmp_path / "quiet")
    assert "Converting" not in capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    converted(llama, "int4", tmp_path / "shown")
    assert "Converting:   0%" in capsys.readouterr().err


def test_gptq_and_block_fp8_sources(llama, tmp_path):
    torch.manual_seed(0)
    codes, scales = torch.randint(16, (160, 192)), (torch.rand(160, 3) + 0.5).half()
    blocks, block_scales = torch.randn(192, 160).to(torch.float8_e4m3fn), torch.rand(2, 2) + 0.5

    def edit(tensors):
        del tensors[f"{UP}.weight"]
        tensors[f"{UP}.qweight"] = (codes.view(160, -1, 8) << torch.arange(0, 32, 4)).sum(2).T.contiguous().int()
        tensors[f"{UP}.qzeros"] = torch.full((3, 160 // 8), 0x55555555, dtype=torch.int32)  # one less than they mean
        tensors[f"{UP}.scales"] = scales.T.contiguous()
        tensors |= {f"{DOWN}.weight": blocks, f"{DOWN}.weight_scale_inv": block_scales}

    source = edited(llama, tmp_path / "source", edit)
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 64}
    (source / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": declared}))
    out = converted(source, "int8", tmp_path / "out")
    originals = {
        UP: (codes - 6) * scales.float().repeat_interleave(64, 1),
        DOWN: blocks.float() * block_scales.kron(torch.ones(128, 128))[:192, :160],
    }
    values = decoded(out, {module: tuple(matrix.shape) for module, matrix in originals.items()})
    assert max(relative_errors(values, originals).values()) < MOST_ERROR["int8"]
    assert config_of(out)["quantization_config"]["quant_method"] == "compressed-tensors"
