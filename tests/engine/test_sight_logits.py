"""With pictures, the engine's logits and MTP's agree with transformers, as in tests/models/test_logits.py."""

import copy
import io
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from transformers.initialization import no_init_weights

import ninfer
from ninfer.backend.program import Program
from ninfer.engine.request import Sampling
from ninfer.models.layers import row_stride
from tests.media import samples
from tests.models.drafter_reference import Mtp
from tests.models.published import publish
from tests.models.published_drafters import publish_mtp
from tests.models.test_logits import assert_rows_agree
from tests.models.test_mixture_logits import SHALLOW
from tests.models.test_vision_chart import IMAGE_PAD, TEXT, VIDEO_PAD
from tests.models.towers import REAL_TOWER, ROOT, SMALL_TOWER, patches_of, random_pixels, random_tower

from .seeing import Shown, Watch, showing
from .serving import generate, start

DTYPES = torch.float32, torch.bfloat16
DENSE = TEXT | {"num_hidden_layers": 2, "layer_types": SHALLOW["layer_types"]}
# Every row takes every expert, so no rounding can choose another.
MIXTURE = SHALLOW | {"rope_parameters": TEXT["rope_parameters"], "num_experts": 4, "num_experts_per_tok": 4}


def published(folder, text, tower=SMALL_TOWER, device="cpu", publish=publish):
    """Writes a whole checkpoint, and returns its two oracles."""
    tower = tower | {"out_hidden_size": text["hidden_size"]}
    values = publish(folder, text, device=device, multimodal=True, fused=True)
    values = {name.replace("model.", "model.language_model."): value for name, value in values.items()}
    tensors, tower_values = random_tower(tower, device=device)
    save_file(tensors, folder / "tower.safetensors")
    index, config = folder / "model.safetensors.index.json", folder / "config.json"
    shards = json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, "tower.safetensors")
    index.write_text(json.dumps({"weight_map": shards}))
    added = {"vision_config": tower, "image_token_id": IMAGE_PAD, "video_token_id": VIDEO_PAD}
    config.write_text(json.dumps(json.loads(config.read_text()) | added))

    def oracle(dtype):
        settings = transformers.AutoConfig.from_pretrained(folder)
        experts = {"experts_implementation": "eager"} if "num_experts" in text else {}
        with torch.device(device), no_init_weights():
            model = transformers.AutoModelForImageTextToText.from_config(settings, dtype=dtype, **experts).eval()
        model.load_state_dict(values | {ROOT + name: value for name, value in tower_values.items()})
        return model

    return list(map(oracle, DTYPES))


def inputs_of(model, tokens, images, videos):
    """The last two have the patches and the grid of each item."""
    ids, config = torch.tensor([tokens]), model.config
    kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
    inputs = {"input_ids": ids, "mm_token_type_ids": kinds}
    for items, *names in (images, "pixel_values", "image_grid_thw"), (videos, "pixel_values_videos", "video_grid_thw"):
        inputs |= zip(names, map(torch.cat, zip(*items, strict=True)), strict=bool(items))
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def request_of(parts, max_tokens):
    """No pad is drawn, since transformers would want a feature for it."""
    pads = IMAGE_PAD, VIDEO_PAD
    return showing(parts, 500, pads, max_tokens=max_tokens, sampling=Sampling(logit_bias=dict.fromkeys(pads, -100)))


def cut(parts):
    pixels = [part.pixels for part in parts if isinstance(part, Shown)]
    return [[patches_of(each) for each in pixels if each.shape[1] == frames] for frames in (1, 2)]


def watch_logits(monkeypatch):
    """Of the last row of each step of a lone job that has no drafts, by position."""
    rows, read = {}, [0]

    def keep(workspace, step):
        if step.spans:
            read[0] += step.spans[0][1]
            rows[read[0] - 1] = workspace.activations.logits[0].download()[: workspace.model.head.outputs]

    Watch(monkeypatch, keep)
    return rows


@torch.no_grad()
def assert_agree(ours, oracles, tokens, images, videos):
    logits = (model(**inputs_of(model, tokens, images, videos), use_cache=False).logits[0] for model in oracles)
    assert_rows_agree(ours, *(each[list(ours)].float().cpu().numpy() for each in logits))


def check(folder, backend, oracles, parts, monkeypatch, **options):
    request, ours = request_of(parts, 5), watch_logits(monkeypatch)
    with start(folder, backend, vision=True, prefix_reuse=False, max_context=4096, **options) as core:
        [reply] = generate(core, request)
    assert_agree(ours, oracles, [*request.prompt, *reply.tokens], *cut(parts))


def small_mixture():
    wide, tall, video = map(Shown, map(random_pixels, (1, 1, 3), (1, 1, 2), (96, 192, 64), (224, 64, 96)))
    return [wide, 40, tall, 2, video, 11, Shown(random_pixels(1, 1, 32, 32)), 1]


@pytest.mark.parametrize("options", [{}, {"expert_cache": 0}], ids=["resident", "offloaded"])
def test_a_mixture_of_experts(tmp_path, backend, options, monkeypatch):
    check(tmp_path, backend, published(tmp_path, MIXTURE), small_mixture(), monkeypatch, prefill_chunk=13, **options)


@pytest.mark.gpu
@pytest.mark.large
def test_a_tower_of_the_real_size(tmp_path, monkeypatch):
    text = DENSE | {"hidden_size": 5120, "intermediate_size": 1024}
    screen, photo, video = random_pixels(1, 1, 1088, 1920), random_pixels(1, 1, 480, 352), random_pixels(6, 2, 352, 640)
    try:
        oracles = published(tmp_path, text, REAL_TOWER, "cuda")
        parts = [9, Shown(screen), 4, Shown(video), 20, Shown(photo), 6]
        check(tmp_path, 0, oracles, parts, monkeypatch, prefill_chunk=300)
    finally:
        shutil.rmtree(tmp_path)


@torch.no_grad()
def first_draft_logits(model, weights, inputs):
    """MTP's rows keep their three positions, and join the embedding or the feature of the next token."""
    text, seen, parts = model.model.language_model, {}, Mtp(model, weights)
    with text.register_forward_pre_hook(lambda _, __, keywords: seen.update(keywords), with_kwargs=True):
        hidden = model.model(**inputs, use_cache=False).last_hidden_state[:, :-1]
    halves = parts.norm("mtp.pre_fc_norm_embedding", seen["inputs_embeds"][:, 1:])
    x = parts.linear("mtp.fc", torch.cat([halves, parts.norm("mtp.pre_fc_norm_hidden", hidden)], 2))
    layer, block = copy.deepcopy(text.layers[-1]), "mtp.layers.0."
    layer.load_state_dict({name.removeprefix(block): weight for name, weight in weights.items() if block in name})
    angles = text.rotary_emb(x, seen["position_ids"][-3:, :, :-1])
    causal = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf, dtype=x.dtype).triu(1)
    last = layer(x, position_embeddings=angles, attention_mask=causal)[0, -1]
    return model.lm_head(parts.norm("mtp.norm", last)).float().numpy()


def test_mtp_sees_the_features_and_the_positions_across_chunks(tmp_path, backend, monkeypatch):
    oracles, weights, ours = published(tmp_path, DENSE), publish_mtp(tmp_path, DENSE), {}

    def draft(workspace, step):
        if step.draws and not step.decode:
            program, columns = Program(workspace.device), workspace.model.head.outputs
            workspace.drafting.draft(program, workspace.sequences, 1)
            program.finish(workspace.scratch).run()
            ours[len(ours)] = workspace.activations.logits.view((row_stride(columns),)).download()[:columns]

    Watch(monkeypatch, draft)
    least = [Shown(random_pixels(1, 1, 32, 32 * columns)) for columns in (1, 2, 3)]
    prompts, expected = [small_mixture(), [2, least[0], 1], [2, least[1], 1, least[2], 1]], []
    options = {"spec": "mtp", "draft_quantize": "none", "proposal_head": "full", "prefill_chunk": 2}
    with start(tmp_path, backend, vision=True, max_context=256, **options) as core:
        for parts in prompts:
            request = request_of(parts, 2)
            known = [*request.prompt, generate(core, request)[0].tokens[0]]
            expected.append(
                [first_draft_logits(each, weights, inputs_of(each, known, *cut(parts))) for each in oracles]
            )
    assert_rows_agree(ours, *np.stack(expected, axis=1))


def image_file(height, width, format):
    return {"type": "image", "image": samples.saved(Image.fromarray(random_pixels(1, 1, height, width)[0, 0]), format)}


def video_file():
    """At two frames a second, of a size that needs no resizing. So its frames are taken as they are."""
    return {"type": "video", "video": samples.video(list(random_pixels(6, 1, 64, 96)[:, 0]), rate=2)}


def frames_of(file):
    with pytest.importorskip("av").open(io.BytesIO(file)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return frames.reshape(-1, 2, *frames.shape[1:])


PHOTO, BANNER = partial(image_file, 240, 336, "JPEG"), partial(image_file, 80, 400, "PNG")
FILES = {
    "an-image": [PHOTO],
    "two-images": [BANNER, PHOTO],
    "a-video": [video_file],
    "a-mixture": [PHOTO, video_file, BANNER],
}


@pytest.fixture(scope="module")
def trained(test_data, backend):
    folder, load = test_data / "models/tiny-qwen3.5", transformers.AutoModelForImageTextToText.from_pretrained
    options = {"spec": "none", "prefix_reuse": False, "prefill_chunk": 37, "max_context": 1024}
    with ninfer.Engine(folder, device=backend, vision=True, **options) as engine:
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        yield engine, processor, [load(folder, dtype=dtype).eval() for dtype in DTYPES]


@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_the_trained_model_from_files(trained, files, monkeypatch):
    (engine, processor, oracles), parts, ours = trained, [make() for make in files], watch_logits(monkeypatch)
    content = [each for part in parts for each in (part, {"type": "text", "text": "What is this?"})]
    reply = engine.chat([{"role": "user", "content": content}], max_tokens=6, temperature=0)
    processed = [processor(Image.open(io.BytesIO(p["image"])), return_tensors="pt") for p in parts if "image" in p]
    images = [(each["pixel_values"], each["image_grid_thw"]) for each in processed]
    videos = [patches_of(frames_of(part["video"])) for part in parts if "video" in part]
    assert_agree(ours, oracles, [*reply.prompt_ids, *reply.output_ids], images, videos)
