"""A list of ops, recorded once and replayed with one call."""

from collections.abc import Callable
from typing import Self

from .device import Device, Resource
from .library import check, ffi, library
from .memory import Tensor


class Program(Resource):
    """It holds addresses, not references: the tensors that it names must outlive it."""

    def __init__(self, device: Device) -> None:
        created = ffi.new("NinferProgram**")
        check(library().ninfer_program_create(device.handle, created))
        self._handle = created[0]
        self._heralds: list[Callable[[], None]] = []
        super().__init__(device, library().ninfer_program_destroy, self._handle)

    def record(self, op: str, **fields: object) -> None:
        """Appends the op whose struct in ninfer_ops.h is named `op`."""
        check(library().ninfer_program_record(self._handle, op.encode(), ffi.new(f"{op}*", fields)))

    def announce(self, herald: Callable[[], None]) -> None:
        """Calls `herald` before each run of the ops that are recorded next. It wakes whoever answers their posts."""
        self._heralds.append(herald)

    @property
    def scratch_bytes(self) -> int:
        return int(library().ninfer_program_scratch_bytes(self._handle))

    def finish(self, scratch: Tensor | None = None, *, capture: bool = False) -> Self:
        assert self.scratch_bytes <= (scratch.nbytes if scratch else 0), "the scratch memory is too small"
        check(library().ninfer_program_finish(self._handle, scratch.pointer if scratch else ffi.NULL, capture))
        return self

    def run(self) -> None:
        """Queues one run."""
        for herald in self._heralds:
            herald()
        check(library().ninfer_program_run(self._handle))
