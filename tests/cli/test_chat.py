import shutil
import subprocess
import sys

import pytest

from ninfer.cli.chat import main
from ninfer.engine.request import Sampling
from tests.chat.fakes import ScriptedCore, scripted, tokens, write_checkpoint


def ninfer(model, *flags):
    command = [sys.executable, "-m", "ninfer.cli.chat", str(model), *flags]
    return subprocess.run(command, capture_output=True, text=True)


def test_only_the_answer_goes_to_stdout(tmp_path, capsys, caplog):
    with scripted(ScriptedCore("Hm.</think>Hi!<|im_end|>")):
        assert main([str(write_checkpoint(tmp_path)), "--prompt", "Hello"]) == 0
    assert capsys.readouterr() == ("Hi!\n", "Hm.\n\n")
    assert "output: 8 tokens at 3.5 tok/s; finish: stop" in caplog.text


def test_generation_flags_reach_the_engine(tmp_path, capsys):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }} {{ enable_thinking }}")
    flags = "--no-thinking --temperature 0.5 --top-k 3 --min-p 0.1 --max-tokens 9 --stop x --stop b --prompt Hello"
    with scripted(core := ScriptedCore("abc")):
        main([str(write_checkpoint(tmp_path)), "--chat-template", str(template), *flags.split()])
    request = core.next_submission().request
    assert (request.prompt, request.max_tokens) == (tokens("Hello False"), 9)
    assert request.sampling == Sampling(temperature=0.5, top_k=3, min_p=0.1, seed=0)
    assert capsys.readouterr().out == "a\n"


def test_an_interrupt_gives_one_line_and_closes_the_engine(tmp_path, capsys):
    with scripted(core := ScriptedCore()):
        core.refusal = KeyboardInterrupt()
        assert main([str(write_checkpoint(tmp_path)), "--prompt", "Hello"]) == 130
    assert (capsys.readouterr().err, core.closed) == ("ninfer: interrupted\n", True)


def assert_fails_in_one_line(capsys, arguments, *causes):
    assert main([*map(str, arguments), "--prompt", "Hello", "--device", "cpu", "--log-level", "error"]) == 1
    output, [line] = (captured := capsys.readouterr()).out, captured.err.splitlines()
    assert output == ""
    assert [cause for cause in ("ninfer: ", *causes) if cause not in line] == [], line


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (["/no/such/model"], ["/no/such/model"]),
        (["random:tiny", "--chat-template", "/no/such.jinja"], ["/no/such.jinja"]),
        (["random:tiny", "--temperature", "3"], ["temperature"]),
        (["random:qwen3.8-27b", "--vram-budget", "1GiB"], ["GiB", "--quantize"]),
    ],
)
def test_bad_input_gives_one_line(capsys, arguments, causes):
    assert_fails_in_one_line(capsys, arguments, *causes)


def test_an_unknown_architecture_gives_one_line(tmp_path, capsys):
    assert_fails_in_one_line(capsys, [write_checkpoint(tmp_path, config={"model_type": "gpt2"})], "gpt2")


def test_a_truncated_file_gives_one_line(test_data, tmp_path, capsys):
    shutil.copytree(test_data / "models/tiny-qwen3.5", tmp_path / "model", copy_function=shutil.copyfile)
    shard = tmp_path / "model/model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_fails_in_one_line(capsys, [tmp_path / "model"], shard.name, "truncated")


def test_the_command_answers_with_a_trained_model(test_data, backend):
    result = ninfer(test_data / "models/tiny-qwen3.5", f"--device={backend}", "--temperature=0", "--prompt", "Hello!")
    assert (result.returncode, result.stdout) == (0, "Hello! I am a tiny test model.\n"), result.stderr
    assert "This is a greeting." in result.stderr


def test_the_command_runs_a_random_model(backend):
    flags = (
        f"--device {backend} --max-context 256 --max-tokens 4 --no-thinking --prompt Hello --spec-length-policy fixed"
    )
    result = ninfer("random:tiny:nvfp4", *flags.split())
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()
    assert "output: 4 tokens" in result.stderr
    assert "drafts: 0 of 9 accepted" in result.stderr
