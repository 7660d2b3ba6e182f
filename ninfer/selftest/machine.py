"""What a report says of the machine. Nothing in it may tell one user from another."""

import ctypes
import hashlib
import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Self

from ..backend.device import Device
from ..backend.library import library_path
from ..host.gpus import find_gpus
from ..sizes import size_text


@dataclass(frozen=True)
class Machine:
    device: str
    reference: str
    build: str
    compute_capability: int | None = None  # this and the rest are a GPU's
    multiprocessors: int | None = None
    memory_bytes: int | None = None
    driver: str | None = None
    driver_cuda: int | None = None  # the newest CUDA that the driver runs
    cublaslt: int | None = None
    features: tuple[str, ...] = ()

    @classmethod
    def of(cls, device: Device, reference: Device) -> Self:
        if not device.is_gpu:
            return cls(device.name, reference.name, _build())
        cuda, capability = ctypes.c_int(), device.compute_capability
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
        features = {"mma.sync": True, "bulk copies": capability >= 90, "overlap": capability >= 90}
        return cls(
            device.name,
            reference.name,
            _build(),
            compute_capability=capability,
            multiprocessors=device.processors,
            memory_bytes=device.total_bytes,
            driver=find_gpus().driver,
            driver_cuda=cuda.value,
            cublaslt=ctypes.CDLL(device.cublaslt).cublasLtGetVersion() if device.cublaslt else None,
            features=tuple(name for name, has in (features | {"wgmma": capability == 90}).items() if has),
        )

    def lines(self) -> list[str]:
        lines = [f"Device:    {self.device}"]
        if self.memory_bytes and self.driver_cuda:
            cuda = f"{self.driver_cuda // 1000}.{self.driver_cuda % 1000 // 10}"
            lines[0] += f", sm_{self.compute_capability}, {self.multiprocessors} SMs, {size_text(self.memory_bytes)}"
            lines.append(f"Driver:    {self.driver or 'unknown'}, CUDA {cuda}, cuBLASLt {self.cublaslt or 'not found'}")
            lines.append(f"Chip has:  {', '.join(self.features)}")
        return [*lines, f"Reference: {self.reference}", f"Build:     {self.build}"]


def _build() -> str:
    """A digest tells builds of one version apart."""
    try:
        version = metadata.version("ninfer")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    with open(library_path(), "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return f"NInfer {version}, library {digest}, Python {platform.python_version()}, {platform.machine()}"
