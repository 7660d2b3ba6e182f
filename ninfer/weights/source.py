"""Turns the MODEL of a command line into a config and a checkpoint."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .checkpoint import Checkpoint, StoredCheckpoint
from .files import map_tensors, read_json, shard_names
from .fingerprint import describe_files
from .random_drafter import RandomDrafterCheckpoint, drafter_config
from .random_model import RandomCheckpoint
from .resources import open_resources

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str
    config: dict[str, Any]
    path: Path | None  # a folder or an artifact's entry file; None for a random model
    open_checkpoint: Callable[[], Checkpoint]  # may download the weights

    @property
    def folder(self) -> Path | None:
        """None unless the model is in the layout of Hugging Face."""
        return self.path if self.path and self.path.is_dir() else None

    def resource(self, name: str) -> bytes | None:
        """A small file that goes with the weights, such as tokenizer.json, if the model has it."""
        return open_resources(self.path).read(name) if self.path else None

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, under its Hugging Face name. A folder's are as stored, scales and all; an artifact's are those
        of the BF16 checkpoint that it stands for. A random model lists none. May download the weights.
        """
        if self.folder is None:
            return {}
        self.open_checkpoint()
        return {name: tensor.shape for name, tensor in map_tensors(self.folder).items()}

    def fingerprint(self) -> bytes:
        """32 bytes that change with the config or any tensor. Reads at most 512 MiB, but may download the weights."""
        if self.folder is None:
            weights = [self.name]  # noise follows from the names of the tensors, and this gives its format
        else:
            paths = [self.folder / shard for shard in shard_names(self.folder)]
            if not all(path.exists() for path in paths):
                self.open_checkpoint()
            weights = describe_files(paths)
        return hashlib.sha256(json.dumps([self.config, weights], sort_keys=True).encode()).digest()


def open_source(model: str) -> Source:
    """`model` is a folder, a hub id, or random:SHAPE[:FORMAT]."""
    if model.startswith("random:"):
        checkpoint = RandomCheckpoint.named(model.removeprefix("random:"))
        return Source(model, checkpoint.config(), None, lambda: checkpoint)
    folder = Path(os.path.abspath(os.path.expanduser(model)))
    if folder.is_dir():
        config = read_json(folder / "config.json")
        return Source(folder.name, config, folder, lambda: StoredCheckpoint(map_tensors(folder)))
    if folder.exists():
        raise ModelError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
    if _HUB_ID.fullmatch(model):
        return _open_hub(model)
    raise ModelError(f"{model} is not a folder, a hub id (OWNER/NAME) or random:SHAPE[:FORMAT]")


def random_drafter(target: Source, kind: str) -> Source:
    """A "dflash" or "dflash2" drafter for a random model."""
    config = drafter_config(kind, target.config["text_config"])
    return Source(f"random:{kind}", config, None, RandomDrafterCheckpoint)


def _open_hub(repository: str) -> Source:
    from . import hub  # its client is slow to import

    folder = hub.fetch_descriptions(repository)

    def open_checkpoint() -> Checkpoint:
        hub.fetch_weights(repository, folder)
        return StoredCheckpoint(map_tensors(folder))

    return Source(repository.partition("/")[2], read_json(folder / "config.json"), folder, open_checkpoint)
