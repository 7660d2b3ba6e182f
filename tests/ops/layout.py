"""Describes a batch to the ops and to their references."""

import numpy as np

from ninfer.backend.operands import PAGE_TOKENS, ROW, SEQUENCE

from .compare import poison


class Layout:
    """Who is in a batch. Each span is a sequence's (start, rows); slots are in no order, and one stays idle."""

    def __init__(self, spans, *, width=0, unused=0, padding=0):
        self.spans = spans
        self.starts = np.array([start for start, _ in spans])
        self.width = width
        self.sequence_count = len(spans) + unused
        self.slot_count = len(spans) + 1
        self.slots = [int(slot) for slot in np.random.default_rng(len(spans)).permutation(self.slot_count)[:-1]]
        (self.idle_slot,) = set(range(self.slot_count)) - set(self.slots)
        self.first_rows = [int(row) for row in np.cumsum([0] + [rows for _, rows in spans])]
        self.used_rows = self.first_rows.pop()
        self.row_count = self.used_rows + unused * width + padding

    @classmethod
    def decode(cls, starts, width=1, unused=0):
        return cls([(start, width) for start in starts], width=width, unused=unused)

    def __iter__(self):
        """Each used sequence's slot, start and rows of the batch."""
        for slot, first, (start, rows) in zip(self.slots, self.first_rows, self.spans, strict=True):
            yield slot, start, slice(first, first + rows)

    def sequences(self, unsettled=0, held=0):
        sequences = np.zeros(self.sequence_count, SEQUENCE)
        for index, (slot, start, rows) in enumerate(self):
            sequences[index] = slot, rows.start, rows.stop - rows.start, start, 0, 0
        sequences["unsettled"][: len(self.spans)] = unsettled
        sequences["held"][: len(self.spans)] = held
        return sequences

    def rows(self):
        table = np.zeros(self.row_count, ROW)
        table["slot"] = -1
        for slot, start, rows in self:
            table["slot"][rows] = slot
            table["position"][rows] = start + np.arange(rows.stop - rows.start)
        return table

    def padded(self, values, spare_columns=8):
        """The used rows' values, among poisoned padding rows and columns."""
        columns = values.shape[1]
        whole = poison((self.row_count, -(-columns // 8) * 8 + spare_columns), values.dtype)
        whole[: self.used_rows, :columns] = values
        return whole

    def page_counts(self):
        return [-(-(start + rows) // PAGE_TOKENS) for start, rows in self.spans]


class LaggingLayout(Layout):
    """Each row is behind its position by another amount on each axis."""

    def rows(self):
        table = super().rows()
        table["lags"] = np.random.default_rng(4).integers(0, table["position"][:, None] + 1, (len(table), 3))
        return table
