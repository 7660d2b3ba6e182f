"""Where the table goes, and how much host memory and disk that takes, settled before any of it is loaded."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ..errors import DeviceError, RequestError
from ..offload.store_plan import find_folder
from ..sizes import size_text
from ..weights.ngram_table import StoredTable
from .addresses import paths_of
from .row_cache import bytes_for, capacity_of
from .table_files import gathering_bytes

Residency = Literal["auto", "mapped", "stream"]

USUAL_CACHE_BYTES = 256 << 20  # which takes the records of two long chunks with hardly a conflict


@dataclass(frozen=True)
class TablePlan:
    table: StoredTable
    cache_bytes: int | None = None  # None keeps the whole table in host memory
    folder: Path | None = None  # for a random table on disk, which has no files of its own
    notice: str | None = None  # to be logged if this plan is carried out

    @property
    def host_bytes(self) -> int:
        if self.cache_bytes is None:
            return self.table.nbytes
        return self.cache_bytes + gathering_bytes(self.table.record_bytes, len(self.table.shards[0].planes) or 1)

    @property
    def disk_bytes(self) -> int:
        """Beyond the checkpoint."""
        return self.table.nbytes if self.folder else 0

    def rows(self) -> list[tuple[str, int, str]]:
        """For the start-up report."""
        table = self.table
        if self.cache_bytes is None:
            return [("n-grams", table.nbytes, f"in host memory: all {table.entries:,} rows")]
        files = len(paths_of(table))
        place = self.folder or ("the checkpoint's file" if files == 1 else f"{files} of the checkpoint's files")
        cached = capacity_of(self.cache_bytes, table.record_bytes)
        return [
            ("n-grams", table.nbytes, f"in {place}: all {table.entries:,} rows"),
            ("", self.host_bytes, f"in host memory: {cached:,} of them, and room to read others"),
        ]


def least_plan(table: StoredTable, residency: Residency, cache: int | None, free: int) -> TablePlan:
    """What the table needs whatever the experts do. Raises if even that exceeds the `free` host memory."""
    if residency == "mapped":
        if table.nbytes > free:
            raise RequestError(
                f"--ngram-residency mapped needs {size_text(table.nbytes)} of host memory, and {size_text(free)} is "
                "left for it. Try --ngram-residency stream, which reads the table from disk",
                "ngram_residency",
            )
        return TablePlan(table)
    wanted = USUAL_CACHE_BYTES if cache is None else cache
    plan = TablePlan(table, min(wanted, bytes_for(table.entries, table.record_bytes)))
    if residency == "auto" and table.nbytes <= plan.host_bytes:
        plan = TablePlan(table)
    if plan.host_bytes > free:
        raise DeviceError(
            f"the n-gram table needs {size_text(plan.host_bytes)} of host memory at least, and {size_text(free)} is "
            "left for it. Try a smaller --ngram-cache or --host-cache-capacity, or more memory for the container"
        )
    return plan


def final_plan(
    least: TablePlan, residency: Residency, spare: int, folder: str | os.PathLike[str] | None, folder_bytes: int
) -> TablePlan:
    """`spare` is what everything else leaves, and `folder_bytes` what else is to be written to disk."""
    table = least.table
    if least.cache_bytes is None or (residency == "auto" and table.nbytes <= spare):
        return TablePlan(table)
    notice = None
    if residency == "auto":
        notice = (
            f"The n-gram table takes {size_text(table.nbytes)} and only {size_text(spare)} of host memory can "
            "be spared, so its rows are read from disk. --ngram-residency chooses"
        )
    chosen = None if table.seed is None else _folder(folder, table.nbytes + folder_bytes)
    return replace(least, folder=chosen, notice=notice)


def _folder(asked: str | os.PathLike[str] | None, nbytes: int) -> Path:
    remedies = "--expert-folder, --ngram-residency mapped, or a smaller table, as in random:SHAPE:FORMAT:4gb"
    folder, faults = find_folder(asked, nbytes)
    if not folder:
        raise DeviceError(
            f"a random n-gram table on disk needs {size_text(nbytes)} in all, but {faults}. Try {remedies}"
        )
    return folder
