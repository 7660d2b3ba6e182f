"""--config: a TOML file. Every key is checked, and each command then takes those that it has a use for."""

import tomllib
from argparse import ArgumentTypeError
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import RequestError
from .catalog import EVERY_GROUP, FOREIGN_TABLES, OTHER_FAMILIES
from .layers import RESET, Given, Layer, read_value, suggestion
from .option import Group, Option
from .user_files import read_text
from .values import TEXT

_BY_KEY = {option.key: (group, option) for group in EVERY_GROUP for option in group.options if option.key}
_TABLES = {key.rsplit(".", depth)[0] for key in _BY_KEY for depth in (1, 2)}


def read_config(path: Path, groups: Sequence[Group]) -> tuple[Layer, list[str]]:
    """What the file says of the options in `groups`, and its notices."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid TOML: {error}") from None
    foreign = [table for table in FOREIGN_TABLES if document.pop(table, None) is not None]
    wanted = {option.key for group in groups for option in group.options}
    entries = [_given(key, value, path) for key, value in _leaves(document)]
    layer = Layer()
    # The order of a table's keys means nothing, so one that unsets others comes last.
    for given in sorted(entries, key=lambda given: bool(given.option.clears)):
        if given.option.key in wanted:
            layer.put(given)
    return layer, [f"{path}: [{table}] has no effect {OTHER_FAMILIES}" for table in foreign]


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and key not in _BY_KEY and (value or key in _TABLES):
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def _given(key: str, value: Any, path: Path) -> Given:
    if key not in _BY_KEY:
        raise RequestError(f"{path}: unknown key {key if key.isprintable() else ascii(key)}{_hint(key)}")
    group, option = _BY_KEY[key]
    try:
        if option.repeats:
            value = [_scalar(group, option, item, path) for item in (value if isinstance(value, list) else [value])]
        elif value == "" and option.kind.is_text and option.kind is not TEXT:
            value = RESET  # TOML has no other way to write "nothing"
        else:
            value = _scalar(group, option, value, path)
    except ArgumentTypeError as error:
        raise RequestError(f"{path}: {key}: {error}") from None
    return Given(option, value, f"{path}: {key}", is_from_file=True)


def _scalar(group: Group, option: Option, value: Any, path: Path) -> Any:
    kind = option.kind
    if isinstance(value, list | dict):
        raise ArgumentTypeError(f"must be a single value, not a {'list' if isinstance(value, list) else 'table'}")
    if kind.is_text and not isinstance(value, str):
        raise ArgumentTypeError("must be a string in quotes")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    parsed = read_value(group, option, text)
    return kind.parse(kind.locate(text, path.expanduser().absolute().parent)) if kind.locate and parsed else parsed


def _hint(key: str) -> str:
    """A key that is in the wrong table, or that is written as its flag is, comes before one that is spelled alike."""
    name = key.rpartition(".")[2].replace("-", "_")
    for known, (_, option) in _BY_KEY.items():
        flags = [spelling.text.removeprefix("--").replace("-", "_").lower() for spelling in option.spellings]
        if name in (*flags, known.rpartition(".")[2]):
            return f"; did you mean {known}?"
    return suggestion(key, [*_BY_KEY, *_TABLES - {key}])
