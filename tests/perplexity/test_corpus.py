import codecs
import json

import pytest

from ninfer.errors import RequestError
from ninfer.perplexity.corpus import read_corpus, single_text

from .samples import CODE, PROSE, write_corpus


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends_do_not_change_a_text(text, mark, line_end):
    text.write_bytes(mark + PROSE.replace("\n", line_end).encode())
    assert [entry.content for entry in single_text(text).texts] == [PROSE]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PROSE.encode("utf-16"), "UTF-16"),
        (CODE.encode("utf-16-le"), "UTF-16"),
        (CODE.encode("utf-16-be"), "UTF-16"),
        ("灯台".encode("utf-16"), "not UTF-8"),
        (PROSE.encode("cp1252"), r"not UTF-8 \(line 5\)"),
    ],
    ids=["marked", "little-endian", "big-endian", "without-nul", "cp1252"],
)
def test_other_encodings_are_refused(text, content, cause):
    text.write_bytes(content)
    with pytest.raises(RequestError, match=f"keeper.txt .*{cause}.*save it as UTF-8"):
        single_text(text)


def test_a_mode_reads_only_its_own_streams(tmp_path):
    path, _ = write_corpus(tmp_path)
    full = read_corpus(path, "full")
    assert [(text.id, text.domain) for text in full.texts] == [("keeper", "prose"), ("mean", "code"), ("lamp", "prose")]
    (tmp_path / "texts/keeper.txt").unlink()
    assert [text.content for text in read_corpus(path, "quick").texts] == [CODE]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_corpus_that_was_saved_on_windows_is_the_same(tmp_path, encoding):
    path, manifest = write_corpus(tmp_path)
    clean = read_corpus(path, "full")
    manifest["streams"][0]["sha256"] = manifest["streams"][0]["sha256"].upper()  # as Get-FileHash prints it
    path.write_text(json.dumps(manifest, indent=2), encoding, newline="\r\n")
    (tmp_path / "texts/mean.txt").write_text(CODE, "utf-8-sig", newline="\r\n")
    assert read_corpus(path, "full") == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bytes": 1000}, f"'mean' should have 1,000 bytes, but .*mean.txt has {len(CODE)}"),
        ({"sha256": "0" * 64}, "'mean' should have the SHA-256 0+, but .*mean.txt has [0-9a-f]{64}"),
        ({"bytes": "99"}, "'mean' needs 'bytes', as a whole number"),
        ({"bytes": True}, "'mean' needs 'bytes', as a whole number"),
        ({"domain": None}, "'mean' needs 'domain', as a string"),
        ({"id": 3}, r"streams\[1\] needs 'id'"),
        ({"id": "keeper"}, "two streams with the id 'keeper'"),
        ({"path": "texts/gone.txt"}, "cannot read .*gone.txt: No such file"),
        ({"path": "texts"}, "cannot read .*texts: Is a directory"),
        ({"path": "../mean.txt"}, "not within the manifest's folder"),
        ({"path": "mean\0.txt"}, "not within the manifest's folder"),
    ],
)
def test_a_wrong_stream_is_named(tmp_path, change, message):
    path, manifest = write_corpus(tmp_path)
    manifest["streams"][1] |= change
    path.write_text(json.dumps(manifest))
    with pytest.raises(RequestError, match=message):
        read_corpus(path, "full")


def test_an_absolute_path_is_refused(tmp_path):
    path, manifest = write_corpus(tmp_path)
    manifest["streams"][1]["path"] = str(tmp_path / "texts/mean.txt")
    path.write_text(json.dumps(manifest))
    with pytest.raises(RequestError, match="not within the manifest's folder"):
        read_corpus(path, "quick")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corpus_id": None}, "needs 'corpus_id', as a string"),
        ({"streams": {}}, "needs 'streams', as a list"),
        ({"streams": ["a.txt"]}, r"streams\[0\] must be an object"),
        ({"modes": []}, "needs 'modes', as an object"),
        ({"modes": {"quick": ["mean"]}}, "modes needs 'full', as a list"),
        ({"modes": {"full": []}}, "modes.full lists no stream"),
        ({"modes": {"full": ["other"]}}, "'other', which is not the id of a stream"),
        ({"modes": {"full": [["mean"]]}}, "which is not the id of a stream"),
        ({"modes": {"full": ["mean", "mean"]}}, "lists 'mean' twice"),
    ],
)
def test_a_wrong_manifest_is_explained(tmp_path, change, message):
    path, manifest = write_corpus(tmp_path)
    path.write_text(json.dumps(manifest | change))
    with pytest.raises(RequestError, match=message):
        read_corpus(path, "full")


@pytest.mark.parametrize(("content", "message"), [(CODE, "is not valid JSON"), ("[]", "must be an object")])
def test_a_file_that_is_no_manifest_is_refused(text, content, message):
    text.write_text(content)
    with pytest.raises(RequestError, match=message):
        read_corpus(text, "full")
