"""Turns the MODEL of a command line into a config and a checkpoint."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import ModelError
from .artifact import configs
from .artifact.checkpoint import ArtifactCheckpoint
from .artifact.container import SUFFIX, Artifact
from .checkpoint import Checkpoint, StoredCheckpoint
from .files import INDEX, SINGLE_FILE, file_in, map_tensors, read_json, shard_names
from .fingerprint import describe_files
from .random_drafter import RandomDrafterCheckpoint, drafter_config
from .random_model import RandomCheckpoint
from .resources import open_resources

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*(?:/\w[\w.-]*)*))?")


@dataclass(frozen=True)
class Source:
    name: str
    config: dict[str, Any]
    path: Path | None  # a folder or an artifact's entry file; None for a random model
    open_checkpoint: Callable[[], Checkpoint]  # may download the weights
    artifact: Artifact | None = None

    @property
    def folder(self) -> Path | None:
        """None unless the model is in the layout of Hugging Face."""
        return None if self.artifact else self.path

    def resource(self, name: str) -> bytes | None:
        """A small file that goes with the weights, such as tokenizer.json, if the model has it."""
        if self.path is None:
            return None
        return (self.artifact or open_resources(self.path)).read(name)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, under its Hugging Face name. A folder's are as stored, scales and all; an artifact's are those
        of the BF16 checkpoint that it stands for. A random model lists none. May download the weights.
        """
        checkpoint = self.open_checkpoint()
        if isinstance(checkpoint, ArtifactCheckpoint):
            return checkpoint.shapes()
        return {name: tensor.shape for name, tensor in map_tensors(self.path).items()} if self.path else {}

    def drafters(self) -> dict[str, "Source"]:
        """The DFlash2 and DFlash drafters that come with an artifact, by kind and in that order."""
        if not (artifact := self.artifact):
            return {}
        return {
            kind: Source(
                f"{self.name}:{kind}",
                configs.drafter_config(artifact.directory, kind),
                artifact.path,
                partial(ArtifactCheckpoint, artifact, kind),
                artifact,
            )
            for kind in configs.DRAFTERS
            if kind in artifact.directory.components
        }

    def fingerprint(self) -> bytes:
        """32 bytes that change with the config or any tensor. Reads at most 512 MiB, but may download the weights."""
        config = self.config
        if self.artifact:
            weights = describe_files([path for path in self.artifact.paths if os.path.isfile(path)])
        elif self.path is None:
            weights = [self.name]  # noise follows from the names of the tensors, and this gives its format
            config = {key: value for key, value in config.items() if key != "vision_config"}  # and its tower
        else:
            paths = [self.path / shard for shard in shard_names(self.path)]
            if not all(path.exists() for path in paths):
                self.open_checkpoint()
            weights = describe_files(paths)
        return hashlib.sha256(json.dumps([config, weights], sort_keys=True).encode()).digest()


def open_source(model: str) -> Source:
    """`model` is a folder, an artifact, a hub id with or without :FILE, or random:SHAPE[:FORMAT]."""
    if model.startswith("random:"):
        checkpoint = RandomCheckpoint.named(model.removeprefix("random:"))
        return Source(model, checkpoint.config(), None, lambda: checkpoint)
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if os.path.isdir(path):
        return _open_folder(path)
    hub_id = _HUB_ID.fullmatch(model)
    # models/qwen.ninfer has the form of a hub id, but is a mistyped path.
    if os.path.lexists(path) or (model.endswith(SUFFIX) and not (hub_id and hub_id[2])):
        return _of_artifact(Artifact.open(path))
    if hub_id:
        return _open_hub(hub_id[1], hub_id[2])
    forms = f"a folder, a hub id (OWNER/NAME), a {SUFFIX} file or random:SHAPE[:FORMAT]"
    raise ModelError(f"{model} is not {forms}")


def random_drafter(target: Source, kind: str) -> Source:
    """A "dflash" or "dflash2" drafter for a random model."""
    config = drafter_config(kind, target.config["text_config"])
    return Source(f"random:{kind}", config, None, RandomDrafterCheckpoint)


def _open_folder(folder: Path) -> Source:
    if name := _artifact_among((path.name for path in folder.glob("*")), f"{folder}/"):
        return _of_artifact(Artifact.open(folder / name))
    config = read_json(file_in(folder, "config.json"))
    return Source(folder.name, config, folder, lambda: StoredCheckpoint(map_tensors(folder), config))


def _open_hub(repository: str, file: str | None) -> Source:
    from . import hub  # its client is slow to import

    if file:
        return _of_artifact(hub.fetch_artifact(repository, file.removesuffix(SUFFIX) + SUFFIX))
    folder = hub.fetch_descriptions(repository)
    if name := _artifact_among(hub.file_names(repository, folder), f"{repository}:"):
        return _of_artifact(hub.fetch_artifact(repository, name))
    config = read_json(file_in(folder, "config.json"))

    def open_checkpoint() -> Checkpoint:
        hub.fetch_weights(repository, folder)
        return StoredCheckpoint(map_tensors(folder), config)

    return Source(repository.partition("/")[2], config, folder, open_checkpoint)


def _artifact_among(files: Iterable[str], prefix: str) -> str | None:
    """The artifact that a folder or repository of these files stands for. `prefix` makes a MODEL of a file's name."""
    names = set(files)
    if INDEX in names or SINGLE_FILE in names:
        return None
    artifacts = sorted(name for name in names if name.endswith(SUFFIX))
    if len(artifacts) > 1:
        raise ModelError(f"there are several artifacts; name one: {', '.join(prefix + name for name in artifacts)}")
    if not artifacts and any(name.endswith(".gguf") for name in names):
        raise ModelError(f"{prefix[:-1]} has its weights in GGUF files; NInfer reads safetensors and {SUFFIX} files")
    return artifacts[0] if artifacts else None


def _of_artifact(artifact: Artifact) -> Source:
    name, config = artifact.directory.name or artifact.path.stem, configs.model_config(artifact.directory)
    return Source(name, config, artifact.path, partial(ArtifactCheckpoint, artifact), artifact)
