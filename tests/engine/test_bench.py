import json
import statistics

import pytest

from ninfer.backend.device import Device
from ninfer.cli.bench import main
from ninfer.models.architectures import builder_for
from ninfer.models.config import Config
from ninfer.weights.loader import Loader
from ninfer.weights.source import open_source

SMALL = ["--prefill", "40,200", "--depths", "20,150", "--lanes", "1,3", "--tokens", "2"]


def test_json_reports_every_measurement(backend, capsys):
    assert main(["random:tiny:nvfp4", "--device", str(backend), "--json", *SMALL]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["random_weights"], report["kv_type"]) == (True, "BF16")
    assert [row["tokens"] for row in report["prefill"]] == [40, 200]
    assert [(row["lanes"], row["context"]) for row in report["decode"]] == [(1, 20), (3, 20), (1, 150)]
    for row in report["prefill"] + report["decode"]:
        assert len(row["runs"]) == 3
        assert row["tokens_per_second"] == statistics.median(row["runs"]) > 0
    alone, shared, deep = (row["bytes_per_token"] for row in report["decode"])
    assert shared < alone
    assert deep - alone == 130 * 2 * 256 * 2  # the keys and values of one head in one layer
    assert (report["other_memory"] is None) == (backend == "cpu")


def test_only_the_experts_that_a_round_touches_count_as_read(backend, capsys):
    flags = "--spec mtp --draft-tokens 2 --spec-length-policy fixed --prefill none --depths 20 --lanes 1,3 --tokens 2"
    assert main(["random:tiny-moe", "--device", str(backend), "--json", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    (alone, three), rounds = report["decode"], report["rounds"]
    assert alone["experts"] == 8  # of 32, so that 3 rows touch 18.5 by chance, and 9 rows 29.6
    assert [three["experts"], *(row["experts"] for row in rounds)] == pytest.approx([18.5, 18.5, 29.6], abs=3)

    source = open_source("random:tiny-moe")
    with Device(backend) as device:
        model = builder_for(config := Config.of_text_model(source.config))(
            config, Loader(device, source.open_checkpoint())
        )
    expert = sum(layer.routed.expert_bytes for layer in model.mixtures)
    weights = [(model.streamed_bytes + row["experts"] * expert) / row["lanes"] for row in (alone, three)]
    assert alone["bytes_per_token"] - three["bytes_per_token"] == pytest.approx(weights[0] - weights[1], abs=2)


def test_rounds_with_drafts_are_timed_beside_plain_steps(backend, capsys):
    flags = "--spec mtp --draft-tokens 2 --prefill none --depths 20 --lanes 1,2 --tokens 2"
    assert main(["random:tiny:nvfp4", "--device", str(backend), "--json", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    rounds = {(row["lanes"], row["policy"]): row for row in report["rounds"]}
    assert list(rounds) == [(1, "adaptive"), (1, "fixed"), (2, "adaptive"), (2, "fixed")]
    for plain in report["decode"]:
        row = rounds[plain["lanes"], "fixed"]
        assert row["ratio"] == statistics.median(row["runs"]) / plain["round_seconds"]
        assert (row["drafts_per_round"], row["tokens_per_round"], row["acceptance"]) == (2, 1, 0)
        assert "tokens_per_second" not in row


def test_the_table_has_only_the_policy_that_is_named(capsys):
    flags = "--spec ngram --spec-length-policy fixed --prefill none --depths 20 --lanes 1 --tokens 2"
    assert main(["random:tiny:nvfp4", "--device", "cpu", *flags.split()]) == 0
    *_, strategy, header, row = capsys.readouterr().out.splitlines()
    assert strategy == "Drafts: 7 copied a round, fixed."
    assert ("ms/round" in header, row.split()[:3]) == (True, ["20", "1", "fixed"])


def test_the_table_names_what_was_measured(capsys):
    assert main(["random:tiny:fp8", "--device", "cpu", *SMALL, "--prefill", "none"]) == 0
    table = capsys.readouterr().out
    assert all(words in table for words in ("on CPU", "Random weights", "FP8", "KV: BF16", "of ceiling"))
    assert "Prefill" not in table


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--max-context", "24"], "--max-context"), (["--vram-budget", "1MiB"], "does not fit")],
)
def test_a_measurement_that_cannot_be_made_fails_in_one_line(flags, cause, capsys):
    assert main(["random:tiny", "--device", "cpu", "--log-level", "off", *SMALL, "--prefill", "none", *flags]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_offload_reports_the_hit_rate_and_the_bytes_of_each_route(backend, capsys):
    flags = "--expert-cache 0 --host-expert-share 1 --prefill 300 --depths 20 --lanes 1 --tokens 16"
    command = ["random:tiny-moe", "--device", str(backend), *flags.split()]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    homes, prefill, decode = report["offload"], report["prefill"][0]["offload"], report["decode"][0]["offload"]
    assert (homes["experts"], homes["cached"], homes["disk_bytes"]) == (128, 0, 0)
    assert prefill["streamed_bytes"] == homes["host_bytes"]
    # Rounds are in flight at both ends of a measurement.
    assert decode["computed_bytes"] == pytest.approx(homes["host_bytes"] * 8 / 32, rel=0.25)
    assert decode["hit_rate"] < 0.1
    assert decode["fetched_bytes"] == decode["streamed_bytes"] == decode["promoted_bytes"] == 0

    assert main(command) == 0
    table = capsys.readouterr().out
    assert "Offload: 0 of 128 experts cached" in table and "\ndecode 1 x 20 " in table
