"""Learns a model's parameters by watching the engine lay it out, which also checks every shape against the config."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..backend.device import Device
from ..errors import ModelError
from ..models import mtp, vision
from ..models.architectures import builder_for
from ..models.config import Config
from ..models.formats import UNQUANTIZED
from ..weights.checkpoint import Checkpoint
from ..weights.loader import Loader
from ..weights.matrices import MatrixSource, Stacked
from ..weights.ngram_table import HashConstants, NgramCheckpoint, StoredTable
from ..weights.source import Source


class Survey:
    """A checkpoint that remembers what it was asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.arrays: dict[str, NDArray[np.float32]] = {}
        self.matrices: dict[str, tuple[Stacked, int]] = {}  # with their inputs
        self.tables: dict[str, StoredTable] = {}

    def __contains__(self, module: str) -> bool:
        return module in self.checkpoint

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        self.arrays[name] = self.checkpoint.array(name, shape)
        return self.arrays[name]

    def matrix(self, module: str, outputs: int, inputs: int) -> MatrixSource | Stacked:
        found = self.checkpoint.matrix(module, outputs, inputs)
        self.matrices[module] = Stacked.of(found, outputs), inputs
        return found

    def hash_constants(self, module: str, heads: int) -> HashConstants | None:
        assert isinstance(self.checkpoint, NgramCheckpoint)
        return self.checkpoint.hash_constants(module, heads)

    def ngram_table(self, module: str, entries: int, width: int) -> StoredTable:
        assert isinstance(self.checkpoint, NgramCheckpoint)
        self.tables[module] = self.checkpoint.ngram_table(module, entries, width)
        return self.tables[module]


def is_drafter(source: Source) -> bool:
    return "DFlash" in str(source.config.get("architectures"))


def survey(source: Source, device: Device) -> Survey:
    if is_drafter(source):
        raise ModelError(f"{source.name} is a drafter, which needs no converting: --draft-quantize rounds it at load")
    config = Config.of_text_model(source.config)
    build = builder_for(config)
    found = Survey(source.open_checkpoint())
    loader = Loader(device, found)
    model = build(config, loader, UNQUANTIZED)
    if mtp.has_mtp(config, loader):
        mtp.build(config, loader, model, None)
    with suppress(ModelError):  # a tower that NInfer cannot run is no reason to refuse the rest
        tower = Survey(found.checkpoint)
        vision.build(source, loader.reading(tower, None))
        found.arrays |= tower.arrays
        found.matrices |= tower.matrices
    return found
