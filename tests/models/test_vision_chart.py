"""Charts give the positions that transformers does, and with features they give its logits."""

import numpy as np
import pytest
import torch
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration
from transformers.initialization import no_init_weights

from ninfer.backend.operands import CHARTED
from ninfer.errors import ModelError
from ninfer.models import dflash, mtp
from ninfer.models.config import Config
from ninfer.models.layers import Attention
from ninfer.models.rope import axis_pairs, with_yarn
from ninfer.models.vision_chart import Picture, chart_of
from ninfer.weights.source import open_source, random_drafter

from .building import building
from .driver import driving
from .published import publish
from .test_logits import QWEN3_5, assert_rows_agree
from .towers import (
    SMALL_TOWER,
    patches_of,
    publish_tower,
    random_pixels,
    random_tower,
)

IMAGE_PAD, VIDEO_PAD = 507, 508
# A fast theta, so that every pair's axis shows within a few tokens.
TEXT = QWEN3_5 | {"rope_parameters": QWEN3_5["rope_parameters"] | {"rope_theta": 10.0, "mrope_section": [13, 11, 8]}}
WIDE, TALL, VIDEO = random_pixels(1, 1, 96, 224), random_pixels(1, 1, 192, 64), random_pixels(3, 2, 64, 96)
# A number is so many tokens of text.
PROMPTS = {
    "an-image": [5, WIDE, 4],
    "two-images": [WIDE, 2, TALL, 9],
    "a-video": [3, VIDEO, 6],
    "a-mixture": [40, TALL, 2, VIDEO, 11, WIDE, 1, random_pixels(1, 1, 32, 32), 3],
}
prompts = pytest.mark.parametrize("parts", PROMPTS.values(), ids=PROMPTS)


def laid_out(parts):
    """The prompt's tokens and pictures."""
    rng, tokens, pictures, features = np.random.default_rng(0), [], [], 0
    for part in parts:
        if isinstance(part, int):
            tokens += rng.integers(0, 500, part).tolist()
            continue
        count, frames, height, width, _ = part.shape
        for _ in range(count):
            tokens += rng.integers(0, 500, 4 * (frames > 1)).tolist()  # a video's timestamp
            pictures.append(Picture(len(tokens), height // 32, width // 32, features))
            tokens += [VIDEO_PAD if frames > 1 else IMAGE_PAD] * (height * width // 1024)
            features += height * width // 1024
    return tokens, pictures


def media_of(parts):
    return [part for part in parts if not isinstance(part, int)]


def oracle_inputs(tokens, parts):
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_PAD) + 2 * (ids == VIDEO_PAD)}
    for frames, names in enumerate([("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")], 1):
        if cut := [patches_of(pixels) for pixels in media_of(parts) if pixels.shape[1] == frames]:
            inputs |= zip(names, map(torch.cat, zip(*cut, strict=True)), strict=True)
    return inputs


def oracle(dtype, values=None):
    config = Qwen3_5Config(
        text_config=TEXT, vision_config=dict(SMALL_TOWER), image_token_id=IMAGE_PAD, video_token_id=VIDEO_PAD
    )
    with no_init_weights():
        model = Qwen3_5ForConditionalGeneration._from_config(config, dtype=dtype).eval()
    if values:
        model.load_state_dict(values)
    return model


@prompts
def test_positions_are_those_of_transformers(parts):
    tokens, pictures = laid_out(parts)
    positions, [[delta]] = oracle(torch.float32).model.get_rope_index(**oracle_inputs(tokens, parts))
    entries, lag = chart_of(pictures)
    lags = np.r_[entries["lags"], np.full((len(tokens) - len(entries), 3), lag)]
    assert np.array_equal(np.arange(len(tokens)) - lags.T, positions[:, 0]) and lag == -delta

    pads = np.flatnonzero(np.array(tokens) >= IMAGE_PAD)
    assert np.array_equal(np.flatnonzero(entries["feature"]), pads) and len(entries) == pads[-1] + 1
    assert np.array_equal(entries["feature"][pads], 1 + np.arange(len(pads)))


def test_plain_text_has_an_empty_chart():
    entries, lag = chart_of([])
    assert (len(entries), entries.dtype, lag) == (0, CHARTED, 0)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The decoder's folder, the tower's, and the two oracles of both together."""
    decoder, tower = tmp_path_factory.mktemp("decoder"), tmp_path_factory.mktemp("tower")
    values = {name.replace("model.", "model.language_model."): value for name, value in publish(decoder, TEXT).items()}
    tensors, tower_values = random_tower(SMALL_TOWER)
    values |= {f"model.visual.{name}": value for name, value in tower_values.items()}
    oracles = [oracle(dtype, values) for dtype in (torch.float32, torch.bfloat16)]
    return decoder, publish_tower(tower, SMALL_TOWER, tensors), oracles


@prompts
@torch.no_grad()
def test_logits_agree_through_chunks_decoding_and_verifying(published, backend, parts):
    (decoder, tower_folder, oracles), (tokens, pictures) = published, laid_out(parts)
    entries, lag = chart_of(pictures)
    with driving(backend, decoder, width=3, token_count=500, tower=tower_folder) as driver:
        space, row = driver.workspace, 0
        for pixels in media_of(parts):
            _programs = space.encoder.run(pixels, row)
            space.device.synchronize()
            row += pixels[:, 0, ::32, ::32, 0].size
        space.lanes.charts[0][: len(entries)].upload(entries)
        driver.admit(0, tokens)
        driver.change_lane(0, charted=len(entries), lag=lag)

        ours = driver.prefill([len(tokens)], [7, 3, 11])
        ours[0, len(tokens)] = driver.round([0])[0, 0]
        text = [*driver.known(0), 1, 2]
        driver.plant_drafts(0, text[-2:])
        ours |= {(0, len(text) - 3 + index): row for index, row in enumerate(driver.round([0], width=3)[0])}

    inputs, places = oracle_inputs(text, parts), [position for _, position in ours]
    assert_rows_agree(ours, *(model(**inputs, use_cache=False).logits[0, places].float().numpy() for model in oracles))


def test_the_target_and_mtp_follow_the_charts_and_dflash_does_not():
    def pairs(layers):
        return {(layer.heads.height_pairs, layer.heads.width_pairs) for layer in layers if isinstance(layer, Attention)}

    source = open_source("random:tiny")
    drafter = random_drafter(source, "dflash")
    drafter.config["mrope_section"] = [11, 11, 10]  # as if copied from the target's
    with building(source.config, source.open_checkpoint()) as (target, loader):
        layer = mtp.build(Config.of_text_model(source.config), loader, target, None).block.attention
        assert pairs(target.layers) == pairs([layer]) == {(11, 10)}
        assert pairs(dflash.build(drafter, loader, target, None).layers) == {(0, 0)}


def test_yarn_keeps_the_axes():
    assert axis_pairs(with_yarn(Config(TEXT), 2), [11, 11, 10]) == (11, 8)


@pytest.mark.parametrize("section", [[16, 16], [32, 0, 0], [11, 11, 10.0], "11,11,10"], ids=str)
def test_bad_sections_are_refused(section):
    with pytest.raises(ModelError, match="mrope_section must list three integers"):
        axis_pairs(Config({"rope_parameters": {"mrope_section": section}}), [11, 11, 10])
