import subprocess
import sys
from pathlib import Path

import pytest

from ninfer.cli.options import engine_options

from .parsing import parse, refusal

BOTH = '''# café
[model]
path = "models/qwen.ninfer"
chat_template = "own.jinja"

[engine]
max_context = 240000
kv_capacity = 240000

[speculative]
backend = "mtp"
draft_tokens = 3

[generation]
thinking = false

[generation.sampling]
temperature = 0.5

[cli]
prompt = """two
lines, é"""
stop = ["a"]
reasoning_stop = ["b"]
stop_token_ids = [1]

[cli.constraint]
kind = "regex"
regex = "x"

[server]
port = 9000

[server.responses]
'''


def test_one_file_serves_every_command(config, tmp_path):
    chat, serve, perplexity = (
        parse(command, "--config", config(BOTH)) for command in ("ninfer", "serve", "perplexity")
    )
    assert chat.model == serve.model == perplexity.model == str(tmp_path / "models/qwen.ninfer")
    assert (chat.chat_template, chat.prompt, chat.stop) == (tmp_path / "own.jinja", "two\nlines, é", ["a"])
    assert (serve.port, serve.temperature, serve.stop) == (9000, 0.5, None), "[cli] binds no client"
    assert (serve.max_context, perplexity.max_context) == (240_000, 4096)
    assert chat.notices == serve.notices == perplexity.notices == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("other --max-context 9", {"model": "other", "max_context": 9, "kv_capacity": 240_000}),
        ("--chat-template here.jinja", {"chat_template": Path("here.jinja")}),
        ("--chat-template model --temperature model", {"chat_template": None, "temperature": None}),
        ("--context-capacity 64", {"context_capacity": 64, "kv_capacity": None}),
        ("--spec none", {"spec": "none", "draft_tokens": None}),
        ("--reasoning-effort low", {"reasoning_effort": "low", "enable_thinking": None}),
        ("--messages m", {"messages": Path("m"), "prompt": None}),
        ("--stop c --stop d", {"stop": ["c", "d"], "reasoning_stop": ["b"]}),
        ("--clear-stops", {"stop": None, "reasoning_stop": None, "stop_token_ids": None}),
        ("--choice y", {"choice": ["y"], "regex": None, "constraint": None}),
        ("--constraint none", {"regex": None, "constraint": None}),
    ],
)
def test_flags_beat_the_file_wherever_they_stand(config, flags, expected):
    file = ["--config", config(BOTH)]
    for args in (parse("ninfer", *file, *flags.split()), parse("ninfer", *flags.split(), *file)):
        assert {name: getattr(args, name) for name in expected} == expected
        engine_options(args)


def test_a_model_is_beside_the_file_unless_it_can_only_be_a_hub_id(config, tmp_path, monkeypatch):
    for folder in ("near/model", "work/far/model"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", "/home/me")

    def model(path):
        config(f"model.path = '{path}'")
        return parse("serve", "--config", "../ninfer.toml").model

    for path in ("near/model", "far/model", "missing"):
        assert Path(model(path)).resolve() == tmp_path / path
    assert [model(path) for path in ("Qwen/Qwen3-4B", "random:tiny", "/m", "~/m")] == [
        "Qwen/Qwen3-4B",
        "random:tiny",
        "/m",
        "/home/me/m",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_loads_however_it_was_saved(config, encoding, line_end):
    clean = parse("ninfer", "--config", config(BOTH))
    assert parse("ninfer", "--config", config(BOTH.replace("\n", line_end).encode(encoding))) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("engine.max_contxt = 1", "unknown key engine.max_contxt; did you mean engine.max_context?"),
        ("engine.max-context = 1", "did you mean engine.max_context?"),
        ("port = 1", "unknown key port; did you mean server.port?"),
        ("engine.spec = 'mtp'", "did you mean speculative.backend?"),
        ("generation.max_new = 1", "did you mean generation.max_tokens?"),
        ("model = 'a.ninfer'", "did you mean model.path?"),
        ("[engines]", "unknown key engines; did you mean engine?"),
        ('"a\\nb" = 1', "unknown key 'a\\nb'"),
        ("cli.stop_token_ids = [-1]", "cli.stop_token_ids: '-1' is not a whole number"),
        ("engine.max_context = 1.5", "engine.max_context: '1.5' is not a whole number"),
        ("engine.max_context = true", "engine.max_context: 'true' is not a whole number"),
        ("engine.max_context = [1]", "engine.max_context: must be a single value, not a list"),
        ("[engine.device]", "engine.device: must be a single value, not a table"),
        ("engine.cuda_graph = 1", "engine.cuda_graph: '1' is not true or false"),
        ("engine.kv_dtype = 'q8'", "engine.kv_dtype: 'q8' is not one of bf16,"),
        ("engine.vram_budget = '24GB'", "engine.vram_budget: '24GB' is not a size"),
        ("server.api_key = 12345", "server.api_key: must be a string in quotes"),
        ('model.chat_template = "a\\u0000"', "model.chat_template: a path cannot contain a null"),
        ("generation.sampling.temperature = 3", "generation.sampling.temperature: temperature must be a number from"),
        ("engine.yarn_factor = nan", "engine.yarn_factor: yarn_factor must be at least 1"),
        ("\nengine.kv_dtype = fp8", "is not valid TOML: Invalid value (at line 2"),
        ("a = " + "[" * 5000, "is not valid TOML"),
        ("# café".encode("cp1252"), "is not UTF-8 or UTF-16 text"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_key(config, capsys, content, cause):
    status, line = refusal("ninfer", capsys, "random:tiny", "--prompt", "Hi", "--config", path := config(content))
    assert status == 1 and line.startswith(f"ninfer: {path}") and cause in line, line


def test_a_file_that_cannot_be_read_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ninfer.cli.user_files._LARGEST", 1 << 20)
    (tmp_path / "large").write_bytes(bytes(2 << 20))
    for name, cause in [
        ("absent", "No such file or directory"),
        ("", "Is a directory"),
        ("large", "larger than 1 MiB"),
    ]:
        status, line = refusal("serve", capsys, "--config", tmp_path / name)
        assert status == 1 and f"cannot read {tmp_path / name}: " in line and line.endswith(cause)


def test_the_serve_script_picks_a_model_only_if_none_is_named(config):
    def picked(toml):
        command = [sys.executable, Path(__file__).parents[2] / "scripts/pick_model.py", "--config", config(toml)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert picked("engine.device = 'cpu'") == "HuggingFaceTB/SmolLM2-135M-Instruct\n"
    assert picked("model.path = 'mine'") == ""
