"""Prompts with media have the ids that transformers' processor gives them, under every published template."""

import io
import json
from contextlib import closing
from unittest import mock

import pytest
from PIL import Image

from ninfer.chat.request import ChatRequest
from ninfer.chat.service import ChatService
from ninfer.engine.options import EngineOptions

from .fakes import scripted, user
from .pictures import mp4, png
from .scripted import PlayingCore
from .test_history import PUBLISHED

PAD = "<|video_pad|>"


def text(words):
    return {"type": "text", "text": words}


def image(width, height):
    return {"type": "image", "image": png(width, height)}


def video(frames, rate, width, height):
    return {"type": "video", "video": mp4(frames, rate, width, height), "shape": (frames, rate, width, height)}


def conversations():
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": "screen"}}}
    return [
        [user([image(640, 480), text("What is this?")])],
        [user([text("Compare "), image(1920, 1080), text(" with\n"), image(50, 333), text(" ")])],
        [user([video(75, 30, 320, 180), text("What happens?")])],
        [
            {"role": "system", "content": "Be brief."},
            user(
                [
                    text("See <"),
                    video(40, 8, 100, 60),
                    image(80, 80),
                    text("Both "),
                    video(4, 25, 64, 64),
                    video(12, 3, 48, 200),
                ]
            ),
            {"role": "assistant", "content": "", "reasoning_content": "Look again.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": [image(1280, 720), text("\nThe screen.")]},
            {"role": "assistant", "content": "A desktop."},
            user([image(31, 700)]),
        ],
    ]


@pytest.fixture(scope="module")
def folder(test_data):
    return test_data / "models/tiny-qwen3.5"


@pytest.fixture(scope="module")
def processor(folder):
    """Its video processor needs torchvision to resize pixels, so `Videos` calls only that one's arithmetic."""
    import numpy as np
    import transformers
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize
    from transformers.video_utils import VideoMetadata

    size = json.loads((folder / "video_preprocessor_config.json").read_text())["size"]

    class Videos:
        merge_size = temporal_patch_size = 2

        def __call__(self, shapes, **_):
            grids, metadata = [], []
            for frames, rate, width, height in shapes:
                metadata.append(known := VideoMetadata(frames, rate))
                known.frames_indices = Qwen3VLVideoProcessor.sample_frames(Qwen3VLVideoProcessor, known)
                count = len(known.frames_indices)
                height, width = smart_resize(count, height, width, 2, 32, size["shortest_edge"], size["longest_edge"])
                grids.append([-(-count // 2), height // 16, width // 16])
            return {"video_grid_thw": np.array(grids), "video_metadata": metadata}

    class Processor(transformers.Qwen3VLProcessor):
        def _process_videos(self, videos, **_):
            inputs = self.video_processor(videos)
            return {}, [self.replace_video_token(inputs, index) for index in range(len(videos))]

    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    with mock.patch.object(Processor, "check_argument_for_proper_class"):
        return Processor(images, tokenizer, Videos())


@pytest.mark.parametrize("name", PUBLISHED)
def test_ids_and_grids_are_those_of_transformers(test_data, folder, processor, name):
    template = test_data / "data/models" / name / "chat_template.jinja"
    with scripted(core := PlayingCore()):
        service = ChatService(str(folder), EngineOptions(vision=True), template=template)
    with closing(service):
        for messages in conversations():
            parts = [part for message in messages for part in message["content"] if isinstance(part, dict)]
            prompt = processor.tokenizer.apply_chat_template(
                messages, chat_template=template.read_text(), add_generation_prompt=True, tokenize=False
            )
            expected = processor(
                text=prompt.replace(f"<|vision_start|>{PAD}<|vision_end|>", PAD),  # as releases after 5.17 do
                images=[Image.open(io.BytesIO(part["image"])) for part in parts if "image" in part] or None,
                videos=[part["shape"] for part in parts if "video" in part] or None,
            )
            with closing(service.stream(ChatRequest(messages))) as deltas:
                next(deltas)
            request = core.requests[-1]
            assert request.prompt == list(expected["input_ids"][0])
            kinds = [part["type"] for part in parts if part["type"] != "text"]
            grids = [list(item.grid) for item, kind in zip(request.media, kinds, strict=True) if kind == "image"]
            assert grids == [grid.tolist() for grid in expected.get("image_grid_thw", ())]
