"""The n-gram table as the engine sees it: programs that get their rows wherever it is kept.

pinned              hash > look up, in the table itself; the host takes no part
unpinned, on disk   hash > post > the first layers > wait > look up, in what the fetcher has staged meanwhile
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..backend import ops, stream_ops
from ..backend.memory import Arena, Tensor
from ..backend.operands import Batch
from ..backend.program import Program
from ..backend.stream_ops import NgramHash, RecordCoding
from ..errors import DeviceError
from ..host.pinning import Pinner
from ..weights.ngram_table import StoredTable
from .fetcher import Exchange, Fetcher, Order, Span, Stay
from .loading import load_records, write_random_table
from .records import DiskRecords, Records, UnpinnedRecords
from .row_cache import RowCache
from .table_files import TableFiles
from .table_plan import TablePlan

log = logging.getLogger("ninfer")

TIMEOUT_SECONDS = 60.0
_PINNED_AT_ONCE = 256 << 20


class TableProvider:
    """For the engine's thread. Making one allocates nothing, and its programs can be recorded and measured at once.

    Those that are to run must be recorded after `open`. Close it before the device.
    """

    def __init__(self, arena: Arena, table: StoredTable, hashing: NgramHash, histories: Tensor, rows: int) -> None:
        self.table = table
        self.records: Records | None = None  # unless the device reads the table by itself
        self._device = arena.device
        self._hashing = hashing
        self._histories = histories
        factors = arena.reserve((len(table.shards),), np.float32)
        self._coding = RecordCoding(
            table.format, table.width, table.record_bytes, factors, table.shard_entries, table.code_values
        )
        self._entries = arena.reserve((rows, hashing.heads), np.int64)
        self._mapped = Arena(arena.device, mapped=True)
        self._exchange = Exchange.reserve(self._mapped, rows, hashing.heads, table.record_bytes)
        self._pinned: Tensor | None = None
        self._fetcher: Fetcher | None = None
        self._stays: dict[int, Stay] = {}
        self._spans: Sequence[Span] = ()  # of the next program to run
        self._closing = ExitStack()

    @property
    def staging_bytes(self) -> int:
        """The host memory that it takes beside its plan's, unless the table is pinned."""
        return self._mapped.nbytes

    @property
    def can_lose(self) -> bool:
        return self._fetcher is not None

    # ---- Starting and ending ----

    def open(self, plan: TablePlan) -> None:
        """The arena must be committed."""
        self._coding.shard_factors.upload([shard.factor for shard in self.table.shards])
        if plan.notice:
            log.warning("%s", plan.notice)
        if plan.cache_bytes is not None:
            self._mapped.commit()
            cache = RowCache(plan.cache_bytes, self.table.record_bytes)
            files = write_random_table(self._device, self.table, plan.folder) if plan.folder else TableFiles(self.table)
            self.records = DiskRecords(files, cache)
        elif self._pin(memory := load_records(self._device, self.table)):
            return
        else:
            self._mapped.commit()
            self.records = UnpinnedRecords(memory)
        with self._device.nearby():  # which the thread inherits
            self._fetcher = Fetcher(self._exchange, self.records, self._hashing)

    def abort(self) -> None:
        """Steps that are still queued lose their rows, and so wait for none."""
        if self._fetcher:
            self._fetcher.close()

    def close(self) -> None:
        self.abort()
        self._closing.close()

    def _pin(self, memory: NDArray[np.uint8]) -> bool:
        pinner, flat = Pinner(self._device, "the n-gram table"), memory.reshape(-1)
        self._closing.callback(pinner.close)
        pieces = (flat[first : first + _PINNED_AT_ONCE] for first in range(0, len(flat), _PINNED_AT_ONCE))
        if not all(map(pinner.pin_filled, pieces)):
            pinner.close()  # a part is of no use, and the host cache may want the allowance
            return False
        self._closing.callback(self._drain)
        self._pinned = Tensor.over(self._device, memory)
        return True

    def _drain(self) -> None:
        with suppress(DeviceError):  # it may have failed
            self._device.synchronize()  # until then, ops may be reading the table

    # ---- Programs ----

    def fetch(self, program: Program, batch: Batch) -> None:
        rows = batch.rows.shape[0]
        stream_ops.hash_ngrams(program, batch, self._histories, self._hashing, self._entries_of(rows))
        if not self._pinned:
            program.announce(partial(self._order, rows))
            ops.post(program, self._exchange.signal)

    def look_up(self, program: Program, batch: Batch, out: Tensor) -> None:
        entries = self._entries_of(batch.rows.shape[0])
        if self._pinned:
            stream_ops.look_up(program, entries, self._pinned, self._coding, out)
        else:
            ops.wait(program, self._exchange.signal, TIMEOUT_SECONDS)
            stream_ops.look_up(program, entries, self._exchange.records, self._coding, out, fetched=True)

    def _entries_of(self, rows: int) -> Tensor:
        return (self._entries if self._pinned else self._exchange.entries)[:rows]

    def _order(self, rows: int) -> None:
        assert self._fetcher, "the table is not open"
        self._fetcher.order(Order(rows, self._spans))
        self._spans = ()

    # ---- Steps ----

    def admit(self, slot: int, tokens: NDArray[np.int32], start: int) -> None:
        """The slot's new sequence is to be read from `start`."""
        if earlier := self._stays.get(slot):
            earlier.horizon = 0
        self._stays[slot] = Stay(tokens, queued=start, foreseen=start)

    def expect(self, spans: Sequence[tuple[int, int]], width: int) -> None:
        """Says whose rows the next program has: their slots and counts, with a width as in Batch."""
        if not (self._fetcher and self.records):
            return
        if width:
            self._spans = [Span(self._stays[slot], width, 0) for slot, _ in spans]
            return
        self._spans = []
        chunk, foresight = self._entries.shape[0], self.records.foresight // self._hashing.heads // len(spans)
        for slot, rows in spans:
            stay = self._stays[slot]
            stay.horizon = min(stay.queued + min(rows + chunk, foresight), len(stay.tokens))
            stay.queued += rows
            self._spans.append(Span(stay, rows, stay.queued))
            self._fetcher.read_ahead(stay)

    def check(self) -> None:
        """For after each step. Raises if the device has given up on the host."""
        if error := self._breakdown():
            raise error

    def loss(self, slot: int) -> DeviceError | None:
        """If a step that has run gave the slot's sequence a wrong result, why."""
        if (stay := self._stays.get(slot)) and stay.error:
            row = "a row of the n-gram table that the request needs"
            return DeviceError(f"{row} could not be read from the disk: {stay.error.strerror or stay.error}")
        return self._breakdown()

    def _breakdown(self) -> DeviceError | None:
        if not (self._fetcher and self._fetcher.was_given_up_on):
            return None
        if cause := self._fetcher.failure:
            return DeviceError(f"rows of the n-gram table cannot be fetched: {cause}")
        return DeviceError(f"the device waited more than {TIMEOUT_SECONDS:g} s for rows of the n-gram table")
