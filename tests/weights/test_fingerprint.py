import hashlib
import os
import shutil
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from ninfer.errors import ModelError
from ninfer.weights import fingerprint, hub
from ninfer.weights.source import open_source, random_drafter

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "llama", "rope_theta": 1}')
    save_file({"a.weight": np.zeros(1 << 18, np.float32)}, tmp_path / "model" / WEIGHTS)
    return tmp_path / "model"


@pytest.fixture
def large(monkeypatch):
    """Makes the test's weights too large to read, with samples only at both ends."""
    monkeypatch.setattr(fingerprint, "_READ_WHOLE", 0)
    monkeypatch.setattr(fingerprint, "_SAMPLES", 2)


def of(model):
    return open_source(str(model)).fingerprint()


def change_a_byte(path, offset, *, keep_time):
    before = path.stat()
    time.sleep(0.02)  # file times tick slowly
    with path.open("r+b") as file:
        file.seek(offset % before.st_size)
        file.write(b"\1")
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_small_model_is_known_by_its_content(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert of(copy) == of(folder) and len(of(folder)) == 32
    (copy / "config.json").write_text('{"rope_theta":1,"model_type":"llama"}')
    assert of(copy) == of(folder)
    change_a_byte(copy / WEIGHTS, 500_000, keep_time=True)
    assert of(copy) != of(folder)


def test_the_config_counts(folder):
    before = of(folder)
    (folder / "config.json").write_text('{"model_type": "llama", "rope_theta": 2}')
    assert of(folder) != before


def test_an_edit_between_the_samples_counts_even_if_the_time_is_put_back(folder, large):
    before = of(folder)
    assert of(folder) == before
    change_a_byte(folder / WEIGHTS, 500_000, keep_time=True)
    assert of(folder) != before


def test_samples_count_where_times_mean_nothing(folder, large, monkeypatch):
    monkeypatch.setattr(fingerprint, "_stamp", lambda path: "")
    before = of(folder)
    change_a_byte(folder / WEIGHTS, -1, keep_time=False)
    assert of(folder) != before


def test_a_hub_blob_is_known_by_its_name(folder, tmp_path, large):
    def link(blob):
        (folder / WEIGHTS).unlink(missing_ok=True)
        (folder / WEIGHTS).symlink_to(blob)
        return of(folder)

    blobs = tmp_path / "models--owner--name" / "blobs"
    blobs.mkdir(parents=True)
    blob = (folder / WEIGHTS).rename(blobs / ("a" * 64))
    before = link(blob)
    assert link(shutil.copytree(blob.parent, tmp_path / "models--owner--moved" / "blobs") / blob.name) == before
    assert link(shutil.copy2(blob, blob.with_name("b" * 64))) != before
    change_a_byte(blob, 500_000, keep_time=False)
    assert link(blob) != before


def test_weights_that_are_still_on_the_hub_are_fetched(folder, tmp_path, monkeypatch):
    expected, away = of(folder), (folder / WEIGHTS).rename(tmp_path / "away")
    with pytest.raises(ModelError, match="No such file"):
        of(folder)
    monkeypatch.setattr(hub, "snapshot_download", lambda repository, **options: str(folder))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, name, revision: away.rename(folder / name))
    assert of("owner/model") == expected


def test_random_models_and_drafters_differ_by_shape_and_format():
    def all_of_them():
        models = [open_source(f"random:{name}") for name in ("tiny", "tiny:fp8", "qwen3.5-4b")]
        drafters = [random_drafter(model, kind) for model in models[1:] for kind in ("dflash", "dflash2")]
        return [source.fingerprint() for source in models + drafters]

    assert all_of_them() == all_of_them()
    assert len(set(all_of_them())) == 7


def test_fingerprints_outlive_releases(folder):
    """Another value would make users' disk caches unreachable."""
    (folder / WEIGHTS).write_bytes(b"")
    described = b'[{"model_type": "llama", "rope_theta": 1}, ["99aa06d3014798d86001c324468d497f"]]'
    assert of(folder) == hashlib.sha256(described).digest()
