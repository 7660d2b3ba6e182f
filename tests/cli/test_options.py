import argparse
from dataclasses import fields

import pytest

from ninfer.cli.options import add_engine_options, engine_options
from ninfer.engine.options import EngineOptions
from ninfer.errors import RequestError


@pytest.fixture(autouse=True)
def no_budget_variable(monkeypatch):
    monkeypatch.delenv("NINFER_VRAM_BUDGET_MIB", raising=False)


def parse(flags=""):
    parser = argparse.ArgumentParser()
    add_engine_options(parser, prefix_reuse=True)
    return engine_options(parser.parse_args(["model", *flags.split()]))


def test_no_flags_give_the_engines_defaults():
    assert parse() == parse("--device auto --max-context auto") == EngineOptions()


def test_every_field_has_a_flag():
    options = parse(
        "--device 0 --quantize fp8 --max-context 9 --kv-capacity 64 --max-concurrency 3 --max-pending-requests 0 "
        "--prefill-chunk 128 --vram-budget 22.5GiB --memory-headroom 0 --no-cuda-graph --portable-kernels --threads 2 "
        "--spec dflash2 --draft-tokens 5 --draft-model a/b --draft-quantize none --proposal-head full "
        "--spec-length-policy fixed --copy-drafts --kv-dtype k8v4 --linear-state-dtype fp16 --yarn-factor 2.5 "
        "--checkpoint-interval 512 --host-cache-capacity 0 --disk-cache here --disk-cache-capacity 1GiB"
    )
    others = parse("--context-capacity 2GiB --no-prefix-reuse")
    for field in fields(options):
        assert {getattr(options, field.name), getattr(others, field.name)} != {field.default}, field.name
    assert (options.device, options.vram_budget, options.max_pending_requests) == (0, 45 << 29, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-capacity 64 --context-capacity 1GiB", "either --kv-capacity or --context-capacity"),
        ("--disk-cache here --no-prefix-reuse", "--disk-cache needs --prefix-reuse"),
        ("--disk-cache=", "must name a directory"),
        ("--disk-cache-capacity 1GiB", "needs --disk-cache"),
        ("--yarn-factor 0.5", "yarn_factor must be at least 1"),
        ("--yarn-factor nan", "yarn_factor must be at least 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, message):
    with pytest.raises(RequestError, match=message):
        parse(flags)


def test_the_budget_flag_beats_its_variable(monkeypatch):
    monkeypatch.setenv("NINFER_VRAM_BUDGET_MIB", "3")
    assert (parse().vram_budget, parse("--vram-budget 4KiB").vram_budget) == (3 << 20, 4096)
    monkeypatch.setenv("NINFER_VRAM_BUDGET_MIB", "3GiB")
    with pytest.raises(RequestError, match="NINFER_VRAM_BUDGET_MIB"):
        parse()


@pytest.mark.parametrize("flag", ["--device=gpu", "--vram-budget=24GB", "--max-concurrency=0", "--max-context=-1"])
def test_a_bad_value_names_its_flag(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(flag)
    assert f"argument {flag.partition('=')[0]}:" in capsys.readouterr().err
