"""Reads the text to score: one file, or the streams that a manifest lists."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import RequestError

T = TypeVar("T")
_KINDS = {str: "a string", int: "a whole number", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Text:
    id: str
    domain: str
    content: str


@dataclass(frozen=True)
class Corpus:
    id: str
    mode: str  # "text" for a single file, or else "quick" or "full"
    texts: list[Text]


def single_text(path: Path) -> Corpus:
    return Corpus(path.name, "text", [Text(path.name, "text", _decode(_read(path), path))])


def read_corpus(path: Path, mode: str) -> Corpus:
    """Only the mode's own streams are opened."""
    try:
        manifest = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}") from None
    corpus_id = _field(manifest, "corpus_id", str, str(path))
    entries = {}
    for index, entry in enumerate(_field(manifest, "streams", list, str(path))):
        name = _field(entry, "id", str, f"{path}: streams[{index}]")
        if name in entries:
            raise RequestError(f"{path} has two streams with the id {name!r}")
        entries[name] = entry

    names = _field(_field(manifest, "modes", dict, str(path)), mode, list, f"{path}: modes")
    if not names:
        raise RequestError(f"{path}: modes.{mode} lists no stream")
    texts: dict[str, Text] = {}
    for name in names:
        if not isinstance(name, str) or name not in entries:
            raise RequestError(f"{path}: modes.{mode} lists {name!r}, which is not the id of a stream")
        if name in texts:
            raise RequestError(f"{path}: modes.{mode} lists {name!r} twice")
        texts[name] = _listed_text(entries[name], path.parent, f"{path}: stream {name!r}")
    return Corpus(corpus_id, mode, list(texts.values()))


def _listed_text(entry: dict[str, Any], folder: Path, where: str) -> Text:
    domain, name, sha256 = (_field(entry, key, str, where) for key in ("domain", "path", "sha256"))
    size = _field(entry, "bytes", int, where)
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise RequestError(f"{where} has the path {name!r}, which is not within the manifest's folder")
    path = folder / name
    stored = _read(path)
    content = _decode(stored, path)
    # A checkout on Windows changes the line ends, but not what is scored.
    if (size, sha256.lower()) not in map(_identity, (stored, content.encode())):
        found_size, found_hash = _identity(stored)
        if found_size != size:
            raise RequestError(f"{where} should have {size:,} bytes, but {path} has {found_size:,}")
        raise RequestError(f"{where} should have the SHA-256 {sha256}, but {path} has {found_hash}")
    return Text(entry["id"], domain, content)


def _identity(content: bytes) -> tuple[int, str]:
    return len(content), hashlib.sha256(content).hexdigest()


def _field(holder: object, key: str, kind: type[T], where: str) -> T:
    if not isinstance(holder, dict):
        raise RequestError(f"{where} must be an object")
    value = holder.get(key)
    if not isinstance(value, kind) or isinstance(value, bool):
        raise RequestError(f"{where} needs {key!r}, as {_KINDS[kind]}")
    return value


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None


def _decode(stored: bytes, path: Path) -> str:
    """Without a byte-order mark, and with the line ends of Unix."""
    if b"\0" in stored:  # UTF-16 without a mark can be valid UTF-8
        raise RequestError(f"{path} has NUL bytes, so it is UTF-16 or not text; save it as UTF-8")
    try:
        text = stored.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path} is not UTF-8 (line {line}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
