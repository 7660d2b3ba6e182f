"""The small files that go with a model's weights: its tokenizer, its template and its settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..errors import ModelError
from .artifact.container import Artifact
from .files import file_in, refuse_impostor


class Resources(Protocol):
    def read(self, name: str) -> bytes | None:
        """None if the model has no such file."""

    def place_of(self, name: str) -> str:
        """How a message refers to it."""


@dataclass(frozen=True)
class _InFolder:
    folder: Path

    def read(self, name: str) -> bytes | None:
        try:
            content = file_in(self.folder, name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ModelError(f"cannot read {self.place_of(name)}: {error.strerror}") from error
        refuse_impostor(self.folder / name, content)
        return content

    def place_of(self, name: str) -> str:
        return str(self.folder / name)


def open_resources(model: Path) -> Resources:
    """`model` is the `path` of a Source."""
    return Artifact.open(model) if model.is_file() else _InFolder(model)
