"""An artifact is untrusted. Whatever is wrong with one, the answer is a ModelError that names the cause."""

import json
import os
import random

import numpy as np
import pytest

from ninfer.backend.memory import Arena
from ninfer.chat.checkpoint import read_text_files
from ninfer.chat.defaults import ModelDefaults
from ninfer.errors import ModelError
from ninfer.weights.artifact import version2
from ninfer.weights.source import open_source

from .encoders import Q4
from .rig import configs_of, object_of, plan, planning, refusal, small
from .writer import entry_header, split, write, write_file, write_version_2

HEAD, NORM, FUSED = "text/output_head", "text/final_norm", "text/layers/3/attention/query_key"
QUERY, GATE = "text/layers/3/attention/query", "text/layers/3/attention/gate"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:81f924d4\nsize 20437521664\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ninfer"


@pytest.fixture
def parts(path):
    """Writes three files and returns the later two. The last holds only drafters."""
    directory, payload, _ = small(proposal_rows=None)
    cuts = [object_of(directory, id)["offset"] + 1 for id in (HEAD, "dflash/feature_projection")]
    write(path, split(directory, path.name, cuts), payload)
    return sorted(path.parent.glob("*.part-*"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"NINF", "is truncated"),
        (b"NINFER\0\3\5", "is truncated"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"GGUF\3\0\0\0" + bytes(100), "is a GGUF file"),
        (b"<html>Not found</html>", "not an artifact"),
        (b"NINPRT\0\3" + bytes(100), "give the first file"),
        (b"NINFER\0\1" + bytes(100), "version 1, but only 2 and 3"),
        (b"NINFER\0\4" + bytes(100), "version 4, but only 2 and 3"),
        (b"NINFER\0\3" + b"\xff" * 100, "damaged header"),
    ],
)
def test_a_file_of_another_kind(path, content, cause):
    path.write_bytes(content)
    assert refusal(path).startswith(str(path)) and cause in refusal(path)


def test_what_is_not_a_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert "qwen.ninfer: No such file" in refusal("models/qwen.ninfer")  # and the hub is not asked
    os.mkfifo(path)
    assert "not a regular file" in refusal(path)


@pytest.mark.parametrize(("change", "cause"), [(-1, "truncated"), (-100_000, "truncated"), (1, "too long")])
@pytest.mark.parametrize("index", [0, 1])
def test_a_file_of_the_wrong_size(path, parts, index, change, cause):
    file = [path, *parts][index]
    os.truncate(file, file.stat().st_size + change)
    assert f"{file} is {cause}" in refusal(path)


def test_a_part_may_be_missing_until_it_is_needed(path, parts):
    parts[1].unlink()
    plan(path, "mtp")
    assert f"{parts[1]} is missing: it is file 3 of the 3" in refusal(path, lambda path: plan(path, "dflash2"))
    parts[0].unlink()
    assert f"{parts[0]} is missing" in refusal(path)


def test_a_part_must_be_the_artifacts_own(path, parts, tmp_path_factory):
    good = parts[0].read_bytes()
    for content, cause in [
        (good[:16] + bytes(16) + good[32:], "belongs to another artifact"),
        (parts[1].read_bytes(), "holds continuation 2, but must hold continuation 1"),
        (good[:20], "is truncated"),
        (LFS_POINTER, "Git LFS pointer"),
        (path.read_bytes(), "not a continuation"),
    ]:
        parts[0].write_bytes(content)
        assert cause in refusal(path)
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "part"
    elsewhere.write_bytes(good)
    parts[0].unlink()
    parts[0].symlink_to(elsewhere)
    assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize("name", ["../a", "/a", "a/b", "a\\b", "a\0", ".", "..", "", "\ud800", None, 7])
def test_a_part_must_have_a_plain_name(path, name):
    directory, payload, _ = small()
    directory["files"].append({"path": name, "payload_bytes": 0})
    write_file(path, entry_header(directory), payload, len(payload))
    assert "files[1]" in refusal(path)


def changed(id, /, **members):
    return lambda directory: object_of(directory, id).update(members)


def shifted(id, by):
    return lambda directory: object_of(directory, id).update(offset=object_of(directory, id)["offset"] + by)


def bound(name, id, *ranges):
    binding = {"parts": [{"object": id, "range": ends} for ends in ranges]} if ranges else {"object": id}
    return lambda directory: directory["bindings"].update({name: binding})


def configured(component, **values):
    return lambda directory: directory["components"][component]["config"].update(values)


def text_has(**members):
    return lambda directory: directory["components"]["text"].update(members)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda directory: directory.pop("bindings"), "the root has no bindings"),
        (lambda directory: directory["components"].pop("text"), "components has no text"),
        (lambda directory: directory.update(files=[]), "files is empty"),
        (lambda directory: directory["files"].extend([{"path": "a", "payload_bytes": 0}] * 2), "'a' twice"),
        (lambda directory: directory["metadata"].update(name="a\nb"), "not printable"),
        (lambda directory: directory["bindings"].pop(NORM), "no parameter for model.language_model.norm.weight"),
        (lambda directory: directory["bindings"].pop(GATE), "but the config asks for the shape [256, 128]"),
        (changed(HEAD, offset=-256), "must be a whole number"),
        (changed(HEAD, offset=1e6), "must be a whole number"),
        (changed(HEAD, bytes=True), "must be a whole number"),
        (changed(HEAD, id=NORM), "two objects have the id"),
        (changed(HEAD, shape=[385, 128]), "takes 52,488"),
        (changed(HEAD, shape=[0, 128]), "impossible shape"),
        (changed(HEAD, shape=[2**62, 2**62]), "impossible shape"),
        (changed(HEAD, shape=[3, 128, 128]), "cannot hold the shape"),
        (changed(HEAD, kind="script"), "unknown kind"),
        (shifted(HEAD, -256), "starts before the one before it ends"),
        (shifted("text/draft_head_token_ids", 256), "ends past the payload"),
        (shifted("text/draft_head_token_ids", 4), "not a multiple of 256"),
        (bound(NORM, "nothing"), "no such tensor"),
        (bound(NORM, "frontend/tokenizer.json"), "no such tensor"),
        (bound(NORM, HEAD, [0, 128]), "must be bf16 or fp32"),
        (bound(QUERY, FUSED, [128 * 128, 256 * 128]), "not within the 24,576 elements"),
        (bound(QUERY, FUSED, [5, 5]), "not within"),
        (bound(QUERY, FUSED, [64, 128 * 128 + 64]), "must be whole rows"),
        (bound(QUERY, FUSED, *[[0, 128 * 128]] * 2), "more elements than its objects"),
        (bound("text/layers/0/mlp/gate", "text/layers/0/mlp/down"), "has the shape [128, 256]"),
        (bound("text/layers/0/gdn/a_projection", "text/draft_head_token_ids", [0, 128]), "has 128 elements"),
        (bound("proposal/token_ids", NORM), "must be int32"),
        (text_has(resources={"tokenizer.json": HEAD}), "no such resource"),
        (text_has(proposal={"domain": "indexed", "rows": 64}), "has 128 elements"),
        (text_has(proposal={"domain": "hashed"}), "must be full, or indexed"),
        (configured("text", hidden_size=256), "but the config asks for"),
        (configured("text", rms_norm_eps=10**400), "rms_norm_eps must be"),
        (configured("text", num_hidden_layers=10**12), "must list each of its num_hidden_layers"),
    ],
)
def test_a_directory_that_contradicts_itself(path, damage, cause):
    directory, payload, _ = small()
    damage(directory)
    write_file(path, entry_header(directory), payload, len(payload))
    assert cause in refusal(path)


@pytest.mark.parametrize("text", [b"{", b"[]", b"\xff", b"[" * 100_000, b'{"files": 1, "files": 2}'])
def test_a_directory_that_is_not_one_json_object(path, text):
    write_file(path, b"NINFER\0\3" + len(text).to_bytes(8, "little") + bytes(16) + text, b"", 0)
    assert "damaged directory" in refusal(path)


@pytest.mark.parametrize(
    ("novelty", "cause"),
    [
        ({"format": "exl3_mul1"}, "format 'exl3_mul1'"),
        ({"layout": "csf_32x2_v1"}, "layout 'csf_32x2_v1'"),
        ({"divisors": 2}, "member 'divisors'"),
    ],
)
def test_an_unknown_format_is_refused_by_name_and_only_when_needed(path, novelty, cause):
    directory, payload, _ = small()
    object_of(directory, "mtp/input_projection").update(novelty)
    plan(write(path, directory, payload), "dflash2")
    assert f"mtp/input_projection in {path} has the " in refusal(path) and cause in refusal(path)


@pytest.mark.parametrize(
    ("id", "last_word", "cause"),
    [
        *(("text/layers/0/mlp/down", np.float32(bad), "divisor") for bad in (0, -1, np.nan, np.inf, 1e-45)),
        *(("text/draft_head_token_ids", np.int32(bad), "distinct tokens from 0 to 383") for bad in (-1, 384, 2**30)),
        ("text/layers/0/gdn/dt_bias", np.float32(np.nan), "not a finite number"),
    ],
)
def test_a_value_that_cannot_be(path, id, last_word, cause):
    directory, payload, _ = small("qwen3_8_27b_nvfp4")
    end = object_of(directory, id)["offset"] + object_of(directory, id)["bytes"]
    payload[end - 4 : end] = last_word.tobytes()
    assert cause in refusal(write(path, directory, payload))


@pytest.mark.parametrize(("key", "value"), [("eos_token_id", ["258"]), ("eos_token_id", 258.0), ("text_config", 5)])
def test_a_config_that_would_end_no_reply(path, key, value):
    directory, payload, _ = small(components=("mtp",))
    configured("text", **{key: value})(directory)
    assert key in refusal(write(path, directory, payload), lambda path: read_everything(path, "mtp"))


def test_a_damaged_resource_is_named(path):
    directory, payload, _ = small()
    payload[object_of(directory, "frontend/generation_config.json")["offset"]] = ord("?")
    assert f"generation_config.json in {path} is not valid JSON" in refusal(
        write(path, directory, payload), read_text_files
    )
    del directory["components"]["text"]["resources"]["tokenizer.json"]
    assert f"tokenizer.json in {path}" in refusal(write(path, directory, payload), read_text_files)


@pytest.mark.parametrize(
    ("model_id", "cause"), [("qwen9", "'qwen9' is none of"), ("qwen3.8-27b", "must have 4,096 rows")]
)
def test_version_2_of_an_unknown_model_says_how_to_upgrade(path, model_id, cause):
    line = refusal(write_version_2(path, *small()[:2], model_id))
    assert cause in line and "upgrade_ninfer_v2_to_v3.py" in line


# ---- Fuzzing. NINFER_FUZZ_ROUNDS makes the run longer ----

ROUNDS = int(os.environ.get("NINFER_FUZZ_ROUNDS", 60))
ODD_VALUES = [None, True, -1, 0, 1, 3, 64, 128, 2**31, 2**63, 10**30, 0.5, "", "\0", "..", [], [[]], [0], {}, {"a": []}]
ODD_VALUES += [Q4, "nvfp4", "fp32", "int32", "nf4_g16_e4m3fn", "row_split_k128_v1", "resource", HEAD, NORM, FUSED]


def mutate(root, generator):
    """Somewhere down a random path, so that each member of the root gets its share."""
    holder = root
    while True:
        key = generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        value = holder[key]
        if not (isinstance(value, dict | list) and value and generator.random() < 0.93):
            break
        holder = value
    siblings = list(holder.values()) if isinstance(holder, dict) else holder
    nearby = [value + 1, value - 1, value * 2, value // 2, value + 256] if type(value) is int else ODD_VALUES
    if generator.random() < 0.15:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(generator.choice(generator.choice([ODD_VALUES, nearby, nearby, siblings]))))


def read_everything(path, spec):
    source = open_source(str(path))
    source.tensor_shapes()
    ModelDefaults(source.config, read_text_files(path))
    with planning(path, spec, proposal_head="optimized") as (_, strategy, loader):
        scratch = Arena(loader.arena.device)
        staging = scratch.reserve((1 << 20,), np.uint8)
        scratch.commit()
        loader.load(staging)
        strategy.speculation.head.load(staging)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # damaged weights may overflow
@pytest.mark.parametrize("version", [2, 3])
def test_only_model_errors_come_out_of_damaged_files(path, monkeypatch, version):
    monkeypatch.setitem(version2.MODELS, "small", configs_of(small()[0]))
    outcomes = set()
    for seed in range(ROUNDS):
        generator = random.Random(seed)
        directory, payload, _ = small(generator.choice(["qwen3_8_27b", "qwen3_8_27b_nvfp4"]))
        if version == 2:
            write_version_2(path, directory, payload, "small")
        else:
            write(path, split(directory, path.name, [generator.randrange(len(payload))]), payload)
        content, start = bytearray(path.read_bytes()), 16 * (version - 1)
        end = start + int.from_bytes(content[8:16], "little")
        if seed % 5:
            root, rest = json.loads(content[start:end]), content[-(-end // 4096) * 4096 :]
            root.pop("uses", None)
            mutate(root, generator)
            text = json.dumps(root).encode()
            write_file(path, content[:8] + len(text).to_bytes(8, "little") + content[16:start] + text, rest, len(rest))
        else:
            reach = generator.choice([start, end, len(content)])
            for _ in range(1 if reach <= end else 200):
                content[generator.randrange(reach)] = generator.randrange(256)
            path.unlink()
            path.write_bytes(content[: generator.choice([None, None, None, generator.randrange(reach)])])
        try:
            read_everything(path, generator.choice(["mtp", "dflash", "dflash2"]))
            outcomes.add("read")
        except ModelError:
            outcomes.add("refused")
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert outcomes == {"read", "refused"}
