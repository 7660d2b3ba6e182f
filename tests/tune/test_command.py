import json
import os
import signal
import tomllib

import pytest

from ninfer.cli import tune
from ninfer.cli.options import engine_options
from ninfer.tune import machine, tuner
from ninfer.tune.clock import Deadline
from ninfer.tune.rig import Rig
from ninfer.tune.sweep import Run
from tests.cli.parsing import parse

OFFLOADED = ["random:tiny-moe", "--expert-cache", "0", "--max-context", "300", "--threads", "1", "--probes", "none"]
SWEEPS = ["--sweep-shares", "0.25,1", "--sweep-chunks", "64,128"]


@pytest.fixture
def run(backend, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = tune.main([*words, "--device", str(backend)])
        return status, capsys.readouterr()

    return run


@pytest.fixture
def pretend(monkeypatch):
    """A machine on which a share of 0.25 and chunks of 128 are the best. Returns the options of each trial."""
    tried = []

    def trial(rig, *_):
        tried.append(options := rig._options)
        return Run(100 + 50 * (options.host_expert_share == 0.25) + 20 * (options.prefill_chunk == 128))

    monkeypatch.setattr(Rig, "decode", trial)
    monkeypatch.setattr(Rig, "request", trial)
    return tried


def written(tmp_path):
    return tomllib.loads((tmp_path / "ninfer-tune.toml").read_text())


def test_real_trials_have_rates_hit_rates_and_bytes(run, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "MEMORY_BYTES", 0)
    monkeypatch.setattr(machine, "DISK_BYTES", 1 << 18)
    monkeypatch.setattr(tuner, "_LONGEST_RUN", 0)
    flags = f"--sweep-shares 1 --sweep-chunks 8 --prefill-chunk 16 --probes memory,disk --expert-folder {tmp_path}"
    status, output = run(*OFFLOADED, *flags.split(), "--host-expert-share", "0", "--json", "--time-limit", "1000s")
    report = json.loads(output.out)
    assert status == 0 and report["output"] == "ninfer-tune.toml"
    assert report["memory"][0]["threads"] == 1 and report["memory"][0]["read"] > 0
    assert report["disk"]["folder"] == str(tmp_path) and report["disk"]["read"] > 0
    assert os.listdir(tmp_path) == ["ninfer-tune.toml"]
    shares, chunks = report["sweeps"]
    assert [trial["value"] for trial in chunks["trials"]] == [16, 8]
    fetching, computing = (trial["offload"] for trial in shares["trials"])
    assert fetching["hit_rate"] == computing["hit_rate"] == 0
    assert fetching["fetched_bytes"] == computing["computed_bytes"] == 4 * 8 * report["disk"]["expert_bytes"]


def test_every_command_takes_the_winners(run, pretend, tmp_path):
    status, output = run(*OFFLOADED, *SWEEPS)
    assert status == 0 and "0.25 is 50.0% faster than auto" in output.out
    assert pretend[-1].host_expert_share == 0.25  # a later sweep builds on an earlier one
    assert written(tmp_path) == {"engine": {"threads": 1, "prefill_chunk": 128}, "experts": {"host_share": 0.25}}
    for command in "ninfer", "serve", "perplexity", "bench":
        args = parse(command, "model", "--config", tmp_path / "ninfer-tune.toml")
        assert (args.threads, args.prefill_chunk, args.host_expert_share) == (1, 128, 0.25)
    assert engine_options(args).expert_cache is None


def test_a_chunk_beyond_the_automatic_one_is_compared_with_it(run, pretend, tmp_path):
    flags = "--max-context 9000 --sweep-chunks 8192 --sweep-threads none --probes none --json"
    status, output = run("random:tiny", *flags.split())
    [sweep] = json.loads(output.out)["sweeps"]
    automatic, larger = (trial["value"] for trial in sweep["trials"])
    assert status == 0 and automatic in (512, 4096) and larger == 8192
    assert {options.prefill_chunk for options in pretend} == {automatic, larger}
    assert written(tmp_path) == {}


def test_the_cpu_backend_is_loaded_again_with_other_threads(run, backend, monkeypatch, tmp_path):
    if backend != "cpu":
        pytest.skip("a GPU has no threads of its own")
    monkeypatch.setattr(Rig, "request", lambda rig, *_: Run(100 * rig.core.device.processors))
    flags = "--max-context 64 --threads 1 --sweep-threads 2 --sweep-chunks none --probes none"
    assert run("random:tiny", *flags.split())[0] == 0
    assert written(tmp_path) == {"engine": {"threads": 2}}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_best_so_far(run, pretend, monkeypatch, tmp_path, number):
    monkeypatch.setattr(Rig, "request", lambda *_: signal.raise_signal(number))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        status, output = run(*OFFLOADED, *SWEEPS)
    finally:
        signal.signal(signal.SIGINT, before)
    assert status == 130 and "stopped before" in output.out
    assert written(tmp_path)["experts"] == {"host_share": 0.25}


def test_the_time_limit_leaves_the_best_so_far(run, pretend, monkeypatch, tmp_path):
    monkeypatch.setattr(tuner, "Deadline", lambda seconds: Deadline(seconds, lambda: len(pretend)))
    status, output = run(*OFFLOADED, *SWEEPS, "--time-limit", "24s", "--json")
    report = json.loads(output.out)
    assert status == 0 and len(pretend) <= 24
    assert not any(sweep["complete"] for sweep in report["sweeps"])
    assert written(tmp_path)["experts"] == {"host_share": 0.25}


def test_a_limit_that_allows_no_comparison_keeps_the_old_file(run, tmp_path):
    (tmp_path / "ninfer-tune.toml").write_text("old = 1")
    status, output = run(*OFFLOADED, *SWEEPS, "--time-limit", "0.001ms", "--overwrite")
    assert status == 1 and "too short" in output.err
    assert written(tmp_path) == {"old": 1}


def test_a_file_is_replaced_only_when_asked(run, pretend, monkeypatch, tmp_path):
    path = tmp_path / "ninfer-tune.toml"
    with monkeypatch.context() as patch:  # it appears during the trials
        patch.setattr(Rig, "decode", lambda *_: Run(path.write_text("old = 1")))
        status, output = run(*OFFLOADED, *SWEEPS)
    assert status == 1 and "File exists" in output.err and "tok/s" in output.out
    assert written(tmp_path) == {"old": 1}
    assert run(*OFFLOADED, *SWEEPS, "--overwrite")[0] == 0
    assert "experts" in written(tmp_path)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--output mine.toml", "exists; choose another --output, or add --overwrite"),
        ("--output mine.toml --overwrite --config mine.toml", "is the --config file"),
        ("--output . --overwrite", "is a folder"),
        ("--output nowhere/tuned.toml", "there is no folder"),
    ],
)
def test_an_unfit_output_is_refused_before_the_model_is_opened(run, tmp_path, words, complaint):
    (tmp_path / "mine.toml").write_text("# mine")
    status, output = run("no-such-model", *words.split())
    assert status == 1 and complaint in output.err
    assert (tmp_path / "mine.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    "words", ["--sweep-shares 0,1.5", "--sweep-threads 0", "--sweep-chunks 1,,2", "--time-limit 20", "--probes gpu"]
)
def test_a_bad_value_is_a_usage_error(run, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        run("random:tiny", *words.split())
    assert words.split()[0] in capsys.readouterr().err
