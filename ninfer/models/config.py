"""Checked access to config.json. A setting that would change the maths is either honoured or refused."""

import json
import sys
from collections.abc import Mapping
from typing import Any, Self

from ..errors import ModelError


class Config:
    """A key that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def of_text_model(cls, values: Mapping[str, Any]) -> Self:
        """Multimodal configs keep the decoder's settings in `text_config`, but say outside it what the model is."""
        outer = cls(values)
        kept = {key: outer._values[key] for key in ("model_type", "tie_word_embeddings") if key in outer._values}
        return cls(outer.overlaid("text_config")._values | kept)

    def overlaid(self, *sections: str) -> Self:
        """With the keys of these nested objects brought to the top."""
        values = dict(self._values)
        for section in sections:
            nested = self.get(section, {})
            if not isinstance(nested, dict):
                raise ModelError(f"config.json: {section} must be an object")
            values |= Config(nested)._values
        return type(self)(values)

    def with_defaults(self, **defaults: Any) -> Self:
        return type(self)(defaults | self._values)

    def replacing(self, **values: Any) -> Self:
        return type(self)(self._values | values)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, default, "integer", int))

    def at_most(self, key: str, most: int, default: int | None = None) -> int:
        if (size := self.size(key, default)) > most:
            raise ModelError(f"config.json: {key} = {size} is not supported; it must be at most {most}")
        return size

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, default, "number", int, float)

    def choice(self, key: str, *supported: Any) -> Any:
        """The value, which must be among `supported`. The first of them is the default."""
        value = self.get(key, supported[0])
        if value not in supported:
            raise unsupported(key, value, *supported)
        return value

    def _positive(self, key: str, default: float | None, noun: str, *types: type) -> float:
        value: float = self.get(key, default)
        if value is None:
            raise ModelError(f"config.json has no {key}")
        if type(value) not in types or not 0 < value <= sys.float_info.max:
            raise ModelError(f"config.json: {key} must be a positive {noun}, not {json.dumps(value)}")
        return value


def unsupported(key: str, value: object, *supported: object) -> ModelError:
    choices = " or ".join(map(json.dumps, supported))
    return ModelError(f"config.json: {key} = {json.dumps(value)} is not supported; it must be {choices}")
