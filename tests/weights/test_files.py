import os

import pytest

from ninfer.errors import ModelError
from ninfer.weights.files import INDEX, SINGLE_FILE, file_in, map_tensors, read_json


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (SINGLE_FILE, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (SINGLE_FILE, b"GGUF\3\0\0\0" + bytes(64), "GGUF"),
        ("pytorch_model.bin", b"", "pytorch_model.bin is a pickle"),
        ("model-1.safetensors", b"", f"no {INDEX}"),
        (INDEX, b'{"weight_map": {"a": "one.safetensors"}}', "1 of the 1 shards in the index are missing"),
        (INDEX, b'{"weight_map": {"a": "a\\u0000b"}}', "outside the model's folder"),
        (INDEX, b"[" * 100_000, "not valid JSON"),
    ],
    ids=["lfs", "gguf", "pickle", "no-index", "missing-shard", "nul", "deep"],
)
def test_what_stands_in_for_the_weights_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        map_tensors(tmp_path)


def test_a_link_may_lead_to_the_hubs_blobs_and_nowhere_else(tmp_path):
    repository = tmp_path / "models--owner--name"
    folder = repository / "snapshots/commit"
    for path in (folder / "inside", repository / "blobs/hash", tmp_path / "private"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
    for name, target in {"near": "inside", "blob": "../../blobs/hash", "far": tmp_path / "private"}.items():
        (folder / name).symlink_to(target)
    assert [file_in(folder, name).read_text() for name in ("near", "blob")] == ["inside", "hash"]
    with pytest.raises(ModelError, match="outside the model's folder"):
        file_in(folder, "far")
    (folder / INDEX).write_text('{"weight_map": {"a": "far"}}')
    with pytest.raises(ModelError, match="outside the model's folder"):
        map_tensors(folder)


def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / SINGLE_FILE)
    with pytest.raises(ModelError, match="not a regular file"):
        map_tensors(tmp_path)


def test_json_from_windows_reads_as_clean_json_does(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n  "a": 1\r\n}\r\n')
    assert read_json(tmp_path / "config.json") == {"a": 1}
