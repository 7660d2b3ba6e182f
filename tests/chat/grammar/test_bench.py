import json

import pytest

from ninfer.chat.grammar.turn import TurnGuide
from ninfer.cli.bench import main

SMALL = ["--prefill", "none", "--depths", "20", "--tokens", "2"]


def test_each_lane_count_is_timed_with_and_without_the_schema(backend, capsys):
    flags = ["--device", str(backend), "--lanes", "1,2", "--json", "--json-schema"]
    assert main(["random:tiny", *SMALL, *flags]) == 0
    rows = json.loads(capsys.readouterr().out)["json_schema"]
    assert [(row["lanes"], row["drafts"]) for row in rows] == [(1, "none"), (2, "none")]
    for row in rows:
        assert row["tokens_per_second"] == pytest.approx(row["plain_tokens_per_second"] * (1 - row["cost"]))


def test_a_file_gives_the_items_of_an_endless_array(tmp_path, capsys, monkeypatch):
    drawn, advance = [], TurnGuide.advance
    monkeypatch.setattr(TurnGuide, "advance", lambda guide, tokens: (drawn.extend(tokens), advance(guide, tokens)))
    (schema := tmp_path / "schema.json").write_text(json.dumps({"$defs": {"a": {"const": 7}}, "$ref": "#/$defs/a"}))
    assert main(["random:tiny", "--device", "cpu", *SMALL, "--lanes", "1", "--json-schema", str(schema)]) == 0
    assert "plain tok/s" in capsys.readouterr().out
    text = "".join(bytes(drawn).decode().split())  # the stand-in's first tokens are the bytes
    assert text
    assert ("[" + "7," * 20).startswith(text)


def test_an_unusable_schema_fails_in_one_line(tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text('{"type": "strin"}')
    assert main(["random:tiny", "--device", "cpu", "--log-level", "off", "--json-schema", str(schema)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "--json-schema cannot be enforced" in line
