"""Reads what a checkpoint says about text: its tokenizer, its template and its generation settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from ..errors import ModelError
from ..weights.files import read_json
from . import stand_in
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class TextFiles:
    tokenizer: Tokenizer
    template: str | None
    special_tokens: dict[str, str]  # such as eos_token
    generation: dict[str, Any]  # generation_config.json


def read_text_files(folder: Path | None) -> TextFiles:
    """A model without a folder gets the stand-ins."""
    if folder is None:
        return TextFiles(Tokenizer(stand_in.build_tokenizer()), stand_in.TEMPLATE, stand_in.SPECIAL_TOKENS, {})
    settings = _optional_json(folder / "tokenizer_config.json")
    return TextFiles(
        _tokenizer(folder / "tokenizer.json"),
        _template(folder / "chat_template.jinja", settings),
        _special_tokens(settings),
        _optional_json(folder / "generation_config.json"),
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text") from None


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is not a valid tokenizer: {error}") from None
    return Tokenizer(backend)


def _template(path: Path, settings: dict[str, Any]) -> str | None:
    template = read_text(path) if path.exists() else settings.get("chat_template")
    if isinstance(template, list):
        defaults = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(defaults, {}).get("template")
    return template if isinstance(template, str) else None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    spellings = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: value for name, value in spellings.items() if name.endswith("_token") and isinstance(value, str)}
