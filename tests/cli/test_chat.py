import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from ninfer.chat.grammar import Guides
from ninfer.chat.request import Constraint
from ninfer.cli.chat import main
from ninfer.engine.request import Sampling, Update
from ninfer.offload.stats import ExpertStats
from tests.chat.fakes import ScriptedCore, scripted, tokens, user, write_checkpoint
from tests.chat.pictures import abridged, image, mp4, png, web_site
from tests.chat.scripted import PlayingCore, xml_call

from .parsing import refusal


def ninfer(model, *flags):
    command = [sys.executable, "-m", "ninfer.cli.chat", str(model), *flags]
    return subprocess.run(command, capture_output=True, text=True)


def test_only_the_answer_goes_to_stdout(tmp_path, capsys, caplog):
    with scripted(ScriptedCore("Hm.</think>Hi!<|im_end|>")):
        assert main([str(write_checkpoint(tmp_path)), "--prompt", "Hello"]) == 0
    assert capsys.readouterr() == ("Hi!\n", "Hm.\n\n")
    assert "output: 8 tokens at 3.5 tok/s; finish: stop" in caplog.text


def test_the_report_counts_cached_tokens_apart(tmp_path, caplog):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    core = ScriptedCore()
    core.submit = lambda _, listener: listener(Update([65], 0.5, 2.0, "length", cached=7)) or mock.Mock()
    with scripted(core):
        assert main([str(write_checkpoint(tmp_path)), "--chat-template", str(template), "--prompt", "x" * 10]) == 0
    assert "prompt: 7 cached, 3 tokens at 6.0 tok/s;" in caplog.text


def test_the_report_has_what_offload_did_for_this_request(tmp_path, caplog):
    core = ScriptedCore("</think>Hi<|im_end|>")
    core.expert_stats = iter([ExpertStats(50, 50), ExpertStats(150, 59, 12 * 10**8, 0, 17 * 10**9)]).__next__
    with scripted(core):
        assert main([str(write_checkpoint(tmp_path)), "--prompt", "Hello"]) == 0
    assert "experts: 91.0% hits; 1.2 GB computed by the CPU, 0.0 fetched, 17.0 streamed," in caplog.text


def test_generation_flags_reach_the_engine(tmp_path, capsys):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }} {{ enable_thinking }}")
    flags = "--no-thinking --temperature 0.5 --top-k 3 --min-p 0.1 --max-tokens 9 --stop x --stop b --prompt Hello"
    with scripted(core := ScriptedCore("abc")):
        main([str(write_checkpoint(tmp_path)), "--chat-template", str(template), *flags.split()])
    request = core.next_submission().request
    assert (request.prompt, request.max_tokens) == (tokens("Hello False"), 9)
    assert request.sampling == Sampling(temperature=0.5, top_k=3, min_p=0.1, seed=0)
    assert capsys.readouterr().out == "a\n"


def test_the_further_flags_reach_the_engine_and_the_guide(tmp_path):
    flags = (
        "--repetition-penalty 1.1 --logit-bias 7=-2 --logit-bias 8=1 --min-tokens 2 --ignore-eos --thinking-budget 5"
    )
    with scripted(core := ScriptedCore("a")), mock.patch.object(Guides, "build", return_value=None) as build:
        assert main([str(write_checkpoint(tmp_path)), "--prompt", "Hello", *flags.split()]) == 0
    sampling, [wishes] = core.next_submission().request.sampling, build.call_args.args
    assert (sampling.repetition_penalty, sampling.logit_bias) == (1.1, {7: -2, 8: 1})
    assert (wishes.min_tokens, wishes.ignore_eos, wishes.thinking_budget) == (2, True, 5)


@pytest.mark.parametrize(
    ("flags", "file", "kind", "value"),
    [
        ("--json-object", None, "json_object", None),
        ("--regex a+", None, "regex", "a+"),
        ("--choice a --choice b", None, "choice", ["a", "b"]),
        ("--json-schema-file", '\ufeff{\r\n"const": "é"}\r\n'.encode(), "json_schema", {"const": "é"}),
        ("--json-schema-file", '{"const": "é"}'.encode("utf-16"), "json_schema", {"const": "é"}),
        ("--grammar-file", '\ufeffroot ::= a\r\na ::= "é"\r\n'.encode(), "grammar", 'root ::= a\na ::= "é"\n'),
    ],
)
def test_a_constraint_reaches_the_guide_however_its_file_was_saved(tmp_path, flags, file, kind, value):
    (path := tmp_path / "constraint").write_bytes(file or b"")
    with scripted(ScriptedCore("a")), mock.patch.object(Guides, "build", return_value=None) as build:
        main([str(write_checkpoint(tmp_path)), "--prompt", "Hello", *flags.split(), *([str(path)] if file else [])])
    assert build.call_args.args[0].constraint == Constraint(kind, value, flags.split()[0])


def test_complete_calls_follow_the_answer_as_json_lines(tmp_path, capsys, caplog):
    conversation = {"messages": [user("Hello")], "tools": [{"type": "function", "function": {"name": "f"}}]}
    (path := tmp_path / "messages.json").write_text(json.dumps(conversation))
    with scripted(ScriptedCore(f"</think>I look.\n\n{xml_call('f', a='é')}\n{xml_call('f', a='cut')[:-30]}")):
        assert main([str(write_checkpoint(tmp_path)), "--messages", str(path)]) == 0
    assert capsys.readouterr().out == 'I look.\n{"name": "f", "arguments": {"a": "é"}}\n'
    assert "ended inside a call to f" in caplog.text


@pytest.mark.parametrize(
    ("flags", "answer", "reasoning"),
    [
        ("--stop-token-id 33", "Hi\n", "So, hm.\n\n"),
        ("--stop-token-id 44", "\n", "So\n\n"),
        ("--reasoning-stop hm", "\n", "So, \n\n"),
        ("--reasoning-stop Hi --reasoning-stop .x", "Hi! So\n", "So, hm.\n\n"),
        ("--stop So", "Hi! \n", "So, hm.\n\n"),
        ("--stop So --reasoning-stop hm --stop-token-id 33 --clear-stops", "Hi! So\n", "So, hm.\n\n"),
        ("--raw-output", "So, hm.</think>\n\nHi! <|im_start|>So\n", ""),
        ("--raw-output --stop Hi", "So, hm.</think>\n\n\n", ""),
    ],
)
def test_stops_and_raw_output(tmp_path, capsys, flags, answer, reasoning):
    class StoppingCore(ScriptedCore):
        def submit(self, request, listener):
            script = tokens("So, hm.</think>\n\nHi! <|im_start|>So<|im_end|>")
            end = next(index for index, token in enumerate(script) if token in request.stop_tokens)
            for token in script[:end]:
                listener(Update([token], 0.5, 2.0))
            listener(Update([script[end]], 0.5, 2.0, "stop"))
            return mock.Mock()

    with scripted(StoppingCore()):
        assert main([str(write_checkpoint(tmp_path)), "--prompt", "Hello", *flags.split()]) == 0
    assert capsys.readouterr() == (answer, reasoning)


def test_token_ids_go_to_stderr(tmp_path, capsys):
    with scripted(ScriptedCore("Hi<|im_end|>")):
        assert main([str(write_checkpoint(tmp_path)), "--prompt", "Hello", "--no-thinking", "--print-token-ids"]) == 0
    assert capsys.readouterr() == ("Hi\n", "token ids: 72 105 258\n")


@pytest.mark.parametrize(
    ("toml", "flags", "expected"),
    [
        ("kind = 'json_object'", "", ("json_object", None)),
        ("kind = 'grammar'\ngrammar_file = 'g'", "", ("grammar", 'root ::= "a"')),
        ("kind = 'json_object'", "--regex a", ("regex", "a")),
        ("regex = 'a'", "--constraint none", None),
        ("regex = 'a'", "--constraint none --choice b", ("choice", ["b"])),
    ],
)
def test_a_flag_replaces_the_files_whole_constraint(tmp_path, config, toml, flags, expected):
    (tmp_path / "g").write_text('root ::= "a"')
    write_checkpoint(tmp_path / "model")
    path = config(f"model.path = 'model'\ngeneration.min_tokens = 1\n[cli]\nprompt = 'Hi'\n[cli.constraint]\n{toml}")
    with scripted(ScriptedCore("a")), mock.patch.object(Guides, "build", return_value=None) as build:
        assert main(["--config", str(path), *flags.split()]) == 0
    constraint = build.call_args.args[0].constraint
    assert (constraint and (constraint.kind, constraint.value)) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --prompt or --messages"),
        ("--prompt a --messages b", "--prompt cannot be given with --messages"),
        ("--prompt a --json-object --regex b", "--json-object cannot be given with --regex"),
        ("--prompt a --constraint grammar", "--constraint grammar needs --grammar-file, or its key"),
    ],
)
def test_there_is_one_input_and_at_most_one_constraint(capsys, flags, message):
    assert refusal("ninfer", capsys, "model", *flags.split()) == (2, f"ninfer: {message}")


def prompt_from(folder, content):
    (path := folder / "messages.json").write_bytes(content)
    with scripted(core := ScriptedCore("</think>a")):
        assert main([str(write_checkpoint(folder)), "--messages", str(path)]) == 0
    return core.next_submission().request.prompt


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_messages_load_however_they_were_saved(tmp_path, encoding):
    text = json.dumps(
        [user([{"type": "text", "text": "é\n"}, {"type": "text", "text": "b"}])], ensure_ascii=False, indent=1
    )
    prompt = prompt_from(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert prompt == tokens("<|im_start|>user\né\nb<|im_end|>\n<|im_start|>assistant\n<think>\n")


def test_a_printed_call_can_go_back_into_the_messages(tmp_path, caplog):
    def prompt(wrap, **more):
        call = {"role": "assistant", "tool_calls": [wrap({"name": "f", "arguments": {"city": "Oslo"}})]}
        messages = [user("Hello"), call, {"role": "tool", "content": "rain"}]
        return prompt_from(
            tmp_path, json.dumps({"messages": messages, "tools": [wrap({"name": "f"})], **more}).encode()
        )

    assert prompt(lambda record: record, tool=1) == prompt(lambda record: {"type": "function", "function": record})
    assert "the key 'tool' has no effect; did you mean tools?" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is not valid JSON"),
        ('{"message": []}', "messages must be a list of at least one message"),
        ('{"messages": [{}], "tools": {}}', "tools must be a list"),
        ('[{"role": "robot"}]', "messages[0].role must be one of"),
        ('[{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]', "image input is not supported"),
    ],
)
def test_bad_messages_get_one_line_with_the_file_and_the_key(tmp_path, capsys, content, cause):
    (path := tmp_path / "messages.json").write_text(content)
    with scripted(ScriptedCore()):
        status, line = refusal("ninfer", capsys, write_checkpoint(tmp_path), "--messages", path)
    assert status == 1 and line.startswith(f"ninfer: {path}") and cause in line


def shown(tmp_path, *flags):
    with scripted(core := PlayingCore("</think>Hi")):
        assert main([str(write_checkpoint(tmp_path / "model", vision=True)), *map(str, flags)]) == 0
    return abridged(core.prompts[0])


def test_images_and_videos_come_before_the_prompt_and_turn_vision_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(png())
    (tmp_path / "b.mp4").write_bytes(mp4(frames=2))
    with web_site({"/c": png(1024, 1024)}) as site:
        flags = ["--image", "a.png", "--video", "b.mp4", "--image", f"{site.url}/c", "--image-max-tokens", 100]
        assert "user\n(image 64)(image 100)<0.1 seconds>(video 6)Q<|im_end|>" in shown(
            tmp_path, *flags, "--prompt", "Q"
        )


def test_paths_in_a_messages_file_start_at_its_folder(tmp_path):
    (tmp_path / "a.png").write_bytes(png(1024, 1024))
    parts = [image("a.png", detail="low"), {"type": "image", "image": str(tmp_path / "a.png")}, image(png())]
    (path := tmp_path / "messages.json").write_text(json.dumps([user(parts)]))
    assert "(image 256)(image 1024)(image 64)" in shown(tmp_path, "--vision", "--messages", path)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--prompt", "Q"], 1, "--image no.png: its file cannot be read"),
        (["--prompt", "Q", "--no-vision"], 1, "--image no.png: image input is not supported without --vision"),
        (["--messages", "m.json"], 2, "--image cannot be given with --messages"),
    ],
)
def test_a_bad_image_flag_gets_one_line(tmp_path, capsys, flags, status, cause):
    with scripted(PlayingCore()):
        given, line = refusal("ninfer", capsys, write_checkpoint(tmp_path, vision=True), "--image", "no.png", *flags)
    assert given == status and cause in line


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
        (["random:tiny", "--json-schema-file", "/no/such.json"], ["/no/such.json"]),
        (["random:tiny", "--json-schema-file", __file__], [__file__, "not valid JSON", "line 1"]),
        (["random:tiny", "--logit-bias", "999999=1"], ["logit_bias"]),
        (["random:tiny", "--max-context", "64", "--stop-token-id", "9999999"], ["stop token's id"]),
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
