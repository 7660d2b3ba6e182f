"""Features agree: their error against transformers in FP32 is at most twice that of transformers' own BF16 run."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from transformers import Qwen2VLImageProcessorPil

from ninfer.backend.memory import Arena
from ninfer.backend.operands import Format
from ninfer.backend.vision_ops import Grid
from ninfer.models import vision
from tests.convert.models import config_of, converted, edited, tensors_of, write_model
from tests.weights.artifact import recipes, rig, writer
from tests.weights.artifact.inventory import Inventory

from .test_logits import QWEN3_5, assert_rows_agree
from .towers import (
    REAL_TOWER,
    ROOT,
    SMALL_TOWER,
    features_of,
    loaded_tower,
    oracle_features,
    patches_of,
    poisoned,
    publish_tower,
    random_pixels,
    random_tower,
    transformers_tower,
)

IMAGE, VIDEO, LEAST = random_pixels(1, 1, 160, 224), random_pixels(3, 2, 96, 64), random_pixels(1, 1, 32, 32)


def assert_agree(tower, config, values, inputs=(IMAGE, VIDEO), device="cpu", cut=patches_of):
    oracles = [transformers_tower(config, values, dtype, device) for dtype in (torch.float32, torch.bfloat16)]
    for pixels in inputs:
        ours, patches = dict(enumerate(features_of(tower, pixels))), cut(pixels)
        assert_rows_agree(ours, *(oracle_features(oracle, *patches) for oracle in oracles))


def tower_values(tensors):
    return {name.removeprefix(ROOT): torch.as_tensor(t).float() for name, t in tensors.items() if name.startswith(ROOT)}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    tensors, values = random_tower(SMALL_TOWER)
    return publish_tower(tmp_path_factory.mktemp("tower"), SMALL_TOWER, tensors), values


@pytest.mark.parametrize("portable", [False, True], ids=["fastest", "portable"])
def test_an_image_a_video_and_the_least_picture(small, backend, portable):
    folder, values = small
    with loaded_tower(backend, folder, portable=portable) as tower:
        assert_agree(tower, SMALL_TOWER, values, [IMAGE, VIDEO, LEAST])


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 128, "intermediate_size": 64},
        {"hidden_act": "gelu", "rope_parameters": {"rope_type": "axial", "rope_theta": 50.0}},
        {"patch_size": 8},
    ],
    ids=["heads-of-64", "other-gelu-and-theta", "patches-of-8"],
)
def test_other_configs(tmp_path, backend, change):
    config = SMALL_TOWER | change
    tensors, values = random_tower(config)
    with loaded_tower(backend, publish_tower(tmp_path, config, tensors, "qwen3_5_moe")) as tower:
        assert_agree(tower, config, values, cut=partial(patches_of, size=config["patch_size"]))


def test_pixels_mean_what_they_do_to_the_processor(small, tmp_path, backend):
    (original, values), statistics = small, {"image_mean": [0.48, 0.2, 0.7], "image_std": [0.27, 0.6, 0.4]}
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
    processor = Qwen2VLImageProcessorPil(patch_size=16, do_resize=False, **statistics)

    def cut(pixels):
        processed = processor(pixels[0, 0], return_tensors="pt")
        return processed["pixel_values"], processed["image_grid_thw"]

    with loaded_tower(backend, folder) as tower:
        assert_agree(tower, SMALL_TOWER, values, [IMAGE], cut=cut)


def test_the_trained_models_tower(test_data, backend):
    folder = test_data / "models/tiny-qwen3.5"
    config = config_of(folder)["vision_config"]
    with loaded_tower(backend, folder) as tower:
        assert_agree(tower, config, tower_values(tensors_of(folder)))


@pytest.mark.gpu
@pytest.mark.large
def test_a_tower_of_the_real_size(tmp_path):
    tensors, values = random_tower(REAL_TOWER, device="cuda")
    inputs = [random_pixels(1, 1, 1088, 1920), random_pixels(4, 2, 352, 640), random_pixels(1, 1, 1536, 1600)]
    try:
        with loaded_tower(0, publish_tower(tmp_path, REAL_TOWER, tensors)) as tower:
            assert_agree(tower, REAL_TOWER, values, inputs, "cuda")
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.parametrize(("layout", "format"), [("bf16", Format.BF16), ("medley", Format.INT4)], ids=["bf16", "int4"])
def test_the_tower_of_a_checkpoint_and_of_its_conversion(tmp_path, backend, layout, format):
    text = QWEN3_5 | {"num_hidden_layers": 1}
    tensors, values = random_tower(SMALL_TOWER, layout)
    decoder = write_model(tmp_path / "decoder", text, multimodal=True)
    model = edited(decoder, tmp_path / "model", lambda others: others.update(tensors))
    (model / "config.json").write_text(json.dumps(config_of(model) | {"vision_config": SMALL_TOWER}))

    for folder, expected in ((model, format), (converted(model, "fp8", tmp_path / "out"), Format.BF16)):
        with loaded_tower(backend, folder) as tower:
            assert tower.blocks[0].out.weight.format is expected
            assert_agree(tower, SMALL_TOWER, values, [VIDEO])


def test_the_tower_of_an_artifact_and_of_its_conversion(tmp_path, backend):
    configs = recipes.small_configs() | {"vision": recipes.vision_config(2, 144, 208, 2, 49)}
    inventory = Inventory(configs, recipes.FORMATS["qwen3_8_27b"], proposal_rows=128)
    directory, payload, values = writer.encode_model(inventory, rig.RESOURCES, recipes.random_sources(inventory))
    writer.write(artifact := tmp_path / "model.ninfer", directory, payload)
    config, values = configs["vision"] | {"out_hidden_size": 128}, tower_values(values)

    with loaded_tower(backend, artifact) as tower:
        layers = tower.embedding, tower.blocks[0].project, tower.blocks[0].down, tower.merger_out
        assert [layer.weight.format for layer in layers] == [Format.INT6, Format.INT4, Format.INT5, Format.INT8]
        assert_agree(tower, config, values)
    with loaded_tower(backend, converted(artifact, "int8", tmp_path / "out")) as tower:
        assert_agree(tower, config, values)


@pytest.mark.parametrize("model", ["random:tiny", "random:tiny-moe:nvfp4"])
def test_a_random_tower_is_the_one_that_its_conversion_holds(tmp_path, backend, model):
    out = converted(model, "int4", tmp_path)
    config = config_of(out)["vision_config"]
    with loaded_tower(backend, model) as original, loaded_tower(backend, out) as copy:
        assert_agree(original, config, tower_values(tensors_of(out)))
        features = features_of(copy, IMAGE)
        assert np.array_equal(features, features_of(original, IMAGE)) and 0.1 < features.std() < 10


def test_quantizing_leaves_the_tower_alone(small, backend):
    folder, _ = small
    with loaded_tower(backend, folder) as plain, loaded_tower(backend, folder, Format.NVFP4) as asked:
        assert np.array_equal(features_of(asked, IMAGE), features_of(plain, IMAGE))


@pytest.mark.parametrize("root", ["visual.", "model.language_model.visual."])
def test_the_names_of_re_saves(tmp_path, root):
    tensors, values = random_tower(SMALL_TOWER)
    renamed = {name.replace(ROOT, root): tensor for name, tensor in tensors.items()}
    with loaded_tower("cpu", publish_tower(tmp_path, SMALL_TOWER, renamed)) as tower:
        assert_agree(tower, SMALL_TOWER, values, [VIDEO])


def test_rows_in_several_chunks(small, backend, monkeypatch):
    folder, values = small
    monkeypatch.setattr(vision, "CHUNK_ROWS", 48)
    with loaded_tower(backend, folder) as tower:
        assert_agree(tower, SMALL_TOWER, values)


def test_a_run_borrows_from_several_tensors_and_stays_within_them(small, backend):
    with loaded_tower(backend, small[0]) as tower:
        device, needed = tower.places.arena.device, tower.working_bytes(Grid(3, 6, 4))
        residual_bytes, guard = 3 * 6 * 4 * 144 * 4, 1000  # the guards also leave the tensors unaligned
        wholes = [poisoned(device, (size + 2 * guard,)) for size in (10, residual_bytes + 24, needed)]
        lent = [wholes[0][guard:-guard], wholes[1][guard:-guard], wholes[2][guard : -guard - residual_bytes + 24]]
        assert np.array_equal(features_of(tower, VIDEO, lent, mapped=True), features_of(tower, VIDEO))
        for whole, part in zip(wholes, lent, strict=True):
            outside = np.delete(whole.download(), np.s_[guard : guard + part.nbytes])
            assert (outside == 0xFF).all()


def test_too_little_memory_is_known_before_any_is_allocated(small, backend):
    with loaded_tower(backend, small[0]) as tower:
        grid = Grid(2, 10, 14)
        memory = Arena(tower.places.arena.device).reserve((tower.working_bytes(grid),), np.uint8)
        assert tower.borrow(grid, 2, [memory]).pixels.shape == (2, 2, 160, 224, 3)
        assert tower.borrow(grid, 2, [memory[:-1]]) is None
        assert tower.borrow(grid, 2, []) is None
