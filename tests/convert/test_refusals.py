"""Bad input gets one line that names the cause, and nothing is written."""

import json
import shutil

import pytest
import torch

from .models import LLAMA, edited, run


@pytest.fixture
def refusal(capsys, tmp_path):
    def refuse(*words):
        before = set(tmp_path.iterdir())
        assert run(*words, "--device", "cpu") == 1
        assert set(tmp_path.iterdir()) == before
        [line] = capsys.readouterr().err.splitlines()
        return line

    return refuse


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give --quantize FORMAT and --out DIR"),
        ("--quantize fp8", "give --quantize FORMAT and --out DIR"),
        ("--quantize fp8 --out=", "give --quantize FORMAT and --out DIR"),
        ("--out {out}", "give --quantize FORMAT and --out DIR"),
        ("--inspect --out {out}", "takes no --out"),
        ("--quantize fp8 --out {out} --json", "--json needs --inspect"),
        ("--quantize nvfp4 --out {out} --group-size 32", "--group-size is for int4 and int8"),
    ],
)
def test_flags_that_do_not_go_together(llama, tmp_path, refusal, flags, cause):
    assert cause in refusal(llama, *(word.format(out=tmp_path / "out") for word in flags.split()))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "unknown architecture 'gpt2'"),
        ({"intermediate_size": 320}, "the config asks for"),
        ({"num_hidden_layers": 2}, "has no tensor model.layers.1"),
        ({"model_type": "qwen4_exp_text"}, "no layout for its n-gram table"),
        ({"architectures": ["DFlashDraftModel"]}, "is a drafter"),
    ],
)
def test_a_config_that_does_not_fit(llama, tmp_path, refusal, changes, cause):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "config.json").write_text(json.dumps(LLAMA | changes))
    assert cause in refusal(source, "--quantize", "int4", "--out", tmp_path / "out")


def test_a_damaged_or_missing_shard(llama, tmp_path, refusal):
    shard = next(shutil.copytree(llama, tmp_path / "source").glob("*.safetensors"))
    words = shard.parent, "--quantize", "int4", "--out", tmp_path / "out"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "truncated" in refusal(*words)
    shard.unlink()
    assert shard.name in refusal(*words)


def test_a_quantized_part_that_the_engine_does_not_know(llama, tmp_path, refusal):
    extras = {"audio.fc.weight": torch.ones(16, 16).to(torch.float8_e4m3fn), "audio.fc.weight_scale": torch.ones(1)}
    source = edited(llama, tmp_path / "source", lambda tensors: tensors.update(extras))
    assert "audio.fc is quantized" in refusal(source, "--quantize", "int4", "--out", tmp_path / "out")
