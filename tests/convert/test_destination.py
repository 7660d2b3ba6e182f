"""Nothing is overwritten, and no run leaves half a model."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ninfer.convert.destination import new_folder
from ninfer.errors import RequestError

from .models import converted, edited, run

# The real command, which says when it has written some of a shard and then waits to be let go.
PAUSING = """
import signal, sys
from ninfer.cli.convert import main
from ninfer.convert.shards import Shards

def pausing(self, folder, write=Shards.write):
    pieces = write(self, folder)
    yield next(pieces)
    print(flush=True)
    sys.stdin.read()
    yield from pieces

Shards.write = pausing
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
sys.exit(main())
"""
LIMITED = """
import resource, sys
from ninfer.cli.convert import main

resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
sys.exit(main())
"""


def command(script, model, out):
    return [sys.executable, "-B", "-c", script, model, "--quantize", "int4", "--out", out, "--device", "cpu"]


@contextmanager
def halfway(model, out):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command(PAUSING, model, out), text=True, **pipes) as child:
        assert child.stdout.readline() == "\n", child.stderr.read()
        assert not out.exists() and list(out.parent.glob(".*/*.safetensors"))
        yield child


def refusal(capsys, model, out):
    assert run(model, "--quantize", "int4", "--out", out, "--device", "cpu") == 1
    return capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "kill"])
def test_a_signal_leaves_nothing(llama, tmp_path, number):
    with halfway(llama, tmp_path / "out") as child:
        child.send_signal(number)
        assert child.wait(60) == 130
        assert child.stderr.read() == "ninfer-convert: interrupted\n"
    assert not list(tmp_path.iterdir())


def test_a_live_run_is_left_alone_and_a_killed_one_is_cleared_away(llama, tmp_path, capsys):
    out = tmp_path / "out"
    with halfway(llama, out) as child:
        assert "another conversion is writing" in refusal(capsys, llama, out)
        child.kill()
    [remains] = tmp_path.iterdir()
    assert remains.name == ".out.partial" and list(remains.glob("*.safetensors"))
    assert not (remains / "config.json").exists()

    converted(llama, "fp8", out, "--shard-size", "200KiB")
    assert list(tmp_path.iterdir()) == [out]
    assert not [*out.glob("*-of-00001.*"), *out.glob(".*")]


def test_a_write_that_fails_leaves_nothing(llama, tmp_path):
    result = subprocess.run(command(LIMITED, llama, tmp_path / "out"), capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (1, f"ninfer-convert: cannot write {tmp_path}/out: File too large\n")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_is_too_small_is_refused_at_once(tmp_path):
    too_much = shutil.disk_usage(tmp_path).total + 1
    with pytest.raises(RequestError, match=r"needs .* bytes, and its disk has"), new_folder(tmp_path / "out", too_much):
        pytest.fail("the work began")
    assert not list(tmp_path.iterdir())


def test_what_exists_is_never_overwritten(llama, tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    before = {path: path.read_bytes() for path in llama.iterdir()}
    for out in (llama, tmp_path, tmp_path / "file", tmp_path / "dangling"):
        assert "already exists" in refusal(capsys, llama, out)
    assert "cannot write" in refusal(capsys, llama, tmp_path / "file/out")
    assert (tmp_path / "file").read_text() == "mine"
    assert {path: path.read_bytes() for path in llama.iterdir()} == before


def test_what_appears_meanwhile_is_not_overwritten_either(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RequestError, match="not empty"), new_folder(out, 0) as partial:
        (partial / "config.json").write_text("ours")
        out.mkdir()
        (out / "config.json").write_text("theirs")
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["theirs"]


def test_the_working_directory_is_not_replaced(llama, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "name a new folder inside it" in refusal(capsys, llama, ".")
    assert (converted(llama, "int4", "new/parents/out") and tmp_path / "new/parents/out/config.json").exists()


@pytest.mark.parametrize("value", ["nan", "-inf"])
def test_a_weight_that_is_no_number_is_named_and_leaves_nothing(llama, tmp_path, capsys, value):
    source = edited(
        llama, tmp_path / "source", lambda t: t["model.layers.0.mlp.down_proj.weight"][7].fill_(float(value))
    )
    assert "mlp.down_proj has a weight that is not a finite number" in refusal(capsys, source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
