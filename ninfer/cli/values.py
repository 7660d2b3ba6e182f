"""The kinds of value that an option takes. Each is read from text, whether a flag, a variable or a file gave it."""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

_UNITS = {"": 1, "b": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Kind:
    metavar: str
    parse: Callable[[str], Any]  # raises ArgumentTypeError
    is_text: bool = False  # in a file it must be a string, and no word such as `default` is special
    locate: Callable[[str, Path], str] | None = None  # what a path means in a file that lies in this folder

    def or_unset(self, *words: str) -> Self:
        """Also takes these words, which leave the choice to the engine or the model."""
        return replace(self, parse=lambda text: None if text in words else self.parse(text))


def size(text: str) -> int:
    """Bytes, from a spelling such as 4096, 512MiB or 22.5GiB."""
    match = re.fullmatch(r"(\d{1,20})(\.\d+)? *([a-z]*)", text.lower())
    if not match or match[3] not in _UNITS:
        raise ArgumentTypeError(f"{text!r} is not a size such as 512MiB or 24GiB")
    return int(match[1]) * _UNITS[match[3]] + int(float(match[2] or 0) * _UNITS[match[3]])


def count(text: str) -> int:
    if not re.fullmatch(r"\d{1,20}", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if count(text) == 0:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def choice(words: Iterable[str], metavar: str | None = None) -> Kind:
    allowed = tuple(words)

    def parse(text: str) -> str:
        if text not in allowed:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(allowed)}")
        return text

    return Kind(metavar or "|".join(allowed), parse)


def _switch(text: str) -> bool:
    if text not in ("true", "false"):
        raise ArgumentTypeError(f"{text!r} is not true or false")
    return text == "true"


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number") from None


def fraction(text: str) -> float:
    if not 0 <= (value := _number(text)) <= 1:
        raise ArgumentTypeError(f"{text!r} is not from 0 to 1")
    return value


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,10}(?:\.\d+)?) *(ms|s)", text)):
        raise ArgumentTypeError(f"{text!r} is not a time such as 30s or 500ms")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def _port(text: str) -> int:
    if count(text) > 65535:
        raise ArgumentTypeError(f"must be at most 65535, not {text}")
    return int(text)


def _device(text: str) -> str | int:
    if text in ("auto", "cpu"):
        return text
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not auto, cpu or the number of a GPU")
    return count(text)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a token id and a bias, such as 1234=-5") from None


def _phrase(text: str) -> str:
    if not text:
        raise ArgumentTypeError("must not be empty")
    return text


def _secret(text: str) -> str:
    # An empty key is most likely an unset shell variable, and must not leave the server open.
    if not text or text != text.strip():
        raise ArgumentTypeError("the key is empty or has white space at an end")
    return text


def _beside(text: str, folder: Path) -> str:
    if "\0" in text:
        raise ArgumentTypeError("a path cannot contain a null character")
    return os.path.join(folder, os.path.expanduser(text))


def _model_beside(text: str, folder: Path) -> str:
    """A hub id looks like a relative path. It stays as it is unless that would name something in either folder."""
    path = _beside(text, folder)
    is_remote = _HUB_ID.fullmatch(text) and not text.endswith(".ninfer")
    is_remote = is_remote and not os.path.exists(path) and not os.path.exists(text)
    return text if is_remote or text.startswith("random:") else path


SWITCH = Kind("", _switch)
COUNT = Kind("N", count)
POSITIVE = Kind("N", positive)
NUMBER = Kind("X", _number)
SIZE = Kind("SIZE", size)
TIME = Kind("TIME", lambda text: _seconds(f"{text}ms" if text.isdecimal() else text))
TIME_WITH_UNIT = Kind("TIME", _seconds)
PORT = Kind("N", _port)
DEVICE = Kind("auto|cpu|N", _device)
POOL_TOKENS = Kind("N", lambda text: text if text == "context" else positive(text))
BIAS = Kind("ID=X", _bias)
TEXT = Kind("TEXT", str, is_text=True)
PHRASE = Kind("TEXT", _phrase, is_text=True)
SECRET = Kind("KEY", _secret, is_text=True)
FILE = Kind("FILE", lambda text: Path(_phrase(text)), is_text=True, locate=_beside)
SOURCE = Kind("FILE|URL", _phrase, is_text=True)
FOLDER = Kind("DIR", _phrase, is_text=True, locate=_beside)
MODEL = Kind("MODEL", _phrase, is_text=True, locate=_model_beside)
