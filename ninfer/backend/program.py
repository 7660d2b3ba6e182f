"""A list of ops, recorded once and replayed with one call."""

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
        super().__init__(device, library().ninfer_program_destroy, self._handle)

    def record(self, op: str, **fields: object) -> None:
        """Appends the op whose struct in ninfer_ops.h is named `op`."""
        check(library().ninfer_program_record(self._handle, op.encode(), ffi.new(f"{op}*", fields)))

    @property
    def scratch_bytes(self) -> int:
        return int(library().ninfer_program_scratch_bytes(self._handle))

    def finish(self, scratch: Tensor | None = None, *, capture: bool = False) -> Self:
        assert self.scratch_bytes <= (scratch.nbytes if scratch else 0), "the scratch memory is too small"
        check(library().ninfer_program_finish(self._handle, scratch.pointer if scratch else ffi.NULL, capture))
        return self

    def run(self) -> None:
        """Queues one run."""
        check(library().ninfer_program_run(self._handle))
