"""The disk tier: checkpoints and their blocks, in files that outlive the process. See `store.py` for how to use it."""

from .format import ALIGNMENT, Checkpoint
from .store import DiskStore, Reader, Writer

__all__ = ["ALIGNMENT", "Checkpoint", "DiskStore", "Reader", "Writer"]
