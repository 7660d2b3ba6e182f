import json

import pytest

from ninfer.chat.checkpoint import read_text_files
from ninfer.chat.defaults import ModelDefaults
from ninfer.chat.request import ChatOptions, ChatRequest
from ninfer.engine.request import Sampling
from ninfer.errors import RequestError

from .fakes import CONTROL, ScriptedCore, scripted_service, user, write_checkpoint

INVALID = {
    "max_tokens": [-1, 1.5, "9", True],
    "temperature": [-0.1, 2.1, float("nan"), "hot"],
    "top_k": [-2, 2**31, 0.5],
    "top_p": [1.1, []],
    "min_p": [-1],
    "presence_penalty": [3],
    "frequency_penalty": [-3, float("inf")],
    "seed": [2**64, 1.0],
    "stop": ["", [1], {"a": 1}, ["a"] * 17, "a" * 1025],
    "enable_thinking": [1, "yes"],
    "preserve_thinking": [0],
    "reasoning_effort": ["vast", []],
    "thinking_budget": [-1, 1.5],
    "repetition_penalty": [0, -1, 11, "1"],
    "logit_bias": [[], {"a": 1}, {-1: 1}, {"1.5": 1}, {True: 1}, {1: 101}, {1: None}, dict.fromkeys(range(1025), 1)],
    "top_logprobs": [-1, 21, True],
    "min_tokens": [-1, "1"],
    "ignore_eos": [1],
    "priority": [0.5, 2**31],
    "cache_salt": [1, b"a", "a" * 1025, "\ud800"],
}


@pytest.mark.parametrize("field", vars(ChatOptions()))
def test_every_option_is_checked(field):
    for value in INVALID[field]:
        with pytest.raises(RequestError, match=field) as caught:
            ChatOptions(**{field: value})
        assert caught.value.field == field


def test_an_effort_decides_thinking_ahead_of_the_defaults():
    assert ChatOptions(reasoning_effort="low").over(ChatOptions(enable_thinking=False)).enable_thinking
    assert ChatOptions(enable_thinking=True).over(ChatOptions(reasoning_effort="none")).enable_thinking
    with pytest.raises(RequestError, match="reasoning_effort is none"):
        ChatOptions(enable_thinking=True, reasoning_effort="none")


def recommended(folder, config):
    defaults = ModelDefaults(config, read_text_files(folder))
    modes = [defaults.sampling(ChatOptions(), thinking=thinking) for thinking in (True, False)]
    return [(mode.temperature, mode.top_p, mode.top_k, mode.presence_penalty) for mode in modes]


@pytest.mark.parametrize(
    ("config", "template", "expected"),
    [
        ("Qwen3.8-27B", "Qwen3.8-27B", [(1.0, 0.95, 20, 0.0), (0.7, 0.8, 20, 1.5)]),
        ("Qwen3.8-Flash-Next", "Qwen3.8-27B", [(1.0, 0.95, 20, 0.0), (0.7, 0.8, 20, 1.5)]),
        ("nvidia-Qwen3.6-27B-NVFP4", "Qwen3.6-27B", [(1.0, 0.95, 20, 0.0), (0.7, 0.8, 20, 1.5)]),
        ("nvidia-Qwen3.6-35B-A3B-NVFP4", "Qwen3.6-27B", [(1.0, 0.95, 20, 1.5), (0.7, 0.8, 20, 1.5)]),
        ("Qwen3.5-27B", "Qwen3.5-27B", [(1.0, 0.95, 20, 1.5), (0.7, 0.8, 20, 1.5)]),
        ("Qwen3.5-0.8B", "Qwen3.5-0.8B", [(1.0, 0.95, 20, 1.5), (1.0, 1.0, 20, 2.0)]),
    ],
)
def test_published_models_get_their_model_cards_sampling(test_data, tmp_path, config, template, expected):
    published = test_data / "data/models"
    write_checkpoint(tmp_path, template=(published / template / "chat_template.jinja").read_text())
    assert recommended(tmp_path, json.loads((published / config / "config.json").read_text())) == expected


@pytest.mark.parametrize(
    ("family", "generation", "expected"),
    [
        ("llama", {}, [(0.0, 1.0, 0, 0.0)] * 2),
        ("llama", {"do_sample": True, "top_p": 0.9}, [(1.0, 0.9, 0, 0.0)] * 2),
        ("qwen3", {"temperature": 0.6, "top_p": 0.95, "top_k": 20}, [(0.6, 0.95, 20, 0.0), (0.7, 0.8, 20, 0.0)]),
    ],
)
def test_other_models_follow_their_generation_config(tmp_path, family, generation, expected):
    assert recommended(write_checkpoint(tmp_path, generation=generation), {"model_type": family}) == expected


def test_request_beats_flag_beats_preset(tmp_path):
    config = {"text_config": {"model_type": "qwen3_5_text", "eos_token_id": 7}}
    write_checkpoint(tmp_path, config=config, generation={"eos_token_id": [8, 9]})
    core = ScriptedCore("")
    flags = ChatOptions(temperature=0.3, top_k=5, max_tokens=11, enable_thinking=False)
    with scripted_service(tmp_path, core, defaults=flags) as service:
        for options in (ChatOptions(top_k=-1, seed=-1), ChatOptions(), ChatOptions()):
            list(service.stream(ChatRequest([user("Hi")], None, options)))
    seeded, first, second = (core.next_submission().request for _ in range(3))
    assert seeded.sampling == Sampling(temperature=0.3, top_k=0, top_p=0.8, presence_penalty=1.5, seed=2**64 - 1)
    assert (seeded.max_tokens, seeded.stop_tokens) == (11, {7, 8, 9, CONTROL["<|im_end|>"]})
    assert first.sampling.seed != second.sampling.seed
