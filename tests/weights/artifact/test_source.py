"""Finding an artifact, on the disk or on the hub, and what comes with it."""

import codecs
import shutil
from dataclasses import replace

import pytest

from ninfer.chat.checkpoint import read_text_files
from ninfer.chat.defaults import ModelDefaults
from ninfer.weights import hub
from ninfer.weights.source import open_source

from .rig import RESOURCES, plan, refusal, small
from .writer import split, write

COMMIT = "c0ffee"


def write_in_two(path, name="tiny-artifact"):
    directory, payload, _ = small()
    directory["metadata"] = {"name": name} if name else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, split(directory, path.name, [1000]), payload)


def test_the_name_and_the_text_files_are_the_embedded_ones(tmp_path):
    source = open_source(str(write_in_two(tmp_path / "a.ninfer")))
    files = read_text_files(source.path)
    assert (source.name, source.folder) == ("tiny-artifact", None)
    assert {name: source.resource(name) for name in RESOURCES} == RESOURCES
    assert source.resource("vocab.json") is None
    assert files.template.encode() == RESOURCES["chat_template.jinja"]
    assert files.tokenizer.encode("a<|im_end|>") == [97, 258]
    assert ModelDefaults(source.config, files).stop_tokens == {256, 258}
    assert open_source(str(write_in_two(tmp_path / "b.ninfer", name=None))).name == "b"


def test_text_files_may_have_a_byte_order_mark_and_crlf(tmp_path):
    for name, content in RESOURCES.items():
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    saved, clean = read_text_files(tmp_path), read_text_files(write_in_two(tmp_path / "a.ninfer"))
    assert replace(saved, tokenizer=clean.tokenizer) == clean
    assert saved.tokenizer.size == clean.tokenizer.size


def test_a_folder_stands_for_its_only_artifact(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    path = write_in_two(tmp_path / "a.ninfer")
    assert open_source(str(tmp_path)).path == path
    write_in_two(tmp_path / "b.ninfer")
    assert f"name one: {tmp_path}/a.ninfer, {tmp_path}/b.ninfer" in refusal(tmp_path)


def test_a_folder_of_gguf_files_is_named(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    assert "has its weights in GGUF files" in refusal(tmp_path)


def test_the_fingerprint_covers_every_file_but_not_the_place(tmp_path):
    def fingerprints(path):
        source = open_source(str(path))
        return [each.fingerprint() for each in (source, *source.drafters().values())]

    path = write_in_two(tmp_path / "one/a.ninfer")
    before = fingerprints(path)
    assert len(set(before)) == 3
    assert fingerprints(shutil.copytree(path.parent, tmp_path / "two") / "a.ninfer") == before
    part = tmp_path / "one/a.ninfer.part-0001"
    content = bytearray(part.read_bytes())
    content[100_000] ^= 1
    part.write_bytes(content)
    assert not set(fingerprints(path)) & set(before)


class Hub:
    """Keeps its cache as the client does, with links from a snapshot to blobs."""

    def __init__(self, folder):
        self.repository, self.cache = folder / "repository", folder / "models--owner--model"
        self.snapshot = self.cache / "snapshots" / COMMIT
        self.fetched, self.online = [], True

    def snapshot_download(self, repository, allow_patterns):
        for name in set(allow_patterns) & set(self._names()):
            self.hf_hub_download(repository, name)
        return str(self.snapshot)

    def list_repo_files(self, repository, revision):
        if not self.online:
            raise OSError("offline")
        return self._names()

    def hf_hub_download(self, repository, name, revision=None):
        link, blob = self.snapshot / name, self.cache / "blobs" / name.replace("/", "-")
        if not link.exists():
            if not self.online or name not in self._names():
                raise OSError("404 Client Error.\n\nA long explanation.")
            self.fetched.append((name, revision))
            for path in (link, blob):
                path.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shutil.copy(self.repository / name, blob))
        return str(link)

    def _names(self):
        return [path.relative_to(self.repository).as_posix() for path in self.repository.rglob("*.*")]


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    mock = Hub(tmp_path)
    for name in ("snapshot_download", "list_repo_files", "hf_hub_download"):
        monkeypatch.setattr(hub, name, getattr(mock, name))
    return mock


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_stands_for_its_only_artifact_also_offline(mock_hub, has_config):
    write_in_two(mock_hub.repository / "a.ninfer")
    if has_config:
        (mock_hub.repository / "config.json").write_text("{}")
    assert open_source("owner/model").name == "tiny-artifact"
    assert mock_hub.fetched[has_config:] == [("a.ninfer", None), ("a.ninfer.part-0001", COMMIT)]
    mock_hub.online = False
    model, _, _ = plan("owner/model")
    assert model.head.outputs == 384


@pytest.mark.parametrize("file", ["old/b.ninfer", "old/b"])
def test_one_of_several_artifacts_is_named_after_a_colon(mock_hub, file):
    write_in_two(mock_hub.repository / "a.ninfer")
    write_in_two(mock_hub.repository / "old/b.ninfer", name="second")
    assert "name one: owner/model:a.ninfer, owner/model:old/b.ninfer" in refusal("owner/model")
    assert open_source(f"owner/model:{file}").name == "second"
    assert mock_hub.fetched == [("old/b.ninfer", None), ("old/b.ninfer.part-0001", COMMIT)]


def test_what_a_repository_lacks_is_named(mock_hub):
    write_in_two(mock_hub.repository / "a.ninfer")
    (mock_hub.repository / "a.ninfer.part-0001").unlink()
    assert refusal("owner/model") == "cannot fetch a.ninfer.part-0001 of owner/model: 404 Client Error."
    assert refusal("owner/model:c") == "cannot fetch c.ninfer of owner/model: 404 Client Error."
    assert "is not a folder, a hub id" in refusal("owner/model:../a")
