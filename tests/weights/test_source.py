import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from ninfer.errors import ModelError
from ninfer.weights import hub
from ninfer.weights.source import open_source

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    save_file({"a.weight": np.arange(6, dtype=np.float16)}, tmp_path / "one.safetensors")
    save_file({"b.weight": np.ones(100, np.float32)}, tmp_path / "two.safetensors")
    shards = {"a.weight": "one.safetensors", "b.weight": "two.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}))
    return tmp_path


def refusal(model):
    with pytest.raises(ModelError) as caught:
        open_source(str(model)).open_checkpoint()
    [line] = str(caught.value).splitlines()
    return line


def test_a_folder_is_read_through_its_index(folder):
    (folder / "stray.safetensors").write_text("not in the index")
    source = open_source(f"{folder}/")
    assert (source.name, source.folder, source.config) == (folder.name, folder, {"model_type": "llama"})
    assert source.open_checkpoint().array("a.weight", (6,)).tolist() == [0, 1, 2, 3, 4, 5]


def test_a_single_file_needs_no_index(folder):
    (folder / INDEX).unlink()
    assert "model.safetensors: No such file" in refusal(folder)
    (folder / "one.safetensors").rename(folder / "model.safetensors")
    assert "a" in open_source(str(folder)).open_checkpoint()


@pytest.mark.parametrize("name", ["config.json", "two.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert f"{name}: No such file" in refusal(folder)


@pytest.mark.parametrize(("kept", "cause"), [(0, "empty"), (3, "truncated"), (20, "truncated"), (-1, "truncated")])
def test_a_truncated_file_is_named(folder, kept, cause):
    shard = folder / "two.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    assert f"two.safetensors is {cause}" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "does not hold a JSON object"),
        (INDEX, "{}", "no valid weight_map"),
        (INDEX, '{"weight_map": {"a": "../one.safetensors"}}', "outside the model's folder"),
        ("one.safetensors", "<html>Not found</html>", "not a safetensors file"),
    ],
)
def test_a_file_with_the_wrong_content_is_named(folder, name, content, cause):
    (folder / name).write_text(content)
    assert name in refusal(folder)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    "change", [{"shape": [5]}, {"shape": [-2, -2]}, {"shape": "4"}, {"data_offsets": [-8, 8]}, {"data_offsets": []}]
)
def test_a_header_that_contradicts_itself_is_refused(folder, change):
    header = json.dumps({"a": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]} | change}).encode()
    (folder / "one.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    assert "damaged header" in refusal(folder)


def test_what_is_no_model_is_refused(folder):
    assert "is not a folder, a hub id" in refusal(folder / "absent")
    assert "is a file" in refusal(folder / "config.json")
    assert "qwen3.8-27b" in refusal("random:qwen9")
    assert "nvfp4" in refusal("random:qwen3.8-27b:int3")


def test_the_hub_is_asked_for_the_indexed_shards_and_only_when_they_are_needed(folder, monkeypatch):
    fetched = []
    monkeypatch.setattr(hub, "snapshot_download", lambda repository, **options: str(folder))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, name, revision: fetched.append(name))
    source = open_source("owner/model")
    assert (source.name, fetched) == ("model", [])
    source.open_checkpoint()
    assert fetched == ["one.safetensors", "two.safetensors"]


def test_a_hub_failure_is_one_line(monkeypatch):
    def fail(repository, **options):
        raise OSError("404 Client Error.\n\nA long explanation.")

    monkeypatch.setattr(hub, "snapshot_download", fail)
    assert (
        refusal("owner/model") == "owner/model is not a folder, and cannot be fetched from the hub: 404 Client Error."
    )
